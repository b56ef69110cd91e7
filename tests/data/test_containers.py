"""Files that hold documents inside something else: archives, notebooks, conversations, tokens."""

import errno
import gzip
import io
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mixlab import InputError
from mixlab.data import size_estimate, split
from mixlab.data.formats import columnar
from mixlab.data.reading.reader import DocumentReader
from mixlab.data.reading.settings import Reading
from mixlab.data.sources.locations import find_files
from mixlab.data.sources.settings import Source
from mixlab.local.inspection import Inspection
from tests.data.corpora import (
    as_arrow,
    as_lines,
    as_parquet,
    as_tar,
    as_warc,
    inspect,
    prose,
    read,
    saved,
    saved_tree,
    texts_of,
)

TEXTS = [f"{prose(n, 20)} é\nWARC/1.0" for n in range(3)]
BOOKS = {f"{n}.txt": text for n, text in enumerate(TEXTS)}
HTML = {"Content-Type": "text/html; charset=cp1252"}


def test_a_wet_file_gives_its_pages_however_it_is_compressed(tmp_path):
    plain = as_warc(TEXTS)
    for data in (plain, gzip.compress(plain), as_warc(TEXTS, compress=True)):
        found = list(Inspection(Source(path=str(saved(tmp_path / "pages", data)))))
        assert [each.text for each in found] == TEXTS
        assert found[1].fields["url"] == "https://example.org/1"
    with pytest.raises(InputError, match=r"is a WARC file\. Remove the source's `format`"):
        read(tmp_path / "pages", format="text")


def test_a_warc_file_gives_the_visible_text_of_its_pages(tmp_path):
    page = (
        "<!doctype html><title>Café</title><style>p {}</style><script>go()</script><!-- no -->"
        "<p>One <b>bo</b>ld\n  word &amp; more.</p><ul><li>a<li>b</ul><pre>if x:\n    y</pre>"
    ).encode("cp1252")
    pages = [
        ("200 OK", HTML | {"Content-Encoding": "gzip"}, gzip.compress(page)),
        ("404 Not Found", HTML, b"<p>Gone</p>"),
        ("200 OK", {"Content-Type": "image/png"}, b"\x89PNG\0"),
        ("200 OK", {"Content-Type": "text/plain"}, "<é>".encode()),
        ("200 OK", HTML, b"<div>" * 3000 + b"deep"),
    ]
    kept, dropped = inspect(saved(tmp_path / "a.warc.gz", as_warc(pages, compress=True)))
    visible = "Café\nOne bold word & more.\na\nb\nif x:\n    y"
    assert [text for _, text in kept] == [visible, "<é>", "deep"]
    assert list(dropped.values()) == ["http_error", "not_text"]


@pytest.mark.parametrize("compress", [False, True])
def test_a_cut_web_archive_is_an_error_wherever_it_is_cut(tmp_path, compress):
    whole = as_warc(TEXTS, compress)
    for cut in range(10, 330, 16):
        path = saved(tmp_path / "a.wet", whole[:-cut])
        with pytest.raises(InputError, match="cut or damaged"):
            read(path)
        assert texts_of(path, skip_broken=True) in (TEXTS[:2], TEXTS[:1])


@pytest.mark.parametrize(
    "members",
    [
        BOOKS,
        {f"./{name}": text for name, text in BOOKS.items()} | {"./._0.txt": "resource fork"},
        {"c/a.jsonl.gz": gzip.compress(as_lines(TEXTS).encode()), "c/README": "x", "c/a.py": "x"},
        {"train.parquet": as_parquet(TEXTS), "test.parquet": as_parquet(["no"])},
        {"a.arrow": as_arrow(TEXTS)},
        {f"{n}.json": json.dumps({"text": text}) for n, text in enumerate(TEXTS)},
        {"inner_data.xz": as_tar(BOOKS, "w:xz")},
    ],
    ids=["texts", "from a mac", "shards", "splits", "arrow", "samples", "nested"],
)
def test_a_tar_file_is_read_as_the_folder_that_it_holds(tmp_path, members):
    for name, mode in (("a.tar", "w"), ("a.tgz", "w:gz"), ("a", "w:bz2")):
        assert texts_of(saved(tmp_path / name, as_tar(members, mode))) == TEXTS


def test_a_webdataset_sample_is_one_document_with_its_fields(tmp_path):
    members = {}
    for n, text in enumerate(TEXTS):
        members |= {f"{n}.cls": "7", f"{n}.json": json.dumps({"url": n}), f"{n}.txt": text}
    found = Inspection(Source(path=str(saved_tree(tmp_path / "src", {"a.tar": as_tar(members)}))))
    assert [each[:3] for each in found] == [
        (f"a.tar/{n}.txt", text, {"url": n}) for n, text in enumerate(TEXTS)
    ]


def test_the_size_of_a_compressed_tar_file_is_estimated_from_its_start(tmp_path, monkeypatch):
    monkeypatch.setattr(size_estimate, "SAMPLE_DOCUMENTS", 10)
    members = {f"{n}.txt": prose(n) for n in range(100)}
    files = find_files(str(saved(tmp_path / "a.tgz", as_tar(members, "w:gz"))), tmp_path)
    found = size_estimate.estimate_size(files, DocumentReader(Reading(), "data"), split.NO_HOLD_OUT)
    assert (found.documents, found.is_exact) == (100, False)


def test_the_size_of_one_large_file_is_estimated_from_its_start(tmp_path, monkeypatch):
    monkeypatch.setattr(size_estimate, "SAMPLE_DOCUMENTS", 2000)
    path = saved(tmp_path / "a.jsonl", as_lines([prose(n % 50) for n in range(8000)]))
    found = size_estimate.estimate_size(
        find_files(str(path), tmp_path), DocumentReader(Reading(), "data"), split.NO_HOLD_OUT
    )
    assert (found.documents, found.is_exact) == (pytest.approx(8000, rel=0.05), False)


def test_a_cut_or_endlessly_nested_tar_file_is_an_error(tmp_path):
    whole = as_tar(BOOKS)
    for size in (2048, 2100, 2600):  # between members, in a header, and in a member
        path = saved(tmp_path / "a.tar", whole[:size])
        with pytest.raises(InputError, match="cut or damaged"):
            read(path)
        assert texts_of(path, skip_broken=True) == TEXTS[:2]
    for _ in range(3):
        whole = as_tar({"a.tar": whole})
    with pytest.raises(InputError, match="inside 3 other tar files"):
        read(saved(tmp_path / "a.tar", whole))
    assert texts_of(saved(tmp_path / "a.txt", text := "m" * 257 + "ustar d")) == [text]


def test_a_notebook_gives_its_cells_without_outputs_or_pictures(tmp_path):
    picture = "QUJD" * 500
    cells = [
        {"cell_type": "markdown", "source": f"# Plot ![](data:image/png;base64,{picture})"},
        {"cell_type": "code", "source": ["x = 1\n", "plot(x)\n"], "outputs": [{"png": picture}]},
    ]
    expected = "# Plot ![]()\n\nx = 1\nplot(x)"
    files = {
        "new.ipynb": json.dumps({"cells": cells, "nbformat": 4}, indent=1),
        "new.json": json.dumps({"cells": cells}),
        "old.ipynb": json.dumps({"worksheets": [{"cells": [{"input": ["y = 2"]}]}]}),
        "conflict.ipynb": '{\n<<<<<<< HEAD\n "cells": []}',
        "m.py": "z = 3\n",
    }
    folder = saved_tree(tmp_path / "src", files)
    kept = [("m.py", "z = 3\n"), ("new.ipynb", expected), ("new.json", expected)]
    assert inspect(folder) == ([*kept, ("old.ipynb", "y = 2")], {"conflict.ipynb": "broken"})
    assert texts_of(folder / "new.ipynb", format="text") == [expected]
    with pytest.raises(InputError, match="not a valid notebook"):
        read(folder / "conflict.ipynb")


def test_a_conversation_is_its_turns_joined(tmp_path):
    turns = [{"role": "user", "content": "Go on."}, {"role": "assistant", "content": "It's é."}]
    parts = [{"type": "image"}, {"type": "text", "text": "Go on."}]
    forms = [
        {"messages": turns},
        {"messages": [{"content": parts}, {"content": None, "tool_calls": [1]}, turns[1]]},
        {"conversations": [{"from": t["role"], "value": t["content"]} for t in turns]},
        {"dialog": ["Go on.", "It's é."]},
        {"chat": {"role": ["user", "assistant"], "content": ["Go on.", "It's é."]}},
        {"messages": json.dumps(turns)},
    ]
    expected = ["Go on.\n\nIt's é."]
    for record in forms:
        for name in ("a.jsonl", "a.json"):
            path = saved(tmp_path / name, json.dumps(record))
            assert texts_of(path) == texts_of(path, field=next(iter(record))) == expected, record
    frame = pd.DataFrame({"messages": [turns], "chosen": [turns], "words": [["a", "b"]]})
    frame.to_csv(tmp_path / "a.csv")
    frame.to_parquet(path := tmp_path / "a.parquet")
    assert texts_of(tmp_path / "a.csv", field="messages") == expected
    assert texts_of(path) == texts_of(path, field="chosen") == expected
    with pytest.raises(InputError, match="not a string or a conversation"):
        read(path, field="words")


def test_token_ids_of_the_wrong_width_are_refused(tmp_path, vocabulary):
    folder, tokenizer = vocabulary
    ids = np.concatenate([[*tokenizer.encode(text), tokenizer.eos] for text in TEXTS])
    ids = np.r_[ids, [tokenizer.eos] * (-len(ids) % 4)]
    types = ("uint16", "uint32", "int64")
    for true in types:
        path = saved(tmp_path / "a.npy", ids.astype(true).tobytes())
        assert texts_of(path, tokenizer=str(folder), dtype=true) == TEXTS
        for wrong in (other for other in types if other != true):
            with pytest.raises(InputError, match=f"Set `dtype: {true}`"):
                read(path, tokenizer=str(folder), dtype=wrong, skip_broken=True)
    header = np.r_[20240520, 1, len(ids), [0] * 253].astype("<i4").tobytes()
    path = saved(tmp_path / "llm.c.bin", header + ids.astype("<u2").tobytes())
    assert texts_of(path, tokenizer=str(folder)) == TEXTS


def test_a_value_that_python_cannot_hold_costs_only_itself(tmp_path):
    seen = pa.array([0, 10**15, 0], pa.timestamp("s"))
    nested = pa.StructArray.from_arrays([seen], ["at"])
    path = saved(tmp_path / "a.parquet", as_parquet(TEXTS, seen=seen, meta=nested))
    found = list(Inspection(Source(path=str(path))))
    assert [each.text for each in found] == TEXTS
    assert [each.fields["seen"] and each.fields["seen"].year for each in found] == [
        1970,
        None,
        1970,
    ]


def test_a_parquet_page_that_fails_its_checksum_is_damage(tmp_path):
    options = {"compression": "none", "write_page_checksum": True, "write_statistics": False}
    pq.write_table(pa.table({"text": TEXTS}), path := tmp_path / "a.parquet", **options)
    assert texts_of(path) == TEXTS
    with pytest.raises(InputError, match="cut or damaged Parquet"):
        read(saved(path, path.read_bytes().replace(b"WARC", b"WARD", 1)))


@pytest.mark.parametrize("code", [errno.EEXIST, errno.ENOENT, errno.EIO])
def test_a_store_that_fails_midway_is_not_taken_for_damage(code):
    class Failing(io.BytesIO):
        def read(self, size=-1):
            if self.tell() == self.fails_at:
                raise OSError(code, "It has changed")
            return super().read(size)

    texts = [prose(n, 2000) for n in range(20)]
    parquet, arrow = Failing(as_parquet(texts)), Failing(as_arrow(texts))
    parquet.fails_at, arrow.fails_at = 4, 8
    for rows in (
        columnar.ColumnarReader("a").parquet_rows(parquet, None),
        columnar.ColumnarReader("a").arrow_rows(arrow, None),
    ):
        with pytest.raises(OSError, match="It has changed"):
            list(rows)
