import os
import signal
import subprocess
import sys

import pytest
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.config import Config
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import event, make_url, text

from mixlab import MixlabError
from mixlab.environment import database_id, guard_database_creation
from mixlab.errors import UnavailableError
from mixlab.lineage.db.database import HEAD, database_url, engine, transaction
from mixlab.lineage.db.locks import is_held, lock
from mixlab.lineage.db.tables import Base, StudyRow
from tests.commands import wait_until
from tests.crowd import crowd_lineage, lookups


def test_the_migrations_build_exactly_the_tables(backend):
    config = Config()
    config.set_main_option("script_location", "mixlab:_alembic")
    assert ScriptDirectory.from_config(config).get_current_head() == HEAD
    with transaction() as session:
        context = MigrationContext.configure(session.connection())
        assert context.get_current_revision() == HEAD
        assert compare_metadata(context, Base.metadata) == []


def test_a_newer_database_is_refused(backend):
    with transaction() as session:
        session.execute(text("UPDATE alembic_version SET version_num = '9999'"))
    with pytest.raises(MixlabError, match="newer mixlab"), transaction():
        pass


def test_processes_that_start_together_migrate_once(backend):
    opening = "from mixlab.lineage.queue import free_slots; assert free_slots() == 100"
    started = [subprocess.Popen([sys.executable, "-c", opening]) for _ in range(3)]
    assert [process.wait() for process in started] == [0, 0, 0]


def test_the_first_releases_schema_is_upgraded_with_its_studies(backend):
    with engine(database_url()).begin() as connection:
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", "mixlab:_alembic")
        command.upgrade(config, "0004")
        connection.exec_driver_sql(
            "INSERT INTO studies (id, name, revision, digest, text, status, created_at) "
            "VALUES ('s', 'old', 1, '', '', 'finished', '2026-01-01 00:00:00')"
        )
    with transaction(write=False) as session:
        study = session.get_one(StudyRow, "s")
        assert (study.name, study.kept, study.identified) == ("old", True, False)


def test_a_wrong_password_is_named_at_once_and_not_shown(team, monkeypatch):
    url = make_url(team["MIXLAB_DATABASE_URL"]).set(password="not-the-password")
    monkeypatch.setenv("MIXLAB_DATABASE_URL", url.render_as_string(hide_password=False))
    with pytest.raises(MixlabError, match="authentication failed") as caught, transaction():
        pass
    assert not isinstance(caught.value, UnavailableError)
    assert "not-the-password" not in str(caught.value)


def test_a_lock_binds_other_machines_survives_a_restart_and_ends_with_its_holder(
    team, stack, tmp_path
):
    holder = "import mixlab.lineage.db.locks as l\nwith l.lock('x'): print(flush=True); input()"
    elsewhere = os.environ | {"MIXLAB_HOME": str(tmp_path / "elsewhere")}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}

    def holders():
        with transaction(write=False) as session:
            return session.scalar(text("SELECT count(*) FROM pg_locks WHERE locktype = 'advisory'"))

    def held(name):
        with transaction(write=False) as session:
            return is_held(session, name)

    with subprocess.Popen([sys.executable, "-c", holder], env=elsewhere, **pipes) as process:
        process.stdout.readline()
        stack.stop("postgres", signal.SIGINT)
        try:
            with pytest.raises(UnavailableError), transaction():
                pass
        finally:
            stack.start_postgres()
        wait_until(lambda: holders() == 1, process, seconds=30)
        wait_until(lambda: not held("y"), process, seconds=30)
        assert held("x")
        with lock("x", on_wait=process.kill):
            assert process.wait(10) == -signal.SIGKILL
    assert not held("x")


def test_lookups_do_no_more_work_among_ten_times_the_runs(tmp_path, monkeypatch):
    """Counts SQLite's instructions, which unlike time do not depend on the machine."""
    work, ticks = {}, []
    for runs in (1000, 10_000):
        monkeypatch.setenv("MIXLAB_HOME", str(tmp_path / str(runs)))
        crowd_lineage(runs)

        @event.listens_for(engine(database_url()), "connect")
        def count(connection, _):
            connection.set_progress_handler(lambda: ticks.append(1), 10)

        for name, ask in lookups(runs).items():
            ticks.clear()
            assert ask()
            work[name, runs] = len(ticks)
    for name in lookups(1000):
        assert 0 < work[name, 10_000] < 1.2 * work[name, 1000], work


def test_only_a_service_database_that_was_never_finished_is_removed(home):
    folder = home / "service"

    def interrupted_start():
        with guard_database_creation(folder):
            (folder / "service.db").touch()
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        interrupted_start()
    assert database_id(folder) is None
    with guard_database_creation(folder):
        assert not (folder / "service.db").exists()
        (folder / "service.db").write_text("whole")
    identity = database_id(folder)
    with pytest.raises(KeyboardInterrupt):
        interrupted_start()
    with guard_database_creation(folder):
        assert (folder / "service.db").read_text() == "whole"
    assert database_id(folder) == identity is not None
