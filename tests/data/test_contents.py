"""What a folder holds, and which sources keep the key that the first release gave them."""

import gzip
import io
import json
import zipfile
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import mixlab
from mixlab import InputError
from mixlab.data.reading.records import Document
from mixlab.data.sources.locations import content_digest, find_files
from mixlab.data.sources.settings import Source
from mixlab.local.inspection import Inspection
from mixlab.steps.data.documents import ReadDocuments
from mixlab.steps.step import key_fields
from tests.data.corpora import (
    as_arrow,
    as_lines,
    as_parquet,
    as_tar,
    as_warc,
    inspect,
    listed,
    prepared,
    prose,
    saved,
    saved_tree,
    texts_of,
)
from tests.examples import write_study

OWN, OTHER = [prose(n, 20) for n in range(4)], [prose(n, 20) for n in range(4, 6)]
PNG = b"\x89PNG\0\0"
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345\n"
CODE = {f"pkg/m{n}.py": f"def f{n}(x):\n    return x + {n}\n" * 9 for n in range(5)}
BOOKS = {f"{n}.txt": text for n, text in enumerate(OWN)}
NOTEBOOK = json.dumps({"cells": [{"cell_type": "code", "source": ["x = 1"]}], "nbformat": 4})
CHAT = as_lines([[{"role": "user", "content": text}] for text in OWN], "messages")


def saved_dataset(texts, folder=""):
    state = {"_data_files": [{"filename": "data-00000-of-00001.arrow"}]}
    return {
        f"{folder}data-00000-of-00001.arrow": as_arrow(texts),
        f"{folder}state.json": json.dumps(state),
        f"{folder}dataset_info.json": '{"features": {"text": {"dtype": "string"}}}',
    }


def card(*configs):
    return f"---\nconfigs: {json.dumps(configs)}\n---\n# A data set\n"


def commit(version, *actions):
    return {f"_delta_log/{version:020}.json": "\n".join(map(json.dumps, actions))}


def as_zip(files):
    with zipfile.ZipFile(sink := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return sink.getvalue()


def dask_summary():
    summary = pq.read_metadata(io.BytesIO(as_parquet(OWN)))
    summary.set_file_path("part.0.parquet")
    summary.write_metadata_file(sink := io.BytesIO())
    return sink.getvalue()


def source_key(path, uses_fields=False, **settings):
    locate = partial(find_files, folder=path.parent)
    return key_fields(
        ReadDocuments.of(str(path), Source(path="-", **settings).reading, locate, uses_fields)
    )


def has_first_key(path, uses_fields=False, **settings):
    """The first release keyed a source by all of its files and its settings, and no more."""
    fields = source_key(path, uses_fields, **settings)
    digest = content_digest(find_files(str(path), path.parent))
    return fields["content"] == digest and fields.keys() <= {"content", "reading"}


MISREAD = {
    "mapped": saved_dataset(OWN) | {"cache-0123456789abcdef.arrow": as_arrow(OWN)},
    "saved over": saved_dataset(OWN) | {"data-00001-of-00002.arrow": as_arrow(OTHER)},
    "data set dict": saved_dataset(OWN, "train/")
    | saved_dataset(OTHER, "extra/")
    | {"dataset_dict.json": '{"splits": ["train", "extra"]}'},
    "hub": {
        "data/train-00000-of-00001.parquet": as_parquet(OWN),
        "data/test-00000-of-00001.parquet": POINTER,
        "data/unsupervised-00000-of-00001.parquet": as_parquet(OTHER),
    },
    "card": {
        "README.md": card(
            {"config_name": "small", "data_files": "sample/*"},
            {
                "config_name": "default",
                "data_files": [{"split": "train", "path": "a/*"}, {"split": "x", "path": ["b/*"]}],
            },
        ),
        "a/0.jsonl": as_lines(OWN),
        "b/0.jsonl": as_lines(OTHER),
        "sample/0.jsonl": as_lines(OWN[:1]),
    },
    "c4": {"en/c4-train.00000.json": as_lines(OWN), "en/c4-validation.0.json": as_lines(OTHER)},
    "splits by folder": {"train/dev.jsonl": as_lines(OWN), "val/dev.jsonl": as_lines(OTHER)},
    "splits in one": {"training/train.jsonl": as_lines(OWN), "training/dev.jsonl": as_lines(OTHER)},
    "split texts": {f"train/{name}": text for name, text in BOOKS.items()} | {"test/0.txt": "no"},
    "spark": {
        "part-0.snappy.parquet": as_parquet(OWN),
        "_temporary/0/part-0.snappy.parquet": as_parquet(OWN),
        "_staging/part-0.snappy.parquet": as_parquet(OWN),
        "_committed_12": '{"added": ["part-0.snappy.parquet"]}',
        "_SUCCESS": "",
    },
    "dask": {"part.0.parquet": as_parquet(OWN), "_metadata": dask_summary()},
    "delta": {"old.parquet": as_parquet(OTHER), "a b/new.parquet": as_parquet(OWN)}
    | commit(0, {"add": {"path": "old.parquet"}})
    | commit(1, {"add": {"path": "a%20b/new.parquet"}}, {"remove": {"path": "old.parquet"}}),
    "datatrove": {
        "00000.jsonl.gz": gzip.compress(as_lines(OWN).encode()),
        "logs/executor.json": '{"pipeline": []}',
        "logs/stats.json": '[{"name": "one two three four five"}]',
        "logs/stats/00000.json": '[{"name": "one two three four five"}]',
        "logs/logs/task_00000.log": "done",
    },
    "figures": {"a.jsonl": as_lines(OWN), "counts.csv": "n,k\n1,2\n", "stats.json": '{"n": 4}'},
    "pictures": {"a.jsonl": as_lines(OWN), "README.md": "About", "a.png": PNG, "b.png": PNG},
    "tar shards": {"0.tar": as_tar(BOOKS), "README.md": "About"},
    "wet": {"a.warc.wet.gz": as_warc(OWN, compress=True)},
    "wet by another name": {"crawl.txt": as_warc(OWN)},
    "conversations": {"chat.jsonl": CHAT},
}
STRAYS = {
    "prepare.py": "print('done')\n",
    "scripts/get.sh": "echo\n",
    "look.ipynb": NOTEBOOK,
    "NOTES.txt": "Made on a Monday.",
    "TODO.md": "Clean it.",
    "run.log": "ok",
    "config.yaml": "a: 1",
    "metadata.json": '{"about": "a few words on what this is"}',
}
READ_RIGHTLY = {
    "shards": {"a.jsonl": as_lines(OWN), "README.md": "About", "logo.png": PNG, "_SUCCESS": ""},
    "saved": saved_dataset(OWN),
    "one split": {"data/test-00000-of-00001.parquet": as_parquet(OWN), "LICENSE": "MIT"},
    "train and more": {"more.jsonl": as_lines(OWN[:2]), "train.jsonl": as_lines(OWN[2:])},
    "underscore": {"_a.jsonl": as_lines(OWN[:2]), "b.jsonl": as_lines(OWN[2:])},
    "wrapped": {
        "a.jsonl": as_lines(OWN[:3]),
        "index.json": json.dumps({"data": [{"text": OWN[3]}]}),
    },
    "records and texts": {"a.jsonl": as_lines(OWN[:2]), "b.txt": OWN[2], "c.md": OWN[3]},
    "books": {"a train.txt": OWN[0], "b test.txt": OWN[1], "c.txt": OWN[2], "notes.txt": OWN[3]},
    "unpacked tar": BOOKS | {"all.tar.gz": as_tar(BOOKS, "w:gz")},
    "unpacked zip": BOOKS | {"all.zip": as_zip(BOOKS)},
    "converted": BOOKS | {f"{n}.pdf": b"%PDF\0" * 999 for n in range(4)},
    "archived pictures": {"a.jsonl": as_lines(OWN), "pictures.tar": as_tar({"a.png": PNG})},
    "partitions": {"lang=en/a.parquet": as_parquet(OWN), "_SUCCESS": ""},
}


@pytest.mark.parametrize("name", MISREAD)
def test_a_tools_folder_gives_its_own_documents_under_a_new_key(tmp_path, name):
    folder = saved_tree(tmp_path / "src", MISREAD[name])
    assert texts_of(folder) == OWN
    assert not has_first_key(folder)


@pytest.mark.parametrize("name", READ_RIGHTLY)
def test_a_folder_that_was_read_rightly_keeps_its_documents_and_key(tmp_path, name):
    folder = saved_tree(tmp_path / "src", READ_RIGHTLY[name])
    assert texts_of(folder) == OWN
    assert has_first_key(folder)


@pytest.mark.parametrize("name", [*MISREAD, "shards", "saved", "wrapped", "partitions"])
def test_stray_scripts_and_notes_change_neither_documents_nor_key(tmp_path, name):
    folder = saved_tree(tmp_path / "src", (MISREAD | READ_RIGHTLY)[name])
    before = source_key(folder)
    kept, dropped = inspect(saved_tree(folder, STRAYS))
    assert [text for _, text in kept] == OWN
    assert dropped.keys() >= STRAYS.keys()
    assert source_key(folder) == before


def test_a_repository_is_read_whole_with_its_tests_fixtures_and_notes(tmp_path):
    files = CODE | {
        "README.md": "About",
        "__init__.py": "x = 1",
        "messages.json": '[{"messages": ["Saved"]}, {"other": 1}]',
        "tests/state.json": '{"_data_files": [{"filename": "gone"}]}',
        "train.py": "y = 2",
    }
    binary = {"tests/a.tar": as_tar(BOOKS), "tests/a.zip": as_zip(BOOKS), "weights.bin": b"\0" * 99}
    folder = saved_tree(tmp_path / "src", files | binary)
    kept, dropped = inspect(folder)
    assert (dict(kept), dropped) == (files, dict.fromkeys(binary, "binary"))
    assert has_first_key(folder)
    for more in ({"a.ipynb": NOTEBOOK}, {"a.arrow": as_arrow(OWN)}, {"a.jsonl": CHAT}):
        other = saved_tree(tmp_path / f"with{next(iter(more))}", CODE | more)
        assert texts_of(other)[:-5] == (["x = 1"] if "a.ipynb" in more else OWN)
        assert not has_first_key(other)


def test_a_checkout_with_more_scripts_than_data_files_is_code(tmp_path):
    files = {".git/HEAD": "", "a.jsonl": as_lines(OWN), "load.py": "x"}
    assert texts_of(saved_tree(tmp_path / "src", files)) == OWN
    assert texts_of(saved_tree(tmp_path / "src", {"more.py": "y"})) == [*OWN, "x", "y"]


def test_a_package_with_many_data_files_of_its_own_is_still_code(tmp_path):
    code = {f"m{n}.py": f"x = {n}" for n in range(21)}
    locales = {f"locales/{n}.json": json.dumps({"hello": OWN[0]}) for n in range(22)}
    zones = {f"zones/{n}": b"TZif\0" * 99 for n in range(50)}
    folder = saved_tree(tmp_path / "src", code | locales | zones)
    assert dict(inspect(folder)[0]) == code | locales
    assert has_first_key(folder)


def test_other_splits_are_read_when_the_path_names_them(tmp_path):
    files = {f"data/{split}-00000-of-00001.parquet": as_parquet(OTHER) for split in ("test", "dev")}
    folder = saved_tree(tmp_path / "hub", MISREAD["hub"] | files)
    assert texts_of(folder / "data" / "*.parquet") == OWN
    assert texts_of(folder / "data" / "test-*") == OTHER
    assert texts_of(saved_tree(tmp_path / "dict", MISREAD["data set dict"]) / "extra") == OTHER
    assert texts_of(saved_tree(tmp_path / "mapped", MISREAD["mapped"]) / "*.arrow") == OWN


def test_a_study_reads_the_same_documents_and_its_plan_says_what_is_left_out(tmp_path):
    folder = saved_tree(tmp_path / "src", MISREAD["c4"] | {"a.tar": as_tar({"a.txt": "one"})})
    documents, _ = prepared(folder, tmp_path / "store")
    found = [each.text for side in ("train", "held_out") for each in listed(documents, side)]
    assert sorted(found) == sorted([*OWN, "one"])
    study = write_study(tmp_path, sources={"text": "text.jsonl", "code": "src"})
    saved(folder / "en/c4-train.00001.json", as_lines([prose(n) for n in range(20)]))
    notes = mixlab.plan(study).to_dict()["notes"]
    assert any("1 file(s) of other splits" in note and "c4-validation" in note for note in notes)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.parquet": POINTER, "README.md": "About"}, r"a\.parquet is a Git LFS.*git lfs pull"),
        ({"a.txt": POINTER, "b.txt": "text"}, "git lfs pull"),
        (CODE | {"model.bin": POINTER}, "git lfs pull"),
        ({"a.jsonl": as_lines(OWN), "b.zip": as_zip(BOOKS)}, r"b\.zip.*would be skipped. Unpack"),
        ({"a.orc": b"ORC\0", "README.md": "About", "get.py": "x"}, "would be skipped"),
        ({"a.csv": "text\none\n", "b.xlsx": as_zip(BOOKS)}, r"b\.xlsx"),
        ({"a.pdf": b"%PDF\0", "README.md": "About"}, r"a\.pdf.*convert"),
        ({"train.bin": b"\1\0" * 50, "prepare.py": "x"}, "set `tokenizer` and `dtype`"),
        ({"a.npy": b"\1\0\0\0", "a.csv.gz": gzip.compress(b"0,1,x\n")}, "`tokenizer`"),
        ({"a.jsonl": as_lines(OWN, "body"), "make.py": "x"}, r"\(body\)"),
        ({"a.csv": f"body\n{OWN[0]}\n", "make.py": "x"}, r"\(body\)"),
        (saved_dataset(OWN) | {"state.json": '{"_data_fi'}, "damaged state.json"),
        ({"a.jsonl": as_lines(["x"]), "b.csv": "word\n" + "ferry\n" * 9}, r"\(word\)"),
        ({"_temporary/0/a.parquet": as_parquet(OWN)}, "no data files.*finish"),
        ({"dev.jsonl": as_lines(OWN), "test.jsonl": as_lines(OWN)}, "splits test, validation"),
        (
            {"state.json": saved_dataset(OWN)["state.json"], "b.arrow": as_arrow(OWN)},
            "data-00000-of-00001.arrow belongs to the data set and is missing",
        ),
        (
            {"README.md": card(*({"config_name": n, "data_files": f"{n}/*"} for n in "ab"))}
            | {f"{n}/0.jsonl": as_lines(OWN) for n in "ab"},
            r"2 configs \(a, b\) and no default",
        ),
        (
            {"a.parquet": as_parquet(OWN)}
            | commit(0, {"add": {"path": "a.parquet", "deletionVector": {"cardinality": 1}}}),
            "deletion vectors",
        ),
        ({"a.parquet": as_parquet(OWN)} | commit(1, {"add": {"path": "a"}}), "lacks version 0"),
        ({"a.parquet": as_parquet(OWN)} | commit(0, {"add": 1}), "damaged"),
        ({"data/a.parquet": as_parquet(OWN), "metadata/v1.metadata.json": "{}"}, "Iceberg"),
    ],
)
def test_a_source_is_refused_rather_than_read_in_part(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        texts_of(saved_tree(tmp_path / "src", files))


def test_pointers_are_refused_alone_and_passed_over_for_pictures(tmp_path):
    with pytest.raises(InputError, match="git lfs pull"):
        texts_of(saved(tmp_path / "a.jsonl.gz", POINTER), skip_broken=True)
    assert inspect(saved_tree(tmp_path / "src", BOOKS | {"a.png": POINTER})) == (
        list(BOOKS.items()),
        {"a.png": "pointer"},
    )


def test_partitions_are_fields(tmp_path):
    table = pa.table({"text": OWN, "repo": ["a/b", "a/b", "c", None], "year": [1, 2, 2, 2]})
    pq.write_to_dataset(table, folder := tmp_path / "src", partition_cols=["repo", "year"])
    pq.write_metadata(table.schema, folder / "_common_metadata")
    found = Inspection(Source(path=str(folder), repository="repo"))
    assert {d.text: (d.repository, d.fields["year"]) for d in found if isinstance(d, Document)} == {
        OWN[0]: ("a/b", "1"),
        OWN[1]: ("a/b", "2"),
        OWN[2]: ("c", "2"),
        OWN[3]: ("", "2"),
    }
    assert has_first_key(folder)
    assert not has_first_key(folder, uses_fields=True)
    assert not has_first_key(saved_tree(tmp_path / "b", {"lang=go/a.parquet": as_parquet(OWN)}))


def test_shards_of_tokens_are_read_without_their_side_files(tmp_path, vocabulary):
    tokenizer, settings = vocabulary[1], {"tokenizer": str(vocabulary[0])}
    ids = [[*tokenizer.encode(text), tokenizer.eos] for text in OWN]
    flat, ends = np.concatenate(ids), np.cumsum([len(each) for each in ids]).astype("<u8")
    dolma = {"a.npy": flat.astype("<u4").tobytes(), "a.csv.gz": gzip.compress(b"0,9,x,in.gz,1\n")}
    dolma |= {"tokenizer.json": (vocabulary[0] / "tokenizer.json").read_text(), "input.txt": "x"}
    dolma |= {"cache/0a-GPTDataset-train-sample_index.npy": b"\1\0\0\0"} | STRAYS
    assert texts_of(saved_tree(tmp_path / "dolma", dolma), dtype="uint32", **settings) == OWN
    with pytest.raises(InputError, match=r"both tokens \(a.npy\) and text \(b.jsonl\)"):
        texts_of(saved_tree(tmp_path / "dolma", {"b.jsonl": as_lines(OWN)}), **settings)

    for width in (2, 4):
        files = {"a.ds": flat.astype(f"<u{width}").tobytes(), "a.ds.index": ends.tobytes()}
        folder = saved_tree(tmp_path / "trove", files | {"a.ds.metadata": f"gpt2|{width}\n9\n9 T"})
        for path in (folder, folder / "a.ds", folder / "*.ds"):
            assert texts_of(path, **settings) == OWN
    assert has_first_key(saved(tmp_path / "a.bin", files["a.ds"]), dtype="uint32", **settings)
    with pytest.raises(InputError, match="Name the source's `tokenizer`"):
        texts_of(folder)
    with pytest.raises(InputError, match="not as long as its index says"):
        texts_of(saved(folder / "a.ds", files["a.ds"][:-4]), **settings)
