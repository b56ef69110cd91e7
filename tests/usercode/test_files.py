"""Kinds from a file beside the study: their keys, their isolation and their errors."""

import pickle
import subprocess
import sys

import pytest
import torch

import mixlab
from mixlab.cluster.resources import Resources
from mixlab.data.tokenizers.raw_bytes import Bytes
from mixlab.errors import InputError
from mixlab.exchange.export import export_model
from mixlab.local.executor import input_artifacts
from mixlab.steps.attempt import Attempt
from mixlab.storage.artifacts import ArtifactStore
from mixlab.train.compute import Compute
from mixlab.usercode import contents
from mixlab.usercode.importer import import_code
from mixlab.usercode.scope import CodeScope
from tests.commands import as_json, command
from tests.examples import do_steps, lively_model, recorded, scores_of, write_study
from tests.usercode.ideas import BLOCKS, MODEL, TOKENIZER, write_code, write_quiz

KEEP = """
import rules

WORD = open("word.txt").read()


def keep(record):
    return record["text"].count(WORD) > rules.LEAST
"""


def filtered(folder, **changes):
    cleaner = {"kind": "python", "function": "ideas.py:keep", "files": ["word.txt"]}
    return write_study(folder, vary={"sources.text.clean": [None, cleaner]}, **changes)


def test_one_edited_character_reruns_what_uses_the_file_and_nothing_else(tmp_path):
    metric = "def long(item):\n    return len(item['answer']) > 3\n"
    files = {"ideas.py": KEEP, "rules.py": "LEAST = 5", "word.txt": "law", "metrics.py": metric}
    write_code(tmp_path, files | {"unused.py": "A = 1"})
    quiz = {
        "task": write_quiz(tmp_path),
        "metrics": {"kind": "python", "function": "metrics.py:long"},
    }
    study = filtered(tmp_path, evals=["bpb", quiz], plugins=["unused.py"])
    do_steps(first := mixlab.plan(study))
    baseline, arm = first.runs
    assert baseline.basis("bpb/text") == arm.basis("bpb/text")

    ids = {arm.id}
    for name, old, new in [
        ("ideas.py", ">", "<"),
        ("rules.py", "5", "6"),
        ("word.txt", "law", "la"),
    ]:
        write_code(tmp_path, {name: files[name].replace(old, new)})
        plan = mixlab.plan(study)
        assert sorted(node.step.kind for node in plan.pending) == sorted(
            ["clean", "tokenize", "pack", "train", "bpb", "bpb", "score"]
        )
        assert plan.runs[0].id == baseline.id
        assert plan.complete(plan.runs[0])
        ids.add(plan.runs[1].id)
        write_code(tmp_path, files)
    assert len(ids) == 4

    write_code(tmp_path, {"unused.py": "A = 2"})
    assert mixlab.plan(study).pending == []
    write_code(tmp_path, {"metrics.py": metric.replace("3", "9")})
    last = mixlab.plan(study)
    assert {label.split()[0] for label in do_steps(last)} == {"score"}
    scores = [p.artifacts[p.runs[0].evals["quiz/*"].key].scores["long"] for p in (first, last)]
    assert scores == [0.5, 0]


def with_blocks(folder, code=BLOCKS, **changes):
    write_code(folder, {"ideas.py": code})
    return write_study(folder, plugins="ideas.py", model=MODEL, **changes)


def test_studies_in_one_process_keep_their_own_kinds_and_the_version_that_they_loaded(tmp_path):
    whole = mixlab.load(with_blocks(tmp_path / "a", BLOCKS.replace("% self.size", "% 64")))
    short = mixlab.load(with_blocks(tmp_path / "a"))
    (tmp_path / "a" / "ideas.py").unlink()
    with pytest.raises(InputError, match="unknown kind 'blocks'"):
        mixlab.load(write_study(tmp_path / "b", model=MODEL))
    plans = [mixlab.plan(each) for each in (whole, short, write_study(tmp_path / "b"))]
    for plan in plans:
        do_steps(plan)
    one_block, blocks, full = map(scores_of, plans)
    assert full == one_block != blocks


def test_a_phase_inherits_and_names_kinds_of_a_file(tmp_path):
    more = {"mixture": {"shares": {"text": 1}, "tokens": 256}}
    phases = {"same": more, "wider": more | {"model": {"attention": {"size": 8}}}}
    plan = mixlab.plan(with_blocks(tmp_path, phases=phases))
    assert [each.step.model.attention.size for each in plan.runs[0].phases.values()] == [2, 2, 8]


def test_a_process_with_another_home_runs_a_step_from_the_store_alone(tmp_path, monkeypatch):
    """The step names no code. It reads a tokenizer whose class and data file it must fetch."""
    monkeypatch.setenv("MIXLAB_ARTIFACTS", str(tmp_path / "store"))
    write_code(tmp_path, {"lab/ideas.py": TOKENIZER, "name.txt": "mine"})
    plugin = {"path": "lab/ideas.py", "files": "name.txt"}
    plan = recorded(write_study(tmp_path, plugins=[plugin], tokenizer="mine"))
    node = next(node for node in plan.nodes if node.step.kind == "tokenize")
    inputs, store = input_artifacts(node, plan.artifacts), ArtifactStore()
    attempt = Attempt(node.step, "k", inputs, store, Compute(), Resources(), code=plan.study.code)
    (tmp_path / "lab" / "ideas.py").unlink()
    (tmp_path / "name.txt").unlink()
    monkeypatch.setenv("MIXLAB_HOME", str(tmp_path / "other"))
    program = "import pickle, sys; tokenizer, run = pickle.load(sys.stdin.buffer); run(print)"
    sent = pickle.dumps((plan.runs[0].arm.settings.tokenizer, attempt))
    subprocess.run([sys.executable, "-P", "-c", program], input=sent, check=True)
    assert attempt.output().files == plan.artifacts[node.key].files


def test_every_way_of_importing_a_neighbour_is_followed(tmp_path):
    main = """
import json
import lab.sizes
import lab.sizes as sizes
from spare import word
from . import near


def keep(record):
    from lab import late

    return json.loads("true") and lab.sizes is sizes and late.A + near.B + word.C == 6
"""
    files = {"lab/__init__.py": "", "lab/sizes.py": "", "lab/late.py": "from .deep import A"}
    files |= {"lab/deep.py": "A = 1", "filters/near.py": "B = 2", "spare/word.py": "C = 3"}
    write_code(tmp_path, files | {"filters/my-ideas.py": main, "json/x.txt": "", "other.py": ""})
    source = {
        "path": "text.jsonl",
        "clean": {"kind": "python", "function": "filters/my-ideas.py:keep"},
    }
    study = mixlab.load(write_study(tmp_path, sources={"text": source, "code": "code.jsonl"}))
    (code,) = study.code.snapshots
    assert code.files.keys() == {*files, "filters/my-ideas.py"}
    assert study.arms[0].settings.sources["text"].clean[0].call({}) is True
    assert not {"lab", "near", "spare"} & sys.modules.keys()


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("x = 1\ndef f(:\n", "ideas.py, line 2: SyntaxError"),
        ("x = 1\nreturn\n", "ideas.py, line 2: SyntaxError"),
        (
            "import rules\n",
            "rules.py, line 2: ZeroDivisionError: division by zero. The line is `1/0`",
        ),
        ("import absent_library\n", "ideas.py, line 1: ModuleNotFoundError"),
        ("import sys\nsys.exit(3)\n", "ideas.py, line 2: SystemExit: 3"),
        ("open('text.jsonl')", "text.jsonl, which is in no key"),
        (
            BLOCKS.replace("blocks", "gist"),
            "Two layouts are called 'gist'. Give Blocks in ideas.py",
        ),
        (BLOCKS.replace("def arrange", "def other"), "the class Blocks lacks `arrange`"),
        (BLOCKS.replace("% self.size", "% self.sise"), "ideas.py, line 12, in arrange: Attribute"),
    ],
)
def test_a_mistake_in_the_file_is_named_with_its_line(tmp_path, code, words):
    write_code(tmp_path, {"rules.py": "\n1/0"})
    assert words in command("plan", with_blocks(tmp_path, code), status=2)[1]


@pytest.mark.parametrize(
    ("start", "encoding", "is_valid"),
    [
        ("", "utf-8-sig", True),
        ("# coding: cp1252\n", "cp1252", True),
        ("\n\n", "cp1252", False),
        ("", "utf-16", False),
    ],
)
def test_a_file_from_windows_is_read_as_python_reads_it(tmp_path, start, encoding, is_valid):
    (path := tmp_path / "ideas.py").write_text(f"{start}WORD = 'café'\n", encoding, newline="\r\n")
    if is_valid:
        assert import_code(CodeScope.of_files([path]).plugins[0]).module.WORD == "café"
    else:
        with pytest.raises(InputError, match=r"ideas.py is not in UTF-8"):
            CodeScope.of_files([path])


def test_an_error_during_training_is_recorded_with_its_line(tmp_path):
    code = """
from typing import Literal
from mixlab.plugins import Objective

class Broken(Objective):
    kind: Literal["broken"] = "broken"

    def loss(self, hidden, head, targets):
        return hidden.view(7, 7)
"""
    write_code(tmp_path, {"ideas.py": code})
    study = write_study(tmp_path, plugins="ideas.py", train={"batch": 4, "objective": "broken"})
    words = "ideas.py, line 9, in loss: RuntimeError: shape"
    assert words in command("train", study, status=2)[1]
    assert words in as_json("results", "small")["runs"][0]["error"]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"plugins": ["absent.py"]}, r"line \d+: plugins\[0\]: there is no file"),
        ({"plugins": ["text.jsonl"]}, "not named like a module"),
        ({"plugins": ["ideas.py", "./ideas.py"]}, "listed twice"),
        ({"plugins": [{"path": "ideas.py", "files": "*.bin"}]}, "no local file is there"),
        ({"scales": {"big": {"plugins": ["ideas.py"]}}}, "every scale has the same `plugins`"),
    ],
)
def test_a_wrong_list_of_plugins_is_refused(tmp_path, changes, words):
    write_code(tmp_path, {"ideas.py": BLOCKS})
    with pytest.raises(InputError, match=words):
        mixlab.load(write_study(tmp_path, **changes))


def test_torch_compiles_the_code_without_a_graph_break(tmp_path):
    main = "import rules\ndef f(x):\n    return rules.twice(x) + len(x.shape)\n"
    write_code(
        tmp_path, {"my-ideas.py": main, "rules.py": "def twice(x):\n    return max(1, 2) * x"}
    )
    function = import_code(CodeScope.of_files([tmp_path / "my-ideas.py"]).plugins[0]).module.f
    assert torch.compile(function, fullgraph=True, backend="eager")(torch.ones(1)) == 3


def test_a_study_continues_from_a_run_whose_file_is_gone(tmp_path):
    (run,) = recorded(with_blocks(tmp_path)).runs
    (tmp_path / "ideas.py").unlink()
    later = recorded(write_study(tmp_path, name="later", model={"from": run.id}))
    assert mixlab.load_model(later.runs[0].id)[0].architecture.attention.kind == "blocks"


def test_a_command_takes_kinds_from_a_file(tmp_path):
    code = """
from mixlab.plugins import Decoding

class Always(Decoding):
    kind: str = "always"

    def choose(self, logits, seqs):
        return [ord("z")] * len(seqs)
"""
    write_code(tmp_path, {"ideas.py": code})
    export_model(lively_model(vocab_size=257), Bytes().load(tmp_path), tmp_path / "model")
    options = ["--plugin", "ideas.py", "--decoding", "always", "--max-tokens", 3]
    assert as_json("generate", "model", *options, cwd=tmp_path)["text"] == "zzz"


def test_a_library_that_is_edited_in_place_is_in_the_key(tmp_path, monkeypatch):
    write_code(tmp_path, {"site/my_lab_library.py": "A = 1"})
    monkeypatch.syspath_prepend(tmp_path / "site")
    code = f"{BLOCKS}\ndef later():\n    from my_lab_library import A\n"
    layout = mixlab.load(with_blocks(tmp_path / "study", code)).arms[0].settings.model.attention
    assert layout.plugin_identity()[1] != layout.own_code.digest
    layout = mixlab.load(with_blocks(tmp_path / "study")).arms[0].settings.model.attention
    assert layout.plugin_identity() == ("ideas.py:Blocks", layout.own_code.digest)


def test_stored_code_goes_with_the_last_study_that_needs_it(tmp_path, home, monkeypatch):
    def held(folder):
        return {path.name for path in folder.rglob("*") if len(path.name) in (32, 64)}

    write_code(tmp_path, {"ideas.py": KEEP, "rules.py": "LEAST = 5", "word.txt": "law"})
    first = recorded(filtered(tmp_path, name="first")).study.code.store_keys
    write_code(tmp_path, {"rules.py": "LEAST = 4"})
    second = recorded(filtered(tmp_path, name="second")).study.code.store_keys
    (run,) = (layout := recorded(with_blocks(tmp_path, name="layout"))).runs
    (later,) = recorded(write_study(tmp_path, name="later", model={"from": run.id})).runs
    blocks, store = layout.study.code.store_keys, home / "artifacts" / "code"
    planned = mixlab.load(with_blocks(tmp_path, BLOCKS + "# edited")).code.store_keys
    assert as_json("gc", "--delete")["garbage"] == []
    assert held(store) == first | second | blocks

    command("delete", "first", "--yes")
    assert held(store) == second | blocks
    command("gc", "--drop", "second", "--drop", "layout", "--delete")
    assert held(store) == blocks
    (home / "code" / "trusted").rename(tmp_path / "trusted")
    assert held(home / "code") == blocks | planned
    monkeypatch.setattr(contents, "IN_USE_SECONDS", -1)
    command("gc", "--delete")
    assert held(home / "code") == blocks
    assert mixlab.load_model(later.id, trust_code=True)[0].architecture.attention.kind == "blocks"
