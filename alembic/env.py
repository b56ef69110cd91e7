"""Runs lineage migrations on the connection that mixlab passes in, or on `-x url=...`."""

from alembic import context
from sqlalchemy import Connection, create_engine

from mixlab.lineage.db.tables import Base


def migrate(connection: Connection) -> None:
    context.configure(connection, target_metadata=Base.metadata, render_as_batch=True)
    with context.begin_transaction():
        context.run_migrations()


if "connection" in context.config.attributes:
    migrate(context.config.attributes["connection"])
else:
    with create_engine(context.get_x_argument(as_dictionary=True)["url"]).begin() as opened:
        migrate(opened)
