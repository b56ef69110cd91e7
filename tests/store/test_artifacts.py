import os

import pytest

from mixlab import MixlabError
from mixlab.files import file_digest
from mixlab.store import memo
from mixlab.store.artifacts import Artifacts, Product


def commit(store, attempt, text):
    folder = store.attempt_folder("kind", "key", attempt)
    folder.mkdir(parents=True)
    (folder / "out.txt").write_text(text)
    store.commit(folder, Product(scores={"bpb": 1.25}), {"in": "digest"}, {})
    return folder


def test_the_first_manifest_wins():
    store = Artifacts()
    first, second = commit(store, "a", "first"), commit(store, "b", "second")
    assert store.find("kind", "key", {"in": "digest"}).folder == first
    assert not second.exists()


def edit_manifest(folder, old, new):
    manifest = folder.parent / "manifest.json"
    manifest.write_text(manifest.read_text().replace(old, new))


@pytest.mark.parametrize(
    "damage",
    [
        lambda folder: (folder / "out.txt").write_text("firsT"),
        lambda folder: (folder / "out.txt").unlink(),
        lambda folder: edit_manifest(folder, "1.25", "1.26"),
        lambda folder: edit_manifest(folder, "}", ""),
        lambda folder: edit_manifest(folder, '"in": "digest"', '"in": "other"'),
    ],
)
def test_a_damaged_output_or_one_from_other_inputs_is_not_cached(damage):
    damage(commit(Artifacts(), "a", "first"))
    assert Artifacts().find("kind", "key", {"in": "digest"}) is None


def test_a_newer_format_is_refused_rather_than_replaced():
    edit_manifest(commit(Artifacts(), "a", "first"), '"format": 1', '"format": 99')
    with pytest.raises(MixlabError, match="newer mixlab"):
        Artifacts().find("kind", "key", {"in": "digest"})


def test_fault_15_a_remembered_digest_notices_an_edit_that_keeps_size_and_mtime(
    tmp_path, monkeypatch
):
    reads = []
    monkeypatch.setattr(memo, "SETTLED_NS", 0)
    monkeypatch.setattr(memo, "file_digest", lambda path: reads.append(path) or file_digest(path))
    path = tmp_path / "corpus.txt"
    path.write_text("abc")
    before, stat = memo.digests([path]), path.stat()
    assert (memo.digests([path]), len(reads)) == (before, 1)
    while path.stat().st_ctime_ns == stat.st_ctime_ns:
        path.write_text("abd")
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert memo.digests([path]) == [file_digest(path)] != before
