import bz2
import csv
import gzip
import io
import json
import lzma
import struct
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import pyzstd
from hypothesis import given
from hypothesis import strategies as st

from mixlab import InputError
from mixlab.data.formats import json_text
from mixlab.data.reading import records
from mixlab.data.sources.locations import filter_by_glob, find_files
from tests.data.corpora import inspect, read, saved

TEXTS = [' one, "é";\n\ttwo\u2028\n', "007", "NA"]
RECORDS = [{"id": name, "text": text} for name, text in zip("abc", TEXTS, strict=True)]
EXPECTED = list(zip("abc", TEXTS, strict=True))
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


def table(rows=RECORDS, **dialect):
    writer = csv.DictWriter(
        text := io.StringIO(), list(rows[0]), **({"lineterminator": "\n"} | dialect)
    )
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def columnar(kind, rows=RECORDS, **options):
    sink, data = io.BytesIO(), pa.Table.from_pylist(rows)
    if kind == "parquet":
        pq.write_table(data, sink, **options)
    else:
        with getattr(pa.ipc, f"new_{kind}")(sink, data.schema) as writer:
            writer.write_table(data)
    return sink.getvalue()


FORMS = {
    "a.jsonl": LINES,
    "a.json": json.dumps(RECORDS, indent=2, ensure_ascii=False),
    "compact.json": json.dumps(RECORDS),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}, indent=1),
    "indented.jsonl": "\n".join(json.dumps(record, indent=1) for record in RECORDS),
    "a.csv": table(),
    "semicolons.csv": table(delimiter=";"),
    "spaced.csv": table().replace("id,", "id, ").replace("a,", "a, ").replace("b,", "b, "),
    "all quoted.csv": table(quoting=csv.QUOTE_ALL),
    "titled.csv": "Text\n,\n" + table(),
    "excel.csv": "sep=;\nExported on Monday, at 9\n\n" + table(delimiter=";") + ";\n;\n",
    "a.tsv": table(delimiter="\t"),
    "tabs.csv": table(delimiter="\t"),
    "unicode text.txt": table(delimiter="\t"),
    "lines.json": LINES,
    "lines.txt": LINES,
    "lines.csv": LINES,
    "array.jsonl": json.dumps(RECORDS),
    "table.jsonl": table(),
    "no ending": LINES,
}
SAVINGS = {
    "as is": str.encode,
    "with a mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16, big-endian": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "no last newline": lambda text: text.rstrip("\n").encode(),
    "blank lines": lambda text: f"\n{text}\n\n".encode(),
    "Content": lambda text: text.replace("text", "Content").encode(),
}
COMPRESSIONS = {
    "gz": gzip.compress,
    "zst": pyzstd.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_however_it_is_saved(tmp_path, name):
    for how, save in SAVINGS.items():
        assert read(saved(tmp_path / f"[1] {name.upper()}", save(FORMS[name]))) == EXPECTED, how


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf_16_needs_no_mark_if_it_starts_with_ascii(tmp_path, name, encoding):
    path = saved(tmp_path / name, FORMS[name].encode(encoding))
    assert read(path, encoding=encoding) == read(path) == EXPECTED


@pytest.mark.parametrize("name", ["b.txt", "b.json", "b.jsonl", "b.csv"])
@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf_16_without_a_mark_in_a_folder_is_read_or_refused(tmp_path, name, encoding):
    def save(file, text, encoding):
        record = json.dumps({"text": text}, ensure_ascii=False)
        content = {"txt": text, "csv": f"text\n{text}\n"}.get(file[2:], record)
        saved(tmp_path / "src" / file, content.encode(encoding))

    save(name.replace("b", "a"), "Some words in UTF-8.", "utf-8")
    save(name, "It starts with ASCII: été.", encoding)
    texts = [text for _, text in read(tmp_path / "src")]
    assert texts == ["Some words in UTF-8.", "It starts with ASCII: été."]
    save(name, "Été is not ASCII.", encoding)
    with pytest.raises(InputError, match=rf"{name}.*`encoding` \(such as utf-16"):
        read(tmp_path / "src")


def test_a_file_with_only_a_mark_is_empty(tmp_path):
    saved(tmp_path / "src" / "a.py", "x = 1")
    saved(tmp_path / "src" / "__init__.py", "".encode("utf-16"))
    assert inspect(tmp_path / "src") == ([("a.py", "x = 1")], {"__init__.py": "empty"})


def test_zstd_with_skippable_frames_or_a_long_window(tmp_path):
    frame = pyzstd.compress(LINES.encode())
    as_pzstd_writes = struct.pack("<III", 0x184D2A50, 4, len(frame)) + frame
    assert read(saved(tmp_path / "a.jsonl.zst", as_pzstd_writes * 2)) == EXPECTED * 2
    long = {pyzstd.CParameter.windowLog: 28}
    with pyzstd.ZstdFile(path := tmp_path / "long.jsonl.zst", "w", level_or_option=long) as file:
        file.write(LINES.encode())
    assert read(path) == EXPECTED


def test_every_record_before_the_damage_in_a_gzip_file_is_read(tmp_path):
    whole = gzip.compress(LINES.encode())
    for damaged in (whole[:-4], whole + b"junk"):
        kept, dropped = inspect(saved(tmp_path / "a.jsonl.gz", damaged), skip_broken=True)
        assert (kept, list(dropped.values())) == (EXPECTED, ["broken"])


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("", ["a.txt", "b/[old]/c.txt", "b//d.txt", "e\\f.md"]),
        ("**/*.txt", ["a.txt", "b/[old]/c.txt", "b//d.txt"]),
        ("*/[old]", ["b/[old]/c.txt"]),
        ("[a^]*", ["a.txt"]),
        ("e\\*", ["e\\f.md"]),
        ("b/.*", ["b/.hidden"]),
    ],
)
def test_a_glob_over_remote_names(pattern, expected):
    names = ["a.txt", "b/[old]/c.txt", "b//d.txt", "b/.hidden", "b/__pycache__/x.pyc", "e\\f.md"]
    assert list(filter_by_glob(names, pattern.split("/") if pattern else [])) == expected


@pytest.mark.parametrize("ending", COMPRESSIONS)
def test_compression_is_known_by_its_bytes_and_a_cut_is_an_error(tmp_path, ending):
    compress = COMPRESSIONS[ending]
    for name, data in ((f"a.jsonl.{ending}", LINES), ("a.csv", table()), ("a.gz", FORMS["a.json"])):
        assert read(saved(tmp_path / name, compress(data.encode()))) == EXPECTED
    assert read(saved(tmp_path / f"plain.jsonl.{ending}", LINES)) == EXPECTED
    assert read(saved(tmp_path / "two.jsonl", compress(LINES.encode()) * 2)) == EXPECTED * 2
    many = "".join(f'{{"text": "{hash(n / 7)}"}}\n' for n in range(50_000))
    cut = saved(tmp_path / "cut.jsonl", compress(many.encode())[:-2000])
    with pytest.raises(InputError, match=r"cut.jsonl, line \d{5}: the file is cut"):
        read(cut)
    kept, dropped = inspect(cut, skip_broken=True)
    assert (len(kept) > 10_000, list(dropped.values())) == (True, ["broken"])


@pytest.mark.parametrize("kind", ["parquet", "file", "stream"])
def test_parquet_and_arrow_under_any_name(tmp_path, kind):
    data = columnar(kind, [record | {"image": b"\xff", "vector": [0.5]} for record in RECORDS])
    for name, content in (("a.parquet", data), ("a.JSONL", data), ("a.gz", gzip.compress(data))):
        assert read(saved(tmp_path / name, content)) == EXPECTED
    with pytest.raises(InputError, match=r"a.arrow, row \d: this is a cut or damaged"):
        read(saved(tmp_path / "a.arrow", data[:-30]))


@given(
    st.lists(
        st.text(st.characters(codec="utf-8", exclude_characters="\r"), min_size=1),
        min_size=1,
        max_size=4,
    )
)
def test_any_text_comes_back_from_any_format(tmp_path_factory, texts):
    folder, rows = tmp_path_factory.mktemp("f"), [{"n": 1, "text": text} for text in texts]
    forms = {"a.csv": table(rows), "a.tsv": table(rows, delimiter="\t"), "a.json": json.dumps(rows)}
    for name, content in (forms | {"a.parquet": columnar("parquet", rows)}).items():
        assert [text for _, text in read(saved(folder / name, content))] == texts, name


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        (
            "a.jsonl",
            '{"text": "a\u2028b\u2029c\x85d"}\n{"text": "e"}\n',
            ["a\u2028b\u2029c\x85d", "e"],
        ),
        ("a.csv", 'id,text\r\n1,"a\r\nb"\r\n2,"c\nd"\r\n', ["a\r\nb", "c\nd"]),
        ("a.csv", f'id,text\n1,"{"x," * 500_000}"\n', ["x," * 500_000]),
        ("a.csv", 'text\none, two; three\n"a\nb"\n \n', ["one, two; three", "a\nb", " "]),
        ("a.csv", "text,id,\nsome text,1\ntext,2,\n", ["some text", "text"]),
        ("a.tsv", 'id\ttext\n1\t"Hello," she said\n2\t"Yes"\n', ['"Hello," she said', '"Yes"']),
        ("a.json", '["one", "two"]', ["one", "two"]),
        ("a.txt", "Be\ncontent,\nmore,text\n", ["Be\ncontent,\nmore,text\n"]),
        ("a.txt", '["quoted", he said]', ['["quoted", he said]']),
    ],
    ids=[
        "fault 8",
        *["returns", "long", "one-column", "ragged", "raw-quotes", "strings", "prose", "bracket"],
    ],
)
def test_text_is_never_changed(tmp_path, name, content, texts):
    assert [text for _, text in read(saved(tmp_path / name, content))] == texts


def test_an_array_is_read_across_its_blocks(tmp_path, monkeypatch):
    rows = [{"n": -1.5e10, "ok": False, "text": "\N{OTTER}" * n} for n in range(1, 30)]
    path = saved(tmp_path / "a.json", json.dumps(rows, indent=1))
    for block in range(1, 40):
        monkeypatch.setattr(json_text, "_BLOCK", block)
        assert [text for _, text in read(path)] == [row["text"] for row in rows]


def test_a_folder_of_data_is_read_in_order_and_counts_what_it_leaves_out(tmp_path):
    files = {"b.csv": table(), "a/c.jsonl": LINES, "empty.jsonl": '{"text": ""}', "zero.jsonl": ""}
    for name, content in (files | {"README.md": "About", "logo.png": b"\x89PNG\0\0"}).items():
        saved(tmp_path / "src" / name, content)
    (tmp_path / "src" / "a" / "loop").symlink_to(tmp_path / "src")
    kept, dropped = inspect(tmp_path / "src")
    assert kept == [
        (f"{file}:{n}", text) for file in ("a/c.jsonl", "b.csv") for n, text in EXPECTED
    ]
    assert dropped == {"README.md": "description", "empty.jsonl:1": "empty", "logo.png": "binary"}


def test_a_checkout_gives_its_files_whole_without_what_git_ignores(tmp_path):
    kept = {
        "README.md": "About",
        "main.py": "x\r\ny",
        "package.json": '{"content": 1}',
        "sub/a.log": "!",
    }
    rules = {".git/HEAD": "ref", ".gitignore": "build/\n*.log", "sub/.gitignore": "!a.log"}
    for name, content in (kept | rules | {"build/out.js": "no", "run.log": "no"}).items():
        saved(tmp_path / "all" / "repo" / name, content)
    assert dict(read(tmp_path / "all" / "repo")) == kept | {"main.py": "x\ny"}
    assert {file.repository for file in find_files("all", tmp_path)} == {"repo"}


def test_a_script_beside_data_does_not_hide_its_records(tmp_path):
    for name, content in {"a.csv": table(), "b.json": FORMS["a.json"], "make.py": "x"}.items():
        saved(tmp_path / "src" / name, content)
    kept, dropped = inspect(tmp_path / "src")
    assert ([text for _, text in kept], dropped) == (TEXTS * 2, {"make.py": "script"})
    saved(tmp_path / "src" / "c.json", '[{"in": {"text": "x"}}]')
    with pytest.raises(InputError, match=r"c.json, line 1: cannot tell .* fields \(in\)"):
        read(tmp_path / "src")


def test_among_code_a_data_file_is_one_document_unless_it_has_a_text_field(tmp_path):
    files = {"a.csv": table(), "b.json": FORMS["a.json"], "c.json": '[{"in": {"text": "x"}}]'}
    code = {f"m{n}.py": f"x = {n}" for n in range(5)}
    for name, content in (files | code).items():
        saved(tmp_path / "src" / name, content)
    found = [text for _, text in read(tmp_path / "src")]
    assert found == [*TEXTS, *TEXTS, files["c.json"], *code.values()]


def test_a_glob_under_a_folder_with_brackets(tmp_path):
    for name in ("x.txt", "deep/y.txt", "z.md"):
        saved(tmp_path / "data [v2]" / name, "text")
    found = find_files("data [v2]/**/*.txt", tmp_path)
    assert [file.name for file in found] == ["deep/y.txt", "x.txt"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", LINES + '{"text": "cut', r"a.jsonl, line 4: not valid JSON"),
        ("a.jsonl", '{"text": "x\n' + LINES, r"a.jsonl, line 1: not valid JSON"),
        ("a.jsonl", '{"body": "x"}', r"line 1: .*\(body\).*`field`"),
        ("a.jsonl", '{"text": "x", "content": "y"}', "cannot tell"),
        ("a.jsonl", '{"text": null}', "is null, not a string"),
        ("a.jsonl", "[1]", "not a JSON object"),
        ("a.jsonl", "just words", "line 1: not valid JSON"),
        ("a.jsonl", '{"text": "\\ud83d"}', "surrogate"),
        ("a.jsonl", '{"text": "é"}'.encode("cp1252"), "line 1: this is not utf-8.*`encoding`"),
        ("a.txt", "a\nb é".encode("cp1252"), "line 2: this is not utf-8"),
        ("a.json", '[\n{"text": "x"},\n{"text": "y"}\n', "line 4: not valid JSON"),
        ("a.json", '[\n{"text": "x"},\n{"text": y}\n]', "line 3: not valid JSON"),
        ("a.csv", "id,body\n1,x\n", r"line 1: .*\(id, body\).*`field`"),
        ("a.csv", "kind,body\ntext,hello\ntext,world\n", r"line 1: .*\(kind, body\).*`field`"),
        ("a.csv", ",kind,body\n0,code,x\n1,text,hello\n2,text,y\n", "line 1: .*`field`"),
        ("a.json", f'[{{"n": {"1" * 5000}}}]', "line 1: not valid JSON"),
        ("a.csv", "text,Content\n1,x\n", "cannot tell"),
        ("a.csv", 'id,text\n1,"a\nb"\n2,x, y\n', "line 4: the row has 3 cell.*`delimiter`"),
        ("a.csv", 'id,text\n1,x\n2,"cut\n', "line 3: a quoted cell is not closed"),
        ("a.csv", "id,text\n1,é\n".encode("cp1252"), "line 2: this is not utf-8"),
        ("a.parquet", columnar("parquet", [{"text": 7}]), "row 1: 'text' is 7, not a string"),
        ("a.zip", b"PK\3\4\0\0", "binary"),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        read(saved(tmp_path / name, content))


def test_settings_settle_what_is_unclear(tmp_path):
    path = saved(tmp_path / "a.jsonl", '{"page": {"body": "é"}}'.encode("cp1252"))
    assert read(path, field="page.body", encoding="cp1252") == [("1", "é")]
    assert read(path, format="text", encoding="cp1252") == [("1", '{"page": {"body": "é"}}')]
    path = saved(tmp_path / "a.csv", "n^Body\n1^a,b\n")
    assert read(path, field="body", delimiter="^") == [("1", "a,b")]
    path = saved(tmp_path / "b.jsonl", f"{LINES}{{oops\n{LINES}")
    assert inspect(path, skip_broken=True) == (EXPECTED * 2, {"4": "broken"})


@pytest.mark.parametrize(
    ("name", "start"),
    [("a.jsonl", '{"text": "'), ("a.json", '[{"text": "'), ("a.csv", 'n,text\n1,"'), ("a.txt", "")],
)
def test_a_document_past_the_limit_is_refused_without_being_loaded(
    tmp_path, monkeypatch, name, start
):
    monkeypatch.setattr(records, "MAX_DOCUMENT", 10**6)
    body = (b"x" * 999 + (b"\n" if name == "a.csv" else b" ")) * 60_000
    path = saved(tmp_path / name, gzip.compress(start.encode() + body, 1))
    tracemalloc.start()
    with pytest.raises(InputError, match="may have 1 MB"):
        read(path, skip_broken=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < len(body) / 3
    with pytest.raises(InputError, match="row 1: a document may have 1 MB"):
        read(saved(tmp_path / "a.parquet", columnar("parquet", [{"text": "x" * 2 * 10**6}])))


def test_shards_of_tokens(tmp_path, vocabulary):
    folder, tokenizer = vocabulary
    documents = [[*tokenizer.encode(text), tokenizer.eos] for text in TEXTS]
    flat, lengths = np.concatenate(documents), np.array([len(ids) for ids in documents], "<i4")
    np.save(tmp_path / "a.npy", np.r_[flat, [tokenizer.eos] * 3])
    saved(tmp_path / "bare.bin", flat.astype("<u2").tobytes())
    saved(tmp_path / "megatron" / "a.bin", flat.astype("<i4").tobytes())
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 4, 3, 4)
    pointers = 4 * (np.cumsum(lengths) - lengths)
    arrays = (lengths, pointers.astype("<i8"), np.arange(4, dtype="<i8"))
    saved(tmp_path / "megatron" / "a.idx", header + b"".join(array.tobytes() for array in arrays))
    for name in ("a.npy", "bare.bin", "megatron", "megatron/a", "megatron/a.idx"):
        found = read(tmp_path / name, tokenizer=str(folder), dtype="uint16")
        assert [text for _, text in found] == TEXTS, name

    saved(tmp_path / "cut.npy", (tmp_path / "a.npy").read_bytes()[:-8])
    for name, settings, message in [
        ("a.npy", {}, "Name the source's `tokenizer`"),
        ("bare.bin", {"tokenizer": str(folder)}, "Set `dtype`"),
        ("megatron/a.bin", {"tokenizer": str(tmp_path / "a.npy")}, "not a tokenizer.json"),
        ("cut.npy", {"tokenizer": str(folder)}, "cut or damaged"),
    ]:
        with pytest.raises(InputError, match=message):
            read(tmp_path / name, **settings)


def test_the_builtin_sources(tmp_path):
    library = {file.name for file in find_files("builtin:python", tmp_path)}
    assert {"os.py", "json/decoder.py", "unittest/case.py"} <= library
    assert not any({"site-packages", "test", "tests"} & set(name.split("/")) for name in library)
    assert len(find_files("builtin:prose", tmp_path)) == 249
