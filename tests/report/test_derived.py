"""A study that is written to another folder still finds its files."""

from mixlab.report.derived.study_file import move_paths, study_text
from mixlab.study.parsing import parse_yaml


def study(at):
    """Every name here is also that of a file, but only some settings name files."""
    python = {"kind": "python", "function": f"{at}i.py:keep", "files": [f"{at}a"]}
    return {
        "name": "a",
        "plugins": [f"{at}i.py", {"path": f"{at}i.py", "files": f"{at}a"}],
        "sources": {
            "a": f"{at}*.py",
            "b": {"path": f"{at}shard", "field": "a", "clean": [python | {"args": {"files": "a"}}]},
            "c": "builtin:prose",
        },
        "tokenizer": {"kind": "pretrained", "name": "org/model"},
        "model": {"from": f"{at}a"},
        "evals": [
            *("bpb", f"{at}a", {"name": "a", "task": {"kind": "needle", "text": "a"}}),
            {"task": {"path": f"{at}a", "train": "a", "test": f"{at}i.py"}},
        ],
        "vary": {"sources.a": [f"{at}a", {"path": f"{at}a"}], "sources.b.field": ["a"]},
        "random": {"vary": {"sources.b.path": {"choices": [f"{at}a"]}}},
        "arms": [{"name": "a", "set": {"sources.a.path": f"{at}a", "mixture.hold": "a"}}],
        "scales": {"tune": {"sources.a": f"{at}a", "vary": {"model.from": [f"{at}a"]}}},
    }


def test_only_the_paths_of_files_move(tmp_path):
    for name in ("a", "i.py", "bpb", "shard.idx"):
        (tmp_path / name).touch()
    assert move_paths(study(""), tmp_path, tmp_path / "best") == study("../")
    assert move_paths(study(""), tmp_path, None) == study(f"{tmp_path}/")
    assert move_paths(study(""), tmp_path, tmp_path) == study("")


def test_values_survive_being_written():
    for data in (study(""), {"name": "1e3", "lr": 1e-5}, {"name": "no", "é": None}):
        assert parse_yaml(study_text(data), "").data == data
