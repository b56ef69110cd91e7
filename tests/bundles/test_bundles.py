"""`mixlab bundle`, `mixlab reproduce`, and the provenance of an export."""

import gzip
import io
import json
import shutil
import tarfile
from pathlib import Path

import pytest

from mixlab.bundles import archive
from mixlab.bundles.bundling import _with_relative_code
from mixlab.bundles.scrubbing import scrub
from tests.commands import as_json, command
from tests.examples import recorded, write_jsonl, write_study

FILTER = """\
from pathlib import Path

from rules import LONGEST

Path({mark!r}).touch()


def keep(record):
    return len(record["text"]) < LONGEST
"""
SECRET = "a-very-private-value"


def small_study(folder, **changes):
    mixture = {"shares": {"code": 0.5, "text": "rest"}, "tokens": 512}
    return write_study(folder, **{"mixture": mixture, "evals": [{"max_bytes": 200}]} | changes)


def members(path):
    with tarfile.open(path) as packed:
        return {entry.name: packed.extractfile(entry).read() for entry in packed}


def repack(path, files, *entries):
    with tarfile.open(path, "w:gz") as packed:
        for name, data in files.items():
            (entry := tarfile.TarInfo(name)).size = len(data)
            packed.addfile(entry, io.BytesIO(data))
        for entry in entries:
            packed.addfile(entry)
    return path


def with_manifest(files, **changes):
    return files | {"bundle.json": json.dumps(json.loads(files["bundle.json"]) | changes).encode()}


@pytest.fixture
def reproduce(tmp_path):
    """Reproduces a bundle in another home, from a folder that has nothing."""
    (elsewhere := tmp_path / "elsewhere").mkdir()

    def call(bundle, *options, status=0):
        where = {"home": tmp_path / "other-home", "cwd": elsewhere, "status": status}
        return as_json("reproduce", bundle, "--standalone", *options, **where)

    return call


def statuses(report):
    return {each["name"]: each["status"] for each in report["inputs"]}


def test_a_bundle_reproduces_in_an_empty_home_and_reports_a_changed_source(tmp_path, reproduce):
    (lab := tmp_path / "lab").mkdir()
    (lab / "quiz.csv").write_text("question,answer\nWho wrote it?,Nobody\nWhere is it?,Here\n")
    (lab / "ids.txt").write_text("no-such-document\n")
    text = {"path": "text.jsonl", "clean": [{"kind": "opt_out", "files": ["ids.txt"]}]}
    evals = [{"max_bytes": 200}, {"task": "quiz.csv", "max_tokens": 2}]
    sources, vary = {"text": text, "code": "code.jsonl"}, {"train.lr": [0.01, 0.02]}
    recorded(small_study(lab, sources=sources, evals=evals, vary=vary))
    made = as_json("bundle", "small", cwd=tmp_path)
    path = tmp_path / "small.mixlab.tar.gz"
    assert made["path"] == str(path)
    assert (made["format"], made["code"], "torch" in made["versions"]) == (1, [], True)
    assert "exists" in command("bundle", "small", path, status=2)[1]
    content = b"".join(members(path).values())
    assert not [word for word in (b"people", b"= f(", b"Who wrote", b"Nobody") if word in content]

    report = reproduce(path)
    assert statuses(report) == dict.fromkeys(["text", "code", "quiz", "text/opt_out"], "same")
    assert (report["status"], report["notes"], report["versions"]) == ("agrees", [], {})
    assert {each["status"] for each in report["numbers"]} == {"identical"}
    assert {"bpb/text", "quiz/likelihood"} < {each["metric"] for each in report["numbers"]}
    assert report["verdicts"]

    # The data moves, and then one source moves again.
    lab.rename(moved := tmp_path / "moved")
    assert statuses(reproduce(path, status=2)) == {"text": "missing", "code": "missing"}
    (moved / "code.jsonl").rename(apart := tmp_path / "apart.jsonl")
    places = ("--data", moved, "--source", f"code={apart}")
    report = reproduce(path, *places, "--check")
    assert (report["status"], "cache" in report["notes"][0]) == ("checked", True)
    assert str(apart) in {each["address"] for each in report["inputs"]}
    assert "Did you mean 'code'" in reproduce(path, "--source", "cod=x", status=2)["error"]

    with apart.open("a") as file:
        file.write('{"text": "one more document"}\n')
    report = reproduce(path, *places, status=2)
    assert (statuses(report)["code"], statuses(report)["text"]) == ("changed", "same")
    assert (report["numbers"], "the source 'code' is changed" in report["error"]) == ([], True)
    report = reproduce(path, *places, "--allow-changed", "--tolerance", 0, status=1)
    assert "differs" in {each["status"] for each in report["numbers"]}
    assert statuses(report)["code"] == "changed"


def test_numbers_agree_within_the_tolerance(tmp_path):
    recorded(small_study(tmp_path))
    files = members(as_json("bundle", "small", tmp_path / "b.tgz")["path"])
    (run,) = json.loads(files["bundle.json"])["runs"]
    run["metrics"]["bpb/text"] *= 1.0005
    run["metrics"]["bpb/code"] *= 1.01
    run["metrics"]["bpb/other"] = 1
    path = repack(tmp_path / "c.tgz", with_manifest(files, runs=[run]))
    output, _ = command("reproduce", path, "--standalone", status=1)
    assert "0 are identical, 1 agree within 0.1%, 1 differ and 1 are missing" in output


def test_code_is_listed_and_runs_only_when_trusted(tmp_path, reproduce, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", SECRET)
    (ideas := tmp_path / "lab" / "ideas").mkdir(parents=True)
    (ideas / "filter.py").write_text(FILTER.format(mark=str(mark := tmp_path / "ran")))
    (ideas / "rules.py").write_text("LONGEST = 1000\n")
    (ideas / "words.txt").write_text("kept\n")
    (ideas / "login.txt").write_text(SECRET)
    (ideas / "wide.txt").write_text(SECRET, encoding="utf-16")
    lab = tmp_path / "lab" / "paper"
    data = [
        "../ideas/words.txt",
        "../ideas/login.txt",
        "../ideas/wide.txt",
        "code.jsonl",
        "copy.txt",
    ]
    keep = {"kind": "python", "function": "../ideas/filter.py:keep", "files": data}
    sources = {"text": {"path": "text.jsonl", "clean": [keep]}, "code": "code.jsonl"}
    scales = {"cluster": {"sources.code": "s3://AKID:pass/word@corpora/code?token=abc123"}}
    study = small_study(lab, sources=sources, scales=scales)
    shutil.copyfile(lab / "text.jsonl", lab / "copy.txt")
    (run,) = as_json("train", study)["runs"]
    (ideas / "rules.py").write_text("LONGEST = 1\n")  # The bundle has what ran.
    mark.unlink()

    made = as_json("bundle", "small", path := tmp_path / "b.tgz")
    listed = [f"study/ideas/{name}" for name in ("filter.py", "rules.py", "words.txt")]
    assert made["code"] == listed
    content = b"".join((files := members(path)).values())
    hidden = (SECRET, "pass/word", "AKID", "abc123", "people", "= f(")
    assert not [word for word in hidden if word.encode() in content]
    report = reproduce(path, status=2)
    assert (report["status"], [each["path"] for each in report["code"]]) == ("untrusted", listed)
    assert Path(report["folder"], listed[1]).read_text() == "LONGEST = 1000\n"

    # A bundle without code of its own cannot run code that lies here either.
    lying = {name: files[name] for name in ("bundle.json", "study/paper/study.yaml")}
    lying["study/paper/study.yaml"] = absolute = study.read_bytes().replace(
        b"../ideas", bytes(ideas)
    )
    assert "--trust-code" in reproduce(repack(tmp_path / "l.tgz", lying), status=2)["error"]
    assert not mark.exists()
    assert '"../ideas/filter.py:' in _with_relative_code(
        absolute.decode(), [ideas / "filter.py"], lab
    )

    report = reproduce(path, "--trust-code")
    assert (report["status"], mark.exists()) == ("agrees", True)
    assert [note for note in report["notes"] if "other ids" in note] == []

    command("export", run["id"], tmp_path / "model")
    told = json.loads(text := (tmp_path / "model" / "provenance.json").read_text())
    assert (told["run"]["id"], told["study"]["name"]) == (run["id"], "small")
    assert told["inputs"] == [each for each in made["inputs"] if each["kind"] == "source"]
    assert "ideas/filter.py" in told["code"][0]["files"]
    assert "pass/word" not in text


def test_code_and_data_that_are_named_by_absolute_paths_reproduce_without_them(tmp_path, reproduce):
    (tools := tmp_path / "tools").mkdir()
    (tools / "most.txt").write_text("1000")
    (tools / "mine.py").write_text(
        "from pathlib import Path\n"
        "MOST = int(Path(__file__).with_name('most.txt').read_text())\n"
        "def keep(record):\n    return len(record['text']) < MOST\n"
    )
    keep = {"kind": "python", "function": f"{tools}/mine.py:keep", "files": f"{tools}/most.txt"}
    sources = {"text": {"path": "text.jsonl", "clean": keep}, "code": "code.jsonl"}
    recorded(small_study(tmp_path / "lab", sources=sources))
    path = as_json("bundle", "small", tmp_path / "b.tgz")["path"]
    shutil.rmtree(tools)
    assert reproduce(path, "--trust-code")["status"] == "agrees"


def test_a_bad_bundle_is_refused_and_nothing_is_unpacked(tmp_path, reproduce, monkeypatch):
    recorded(small_study(tmp_path / "lab"))
    files = members(as_json("bundle", "small", good := tmp_path / "good.tgz")["path"])
    link = tarfile.TarInfo("study/link")
    link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path)
    outside = {"kind": "file", "name": "../escaped", "address": "text.jsonl", "digest": ""}
    (bad := tmp_path / "bad").mkdir()
    (bad / "cut").write_bytes(good.read_bytes()[:-40])
    (bad / "zeros").write_bytes(gzip.compress(bytes(200_000)))
    with (bad / "large").open("wb") as file:
        file.truncate(10**11)
    monkeypatch.setattr(archive, "MAX_BYTES", 100_000)
    monkeypatch.setattr(archive, "MAX_FILES", 10)
    for path, message in (
        (repack(bad / "up", files | {"../../../escaped": b""}), "not a path within a bundle"),
        (repack(bad / "root", files | {f"{tmp_path}/escaped": b""}), "not a path within"),
        (repack(bad / "named", with_manifest(files, inputs=[outside])), "not a path within"),
        (
            repack(bad / "hidden", with_manifest(files | {"a.py": b""}, study="a.py")),
            "named like a module",
        ),
        (repack(bad / "link", files, link), "is a link"),
        (repack(bad / "newer", with_manifest(files, format=2, runs=0)), "Upgrade mixlab"),
        (repack(bad / "runs", with_manifest(files, runs=0)), "no valid 'runs'"),
        (repack(bad / "many", files | {f"{n}": b"" for n in range(10)}), "too large"),
        (bad / "zeros", "too large"),
        (bad / "large", "too large"),
        (bad / "cut", "is damaged"),
        (write_jsonl(bad / "corpus", ["a"]), "is damaged, or is not"),
        (bad / "absent", "No such file"),
    ):
        assert message in reproduce(path, status=2)["error"], path
    assert not [*tmp_path.rglob("escaped"), *tmp_path.glob("other-home/bundles/*")]


@pytest.mark.parametrize(
    ("text", "left"),
    [
        ("# see https://me:pw@host/x", "# see https://host/x"),
        (
            "{path: s3://b/k?X-Amz-Signature=f00, x: 1}",
            "{path: s3://b/k?X-Amz-Signature=REDACTED, x: 1}",
        ),
        (f"login('hf_{'a' * 34}')", "login('REDACTED')"),
        ('API_KEY = "0123456789"', 'API_KEY = "REDACTED"'),
        ("# AWS_SECRET_ACCESS_KEY=abcd/efgh", "# AWS_SECRET_ACCESS_KEY=REDACTED"),
        ("hf://datasets/a/b@main/x http://host:80/a@b builtin:recall?keys=4", None),
        ('connect(password=os.environ["P"], token="<|endoftext|>")', None),
        ('f"https://{user}:{word}@host/?key={key}"', None),
    ],
)
def test_credentials_are_removed_and_nothing_else(text, left):
    assert scrub(text) == (left or text)


@pytest.mark.long
def test_two_workers_on_ray_score_on_the_way_and_are_reproduced(tmp_path, services):
    evals, mixture = [{"max_bytes": 200, "every": 2}], {"shares": {"text": 1}, "tokens": 1536}
    study = small_study(tmp_path, evals=evals, mixture=mixture, compute={"workers": 2})
    _, progress = command("run", study, services=services)
    assert progress.index("step 2: bpb/text") < progress.index("finished: train")
    assert "afterwards" not in progress
    path = as_json("bundle", "small", tmp_path / "b.tgz")["path"]
    report = as_json("reproduce", path, services=services, home=tmp_path / "empty")
    assert [each["status"] for each in report["numbers"]] == ["identical"] * 6
