"""Record which store a database belongs to, and where each study is run from."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    op.add_column(
        "studies", sa.Column("identified", sa.Boolean(), nullable=False, server_default=sa.false())
    )
    op.create_table(
        "study_places",
        sa.Column("name", sa.String(), nullable=False),
        sa.Column("machine", sa.String(), nullable=False),
        sa.Column("folder", sa.String(), nullable=False),
        sa.Column("file", sa.String(), nullable=False),
        sa.Column("given_name", sa.String(), nullable=False),
        sa.PrimaryKeyConstraint("name", "machine", "folder", "file"),
    )
    op.create_index("ix_study_places_given_name", "study_places", ["given_name"])
    op.create_table(
        "binding",
        sa.Column("database_id", sa.String(), primary_key=True),
        sa.Column("store", sa.String(), nullable=False),
    )
