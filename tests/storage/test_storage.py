"""A folder and a bucket must behave alike."""

import os
import pickle
import signal
import threading

import pytest

from mixlab import MixlabError
from mixlab.errors import UnavailableError
from mixlab.storage import artifact_storage, cache, s3
from mixlab.storage.folder import FolderStorage
from mixlab.storage.storage import DamagedError


@pytest.fixture
def storage(backend):
    return artifact_storage()


def keep(storage, folder, data=b"data", name="inner/file"):
    with storage.staging_folder(folder) as path:
        (path / name).parent.mkdir(exist_ok=True)
        (path / name).write_bytes(data)
        return storage.persist(folder, [name])


def on_another_machine(monkeypatch, tmp_path):
    monkeypatch.setenv("MIXLAB_HOME", str(tmp_path / "another"))


def test_the_first_write_wins_unless_asked_to_replace(storage):
    assert storage.read("a/é b+%.json") is None
    storage.write("a/é b+%.json", "first", replace=False)
    with pytest.raises(FileExistsError):
        storage.write("a/é b+%.json", "second", replace=False)
    assert storage.read("a/é b+%.json") == "first"
    storage.write("a/é b+%.json", "third")
    assert (storage.read("a/é b+%.json"), [*storage.list_files("a")]) == ("third", ["é b+%.json"])


def test_fault_26_removing_a_folder_leaves_its_sibling_whole(storage, monkeypatch):
    monkeypatch.setattr(s3, "PAGE", 3)
    for folder in ("step-10", "step-100"):
        for number in range(7):
            storage.write(f"run/{folder}/{number}", folder)
    storage.write("run/step-10.json", "beside")
    storage.remove_folder("run/step-10")
    assert storage.list_files("run/step-10") == {}
    sizes = {name: entry.size for name, entry in storage.list_files("run").items()}
    assert sizes == {"step-10.json": 6, **{f"step-100/{number}": 8 for number in range(7)}}


@pytest.mark.parametrize("damage", ["change", "remove"])
def test_damage_is_noticed_by_checking_and_by_reading(storage, damage, monkeypatch, tmp_path):
    files = keep(storage, "step")
    etags = {name: entry.etag for name, entry in storage.list_files("step").items()}
    on_another_machine(monkeypatch, tmp_path)
    assert storage.verify("step", files, etags)
    assert storage.verify("step", files, {"inner/file": "as after a restore"})
    if damage == "change":
        storage.write("step/inner/file", "dbta")
    else:
        storage.remove("step/inner/file")
    assert not storage.verify("step", files, etags)
    with pytest.raises(DamagedError, match="step"), storage.open_folder("step", files):
        pass


def test_a_large_file_goes_up_in_parts_and_comes_back_whole(team, monkeypatch, tmp_path):
    monkeypatch.setattr(s3, "PART_BYTES", 5 << 20)
    storage, data = artifact_storage(), os.urandom(11 << 20)
    files = keep(storage, "large", data)
    assert storage.list_files("large")["inner/file"].etag.endswith('-3"')
    on_another_machine(monkeypatch, tmp_path)
    with pickle.loads(pickle.dumps(storage)).open_folder("large", files) as folder:
        assert (folder / "inner/file").read_bytes() == data
        (folder / "inner/file").write_bytes(b"a spoiled copy")
    with storage.open_folder("large", files) as folder:
        assert (folder / "inner/file").read_bytes() == data
    assert team["AWS_SECRET_ACCESS_KEY"].encode() not in pickle.dumps(storage)


def test_the_cache_keeps_to_its_limit_but_never_drops_what_is_in_use(team, home, monkeypatch):
    monkeypatch.setenv("MIXLAB_CACHE_GB", "0.0000025")
    storage = artifact_storage()
    files = {name: keep(storage, name, name.encode() * 1000) for name in "abcd"}

    def cached():
        return {name for name in files if cache.cache_folder(storage.address(name)).exists()}

    assert cached() == {"c", "d"}
    with storage.open_folder("a", files["a"]) as held:
        for name in "bcd":
            with storage.open_folder(name, files[name]):
                pass
        assert (held / "inner/file").read_bytes() == b"a" * 1000
    assert cached() == {"a", "d"}
    assert (
        sum(entry.size for entry in FolderStorage(home).list_files("cache/artifacts").values())
        == 2000
    )


@pytest.mark.parametrize(
    ("setting", "value", "message"),
    [
        ("MIXLAB_ARTIFACTS", "s3://no-such-bucket/x", "bucket .* does not exist"),
        ("MIXLAB_ARTIFACTS", "gs://bucket", "a folder or s3://"),
        ("MIXLAB_ARTIFACTS", "s3://key:secret@bucket", "credentials in the environment"),
        ("AWS_SECRET_ACCESS_KEY", "wrong", "refused access"),
    ],
)
def test_a_wrong_setting_is_named(team, monkeypatch, setting, value, message):
    monkeypatch.setenv(setting, value)
    with pytest.raises(MixlabError, match=message):
        artifact_storage().read("anything")


@pytest.mark.long
def test_only_a_patient_bucket_sits_out_an_outage(team, stack):
    artifact_storage().write("kept", "still here")
    stack.stop("weed", signal.SIGTERM)
    returning = threading.Timer(1, stack.start_s3)
    try:
        with pytest.raises(UnavailableError, match="S3 does not answer"):
            artifact_storage().read("kept")
    finally:
        returning.start()
    assert artifact_storage(patient=True).read("kept") == "still here"
    returning.join()
