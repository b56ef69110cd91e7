import gzip
import hashlib
import json
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler

import pytest

from mixlab import InputError, MixlabError
from mixlab.data.sources import task_catalogue
from tests.examples import SHARED_TASKS, read_tasks
from tests.stand_in import StandInServer

CHOICE = {"query": "2+2=", "choices": ["3", "4"], "gold": 1}
BIG = {"name": "t", "metrics": ["multiple_choice_grade"], "append_choices_to_input": False}
shared = pytest.mark.skipif(not SHARED_TASKS.is_dir(), reason="needs the public task files")


def saved(path, *records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(r if isinstance(r, str) else json.dumps(r) + "\n" for r in records))
    return path


@pytest.mark.parametrize(
    ("text", "judge", "prompt", "answers", "right"),
    [
        (CHOICE, "choice", "2+2=", (" 3", " 4"), 1),
        ({"query": "q", "choices": ["1", "0"], "gold": 1}, "choice", "q", (" 1", " 0"), 1),
        ("i,prompt,A,B,answer\n7,q,x,y,A\n", "choice", "q", (" x", " y"), 0),
        ("prompt,A,B,answer\nq,7,0,7\n", "choice", "q", (" 7", " 0"), 0),
        ("Question;A;B;C;Answer\nq;x;y;;b\n", "choice", "Question: q\nAnswer:", (" x", " y"), 1),
        ("input,choices,label\nq,\"['x', 'y']\",y\n", "choice", "q", (" x", " y"), 1),
        ({"goal": "q", "sol1": "x", "sol2": "y", "label": 0}, "choice", "q", (" x", " y"), 0),
        (
            {"query": "q", "choices": {"text": ["x", "y"], "label": ["1", "2"]}, "answerKey": "1"},
            *("choice", "q", (" x", " y"), 0),
        ),
        ({"sentence_good": "a", "sentence_bad": "b"}, "choice", "", ("a", "b"), 0),
        ({"context": "a b", "continuation": "c"}, "greedy", "a b", (" c",), 0),
        ({"text": "a b c"}, "greedy", "a b", (" c",), 0),
        ("prompt\tanswer\nq\t007\n", "text", "q", (" 007",), 0),
        ({"context": "c", "input": "q", "answers": ["x", 3]}, "text", "c\nq", (" x", " 3"), 0),
        ({"question": "q", "answer": "#### 1"}, "number", "Question: q\nAnswer:", (" #### 1",), 0),
        ({"examples": [{"input": "q", "target": "a"}]}, "text", "Q: q\nA:", (" a",), 0),
        (
            BIG | {"examples": [{"input": "q", "target_scores": {"x": 0.2, "y": 1}}]},
            *("choice", "\nQ: q\nA: ", ("x", "y"), 1),
        ),
    ],
)
def test_a_format_is_known_by_its_file(tmp_path, text, judge, prompt, answers, right):
    task = read_tasks(saved(tmp_path / "task.data", text))[""]
    (item,) = task.items
    assert (task.judge, item.context + item.question) == (judge, prompt)
    assert (item.answers, item.gold_index) == (answers, right)


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ([CHOICE, CHOICE | {"gold": 2}], r"item 2 \(line 2\): the answer 2 is not among 2"),
        ([CHOICE, CHOICE | {"gold": -1}], "item 2.*the answer -1"),
        ([CHOICE, {"query": "q", "choices": ["a", "b"]}], "item 2.*`gold` is missing"),
        ([CHOICE, CHOICE | {"choices": []}], "item 2.*two or more"),
        ([CHOICE, CHOICE | {"query": "\ud800"}], "item 2.*half of a character"),
        ([CHOICE, '{"query": \n'], "item 2.*not valid JSON"),
        ([{"context": "a", "continuation": ""}], "item 1.*`continuation` is"),
        ([{"colour": "red"}], "item 1: no task format has the fields"),
        ([BIG | {"examples": [{"input": "q", "target_scores": {"x": "1"}}]}], "item 1.*a number"),
        ([BIG | {"description": "only subtasks"}], "name its folder"),
        (["question,answer\nq,a,b\n"], r"item 1 \(line 2\): the row has 3"),
        (["a,b\n1,2\n"], "Add a header"),
        ([""], "has no items"),
    ],
)
def test_a_malformed_file_is_refused_with_file_item_and_cause(tmp_path, records, message):
    with pytest.raises(InputError, match=rf"bad\.jsonl.*{message}"):
        read_tasks(saved(tmp_path / "bad.jsonl", *records))


@pytest.mark.parametrize(
    ("rows", "form", "right"),
    [("q,1,0,1\n", "from_0", 1), ("q,B,A,A\n", "letter", 0), ("q,x,y,1\n" * 8, "from_1", 0)],
)
def test_answers_that_can_be_read_two_ways_are_refused(tmp_path, rows, form, right):
    path = saved(tmp_path / "own.csv", f"prompt,A,B,answer\n{rows}")
    with pytest.raises(InputError, match=f"disagree on .*answers_by: {form}"):
        read_tasks(path)
    task = read_tasks(path, format={"kind": "multiple_choice", "answers_by": form})[""]
    assert task.items[0].gold_index == right


def test_a_user_names_their_own_fields(tmp_path):
    path = saved(tmp_path / "own.csv", "frage,A,B,richtig\nq,x,y,2\nr,x,y,1\n")
    own = {"question": "frage", "answer": "richtig", "answers_by": "from_1"}
    task = read_tasks(path, format={"kind": "multiple_choice", "template": "{question}?"} | own)[""]
    assert [(item.question, item.gold_index) for item in task.items] == [("q?", 1), ("r?", 0)]


def test_bigbench_has_subtasks_and_its_own_prompts(tmp_path):
    examples = [{"input": "q", "target_scores": {"x": 1, "y": 0}, "target": "x"}]
    saved(tmp_path / "t" / "task.json", BIG | {"description": "parent"})
    saved(tmp_path / "t" / "results" / "scores.json", {"scores": []})
    saved(tmp_path / "t" / "a" / "task.json", {"task_prefix": "Hi", "examples": examples})
    written = {"preferred_score": "exact_str_match", "stop_string": ".", "output_regex": "x+"}
    saved(tmp_path / "t" / "b" / "task.json", BIG | written | {"examples": examples})
    tasks = read_tasks(tmp_path / "t")
    assert ([*tasks], tasks["a"].header) == (["a", "b"], "Hi")
    assert sorted(tasks["a"].items[0].question.split("\n")) == [
        "",
        "  choice: x",
        "  choice: y",
        "A: ",
        "Q: q",
    ]
    assert (tasks["b"].judge, tasks["b"].stop, tasks["b"].pattern) == ("text", (".",), "x+")


@shared
def test_every_public_task_file_loads():
    sizes = {"bbh": 500, "blimp": 12_000, "gauntlet": 30_788, "bigbench": 21_413}
    for name, size in (sizes | {"gsm8k": 1319, "humaneval": 164, "mbpp": 257}).items():
        assert sum(len(task.items) for task in read_tasks(SHARED_TASKS / name).values()) == size


@shared
def test_named_tasks_are_found_in_the_users_folder(monkeypatch):
    monkeypatch.setenv("MIXLAB_TASKS", str(SHARED_TASKS))
    for name, size in {"piqa": 1838, "humaneval": 164, "blimp/passive_1": 1000}.items():
        assert len(read_tasks(name)[""].items) == size


def test_a_named_task_is_downloaded_once_and_held_to_its_digest(tmp_path, monkeypatch):
    text = saved(tmp_path / "site" / "mine.jsonl", CHOICE).read_bytes()
    row = {"task": "mine", "path": "mine.jsonl", "digest": hashlib.sha256(text).hexdigest()}
    monkeypatch.setattr(task_catalogue, "_rows", lambda: [row])
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path / "site")
    with StandInServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(
            task_catalogue, "PUBLISHER", f"http://127.0.0.1:{server.server_port}/{{path}}"
        )
        (tmp_path / "site" / "mine.jsonl").unlink()
        with pytest.raises(MixlabError, match=r"status 404.*MIXLAB_TASKS") as gone:
            read_tasks("mine")
        assert type(gone.value) is MixlabError  # no outage, which a server would wait out
        saved(tmp_path / "site" / "mine.jsonl", CHOICE, CHOICE)
        with pytest.raises(MixlabError, match="no longer has the digest"):
            read_tasks("mine")
        (tmp_path / "site" / "mine.jsonl").write_bytes(gzip.compress(text))
        first = read_tasks("mine")
        server.shutdown()
    assert read_tasks("mine") == first
    monkeypatch.setenv("MIXLAB_TASKS", str(saved(tmp_path / "own" / "mine.jsonl", "{}").parent))
    with pytest.raises(InputError, match="is not the published file"):
        read_tasks("mine")
