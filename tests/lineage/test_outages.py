"""Postgres suspended, demoted or locked, and SQLite damaged or locked: each is named in time."""

import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psutil
import psycopg
import pytest
from fastapi.testclient import TestClient
from sqlalchemy import make_url, text

import mixlab
from mixlab import MixlabError
from mixlab.api.app import create_app
from mixlab.errors import UnavailableError
from mixlab.lineage.db import lock_wait, locks, postgres
from mixlab.lineage.db.database import database_name, database_url, transaction
from mixlab.lineage.db.locks import last_failure, lock
from mixlab.lineage.queue import free_slots
from mixlab.retry import announce_to, with_retries
from mixlab.storage import artifact_storage
from tests.commands import as_json, checkpoints_in, command, start, wait_until
from tests.examples import write_study
from tests.suspending import suspended


@contextmanager
def short_limits():
    """Only for calls that must fail: on a busy machine, sound ones could pass these limits."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(postgres, "SILENCE_SECONDS", 0.3)
        patch.setattr(locks, "_TURN_SECONDS", 0.3)
        yield


def ask(query, *, write=False):
    with transaction(write=write) as session:
        return session.scalar(text(query))


@contextmanager
def other_process(block, **settings):
    """Stays within the block, which is Python's text."""
    imports = (
        "from mixlab.lineage.db.database import transaction; "
        "from mixlab.lineage.db.locks import lock"
    )
    program = f"{imports}\nwith {block}: print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], env=os.environ | settings, **pipes) as p:
        try:
            assert p.stdout.readline()
            yield p
        finally:
            p.kill()


@pytest.mark.long
def test_a_suspended_postgres_gives_503_within_the_patience_and_keeps_the_locks(
    team, stack, monkeypatch
):
    holders = "SELECT array_agg(pid) FROM pg_locks WHERE locktype = 'advisory'"
    api, heard = TestClient(create_app("token"), headers={"Authorization": "Bearer token"}), []
    with lock("study"), announce_to(heard.append):
        before = ask(holders)
        with suspended(stack.process("postgres")), short_limits():
            answer = api.get("/v1/studies")
            assert answer.status_code == 503
            assert database_name() in answer.json()["detail"]
            # The outage is already older than this, so the wait is not begun anew.
            monkeypatch.setenv("MIXLAB_PATIENCE_SECONDS", "1")
            with pytest.raises(UnavailableError, match="lineage database"):
                with_retries(free_slots)()
            with pytest.raises(UnavailableError), lock("other", patient=False):
                pass
            assert heard == []
        monkeypatch.delenv("MIXLAB_PATIENCE_SECONDS")
        assert with_retries(free_slots)() == 100
        with lock("other"):
            assert before[0] in ask(holders)


@pytest.mark.long
def test_a_run_gives_up_on_a_suspended_postgres_and_says_why(team, stack, tmp_path):
    mixture = {"shares": {"code": 0.5, "text": "rest"}, "tokens": 400 * 256}
    study = write_study(tmp_path, mixture=mixture, compute={"checkpoint_every": 10})
    process = start("run", study, services={"MIXLAB_PATIENCE_SECONDS": "10"})
    try:
        wait_until(lambda: checkpoints_in(artifact_storage()), process)
        with suspended(stack.process("postgres")):
            errors = process.communicate(timeout=240)[1]
    finally:
        process.kill()
    assert (process.returncode, "Traceback" in errors) == (1, False), errors
    assert database_name() in errors
    assert database_name() in wait_until(lambda: mixlab.results("small").error)


def test_a_long_statement_goes_on_and_a_suspended_backend_does_not(team, monkeypatch):
    with transaction() as session, monkeypatch.context() as patch:
        backend = psutil.Process(session.scalar(text("SELECT pg_backend_pid()")))
        patch.setattr(postgres, "SILENCE_SECONDS", 0.7)
        assert session.scalar(text("SELECT 7 FROM pg_sleep(3)")) == 7

    def read_while_suspended():
        with transaction(write=False) as session, suspended(backend), short_limits():
            session.execute(text("SELECT 1"))

    with pytest.raises(UnavailableError, match="does not answer"):
        read_while_suspended()
    assert free_slots() == 100


def test_a_wait_for_a_service_is_announced_once(monkeypatch, capsys):
    failures = [UnavailableError("S3 does not answer.")] * 2

    def work():
        if failures:
            raise failures.pop()
        return "done"

    assert with_retries(work)() == "done"
    assert capsys.readouterr().err == "S3 does not answer. Waiting for up to 300 s more.\n"


def test_a_writer_that_never_ends_is_named_and_not_waited_for(backend, monkeypatch):
    monkeypatch.setenv("MIXLAB_PATIENCE_SECONDS", "1")
    free_slots()
    with other_process("transaction()") as writer, suspended(psutil.Process(writer.pid)):
        with pytest.raises(UnavailableError, match=f"turn to write .*process {writer.pid} "):
            with_retries(ask)("SELECT 1", write=True)
        assert free_slots() == 100
    monkeypatch.delenv("MIXLAB_PATIENCE_SECONDS")
    assert with_retries(ask)("SELECT 1", write=True) == 1


def test_whoever_waits_for_a_lock_is_told_its_holder(backend, tmp_path, monkeypatch):
    monkeypatch.setattr(lock_wait, "SILENT_SECONDS", 0)
    elsewhere = {"MIXLAB_HOME": str(tmp_path / "elsewhere")} if backend == "team" else {}
    heard = []

    def take(**how):
        with lock("study s", **how):
            return True

    with ThreadPoolExecutor(1) as pool, other_process("lock('study s')", **elsewhere) as holder:
        named = f"the lock 'study s', which mixlab (process {holder.pid} on "
        monkeypatch.setenv("MIXLAB_PATIENCE_SECONDS", "0")
        with pytest.raises(UnavailableError) as caught:
            take(patient=False)
        assert named in str(caught.value)
        monkeypatch.delenv("MIXLAB_PATIENCE_SECONDS")
        with announce_to(heard.append):
            taken = pool.submit(take)
            assert named in wait_until(lambda: heard)[0]
    assert taken.result()


def test_a_lock_keeps_the_failure_of_its_last_holder():
    with pytest.raises(UnavailableError), lock("study s"):
        raise UnavailableError("Postgres is away.")
    assert last_failure("study s") == "Postgres is away."
    with lock("study s"):
        assert last_failure("study s") == "Postgres is away."
    assert last_failure("study s") is None
    with pytest.raises(UnavailableError), lock("study s"):
        raise UnavailableError("Postgres is away.")
    with other_process("lock('study s')") as holder:
        holder.send_signal(signal.SIGKILL)
    assert last_failure("study s") is None


def test_a_demoted_primary_is_waited_for(team, stack):
    name, heard = make_url(team["MIXLAB_DATABASE_URL"]).database, []

    def set_default(read_only):
        with psycopg.connect(stack.database_url("postgres"), autocommit=True) as admin:
            admin.execute(f"ALTER DATABASE {name} SET default_transaction_read_only={read_only}")

    free_slots()
    with transaction() as session:  # the pool's connection stays read-only until it is replaced
        session.execute(text("SET default_transaction_read_only = on"))
    set_default("on")
    with announce_to(lambda message: (heard.append(message), set_default("off"))):
        write = "UPDATE alembic_version SET version_num = version_num RETURNING 1"
        assert with_retries(ask)(write, write=True) == 1
    assert "read-only" in heard[0]


def test_several_hosts_are_tried_with_the_addresses_own_options(team, monkeypatch):
    url = make_url(team["MIXLAB_DATABASE_URL"])
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        hosts = f"127.0.0.1:{closed.getsockname()[1]},127.0.0.1:{url.port}"
        address = f"postgresql://{url.username}:{url.password}@{hosts}/{url.database}"
        monkeypatch.setenv("MIXLAB_DATABASE_URL", f"{address}?connect_timeout=17")
        with transaction() as session:
            used = session.connection().connection.driver_connection.info.get_parameters()
    assert (used["port"], used["connect_timeout"]) == (str(url.port), "17")
    assert used["target_session_attrs"] == "read-write"
    assert str(url.port) in database_name()
    assert url.password not in database_name()


@pytest.mark.parametrize(
    "password", ["one@kumquat", "one@kum/quat", "@kumquat:1", "a@b@kumquat", "a@kum?quat=1"]
)
def test_a_password_with_an_at_sign_is_refused_and_not_shown(password, monkeypatch):
    monkeypatch.setenv("MIXLAB_DATABASE_URL", f"postgresql://me:{password}@127.0.0.1:1/lineage")
    output, errors = command("results", "s", "--json", status=2)
    assert "%40" in errors
    assert "kum" not in output + errors


@pytest.mark.parametrize(
    ("given", "user", "password"),
    [
        ("me:a%40b@h/d", "me", "a@b"),
        ("me@server:a/b#c?d:e,f@h/d", "me@server", "a/b#c?d:e,f"),
        ("me:a,b/c@h:1,[::1]:2/d?sslmode=require", "me", "a,b/c"),
        ("me:a,b@h/d?application_name=me@lab", "me", "a,b"),
    ],
)
def test_other_signs_in_a_password_are_taken_as_they_are(given, user, password):
    url = database_url(f"postgresql://{given}")
    assert (url.username, url.password, url.database) == (user, password, "d")
    assert password not in database_name(url)


@pytest.mark.parametrize("damage", [lambda data: data[: len(data) // 2], lambda data: b"x" * 9999])
def test_a_damaged_lineage_file_gets_its_remedy(home, damage):
    free_slots()
    (path := home / "lineage.db").write_bytes(damage(path.read_bytes()))
    error = as_json("results", "s", status=1)["error"]
    assert f"{path} is damaged" in error
    assert "move it away" in error
    path.rename(home / "damaged.db")
    assert free_slots() == 100


def test_a_failure_names_its_own_database_when_two_are_open(team, tmp_path):
    local = database_url(f"sqlite:///{tmp_path}/other.db")
    failing = pytest.raises(MixlabError, match=r"other\.db failed")
    with failing, transaction(url=local) as outer, transaction():
        outer.execute(text("SELECT * FROM missing"))
