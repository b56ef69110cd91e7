import re
from pathlib import Path

from tests.commands import as_json
from tests.examples import write_study


def test_the_manuals_layout_trains_from_an_outside_package(tmp_path, monkeypatch):
    page = (Path(__file__).parent.parent / "docs" / "architecture.md").read_text()
    (tmp_path / "my_package.py").write_text(re.search(r"```python\n(.*?)```", page, re.S)[1])
    installed = tmp_path / "my_package-1.dist-info"
    installed.mkdir()
    (installed / "METADATA").write_text("Name: my-package\nVersion: 1\n")
    (installed / "entry_points.txt").write_text("[mixlab.layouts]\nblocks = my_package:Blocks\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    layouts = ["full", {"kind": "blocks", "size": 64}, {"kind": "blocks", "size": 2}]
    runs = as_json("train", write_study(tmp_path, vary={"model.attention": layouts}))["runs"]
    full, one_block, pairs = (run["metrics"] for run in runs)
    assert full == one_block != pairs
