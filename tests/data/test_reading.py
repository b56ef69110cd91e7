import gzip
import lzma

import pytest

from mixlab import InputError
from mixlab.data import reading
from mixlab.data.reading import Reader
from mixlab.data.sources import Reading, find_files

RECORDS = '{"id": "a", "text": " one é\\n"}\n{"id": "b", "text": "two"}\n'


def read(path, **settings):
    return list(Reader(find_files(path.name, path.parent), Reading(**settings)))


def saved(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", RECORDS),
        ("a.JSONL", RECORDS.replace("\n{", "\r\n\r\n{").rstrip()),
        ("a [1].jsonl", RECORDS.encode("utf-8-sig")),
        ("a.jsonl", RECORDS.encode("utf-16")),
        ("a.jsonl", RECORDS.encode("utf-16-le")),
        ("a.jsonl.gz", gzip.compress(RECORDS.encode())),
        ("a.jsonl", gzip.compress(RECORDS.encode())),
        ("a.jsonl.gz", RECORDS),
        ("a.json", RECORDS),
        ("a.txt", RECORDS),
        ("a.jsonl", RECORDS.replace('"text"', '"Content"')),
    ],
)
def test_records_as_people_save_them(tmp_path, name, content):
    assert read(saved(tmp_path / name, content)) == [("a", " one é\n"), ("b", "two")]


def test_fault_8_unicode_separators_do_not_split_records(tmp_path):
    path = saved(tmp_path / "a.jsonl", '{"text": "a\u2028b\u2029c\x85d"}\n{"text": "e"}\n')
    assert [text for _, text in read(path)] == ["a\u2028b\u2029c\x85d", "e"]


def test_a_folder_is_read_in_order_and_counts_what_it_leaves_out(tmp_path):
    files = {"b.py": "x\r\ny", "a/c.jsonl": RECORDS, "empty.txt": "", ".git/HEAD": "ref"}
    for name, content in {**files, "logo.png": b"\x89PNG\0\0", "zero.jsonl": ""}.items():
        saved(tmp_path / "src" / name, content)
    (tmp_path / "src" / "a" / "loop").symlink_to(tmp_path / "src")
    reader = Reader(find_files("src", tmp_path), Reading())
    assert list(reader) == [("a/c.jsonl:a", " one é\n"), ("a/c.jsonl:b", "two"), ("b.py", "x\ny")]
    assert reader.skipped == {"empty": 1, "binary": 1}


def test_a_glob_under_a_folder_with_brackets(tmp_path):
    for name in ("x.txt", "deep/y.txt", "z.md"):
        saved(tmp_path / "data [v2]" / name, "text")
    found = find_files("data [v2]/**/*.txt", tmp_path)
    assert [file.name for file in found] == ["deep/y.txt", "x.txt"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", RECORDS + '{"text": "cut', r"a.jsonl, line 3: not valid JSON"),
        ("a.jsonl", '{"body": "x"}', r"line 1: .*\(body\).*`field`"),
        ("a.jsonl", '{"text": "x", "content": "y"}', "cannot tell"),
        ("a.jsonl", '{"text": null}', "is null, not a string"),
        ("a.jsonl", "[\n{}\n]", "a JSON array starts here"),
        ("a.jsonl", "[1]", "not a JSON object"),
        ("a.jsonl", '{"text": "\\ud83d"}', "surrogate"),
        ("a.jsonl", RECORDS.encode("cp1252"), "line 1: this is not utf-8.*`encoding`"),
        ("a.txt", "a\nb é".encode("cp1252"), "line 2: this is not utf-8"),
        ("a.jsonl.gz", gzip.compress(RECORDS.encode())[:-9], "cut or damaged"),
        ("a.jsonl", lzma.compress(RECORDS.encode()), "xz format"),
        ("a.json", '[\n{"text": "x"}\n]', "not JSON Lines"),
        ("a.csv", "id,text\n1,x\n", "not JSON Lines"),
        ("a.bin", b"\x01\0\0\0\x02", "binary"),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        read(saved(tmp_path / name, content))


def test_settings_settle_what_is_unclear(tmp_path):
    path = saved(tmp_path / "a.jsonl", '{"body": "é"}'.encode("cp1252"))
    assert read(path, field="body", encoding="cp1252") == [("1", "é")]
    assert read(path, format="text", encoding="cp1252") == [("1", '{"body": "é"}')]


@pytest.mark.parametrize("name", ["a.jsonl", "a.txt"])
def test_a_document_past_the_limit_is_refused(tmp_path, monkeypatch, name):
    monkeypatch.setattr(reading, "MAX_DOCUMENT", 20)
    with pytest.raises(InputError, match="may have 20 characters"):
        read(saved(tmp_path / name, "x" * 21))


def test_the_builtin_sources(tmp_path):
    library = {file.name for file in find_files("builtin:python", tmp_path)}
    assert {"os.py", "json/decoder.py", "unittest/case.py"} <= library
    assert not any({"site-packages", "test", "tests"} & set(name.split("/")) for name in library)
    assert len(find_files("builtin:prose", tmp_path)) == 249
