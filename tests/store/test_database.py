import pytest
from alembic.autogenerate import compare_metadata
from alembic.config import Config
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import text

from mixlab import MixlabError
from mixlab.environment import database_id, opening_database
from mixlab.store.database import HEAD, transaction
from mixlab.store.tables import Table


def test_the_migrations_build_exactly_the_tables():
    config = Config()
    config.set_main_option("script_location", "mixlab:_alembic")
    assert ScriptDirectory.from_config(config).get_current_head() == HEAD
    with transaction() as session:
        context = MigrationContext.configure(session.connection())
        assert context.get_current_revision() == HEAD
        assert compare_metadata(context, Table.metadata) == []


def test_a_newer_database_is_refused():
    with transaction() as session:
        session.execute(text("UPDATE alembic_version SET version_num = '9999'"))
    with pytest.raises(MixlabError, match="newer mixlab"), transaction():
        pass


def test_only_a_service_database_that_was_never_finished_is_removed(home):
    folder = home / "service"

    def interrupted_start():
        with opening_database(folder):
            (folder / "service.db").touch()
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        interrupted_start()
    assert database_id(folder) is None
    with opening_database(folder):
        assert not (folder / "service.db").exists()
        (folder / "service.db").write_text("whole")
    identity = database_id(folder)
    with pytest.raises(KeyboardInterrupt):
        interrupted_start()
    with opening_database(folder):
        assert (folder / "service.db").read_text() == "whole"
    assert database_id(folder) == identity is not None
