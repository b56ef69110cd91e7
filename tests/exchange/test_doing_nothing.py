"""Doing nothing changes nothing, in each of the shapes that published models have."""

import json
from contextlib import ExitStack

import pytest
import torch
import transformers

import mixlab
from mixlab.data.rows import fill_rows
from mixlab.evals.finetune_batches import FinetuneBatches
from mixlab.evals.items import Item
from mixlab.evals.settings import FineTuning
from mixlab.exchange.export import export_model
from mixlab.steps.step import key_fields
from mixlab.train.metrics_log import read_curve
from tests.checkpoints import adding_bos, byte_level, checkpoint, sentencepiece
from tests.examples import do_steps, recorded, stored, stored_documents, write_jsonl

TEMPLATE = "{% for m in messages %}<|turn|>{{ m.content }}<|done|>{% endfor %}"
ENDS = {"bos_token": "<s>", "eos_token": "</s>"}
SHAPES = {
    "bos": lambda at: checkpoint(at, adding_bos(byte_level("<s>", "</s>"), "<s>"), **ENDS),
    "no bos, tied": lambda at: checkpoint(
        at, byte_level("</s>"), config={"tie_word_embeddings": True}, eos_token="</s>"
    ),
    "bos, prefix space": lambda at: checkpoint(
        at,
        adding_bos(sentencepiece("<unk>", "<s>", "</s>", normalizes=True), "<s>"),
        tokenizer_class="LlamaTokenizer",
    ),
    "unused bos, spare rows, chat": lambda at: checkpoint(
        at,
        byte_level("<|endoftext|>", "<|turn|>", "<|done|>"),
        family="qwen2",
        spare=5,
        config={"pad_token_id": 257},
        files={
            "chat_template.jinja": TEMPLATE,
            "generation_config.json": {"eos_token_id": [259, 257], "repetition_penalty": 1.1},
        },
        bos_token="<|endoftext|>",
        eos_token="<|done|>",
    ),
}
TEXTS = ["a  b 1", " café\n\t世界"]
SMALL = {"shares": {"text": 1}, "tokens": 64}
STILL = {"batch": 1, "lr": 1e-12}


def study_of(folder, origin, transforms=(), **settings):
    write_jsonl(folder / "text.jsonl", (f"{n * 7919} ate {n * n} oats" for n in range(60)))
    items = [{"question": "one, two,", "choices": ["three", "tree"], "answer": 0}]
    (folder / "words.jsonl").write_text("".join(json.dumps(item) + "\n" for item in items))
    text = {"path": folder / "text.jsonl", "transforms": list(transforms), "held_out": 0.1}
    return {
        "name": "still",
        "sources": {"text": text},
        "model": {"from": origin},
        "evals": ["bpb", folder / "words.jsonl"],
    } | settings


def scores(plan):
    made = ([plan.artifacts[node.key].scores for node in run.evals.values()] for run in plan.runs)
    return [(text["bpb"], task["likelihood"]) for text, task in made]


def in_transformers(folder):
    own = transformers.AutoTokenizer.from_pretrained(folder)
    config = transformers.AutoConfig.from_pretrained(folder)
    generation = transformers.GenerationConfig.from_pretrained(folder)
    return {
        "ids": own([*TEXTS, f"<|turn|>hi{own.eos_token}"]).input_ids,
        "tokens": (own.get_vocab(), own.special_tokens_map, own.padding_side, own.chat_template),
        "config": (config.model_type, config.pad_token_id, config.tie_word_embeddings),
        "generation": (generation.repetition_penalty, generation.eos_token_id),
    }


@pytest.mark.parametrize("make", SHAPES.values(), ids=SHAPES)
def test_a_still_phase_a_new_adapter_and_an_export_change_no_score_and_no_id(tmp_path, make):
    folder = make(tmp_path / "model")
    original = in_transformers(folder)
    if original["generation"][1] is None:  # mixlab trains with an end, so an export has one
        original["generation"] = (None, [2])
    tuned = {"adapter": "lora", "mixture": SMALL, "train": STILL}
    arms = [{"name": "published"}, {"name": "still", "set": {"mixture": SMALL, "train": STILL}}]
    arms += [{"name": "lora", "set": {"phases.tuned": tuned}}]
    plan = recorded(study_of(tmp_path, folder, arms=arms))

    for run in plan.runs:
        model, tokenizer = mixlab.load_model(run.id)
        opening = [tokenizer.opening.token] * tokenizer.opening.always
        assert [opening + tokenizer.encode(text) for text in TEXTS] == original["ids"][:2]
        assert export_model(model, tokenizer, tmp_path / run.arm.name)
    for name in ("still", "lora/base"):
        assert in_transformers(tmp_path / name) == original
    assert in_transformers(tmp_path / "published") == in_transformers(folder)

    exports = {"model.from": [str(tmp_path / name) for name in ("still", "lora")]}
    do_steps(again := mixlab.plan(study_of(tmp_path, folder, vary=exports)))
    first, *others = scores(plan) + scores(again)
    assert others == [pytest.approx(first, abs=1e-6)] * 4


def test_training_opens_documents_as_the_published_model_does(tmp_path):
    folder = SHAPES["bos"](tmp_path / "model")
    plan = recorded(study_of(tmp_path, folder, mixture=SMALL, train=STILL, evals=[]))
    with stored(plan, plan.runs[0].train).open_folder() as trained:
        (loss,) = (row["loss"] for row in read_curve(trained))
    own = transformers.AutoTokenizer.from_pretrained(folder)
    theirs, nats = transformers.AutoModelForCausalLM.from_pretrained(folder), []
    with ExitStack() as stack:
        inputs = {role: stored(plan, node) for role, node in plan.runs[0].train.inputs.items()}
        (row,) = plan.runs[0].train.step.batches(inputs, stack).at(0)
        for _, ids, start, end, *_ in row.segments:
            ids = torch.tensor([own.bos_token_id, *ids.tolist()])[start : end + 1]
            logits = theirs(ids[None, :-1]).logits[0]
            nats += torch.nn.functional.cross_entropy(logits, ids[1:], reduction="none").tolist()
    assert loss == pytest.approx(sum(nats) / len(nats), abs=1e-4)


def test_a_fine_tune_sees_the_prompt_that_scoring_gives(tmp_path):
    tokenizer = mixlab.load_model(SHAPES["no bos, tied"](tmp_path))[1]
    lessons = FinetuneBatches(
        [Item(question="ab", answers=("c",))], tokenizer, 3, FineTuning(batch=1, steps=1), seed=0
    )
    tokens, targets, _ = fill_rows([lessons.at(0)[0].segments], 3, lessons.eos)
    assert tokens.tolist() == [tokenizer.encode("abc")]
    assert targets.tolist() == [[-1, *tokenizer.encode("c"), tokenizer.eos]]


def ids_in_shards(plan):
    with stored(plan, plan.runs[0].last.chains["text"].tokens).open_folder() as folder:
        return set(stored_documents(folder)[0])


@pytest.mark.parametrize(("family", "spare"), [("llama", 0), ("qwen2", 20)])
def test_control_tokens_keep_their_names_and_rows_through_an_export(tmp_path, family, spare):
    own, end = byte_level("<|endoftext|>"), {"eos_token": "<|endoftext|>"}
    folder = checkpoint(tmp_path / "model", own, family=family, spare=spare, **end)
    filling, tuned = [{"kind": "fim", "rate": 1}], {"adapter": "lora", "mixture": SMALL}
    adapting = {"phases": {"tuned": tuned | {"train": STILL}}, "evals": []}
    with pytest.raises(mixlab.InputError, match="cannot learn the embeddings of new"):
        mixlab.plan(study_of(tmp_path, folder, filling, **adapting))

    first = recorded(study_of(tmp_path, folder, filling, mixture=SMALL, train=STILL, evals=[]))
    model, tokenizer = mixlab.load_model(first.runs[0].id)
    export_model(model, tokenizer, tmp_path / "out")
    own = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert own.convert_tokens_to_ids(["<PRE>", "<SUF>", "<MID>"]) == [258, 259, 260]

    second = recorded(study_of(tmp_path, tmp_path / "out", filling, **adapting))
    assert ids_in_shards(second) == ids_in_shards(first) >= {258, 259, 260}
    again, tokenizer = mixlab.load_model(second.runs[0].id)
    assert torch.equal(again.embedding, model.embedding)
    export_model(again, tokenizer, tmp_path / "adapter")
    third = recorded(study_of(tmp_path, tmp_path / "adapter", filling, mixture=SMALL, evals=[]))
    last = mixlab.load_model(third.runs[0].id)[0]
    assert ids_in_shards(third) == ids_in_shards(first)
    assert torch.equal(last.embedding, model.embedding)
    assert not torch.equal(last.blocks[0].query.adapter.b, again.blocks[0].query.adapter.b)
    assert tokenizer.decode([258, 261, 64, 262, 65]) == "b"
    assert tokenizer.decode([258, 64], controls=True) == "<PRE>a"


def test_a_models_own_tokens_for_filling_are_used(tmp_path):
    own = byte_level("</s>", "<|fim_prefix|>", "<|fim_middle|>", "<|fim_suffix|>")
    folder = checkpoint(tmp_path / "model", own, eos_token="</s>")
    (run,) = mixlab.plan(study_of(tmp_path, folder, ["fim"], mixture=SMALL, train=STILL)).runs
    assert run.last.chains["text"].tokens.step.controls == {"PRE": 258, "SUF": 260, "MID": 259}
    assert run.last.step.model.vocab_size == 261


@pytest.mark.parametrize(("fixed", "alike"), [("init", True), ("order", False)])
def test_an_adapters_first_weights_follow_the_seed_of_the_weights(tmp_path, fixed, alike):
    folder = SHAPES["bos"](tmp_path / "model")
    (tmp_path / "pairs").mkdir()
    for split in ("train", "test"):
        (tmp_path / "pairs" / f"{split}.tsv").write_text(f"input\toutput\n{split}\tyes\n")
    tuning = {"task": tmp_path / "pairs", "finetune": STILL | {"steps": 1, "adapter": "lora"}}
    tuned = {"adapter": "lora", "mixture": SMALL, "train": STILL}
    arms = [{"name": "phase", "set": {"phases.tuned": tuned}}]
    arms += [{"name": "fine-tune", "set": {"evals": [tuning]}}]
    study = study_of(tmp_path, folder, arms=arms, randomness={fixed: 0}, seeds=2)
    plan = mixlab.plan(study)
    for pair in (plan.runs[:2], plan.runs[2:]):
        first = (n.step for run in pair for n in run.trainings if n.step.model.adapter)
        seeds = [(step.seed if step.init is None else step.init, step.seed) for step in first]
        assert seeds == [(0, 0), (0, 1) if alike else (1, 0)]


def test_only_the_steps_that_the_first_format_got_wrong_have_new_keys(tmp_path):
    def new_keys(folder):
        arms = [{"name": "as-is"}, {"name": "on", "set": {"mixture": SMALL, "train": STILL}}]
        plan = mixlab.plan(study_of(tmp_path, folder, arms=arms))
        new = {"opening", "departures", "controls"}
        changed = (n.label.split() for n in plan.nodes if new & key_fields(n.step).keys())
        return {" ".join(words[:-1]) for words in changed}

    same = checkpoint(tmp_path / "a", adding_bos(byte_level("</s>"), "</s>"), eos_token="</s>")
    assert new_keys(same) == set()
    assert new_keys(SHAPES["no bos, tied"](tmp_path / "b")) == {"score words on"}
    wrong = {"train on", "score words on", "score bpb/text on"}
    assert new_keys(SHAPES["bos"](tmp_path / "c")) == wrong
