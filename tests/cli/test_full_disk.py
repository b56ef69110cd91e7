"""A real disk that fills up: a small tmpfs, in a mount namespace of its own."""

import errno
import re
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from mixlab.storage.folder import FolderStorage
from mixlab.train.checkpoints import Checkpoints
from tests.commands import as_json, checkpoints_in, command, start, wait_until
from tests.examples import scores_of, undisturbed, write_study
from tests.train.test_loop import latest_valid


@pytest.fixture
def small_disk(home):
    """Gives the home as this process sees it, and the words that start a command on that disk."""
    if not shutil.which("unshare"):
        pytest.skip("mounting a tmpfs takes Linux's user namespaces")
    home.mkdir()
    mount = 'mount -t tmpfs -o size=32m none "$0" && echo mounted && cat'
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
    process, storage = start("train", study, prefix=prefix), FolderStorage(seen / "artifacts")
    wait_until(lambda: checkpoints_in(storage), process)
    wait_until(lambda: fill(seen / "filler") and process.poll() is not None)
    errors = process.communicate()[1]
    assert process.returncode == 1
    assert "No space left" in errors or "The disk is full" in errors
    assert "Make room" in errors
    assert "Traceback" not in errors
    assert fill(seen / "filler")
    command("gc", "--delete", prefix=prefix, fresh=True)

    run = "checkpoints/" + "/".join(checkpoints_in(storage)[0].split("/")[:2])
    saved, notes = latest_valid(Checkpoints(storage, run))
    assert (saved.step >= 10, notes) == (True, [])
    (seen / "filler").unlink()
    (finished,) = as_json("train", study, prefix=prefix, fresh=True)["runs"]
    assert [finished["metrics"]] == scores_of(undisturbed(study, tmp_path / "other"))


def test_lineage_the_memo_and_locks_name_a_full_disk_or_do_without(small_disk):
    seen, prefix = small_disk
    program = """
from mixlab.storage.memo import memoized_once
from mixlab.lineage.db.database import transaction
from mixlab.lineage.db.locks import lock, last_failure
from mixlab.lineage.db.tables import StepRow
from mixlab.lineage.queue import free_slots
free_slots()
try:
    with lock("study s"):
        print(flush=True); input()
        with transaction() as session:
            session.add(StepRow(key="k", kind="k", version=1, label="", settings={}))
finally:
    print(memoized_once("key", free_slots), last_failure("study s"))
"""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([*prefix, sys.executable, "-c", program], text=True, **pipes) as process:
        process.stdout.readline()
        assert fill(seen / "filler")
        output, errors = process.communicate("\n")
    assert output.startswith("100 The disk is full")
    assert "DiskFullError: The disk is full" in errors


@pytest.mark.long
def test_a_run_on_a_full_disk_says_so_and_so_does_lineage_afterwards(tmp_path, small_disk):
    seen, prefix = small_disk
    mixture = {"shares": {"code": 0.5, "text": "rest"}, "tokens": 400 * 256}
    study = write_study(tmp_path, mixture=mixture, compute={"checkpoint_every": 10})
    process = start("run", study, prefix=prefix)
    wait_until(lambda: checkpoints_in(FolderStorage(seen / "artifacts")), process)
    wait_until(lambda: fill(seen / "filler") and process.poll() is not None)
    first = "".join(process.communicate())
    assert (process.returncode, fill(seen / "filler")) == (1, True)
    second = "".join(command("run", study, prefix=prefix, fresh=True, status=1))
    recorded = as_json("results", study, prefix=prefix, fresh=True)["error"]
    for said in (first, second, recorded):
        assert "The disk is full" in said
        assert not re.search("Traceback|Delete|killed", said)

    (seen / "filler").unlink()
    assert as_json("run", study, prefix=prefix, fresh=True)["status"] == "finished"
    with closing(sqlite3.connect(shutil.copy(seen / "lineage.db", tmp_path))) as lineage:
        causes = lineage.execute("SELECT error FROM attempts WHERE status = 'failed'").fetchall()
    assert causes
    assert all("The disk is full" in cause for (cause,) in causes)
