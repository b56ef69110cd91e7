"""Sources in S3 and on the Hub, and the roots that confine a submitted study."""

import gzip
import random
from functools import partial

import pytest

import mixlab
from mixlab import InputError
from mixlab.data.formats.columnar import ColumnarReader
from mixlab.data.reading.pieces import FileRange
from mixlab.data.reading.reader import DocumentReader
from mixlab.data.reading.settings import Reading
from mixlab.data.sources.allowed_paths import AllowedPaths
from mixlab.data.sources.locations import content_digest, find_files
from mixlab.errors import UnavailableError
from mixlab.steps.data.documents import ReadDocuments
from mixlab.steps.step import key_fields
from mixlab.storage import artifact_storage
from tests.data.corpora import as_parquet, as_tar, read, saved_tree
from tests.examples import write_study

TREE = {
    "corpus/a.jsonl": b'{"text": "one"}\n',
    "corpus/deep/b c.jsonl.gz": gzip.compress(b'{"text": "two"}\n' * 100_000),
    "corpus/deep/.hidden": b"no",
    "corpus/__pycache__/x.txt": b"no",
    "corpus/[old]/c.txt": b"three",
    "corpus-other/d.txt": b"four",
}
PATHS = [
    "corpus",
    "corpus/",
    "corpus/a.jsonl",
    "corpus/*.jsonl",
    "corpus/**/*.gz",
    "corp*",
    "corpus/[old]",
    "corpus/[old]/*.txt",
]


def documents(files):
    return list(DocumentReader(Reading(), "data").read(map(FileRange, files)))


def test_a_tree_in_s3_gives_the_documents_and_key_that_it_gives_on_disk(team, tmp_path):
    storage = artifact_storage()
    with storage.staging_folder("data") as folder:
        for name, data in TREE.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data)
        storage.persist("data", list(TREE))
        for path in PATHS:
            local, remote = (
                find_files(at, folder) for at in (path, storage.address(f"data/{path}"))
            )
            assert [file.name for file in remote] == [file.name for file in local], path
            assert content_digest(remote) == content_digest(local)
        local, remote = (
            find_files(at, folder) for at in ("corpus", storage.address("data/corpus"))
        )
        assert documents(remote) == documents(local)

    before = content_digest(remote)
    storage.write("data/corpus/a.jsonl", '{"text": "onE"}\n')
    with pytest.raises(InputError, match=r"a\.jsonl cannot be read"):  # never a mix of versions
        documents(remote)
    assert content_digest(find_files(storage.address("data/corpus"), tmp_path)) != before
    with pytest.raises(InputError, match="nothing is at s3://"):
        find_files(storage.address("data/corpu"), tmp_path)


def test_a_tools_folder_in_s3_is_read_as_on_disk_and_never_in_two_versions(team, tmp_path):
    large = [random.Random(n).randbytes(10**5).hex() for n in range(20)]
    files = {
        "set/train-0.parquet": as_parquet(large),
        "set/train-1.tar": as_tar({"a.txt": "one"}),
        "set/test.jsonl": '{"text": "no"}',
        "set/make.py": "x",
    }
    storage, locate = artifact_storage(), partial(find_files, folder=tmp_path)
    with storage.staging_folder("data") as folder:
        saved_tree(folder, files)
        storage.persist("data", list(files))
        local = ReadDocuments.of(str(folder / "set"), Reading(skip_broken=True), locate)
    remote = ReadDocuments.of(storage.address("data/set"), Reading(skip_broken=True), locate)
    assert key_fields(remote) == key_fields(local)
    assert [each.text for each in remote.reader().read(map(FileRange, remote.files))] == [
        *large,
        "one",
    ]
    with remote.files[0].path.open("rb") as stream:
        stream.read(4)
        storage.write("data/set/train-0.parquet", "changed")
        with pytest.raises(FileExistsError):
            list(ColumnarReader("train-0.parquet").parquet_rows(stream, None))


def test_files_and_a_tokenizer_on_the_hub_are_pinned(tmp_path):
    address = "hf://openai-community/gpt2"
    try:
        (file,) = find_files(f"{address}/READ*.md", tmp_path)
    except UnavailableError:
        pytest.skip("the Hub cannot be reached")
    ((_, text),) = read(f"{address}@{file.path.commit}/README.md")
    assert "GPT-2" in text
    (tmp_path / "README.md").write_text(text)
    assert content_digest([file]) == content_digest(find_files("READ*.md", tmp_path))
    tokenizer = {"kind": "pretrained", "name": "openai-community/gpt2"}
    assert (
        mixlab.plan(write_study(tmp_path, tokenizer=tokenizer)).runs[0].last.step.model.vocab_size
        == 50257
    )


def test_a_plan_does_without_remote_data_and_a_run_does_not(team, tmp_path):
    study = write_study(tmp_path, sources={"text": "text.jsonl", "code": "s3://not-yet/code"})
    plan = mixlab.plan(study).to_dict()
    assert [plan["runs"][0][key] for key in ("id", "epochs", "tokens")] == [
        None,
        None,
        {"text": 2048, "code": 2048},
    ]
    assert "does not exist" in plan["notes"][0]
    with pytest.raises(InputError, match=r"sources.code: The bucket .* does not exist"):
        mixlab.run(study)


@pytest.fixture
def roots(tmp_path, monkeypatch):
    for name in ("data/good/a.txt", "data/linked/a.txt", "data-private/secret.txt"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text("text")
    (tmp_path / "data/linked/b.txt").symlink_to(tmp_path / "data-private/secret.txt")
    (tmp_path / "data/door").symlink_to(tmp_path / "data-private")
    (tmp_path / "alias").symlink_to(tmp_path / "data")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("MIXLAB_DATA_ROOTS", f"{tmp_path}/alias:s3://corpora/open, s3://all")
    return AllowedPaths.from_environment()


@pytest.mark.parametrize(
    "path",
    [
        *("../data-private/secret.txt", "../data-private/missing.txt", "~/data-private", "/"),
        *("door", "door/secret.txt", "door/../data-private", "linked", "linked/*", "**/*.txt"),
        *("*/../../data-private/*", "**/../data-private/secret.txt", "../data*/secret.txt"),
        *(
            "s3://corpora/opened",
            "s3://corpora/open/../closed",
            "s3://corpora/open*",
            "s3://allx/a",
            "hf://datasets/some/corpus",
        ),
    ],
)
def test_nothing_outside_the_roots_is_read_or_even_told_of(roots, path):
    with pytest.raises(InputError, match="outside the server's MIXLAB_DATA_ROOTS"):
        find_files(path, roots.start, roots)


def test_what_lies_under_the_roots_is_read(roots):
    for path in ("good", "~/alias/good/*.txt", "linked/../good"):
        assert [file.name for file in find_files(path, roots.start, roots)] == ["a.txt"]
    assert roots.prefixes == ("s3://corpora/open/", "s3://all/")
    for address in ("s3://corpora/open", "s3://corpora/open/*.gz", "s3://all/x"):
        roots.check(address, address)
