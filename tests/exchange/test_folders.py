"""Each file of a published model's folder means what it means to transformers, or is refused."""

import json
import os
import subprocess
import sys

import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import save_file

import mixlab
from mixlab import InputError
from mixlab.data.tokenizers.library import LibraryTokenizer
from mixlab.evals.prompts import with_bos
from mixlab.exchange.export import export_model
from mixlab.inference.generation import generate
from mixlab.inference.prefill import Prompt, prefill
from mixlab.inference.sampling import SamplingParams, SequenceState
from tests.checkpoints import adding_bos, byte_level, change, checkpoint, sentencepiece

TEXTS = ["a  1", " a\n  b", "cafe\u0301 日本語", "<tool>a"]
IDS = torch.arange(40, 64)[None]
ENDS = {"bos_token": "<s>", "eos_token": "</s>"}
TOOL = {"content": "<tool>", "special": False, "normalized": False}


def llama2():
    return adding_bos(sentencepiece("<unk>", "<s>", "</s>", normalizes=True), "<s>")


TOKENIZERS = {
    "add_bos_token does not add": (byte_level("<s>", "</s>"), ENDS | {"add_bos_token": True}),
    "nor remove": (adding_bos(byte_level("<s>", "</s>"), "<s>"), ENDS | {"add_bos_token": False}),
    "special_tokens_map": (
        byte_level("<a>", "<z>"),
        {"files": {"special_tokens_map.json": {"bos_token": "<a>", "eos_token": "<z>"}}},
    ),
    "added_tokens": (
        byte_level("</s>"),
        {"files": {"added_tokens.json": {"<tool>": 258}}, "spare": 1, "eos_token": "</s>"},
    ),
    "added_tokens_decoder": (
        byte_level("</s>"),
        {"added_tokens_decoder": {"258": TOOL}, "spare": 4, "eos_token": "</s>"},
    ),
    "padding without a row": (byte_level("</s>"), {"eos_token": "</s>", "pad_token": "[PAD]"}),
    "Llama's class": (llama2(), {"tokenizer_class": "LlamaTokenizer"}),
    "no space": (llama2(), {"tokenizer_class": "LlamaTokenizer", "add_prefix_space": False}),
    "in a Mistral": (llama2(), ENDS | {"tokenizer_class": "LlamaTokenizer", "family": "mistral"}),
    "Qwen's class": (byte_level("<|endoftext|>"), {"family": "qwen2"}),
}


def theirs(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


@pytest.mark.parametrize(("own", "settings"), TOKENIZERS.values(), ids=TOKENIZERS)
def test_texts_get_the_ids_that_transformers_gives(tmp_path, own, settings):
    folder = checkpoint(tmp_path / "in", own, **settings)
    model, ours = mixlab.load_model(folder)
    export_model(model, ours, tmp_path / "out")
    for name in (folder, tmp_path / "out"):
        other = transformers.AutoTokenizer.from_pretrained(name)
        assert [with_bos(ours, ours.encode(text)) for text in TEXTS] == other(TEXTS).input_ids
        assert ours.eos == other.eos_token_id
        assert ours.opening.token == other.convert_tokens_to_ids(other.bos_token or other.eos_token)


def test_planning_asks_transformers_without_importing_torch(tmp_path):
    folder = checkpoint(tmp_path / "model", llama2(), tokenizer_class="LlamaTokenizer")
    study = {"name": "s", "model": {"from": str(folder)}, "evals": ["recall"]}
    lines = f"import mixlab, sys; print(mixlab.plan({study}).runs[0].id, 'torch' in sys.modules)"
    elsewhere = os.environ | {"MIXLAB_HOME": str(tmp_path / "elsewhere")}
    printed = subprocess.check_output([sys.executable, "-c", lines], text=True, env=elsewhere)
    assert printed.split() == [mixlab.plan(study).runs[0].id, "False"]


@pytest.mark.parametrize("digits", [False, True])
def test_a_tokenizer_that_is_used_as_it_was_published_keeps_its_key(tmp_path, digits):
    def key(**settings):
        study = {"name": "s", "evals": ["recall"]} | settings
        return mixlab.plan(study).runs[0].tokenizer.key

    own, steps = byte_level("<|endoftext|>"), tokenizers.pre_tokenizers
    if digits:  # as SmolLM2's, whose class would drop this step
        own.pre_tokenizer = steps.Sequence([steps.Digits(True), own.pre_tokenizer])
    folder = str(checkpoint(tmp_path / "model", own, tokenizer_class="GPT2Tokenizer"))
    fresh = {"sources": {"a": "builtin:prose"}, "mixture": {"shares": {"a": 1}, "tokens": 99}}
    assert key(model={"from": folder}) == key(
        tokenizer={"kind": "pretrained", "name": folder}, **fresh
    )


def written(folder, prompt, most=12):
    model, tokenizer = mixlab.load_model(folder)
    ids = with_bos(tokenizer, tokenizer.encode(prompt))
    text = SequenceState(tokenizer, ids, SamplingParams(most))
    ((_, start),) = prefill(model, [Prompt(ids)], most)
    list(generate(model, [start], [text]))
    return ids, text


@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
def test_greedy_decoding_writes_what_transformers_writes(tmp_path, file):
    folder = checkpoint(tmp_path / "in", byte_level("</s>"), spare=300, eos_token="</s>")
    plain = written(folder, "hi")[1].ids
    assert max(plain) > 270  # a spare row
    if file == "config.json":
        (folder / "generation_config.json").unlink()
    original = (folder / file).read_text()
    cases = [
        {"eos_token_id": [257, plain[2]]},
        {"eos_token_id": plain[1], "min_new_tokens": 5, "begin_suppress_tokens": plain[:1]},
        {"repetition_penalty": 0.3, "no_repeat_ngram_size": 2},
        {"suppress_tokens": plain[3:5], "bad_words_ids": [plain[:2]]},
        {"sequence_bias": [[[7], 99.0]], "eos_token_id": 7, "min_length": 5},
    ]
    for number, settings in enumerate(cases):
        (folder / file).write_text(json.dumps(json.loads(original) | settings))
        ids, text = written(folder, "hi")
        export_model(*mixlab.load_model(folder), out := tmp_path / str(number))
        for name in (folder, out):
            other = theirs(name).generate(torch.tensor([ids]), max_new_tokens=12)[0, len(ids) :]
            assert text.ids == other.tolist() != plain, settings
        assert text.text == transformers.AutoTokenizer.from_pretrained(folder).decode(other)


def test_decoding_that_mixlab_lacks_is_refused_only_when_it_writes(tmp_path):
    folder = checkpoint(tmp_path, byte_level("</s>"), eos_token="</s>")
    change(folder / "generation_config.json", num_beams=4)
    assert mixlab.load_model(folder)[0].logits(IDS).isfinite().all()
    with pytest.raises(InputError, match="num_beams"):
        written(folder, "hi")

    def planned(item):
        (tmp_path / "sums.jsonl").write_text(json.dumps({"question": "1+1="} | item))
        study = {"name": "s", "model": {"from": folder}, "evals": [tmp_path / "sums.jsonl"]}
        return [node.step for node in mixlab.plan(study).runs[0].evals.values()]

    assert [step.departures for step in planned({"choices": ["2", "3"], "answer": 0})] == [{}]
    with pytest.raises(InputError, match="num_beams"):
        planned({"answer": "two"})


@pytest.mark.parametrize("prompt", ["", "本語", "日本語", "a日本語\n", "🦦🦦🦦a"])
@pytest.mark.parametrize("answer", ["で", " a\nで"])
def test_an_answer_is_read_whatever_bytes_end_its_prompt(prompt, answer):
    own = adding_bos(sentencepiece("<s>", "</s>"), "<s>")
    tokenizer = LibraryTokenizer(own.to_str(), 1, own.get_vocab_size(), piece=8192)
    ids, whole = (with_bos(tokenizer, tokenizer.encode(text)) for text in (prompt, prompt + answer))
    text = SequenceState(tokenizer, ids, SamplingParams(99))
    for token in [*whole[len(ids) :], tokenizer.eos]:
        text.append(token)
    assert text.text == (answer if prompt else answer.lstrip())


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LAYERS = {"num_hidden_layers": 2, "sliding_window": 4}


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("mistral", {"layer_types": ["full_attention"] * 2}),
        ("mistral", {"layer_types": ["sliding_attention"] * 2}),
        ("mistral", {"model_type": "ministral", "architectures": ["MinistralForCausalLM"]}),
        ("llama", {"rope_scaling": YARN, "original_max_position_embeddings": 2048}),
        ("qwen3", {"attention_dropout": 0.1, "pad_token_id": 50, "my_own": "note"}),
    ],
    ids=str,
)
@torch.no_grad()
def test_a_configs_keys_give_the_logits_that_transformers_gives(tmp_path, family, keys):
    own = byte_level("<|endoftext|>")
    folder = checkpoint(tmp_path / "in", own, family=family, config=LAYERS)
    change(folder / "config.json", **keys)
    model, tokenizer = mixlab.load_model(folder)
    export_model(model, tokenizer, tmp_path / "out")
    for other in (theirs(folder), theirs(tmp_path / "out")):
        torch.testing.assert_close(model.logits(IDS), other(IDS).logits, atol=1e-3, rtol=0)
    if family == "qwen3":
        assert json.loads((tmp_path / "out" / "config.json").read_text()).items() > keys.items()


@pytest.mark.parametrize(
    ("file", "keys", "message"),
    [
        ("config", {"layer_types": ["full_attention", "sliding_attention"]}, "only some layers"),
        ("config", {"layer_types": ["chunked_attention"] * 2}, "chunked_attention"),
        ("config", {"is_causal": False}, "is_causal"),
        ("config", {"per_layer_config": {"0": {"sliding_window": 2}}}, "per_layer_config"),
        ("config", {"rope_parameters": {"full_attention": YARN}}, "each type of layer"),
        ("config", {"transformers_weights": "other.safetensors"}, "has no other.safetensors"),
        ("generation_config", {"eos_token_id": "</s>"}, "not an id"),
        ("tokenizer_config", {"added_tokens_decoder": {"1": 2}}, "transformers cannot load"),
    ],
)
def test_what_would_differ_is_refused(tmp_path, file, keys, message):
    folder = checkpoint(tmp_path, byte_level("</s>"), family="mistral", config=LAYERS)
    change(folder / f"{file}.json", **keys)
    with pytest.raises(InputError, match=message):
        mixlab.load_model(folder)


@pytest.mark.parametrize("beside", [True, False])
@torch.no_grad()
def test_a_peft_adapter_is_applied(tmp_path, beside):
    base = checkpoint(tmp_path / "base", byte_level("</s>"), eos_token="</s>")
    (folder := base if beside else tmp_path / "adapter").mkdir(exist_ok=True)
    a, b = torch.randn(2, 16, 4, generator=torch.Generator().manual_seed(0))
    name = "model.layers.0.self_attn.q_proj"
    merged, weights = theirs(base), {"A": a.T.contiguous(), "B": b.clone()}
    merged.get_submodule(name).weight += 6 / 4**0.5 * b @ a.T
    weights = {f"base_model.model.{name}.lora_{side}.weight": w for side, w in weights.items()}
    save_file(weights, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 6, "use_rslora": True, "bias": "none"}
    config |= {"base_model_name_or_path": str(base), "target_modules": ["q_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    found = mixlab.load_model(folder)[0].logits(IDS)
    torch.testing.assert_close(found, merged(IDS).logits, atol=1e-3, rtol=0)
    change(folder / "adapter_config.json", use_dora=True)
    with pytest.raises(InputError, match="use_dora"):
        mixlab.load_model(folder)
