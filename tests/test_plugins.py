import os
import re
import tomllib
from pathlib import Path

import pytest

from tests.commands import as_json
from tests.examples import write_study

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
