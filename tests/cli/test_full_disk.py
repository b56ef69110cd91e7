"""A real disk that fills up: a small tmpfs, in a mount namespace of its own."""

import errno
import shutil
import subprocess
from pathlib import Path

import pytest

from mixlab.storage.folder import Folder
from mixlab.train.checkpoints import Checkpoints
from tests.commands import as_json, checkpoints_in, start, wait_until
from tests.examples import scores_of, undisturbed, write_study


@pytest.fixture
def small_disk(home):
    """Gives the home as this process sees it, and the words that start a command on that disk."""
    if not shutil.which("unshare"):
        pytest.skip("mounting a tmpfs takes Linux's user namespaces")
    home.mkdir()
    mount = 'mount -t tmpfs -o size=16m none "$0" && echo mounted && cat'
    holding = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, home]
    with subprocess.Popen(holding, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            pytest.skip("this user may not make a mount namespace")
        entering = ["nsenter", f"--target={holder.pid}", "--user", "--mount"]
        yield Path(f"/proc/{holder.pid}/root{home}"), [*entering, "--preserve-credentials"]


def fill(path):
    with path.open("ab", buffering=0) as file:
        try:
            while True:
                file.write(bytes(1 << 20))
        except OSError as error:
            return error.errno == errno.ENOSPC


def test_a_full_disk_is_named_and_leaves_the_last_checkpoint_whole(tmp_path, home, small_disk):
    seen, prefix = small_disk
    mixture = {"shares": {"code": 0.5, "text": "rest"}, "tokens": 400 * 256}
    study = write_study(tmp_path, mixture=mixture, compute={"checkpoint_every": 10})
    process, storage = start("train", study, prefix=prefix), Folder(seen / "artifacts")
    wait_until(lambda: checkpoints_in(storage), process)
    wait_until(lambda: fill(seen / "filler") and process.poll() is not None)
    errors = process.communicate()[1]
    assert process.returncode == 1
    assert "No space left" in errors or "The disk is full" in errors
    assert "Make room" in errors
    assert "Traceback" not in errors

    run = "checkpoints/" + "/".join(checkpoints_in(storage)[0].split("/")[:2])
    saved, notes = Checkpoints(storage, run).newest_whole()
    assert (saved.step >= 10, notes) == (True, [])
    (seen / "filler").unlink()
    (finished,) = as_json("train", study, prefix=prefix, fresh=True)["runs"]
    assert [finished["metrics"]] == scores_of(undisturbed(study, tmp_path / "other"))
