import os
import re
import sys
import tomllib
from importlib import import_module
from pathlib import Path

import pytest

import mixlab
from mixlab.cluster.resources import Resources
from mixlab.errors import MixlabError
from mixlab.model.layouts import LAYOUTS
from mixlab.steps.attempt import Attempt
from mixlab.storage.artifacts import ArtifactStore
from mixlab.train.compute import Compute
from tests.commands import as_json
from tests.examples import do_steps, write_study

PAGE = Path(__file__).parent.parent / "docs" / "architecture.md"


@pytest.fixture(autouse=True)
def the_manuals_package(tmp_path, monkeypatch):
    page = PAGE.read_text()
    (tmp_path / "my_package.py").write_text("".join(re.findall(r"```python\n(.*?)```", page, re.S)))
    groups = tomllib.loads(re.search(r"```toml\n(.*?)```", page, re.S)[1])["project"]
    installed = tmp_path / "my_package-1.dist-info"
    installed.mkdir()
    (installed / "METADATA").write_text("Name: my-package\nVersion: 1\n")
    (installed / "entry_points.txt").write_text(
        "".join(
            f"[{group}]\n{name} = {target}\n"
            for group, points in groups["entry-points"].items()
            for name, target in points.items()
        )
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)


def test_the_manuals_layout_trains_from_an_outside_package(tmp_path):
    layouts = ["full", {"kind": "blocks", "size": 64}, {"kind": "blocks", "size": 2}]
    study = write_study(tmp_path, vary={"model.attention": layouts})
    runs = as_json("train", study, fresh=True)["runs"]
    full, one_block, pairs = (run["metrics"] for run in runs)
    assert full == one_block != pairs


def test_the_manuals_cache_policy_evicts_from_an_outside_package(tmp_path):
    recall = {
        "name": "recall",
        "task": {"kind": "recall", "pairs": 4, "lengths": [40], "samples": 3},
    }
    caches = [None, {"kind": "small_keys", "entries": 64}, {"kind": "small_keys", "entries": 8}]
    study = write_study(tmp_path, evals=[recall], vary={"evals.recall.cache": caches})
    runs = as_json("train", study, fresh=True)["runs"]
    whole, roomy, tight = (run["metrics"] for run in runs)
    assert whole["recall/likelihood"] == pytest.approx(roomy["recall/likelihood"], abs=1e-5)
    assert whole["recall/likelihood"] != tight["recall/likelihood"]
    assert tight["recall/cache_bytes"] < roomy["recall/cache_bytes"] / 3


def test_a_plug_ins_code_and_all_its_values_are_in_the_key_and_in_lineage(tmp_path, monkeypatch):
    (tmp_path / "limits.py").write_text("LEAST = 1")
    code = (tmp_path / "my_package.py").read_text() + "\ndef later():\n    import limits\n"
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def planned(text):
        (tmp_path / "my_package.py").write_text(text)
        sys.modules.pop("my_package", None)
        monkeypatch.setitem(LAYOUTS.members, "blocks", import_module("my_package").Blocks)
        model = {"layers": 1, "width": 32, "heads": 2, "context": 64, "attention": "blocks"}
        return mixlab.plan(write_study(tmp_path, model=model))

    monkeypatch.setitem(LAYOUTS.__dict__, "members", dict(LAYOUTS.builtin))
    first = planned(code)
    do_steps(first)
    (digest,) = first.artifacts[first.runs[0].train.key].origin["plugins"].values()
    assert (planned(code).pending, len(digest)) == ([], 16)
    edits = [code.replace("int = 64", "int = 32"), code.replace("% self.size", "// self.size")]
    ids = {plan.runs[0].id for plan in (first, *map(planned, edits))}
    (tmp_path / "limits.py").write_text("LEAST = 2")
    last = planned(code)
    assert len({*ids, last.runs[0].id}) == 4

    node = last.runs[0].train
    attempt = Attempt(node.step, node.key, {}, ArtifactStore(), Compute(), Resources())
    monkeypatch.setattr(type(node.step.model.attention), "code_digest", digest)
    with pytest.raises(MixlabError, match="other code for my_package:Blocks"):
        attempt(print)
    del sys.modules["my_package"]
