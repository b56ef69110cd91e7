"""Every file that a researcher's code reads is in its key, or the read is refused."""

import os
import shutil
import sys
import threading
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import mixlab
from mixlab.data.cleaning import CLEANERS
from mixlab.data.reading.records import Document
from mixlab.errors import InputError
from mixlab.usercode.scope import CodeScope
from tests.examples import do_steps, write_study
from tests.usercode.ideas import write_code

IMPORTS = "import glob, os, shutil, sys, tempfile\nfrom pathlib import Path\nimport numpy as np\n"
READERS = [
    "int(open(NAME).read())",
    "int(Path(NAME).read_text())",
    "int(np.loadtxt(NAME))",
    "int(__import__('pandas').read_csv(NAME, header=None).iloc[0, 0])",
    "int(os.read(os.open(NAME, os.O_RDONLY), 9))",
]


@pytest.fixture(autouse=True)
def lab(tmp_path, monkeypatch):
    write_code(tmp_path / "lab", {"data/n.txt": "7\n", "data/m.txt": "8"})
    monkeypatch.chdir(tmp_path / "lab")
    return tmp_path / "lab"


def function(expression, files=(), before="", name="ideas.py", **settings):
    """Return a call of a `python` kind whose function returns the expression."""
    code = f"{IMPORTS}{before}\ndef f(record, NAME=None):\n    return {expression}\n"
    write_code(Path(), {name: code})
    with CodeScope.of_files([]).active():
        given = {"kind": "python", "function": f"{name}:f", "files": files, "args": settings}
        method = CLEANERS.parse(given)
    return lambda: method.call({})


@pytest.mark.parametrize("reader", READERS)
def test_a_declared_file_is_read_from_the_snapshot_and_another_is_refused(lab, reader):
    call = function(reader, ["data/n.txt"], name="code/ideas.py", NAME="data/n.txt")
    (lab / "data/n.txt").write_text("0")
    assert (call(), Path.cwd()) == (7, lab)
    refusal = r"ideas.py, line 6, in f: it reads .*/lab/data/m.txt, which is in no key.*`files`"
    with pytest.raises(InputError, match=refusal):
        function(reader, ["data/n.txt"], NAME=str(lab / "data/m.txt"))()
    with pytest.raises(InputError, match="`files`"), CodeScope().active():
        function(reader, NAME="data/m.txt")()
    assert Path.cwd() == lab


def test_a_declared_file_is_read_by_its_absolute_path_only_while_it_is_unchanged(tmp_path):
    write_code(tmp_path, {"shared/k.txt": "3"})
    path = tmp_path / "shared/k.txt"
    listed = function("os.listdir(NAME)", [str(path.parent)], NAME=str(path.parent))
    call = function(READERS[1], [str(path)], NAME=str(path))
    assert (call(), listed()) == (3, ["k.txt"])
    path.write_text("44")
    for each in (call, listed):
        with pytest.raises(InputError, match="in no key"):
            each()


def test_a_native_reader_finds_only_declared_files(lab):
    pq.write_table(pa.table({"n": [5]}), "t.parquet")
    read, native = "pq.read_table(NAME)['n'][0].as_py()", "import pyarrow.parquet as pq"
    assert function(read, ["t.parquet"], native, NAME="t.parquet")() == 5
    with pytest.raises(InputError, match="List every data file"), CodeScope().active():
        function(read, [], native, NAME="t.parquet")()
    path = str(lab / "t.parquet")
    with pytest.raises(ValueError, match=r"ideas.py:f: it names .*t.parquet, which is in no key"):
        function(read, [], native, NAME=path)
    with pytest.raises(ValueError, match=r"ideas.py, line 6: it names .*t.parquet"):
        function(read.replace("NAME", repr(path)), [], native)
    assert function(read.replace("NAME", repr(path)), [path], native)() == 5


@pytest.mark.parametrize(
    ("listing", "files"),
    [
        ("glob.glob('data/*.txt')", ["data/n.txt"]),
        ("[*Path('data').glob('*.txt')]", []),
        ("[*Path(__file__).parent.rglob('*.txt')]", ["data/m.txt"]),
        ("[name for *_, names in os.walk('data') for name in names]", []),
    ],
)
def test_a_listing_that_would_miss_a_file_is_refused(listing, files):
    assert len(function(listing, ["data"])()) == 2
    with pytest.raises(InputError, match="in no key"):
        function(listing, files)()


def test_the_code_cannot_hide_a_refusal_by_catching_it(lab):
    code = "def read(name):\n try:\n  return open(name).read()\n except Exception:\n  return ''"
    assert function("read('absent.txt')", [], code)() == ""
    for name in ("data/n.txt", lab / "data/n.txt"):
        with pytest.raises(InputError, match="in no key"):
            function("read(NAME)", [], code, NAME=str(name))()


def test_a_module_from_a_folder_that_the_code_adds_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    write_code(tmp_path, {"tools/far_rules.py": "A = 1"})
    with pytest.raises(ValueError, match=r"it imports .*far_rules.py, which is in no key"):
        function("1", [], f"sys.path.append('{tmp_path}/tools')\nimport far_rules")
    write_code(tmp_path, {"site/near_rules/__init__.py": "", "site/near_rules/b.py": "B = 2"})
    monkeypatch.syspath_prepend(tmp_path / "site")
    assert function("B", [], "from near_rules.b import B")() == 2


def test_libraries_the_system_and_what_the_code_wrote_are_not_refused(tmp_path, monkeypatch):
    write_code(tmp_path, {"hub/config.json": "6"})
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
    assert function(READERS[0], NAME=str(tmp_path / "hub/config.json"))() == 6
    system = "all(open(each).read() for each in (np.__file__, os.__file__, '/etc/passwd'))"
    assert function(system, [], "import importlib.metadata as m\nm.version('numpy')")()
    for name in ("own.txt", str(tmp_path / "own.txt")):
        assert function(f"Path(NAME).write_text('9') and {READERS[2]}", NAME=name)() == 9
    assert not Path("own.txt").exists()
    with pytest.raises(InputError, match=r"writes to n.txt, which is in its key"):
        function("open('data/n.txt', 'a')", ["data"])()


def test_two_snapshots_on_two_threads_each_read_their_own_file(lab):
    calls, found = {}, {1: set(), 2: set()}
    for number in found:
        (lab / "data/n.txt").write_text(str(number))
        calls[number] = function(READERS[1], ["data/n.txt"], NAME="data/n.txt")
    threads = [
        threading.Thread(target=lambda n=n: found[n].update(calls[n]() for _ in range(200)))
        for n in found
    ]
    for act in ("start", "join"):
        for thread in threads:
            getattr(thread, act)()
    assert (found, Path.cwd()) == ({1: {1}, 2: {2}}, lab)


CLEANER = """
import pyarrow.csv
from mixlab.plugins import ListCleaner

class Listed(ListCleaner):
    kind: str = "listed"
    least: str = "data/n.txt"

    def prepare(self, files, folder):
        (folder / "word").write_text(files[0].path.read_text())
        return []

    def judge(self, folder):
        word = (folder / "word").read_text()

        def verdict(document, language):
            least = int(pyarrow.csv.read_csv(self.least).column_names[0])
            return ("few", "") if document.text.count(word) < least else None

        return verdict
"""


def test_a_class_reads_its_declared_files_and_those_that_mixlab_gives_it(lab):
    write_code(lab, {"ideas.py": CLEANER, "word.txt": "law"})

    def study(**settings):
        text = {"path": "text.jsonl", "clean": {"kind": "listed", "files": "word.txt", **settings}}
        plugins = [{"path": "ideas.py", "files": "data/n.txt"}]
        return write_study(lab, plugins=plugins, sources={"text": text, "code": "code.jsonl"})

    do_steps(plan := mixlab.plan(study()))
    cleaned = plan.artifacts[plan.runs[0].last.chains["text"].cleaned.key]
    assert cleaned.facts["skipped"]["few"] > 0 < cleaned.facts["documents"]
    (cleaner,) = plan.runs[0].arm.settings.sources["text"].clean
    write_code(lab, {"prepared/word": "a"})
    judge = cleaner.judge(lab / "prepared")
    assert [judge(Document("", "a" * n), None) for n in (6, 7)] == [("few", ""), None]
    with pytest.raises(InputError, match=r"'listed': it names .*m.txt"):
        mixlab.load(study(least=str(lab / "data/m.txt")))


def test_the_key_does_not_depend_on_where_the_study_is_or_how_paths_are_written(tmp_path):
    files = {"one/paper/ideas.py": "def keep(record):\n    return True", "one/shared/a.txt": "a"}
    write_code(tmp_path, files | {"fixed/b.txt": "b"})

    def run_id(folder, path="ideas.py", shared="../shared/a.txt"):
        data = [shared, str(tmp_path / "fixed/b.txt")]
        clean = {"kind": "python", "function": f"{path}:keep", "files": data}
        sources = {"text": {"path": "text.jsonl", "clean": clean}, "code": "code.jsonl"}
        return mixlab.plan(write_study(folder, sources=sources)).runs[0].id

    first = run_id(tmp_path / "one/paper")
    shutil.move(tmp_path / "one", moved := tmp_path / "lab/two")
    (moved / "paper").rename(folder := moved / "thesis")
    assert run_id(folder) == run_id(folder, "./ideas.py", "../shared") == first
    assert run_id(folder, folder / "ideas.py") == first
    (moved / "shared/a.txt").write_text("b")
    assert run_id(folder) != first


def test_a_relative_home_is_found_from_within_the_code(lab, monkeypatch):
    monkeypatch.setenv("MIXLAB_HOME", "home")
    assert function("home()", [], "from mixlab.environment import home")() == lab / "home"
    assert os.environ["MIXLAB_HOME"] == str(lab / "home")
