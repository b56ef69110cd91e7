"""The home is private, and one that cannot be written is named as the cause."""

import os
import secrets
import stat
import subprocess

import pytest

import mixlab
from mixlab import credentials, environment
from mixlab.lineage import queue
from tests.commands import command
from tests.examples import recorded, write_study


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def test_a_new_home_is_private(home):
    assert (environment.home(), mode(home)) == (home, 0o700)


def test_a_home_that_an_older_mixlab_left_open_is_closed(home, tmp_path):
    queue.submit(mixlab.plan(write_study(tmp_path)))
    home.chmod(0o755)
    command("results", "small")
    assert mode(home) == 0o700


def test_a_folder_with_other_uses_stays_open_and_our_part_of_it_does_not(home, tmp_path):
    home.mkdir()
    (home / "notes.txt").touch()
    for path, given in ((home, 0o755), (home / "notes.txt", 0o644)):
        path.chmod(given)
    queue.submit(mixlab.plan(write_study(tmp_path)))
    assert (home / "lineage.db").stat().st_size
    open_to_others = [path.name for path in home.iterdir() if mode(path) & 0o077]
    assert (mode(home), open_to_others) == (0o755, ["notes.txt"])


@pytest.mark.parametrize("name", ["run", "plan", "train"])
def test_a_home_that_cannot_be_made_is_the_cause_and_the_study_is_not(tmp_path, name):
    (tmp_path / "file").touch()
    _, said = command(name, write_study(tmp_path), home=tmp_path / "file" / "home", status=1)
    assert f"mixlab: MIXLAB_HOME cannot be written: {tmp_path}/file/home: A file" in said
    assert "set MIXLAB_HOME" in said


@pytest.mark.long
@pytest.mark.parametrize("used", [True, False])
def test_a_read_only_home_is_the_cause_and_its_results_can_still_be_read(tmp_path, used):
    home, study = tmp_path / "disk" / "home", write_study(tmp_path)
    home.parent.mkdir()
    os.environ["MIXLAB_HOME"] = str(home)
    if used:
        recorded(study)
    script = 'mount --bind "$0" "$0" && mount -o remount,bind,ro "$0" && exec "$@"'
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, str(home.parent)]
    if subprocess.run([*prefix, "true"], check=False).returncode:
        pytest.skip("This user cannot mount a folder read-only.")
    for arguments in (["run", study], ["train", study], ["serve"]):
        _, said = command(*arguments, fresh=True, prefix=prefix, status=1)
        assert f"mixlab: MIXLAB_HOME cannot be written: {home}: Read-only file system." in said
    if used:
        assert "small" in command("results", "small", fresh=True, prefix=prefix)[0]


def test_two_first_uses_of_a_secret_agree(tmp_path, monkeypatch):
    secret, generate, others = credentials.API_TOKEN, secrets.token_urlsafe, []

    def after_another_process(size):
        monkeypatch.setattr(secrets, "token_urlsafe", generate)
        others.append(secret.get_or_create(tmp_path))
        return generate(size)

    monkeypatch.setattr(secrets, "token_urlsafe", after_another_process)
    assert [secret.get_or_create(tmp_path)] == others
