import os

from mixlab.files import file_digest
from mixlab.storage import memo


def test_fault_15_a_remembered_digest_notices_an_edit_that_keeps_size_and_mtime(
    tmp_path, monkeypatch
):
    reads = []
    monkeypatch.setattr(memo, "SETTLED_NS", 0)
    monkeypatch.setattr(memo, "file_digest", lambda path: reads.append(path) or file_digest(path))
    path = tmp_path / "corpus.txt"
    path.write_text("abc")
    before, stat = memo.file_digests([path]), path.stat()
    assert (memo.file_digests([path]), len(reads)) == (before, 1)
    while path.stat().st_ctime_ns == stat.st_ctime_ns:
        path.write_text("abd")
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert memo.file_digests([path]) == [file_digest(path)] != before
