"""Nothing of a task is dropped, in whatever format it is saved."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import feather

from mixlab import InputError
from mixlab.data.sources.locations import find_files
from mixlab.evals import answer_match
from mixlab.evals.answer_match import is_correct
from mixlab.evals.tasks.file import TaskFile
from tests.examples import read_tasks

ASKED = {"question": "What colour is it?", "choices": ["red", "it's green"], "answer": "B"}
MBPP = {"text": "Double it.", "code": "f = lambda x: 2 * x", "test_imports": []}
MBPP |= {"test_list": ["assert f(1) == 2", "assert f('a') == \"aa\""]}
LISTS = [
    ASKED,
    MBPP,
    {"question": "2 + 5?", "choices": [6, 7, 8], "answer": "B"},
    {"question": "Where?", "answer": ["Rome", "in Rome"]},
    {"question": "How many?", "answers": [3, 4]},
    {"question": "q", "choices": {"text": ["x", "y"], "label": ["1", "2"]}, "answerKey": "2"},
]


def save(path, *records):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist([*records]), path)
    elif path.suffix == ".arrow":
        feather.write_feather(pa.Table.from_pylist([*records]), path)
    elif path.name == "numpy.csv":  # as `datasets` writes one
        pa.Table.from_pylist([*records]).to_pandas().to_csv(path, index=False)
    elif path.suffix == ".csv":
        pd.DataFrame(records).to_csv(path)
    else:
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def was_misread(path):
    return TaskFile(path=str(path)).load_and_compare(find_files(str(path), Path.cwd()))[1]


@pytest.mark.parametrize("name", ["t.parquet", "t.arrow", "t.csv", "numpy.csv"])
def test_a_list_means_the_same_in_every_format(tmp_path, name):
    for record in LISTS:
        plain = save(tmp_path / "t.jsonl", record)
        assert read_tasks(save(tmp_path / name, record)) == read_tasks(plain)
        assert not was_misread(plain)
    assert was_misread(save(tmp_path / "t.csv", MBPP))


def test_an_answer_that_only_looks_like_a_list_stays_text(tmp_path):
    for name, answer in (("t.csv", "[1, 2]"), ("t.jsonl", "['a', 'b']")):
        task = read_tasks(save(tmp_path / name, {"prompt": "Sort: ", "answer": answer}))[""]
        assert task.items[0].answers == (answer,)
    mixed = ({"prompt": "q", "answer": answer} for answer in ("a", ["a", "b"]))
    with pytest.raises(InputError, match=r"item 2.*looks like a list"):
        read_tasks(save(tmp_path / "t.csv", *mixed))


@pytest.mark.parametrize("field", ["article", "Premise", "story", "text"])
def test_a_passage_goes_before_its_question(tmp_path, field):
    path = save(tmp_path / "t.jsonl", ASKED | {field: "Mia flies a green kite."})
    assert read_tasks(path)[""].items[0].context == "Mia flies a green kite.\n"
    assert was_misread(path)
    assert read_tasks(path, ignore=field)[""].items[0].context == ""


@pytest.mark.parametrize(
    "more",
    [
        {"scene": "Mia flies a green kite"},
        {"snippet": "print(x)"},
        {"facts": ["Kites fly.", "It is green."]},
        {"source": "Mia lässt einen Drachen steigen."},
        {"text": "What colour is it? It is green."},
    ],
)
def test_other_running_text_is_refused_until_it_is_used_or_ignored(tmp_path, more):
    path, (field,) = save(tmp_path / "t.jsonl", ASKED | more), more
    with pytest.raises(InputError, match=rf"`{field}`.*context: \[{field}\].*ignore: \[{field}\]"):
        read_tasks(path)
    used = read_tasks(path, format={"kind": "multiple_choice", "context": [field]})
    assert used[""].items[0].context == "\n".join(np.atleast_1d(more[field])) + "\n"
    assert read_tasks(path, ignore=[field]) == read_tasks(save(tmp_path / "u.jsonl", ASKED))
    with pytest.raises(InputError, match="no field 'absent'"):
        read_tasks(path, ignore=[field, "absent"])


def test_metadata_is_passed_over(tmp_path):
    about = {"subject": "high school art and design", "explanation": "Grass is green, too."}
    about |= {"source": "The Big Book of Kites", "article": "high123.txt", "hue": "dark green"}
    path = save(tmp_path / "t.jsonl", ASKED | about | {"stem": "what colour is it?"})
    assert read_tasks(path) == read_tasks(save(tmp_path / "u.jsonl", ASKED))
    assert not was_misread(path)


def test_every_file_of_a_suite_is_a_subtask_or_is_refused(tmp_path):
    for name in ("a.jsonl", "README.md"):
        save(tmp_path / "suite" / name, ASKED)
    assert not was_misread(tmp_path / "suite")
    save(tmp_path / "suite" / "b.parquet", ASKED)
    assert [*read_tasks(tmp_path / "suite")] == ["a", "b"]
    assert was_misread(tmp_path / "suite")
    with tarfile.open(tmp_path / "suite.tar.gz", "w:gz") as tar:
        tar.add(tmp_path / "suite", ".")
    assert read_tasks(tmp_path / "suite.tar.gz") == read_tasks(tmp_path / "suite")
    (tmp_path / "suite" / "c.xlsx").write_bytes(b"PK\3\4\0\0")
    with pytest.raises(InputError, match=r"c\.xlsx is in no format"):
        read_tasks(tmp_path / "suite")


def test_a_data_set_gives_all_the_shards_of_its_test_split(tmp_path):
    for name in ("test-00000-of-00002", "test-00001-of-00002", "train-00000-of-00001"):
        for folder in ("hub/data", "many/art", "many/law"):
            save(tmp_path / folder / f"{name}.parquet", ASKED | {"question": name})
    (task,) = read_tasks(tmp_path / "hub").values()
    assert [(item.id, "test" in item.question) for item in task.items] == [("1", True), ("2", True)]
    assert read_tasks(tmp_path / "many") == {"art": task, "law": task}

    shard = "data-00000-of-00001.arrow"
    save(tmp_path / "saved" / "dataset_dict.json", {"splits": ["train", "test"]})
    for split in ("train", "test"):
        save(tmp_path / "saved" / split / "state.json", {"_data_files": [{"filename": shard}]})
        for name in (shard, "cache-0123456789abcdef.arrow"):
            save(tmp_path / "saved" / split / name, ASKED | {"question": split})
    (item,) = read_tasks(tmp_path / "saved")[""].items
    assert "test" in item.question

    table = pa.Table.from_pylist([ASKED | {"subject": name} for name in ("art", "law")])
    for _ in range(2):
        pq.write_to_dataset(table, tmp_path / "parts", ["subject"])
    sizes = {name: len(task.items) for name, task in read_tasks(tmp_path / "parts").items()}
    assert sizes == {"subject_art": 2, "subject_law": 2}


@pytest.mark.parametrize(
    ("own", "target", "written", "right"),
    [
        ({}, "Paris", "Paris. It lies", True),
        ({}, "Paris", "Paris, France", False),
        ({}, "She has left.", "She has left. Then", True),
        ({}, "She has left.", "She has left", False),
        ({}, "3.5", "3.5.", True),
        ({}, "3.5", "3.55", False),
        ({"stop_string": "\n"}, "Paris", "Paris.", False),
        ({"output_regex": r"\d+"}, "7", "It is\n7", True),
    ],
)
def test_bigbench_finds_an_answer_as_its_reference_does(tmp_path, own, target, written, right):
    whole = {"metrics": ["exact_str_match"], "examples": [{"input": "q", "target": target}]}
    task = read_tasks(path := save(tmp_path / "task.json", whole | own))[""]
    assert not any(stop in written for stop in task.stop)
    assert is_correct(task, task.items[0], written) is right
    assert was_misread(path)


@pytest.mark.parametrize(
    ("name", "start", "message"),
    [
        ("t.jsonl", "# colours, by hand\n", "line 1: '# colours, by hand' is a comment.* line 2"),
        ("t.jsonl", "\r\n// one\r\n// two\r\n", "line 2: '// one' is a comment.* line 4"),
        ("t.txt", "```json\n", "line 1: '```json' is a Markdown fence.* line 2"),
        ("t.json", "Here they are:\n\n```\n[\n", "line 1: 'Here they are:' is text.* line 4"),
    ],
)
def test_text_above_json_is_named_by_its_line(tmp_path, name, start, message):
    (path := tmp_path / name).write_bytes(f"{start}{json.dumps(ASKED)}\n".encode())
    with pytest.raises(InputError, match=message):
        read_tasks(path)


def test_a_pattern_that_backtracks_without_end_is_stopped(tmp_path, monkeypatch):
    monkeypatch.setattr(answer_match, "MATCH_SECONDS", 0.05)
    whole = {"output_regex": "(a|aa)+$", "examples": [{"input": "q", "target": "a"}]}
    (task,) = read_tasks(save(tmp_path / "task.json", whole)).values()
    with pytest.raises(InputError, match="`output_regex` took over"):
        is_correct(task, task.items[0], "a" * 200 + "!")
