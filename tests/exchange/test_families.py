"""OLMo 2, Gemma 3 and Pythia against transformers: loading, decoding, training and exporting."""

import json
from copy import deepcopy

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import mixlab
from mixlab import InputError
from mixlab.data.tokenizers.raw_bytes import Bytes
from mixlab.exchange.export import export_model, missing_in_transformers
from mixlab.exchange.families import architecture_of
from mixlab.inference.cache import KVCache
from mixlab.inference.forward import forward_cached, shift_rope
from mixlab.model.extensions import Merge
from mixlab.model.inheritance import merge_architectures
from mixlab.model.precision import cast_for_inference
from tests.checkpoints import adding_bos, byte_level, change, checkpoint, sentencepiece
from tests.examples import architecture, lively_model, recorded
from tests.exchange.test_doing_nothing import SMALL, STILL, scores, study_of
from tests.exchange.test_models import IDS, agree, theirs
from tests.model.test_extensions import adapted, merged

LINEAR = {"rope_type": "linear", "factor": 8.0}
GEMMA = {"num_hidden_layers": 4, "head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 5}
GEMMA |= {"sliding_window_pattern": 3}
USUAL = {
    "olmo2": {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2},
    "gemma3_text": GEMMA,
    "gpt_neox": {"num_hidden_layers": 2, "rotary_pct": 0.5},
}
VARIANTS = [
    ("olmo2", {"attention_bias": True, "tie_word_embeddings": True, "rope_scaling": LINEAR}),
    ("gemma3_text", {"query_pre_attn_scalar": 40, "rope_scaling": LINEAR, "attention_bias": True}),
    ("gemma3_text", {"sliding_window_pattern": 6, "tie_word_embeddings": False}),
    ("gemma3_text", {"sliding_window_pattern": 1}),
    ("gpt_neox", {"use_parallel_residual": False, "attention_bias": False, "rotary_pct": 1.0}),
    ("gpt_neox", {"tie_word_embeddings": True, "rope_scaling": LINEAR, "rotary_emb_base": 50}),
]
each_family = pytest.mark.parametrize("family", USUAL)


def saved(folder, family, **config):
    """Its norms' weights and its biases are random, like all the others."""
    own, config = byte_level("<eos>"), deepcopy(USUAL[family] | config)  # transformers edits it.
    if family == "gemma3_text":
        own = adding_bos(sentencepiece("<pad>", "<eos>", "<bos>", "<unk>", "<mask>"), "<bos>")
    return checkpoint(folder, own, family=family, config=config, eos_token="<eos>")


def decoded(model, ids):
    """The logits of a prompt and then of one token at a time, all from the cache."""
    cache = KVCache.new(model, ids.shape[1], len(ids))
    parts = ids.split([7, *[1] * (ids.shape[1] - 7)], dim=1)
    states = [forward_cached(model, cache, part.tolist()) for part in parts]
    return torch.cat(states, dim=1) @ model.output_weight.detach().T


@pytest.mark.parametrize(("family", "config"), [*((f, {}) for f in USUAL), *VARIANTS], ids=str)
def test_a_model_loads_decodes_and_exports_with_transformers_logits(tmp_path, family, config):
    folder = saved(tmp_path / "in", family, **config)
    (model, tokenizer), other = mixlab.load_model(folder), theirs(folder)
    agree(model, other)
    torch.testing.assert_close(decoded(model, IDS), other(IDS).logits.detach(), atol=1e-3, rtol=0)
    assert model.architecture.parameters == other.num_parameters()
    assert export_model(model, tokenizer, tmp_path / "out")
    assert type(again := theirs(tmp_path / "out")) is type(other)
    assert torch.equal(again(IDS).logits, other(IDS).logits)
    # transformers 4 reads only the older keys, so those alone must describe the model too.
    written = json.loads((tmp_path / "out" / "config.json").read_text())
    older = {key: value for key, value in written.items() if key != "rope_parameters"}
    assert architecture_of(written) == architecture_of(older) == model.architecture


@each_family
def test_gradients_match_and_bf16_stays_close(tmp_path, family):
    folder = saved(tmp_path / "in", family, pad_token_id=None)
    model, other = mixlab.load_model(folder)[0], theirs(folder)
    exact = model.logits(IDS)
    for logits in (exact, other(IDS).logits):
        torch.nn.functional.cross_entropy(logits[:, :-1].mT, IDS[:, 1:]).backward()
    wanted = other.get_input_embeddings().weight.grad
    torch.testing.assert_close(model.embedding.grad, wanted, atol=1e-4, rtol=1e-3)
    assert all(weight.grad is not None for weight in model.parameters())
    rounded = decoded(cast_for_inference(model, "bf16"), IDS)
    assert (rounded - exact).abs().mean() < 0.1 * exact.std()


@each_family
def test_a_study_trains_it_further_and_exports_it(tmp_path, family):
    folder = saved(tmp_path / "model", family)
    arms = [{"name": "published"}, {"name": "still", "set": {"mixture": SMALL, "train": STILL}}]
    moving = {"mixture": SMALL | {"tokens": 256}, "train": {"batch": 1, "lr": 0.01}}
    plan = recorded(study_of(tmp_path, folder, arms=[*arms, {"name": "moved", "set": moving}]))
    published, still, moved = scores(plan)
    assert still == pytest.approx(published, abs=1e-6)
    assert moved[0] < published[0]
    model, tokenizer = mixlab.load_model(plan.runs[2].id)
    assert export_model(model, tokenizer, tmp_path / "out")
    agree(model, theirs(tmp_path / "out"))


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_the_text_model_of_a_multimodal_gemma_loads(tmp_path, prefix):
    folder = saved(tmp_path / "in", "gemma3_text", rope_scaling=LINEAR)
    text, tokens = json.loads((folder / "config.json").read_text()), IDS.clamp(max=200)
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 1, "image_size": 4, "patch_size": 2}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4
    )
    whole = transformers.Gemma3ForConditionalGeneration(config).eval()
    whole.model.language_model.load_state_dict(theirs(folder).model.state_dict())
    whole.save_pretrained(folder)
    weights = load_file(folder / "model.safetensors")
    assert any(name.startswith("language_model.model.") for name in weights)
    renamed = {name.replace("language_model.model.", prefix): w for name, w in weights.items()}
    save_file(renamed, folder / "model.safetensors")
    model, tokenizer = mixlab.load_model(folder)
    agree(model, whole, tokens)
    assert export_model(model, tokenizer, tmp_path / "out")
    agree(model, theirs(tmp_path / "out"), tokens)


def test_gemmas_published_configs_rely_on_transformers_defaults():
    text = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34}
    text |= {"rope_scaling": LINEAR, "sliding_window": 1024}
    shape = architecture_of({"model_type": "gemma3", "text_config": text})
    config = transformers.Gemma3TextConfig(**deepcopy(text))
    assert shape == architecture_of(config.to_dict())
    with torch.device("meta"):
        assert shape.parameters == transformers.Gemma3ForCausalLM(config).num_parameters()
    assert (shape.attention.every, shape.attention.offset) == (6, 4)


@pytest.mark.parametrize(
    ("family", "keys", "message"),
    [
        ("gemma3_text", {"final_logit_softcapping": 30}, "final_logit_softcapping"),
        ("gemma3_text", {"attn_logit_softcapping": 50}, "attn_logit_softcapping"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3_text", {"hidden_activation": "gelu"}, "activation gelu"),
        ("gemma3_text", {"rope_parameters": {"sliding_attention": LINEAR}}, "scaled RoPE in its"),
        ("gemma3_text", {"rope_parameters": LINEAR}, "outside a type of layer"),
        ("gemma3_text", {"layer_types": ["full_attention"] * 2}, "2 `layer_types` for 4"),
        ("gemma3_text", {"layer_types": ["sliding_attention", *["full_attention"] * 3]}, "uneven"),
        ("gemma3_text", {"architectures": ["Gemma3TextModel"]}, "Gemma3TextModel"),
        ("gpt_neox", {"hidden_act": "gelu_fast"}, "activation gelu_fast"),
        ("gpt_neox", {"rotary_pct": 0.4}, "RoPE on 3 of a head's 8"),
        ("gpt_neox", {"rope_theta": 5}, "`rope_theta: 5`, and also 10000"),
        ("olmo2", {"partial_rotary_factor": 0.5}, "only part of each head"),
        ("olmo2", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("olmo2", {"model_type": "olmo"}, r"model_type olmo\).*OLMo 2, Gemma 3, Pythia"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused_with_the_cause(family, keys, message):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "vocab_size": 9}
    config = {"model_type": family, "num_hidden_layers": 4} | sizes | USUAL[family]
    assert architecture_of(config)
    with pytest.raises(InputError, match=message):
        architecture_of(config | keys)


def test_pythias_masks_are_ignored_and_its_fused_matrix_is_checked_and_takes_no_peft(tmp_path):
    folder = saved(tmp_path / "in", "gpt_neox")
    weights, attention = load_file(folder / "model.safetensors"), "gpt_neox.layers.0.attention"
    for name in ("bias", "masked_bias", "rotary_emb.inv_freq"):
        weights[f"{attention}.{name}"] = torch.ones(2)
    save_file(weights, folder / "model.safetensors")
    model, tokenizer = mixlab.load_model(folder)
    tuned = adapted(model, "lora")
    assert not export_model(tuned, tokenizer, tmp_path / "out")
    assert "LoRA" in missing_in_transformers(tuned.architecture)
    assert torch.equal(mixlab.load_model(tmp_path / "out")[0].logits(IDS), tuned.logits(IDS))
    weights[f"{attention}.query_key_value.bias"] = torch.ones(2)
    save_file(weights, folder / "model.safetensors")
    with pytest.raises(InputError, match=r"query_key_value\.bias of \[\d+\], which is \[2\]"):
        mixlab.load_model(folder)
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    with pytest.raises(InputError, match="one matrix for queries, keys and values"):
        mixlab.load_model(folder)


@each_family
def test_identical_branches_merge_into_the_dense_model(tmp_path, family):
    dense = mixlab.load_model(saved(tmp_path / "in", family))[0]
    branches = dict.fromkeys("ab", dense.architecture)
    if family == "olmo2":
        with pytest.raises(InputError, match="one norm spans all heads"):
            merge_architectures(branches, Merge(kind="bam"))
    joint = merged([dense] * 2, {"kind": "btx" if family == "olmo2" else "bam"})
    torch.testing.assert_close(joint.logits(IDS), dense.logits(IDS), atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["gemma3_text", "gpt_neox"])
def test_cached_keys_move_by_their_own_layers_rope(tmp_path, family):
    model = mixlab.load_model(saved(tmp_path / "in", family))[0]
    shape = model.architecture
    keys = torch.randn(shape.layers, 1, 1, 2, shape.head_dim, generator=torch.Generator())

    def at(position):
        ropes = model.rotations(torch.tensor([[position]]))
        return torch.stack([rope.apply(own) for rope, own in zip(ropes, keys, strict=True)])

    torch.testing.assert_close(shift_rope(model, at(3), np.array(8)), at(11))


def test_a_model_built_from_a_familys_parts_exports_as_that_family(tmp_path):
    model = lively_model(vocab_size=257, block="post_norm", self_attention="whole_qk_norm")
    assert export_model(model, Bytes().load(tmp_path), tmp_path / "out")
    agree(model, theirs(tmp_path / "out"))
    change(tmp_path / "out" / "config.json", hidden_act="gelu")
    with pytest.raises(InputError, match="activation gelu"):
        mixlab.load_model(tmp_path / "out")
    assert "block parallel" in missing_in_transformers(architecture(block="parallel"))


@pytest.mark.long
@pytest.mark.parametrize("name", ["EleutherAI/pythia-14m", "EleutherAI/pythia-70m"])
def test_pythia_matches_transformers_and_so_does_its_export(tmp_path, name):
    model, tokenizer = mixlab.load_model(name)
    text = "def add(a, b):\n        return a + b\n\nThe capital of France is Paris. Café!"
    ids = transformers.AutoTokenizer.from_pretrained(name)(text).input_ids
    assert (tokenizer.encode(text), tokenizer.opening) == (ids, (0, False))
    other, tokens = theirs(name), torch.tensor([ids])
    assert export_model(model, tokenizer, tmp_path / "out")
    assert torch.equal(theirs(tmp_path / "out")(tokens).logits, other(tokens).logits)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out")(text).input_ids == ids
    with torch.no_grad():
        *ours, rounded = model.logits(tokens), decoded(model, tokens), other(tokens).logits
        exact = other.double()(tokens).logits
    agree(model.double(), other, tokens)
    # Pythia amplifies rounding, so that in fp32 transformers is itself over 1e-3 from its result.
    assert all((each - exact).abs().max() < 3 * (rounded - exact).abs().max() for each in ours)
