"""What a folder or glob gives inside a git checkout, and paths that are no regular files."""

import os
import socket
from contextlib import chdir
from pathlib import Path

import pytest

import mixlab
from mixlab import InputError
from mixlab.data.sources.allowed_paths import AllowedPaths
from mixlab.data.sources.locations import content_digest, find_files
from tests.commands import as_json, command
from tests.data.corpora import as_lines, inspect, saved, saved_tree, texts_of
from tests.examples import write_study

CODE = {"src/main.py": "x = 1", "src/deep/more.py": "y = 2"}
SECRET = "password = 'hunter2'"


@pytest.fixture
def repo(tmp_path):
    saved(tmp_path / "private/credentials.py", SECRET)
    rules = {".gitignore": "local_*.py\nbuild/\nbad\\\n!\n", ".git/info/exclude": "mine.py"}
    hidden = (".git/config", "src/local_settings.py", "src/build/out.py", "src/deep/mine.py")
    return saved_tree(tmp_path / "repo", CODE | rules | dict.fromkeys(hidden, SECRET))


@pytest.mark.parametrize(
    "path", ["repo", "repo/src", "repo/**/*.py", "repo/**", "repo/s*", "re*/src", "alias"]
)
def test_nothing_ignored_or_linked_from_outside_a_checkout_is_a_document(repo, tmp_path, path):
    (tmp_path / "alias").symlink_to(repo / "src")
    before = content_digest(find_files(path, tmp_path, as_source=True))
    links = {
        "file.py": "../../private/credentials.py",
        "folder": tmp_path / "private",
        "remote.py": "../.git/config",
        "settings.py": "local_settings.py",
        "built.py": "build/out.py",
        "twice.py": "file.py",
    }
    for name, target in links.items():
        (repo / "src" / name).symlink_to(target)
    kept, skipped = inspect(tmp_path / path)
    assert sorted(text for _, text in kept) == sorted(CODE.values())
    assert {Path(name).name: why for name, why in skipped.items()} == dict.fromkeys(
        links, "outside_link"
    )
    files = find_files(path, tmp_path, AllowedPaths((repo.parent,)), as_source=True)
    assert content_digest([file for file in files if not file.skip]) == before


def test_skipped_links_are_counted_and_planned_without(repo, tmp_path):
    study = write_study(tmp_path, sources={"text": "text.jsonl", "code": "repo/src"})
    saved_tree(repo, {f"src/m{n}.py": f"value = {n}\n" * 200 for n in range(20)})
    before = mixlab.plan(study).to_dict()
    (repo / "src/link.py").symlink_to("../../private/credentials.py")
    assert as_json("data", repo)["skipped"] == {"outside_link": 1}
    after = mixlab.plan(study).to_dict()
    assert after["runs"][0]["id"] == before["runs"][0]["id"]
    assert any("1 link(s) that leave a git checkout" in note for note in after["notes"])


def test_links_to_data_are_read(repo, tmp_path):
    shard = saved(tmp_path / "blobs/0a", as_lines(["data"]))
    annexed = saved(repo / ".git/annex/objects/0a/0a", as_lines(["data"]))
    for folder, target in {
        tmp_path / "snapshot": shard,
        repo / "annexed": annexed,
        repo / "build": shard,  # ignored, so the user made it
        repo / "inside": saved(repo / "shared/a.jsonl", as_lines(["data"])),
    }.items():
        folder.mkdir()
        (folder / "a.jsonl").symlink_to(target)
        assert texts_of(folder) == texts_of(folder / "*.jsonl") == ["data"]
    (repo / "named").symlink_to(tmp_path / "snapshot")
    assert texts_of(repo / "named") == texts_of(repo / "named/a.jsonl") == ["data"]
    (repo / "annexed/b.jsonl").symlink_to("../.git/annex/objects/0b/0b")
    with pytest.raises(InputError, match=r"b\.jsonl is a broken link.*git annex get"):
        texts_of(repo / "annexed")


@pytest.mark.parametrize("rule", ["data/", "data/*\n!data/README.md", "*.jsonl"])
def test_a_corpus_that_its_project_ignores_is_read_when_named(repo, rule):
    files = {".gitignore": rule, "data/a.jsonl": as_lines(["data"]), "data/README.md": "About"}
    saved_tree(repo, files)
    assert texts_of(repo / "data") == texts_of(repo / "data/*.jsonl") == ["data"]
    assert "data" not in texts_of(repo) + texts_of(repo / "**")


def test_a_script_is_never_read_in_place_of_its_ignored_corpus(repo):
    files = {".gitignore": "*.jsonl", "data/a.jsonl": as_lines(["data"] * 99), "data/get.py": "x"}
    with pytest.raises(InputError, match=r"git ignores 1 data file.*\*\*/\*\.jsonl"):
        texts_of(saved_tree(repo, files) / "data")


def test_a_model_or_list_keeps_its_ignored_files_and_refuses_a_link_that_leaves(repo):
    files = {".gitignore": "*.safetensors", "m/model.safetensors": "w", "m/config.json": "{}"}
    saved_tree(repo, files)
    assert [file.name for file in find_files("m", repo)] == ["config.json", "model.safetensors"]
    (repo / "m/chat_template.jinja").symlink_to("../../private/credentials.py")
    with chdir(repo), pytest.raises(InputError, match="jinja is a link that leaves its git"):
        mixlab.load_model("m")


def test_a_glob_follows_a_link_back_up_the_tree_once(tmp_path):
    saved(tmp_path / "data/deep/a.txt", "one")
    (tmp_path / "data/deep/up").symlink_to("..")
    assert texts_of(tmp_path / "data/**/*.txt") == ["one"]


@pytest.fixture(params=["pipe", "socket", "device"])
def special(request, tmp_path):
    path = tmp_path / "p.jsonl"
    if request.param == "pipe":
        os.mkfifo(path)
    elif request.param == "device":
        path.symlink_to(os.devnull)
    else:
        with chdir(tmp_path), socket.socket(socket.AF_UNIX) as bound:
            bound.bind(path.name)
    return path


def test_a_pipe_device_or_socket_is_refused_wherever_it_is_named(special, tmp_path):
    for arguments in (["data"], ["plan"], ["compare"], ["suggest", "--losses", special]):
        last = ["--metric", "loss", "--mixtures"] * (arguments[0] == "suggest")
        assert "not a regular file" in command(*arguments, *last, special, status=2)[1]
    name = special.name
    for settings in (
        {"sources": {"text": "text.jsonl", "code": name}},
        {"sources": {"text": "text.jsonl", "code": "p.*"}},
        {"sources": {"text": "text.jsonl", "code": {"path": "text.jsonl", "tokenizer": name}}},
        {"evals": [name]},
        {"tokenizer": {"kind": "pretrained", "name": name}},
        {"model": {"from": name}},
        *(
            {"sources": {"text": "text.jsonl", "code": {"path": "code.jsonl", "clean": [cleaner]}}}
            for cleaner in (
                {"kind": "decontaminate", "files": name},
                {"kind": "opt_out", "files": name},
            )
        ),
    ):
        with pytest.raises(InputError, match=r"p\.jsonl is not a regular file"):
            mixlab.plan(write_study(tmp_path, **settings))


def test_a_folder_or_glob_passes_over_a_pipe_among_files(tmp_path):
    saved(tmp_path / "data/a.jsonl", as_lines(["one"]))
    os.mkfifo(tmp_path / "data/p.jsonl")
    assert texts_of(tmp_path / "data") == texts_of(tmp_path / "data/*.jsonl") == ["one"]
