"""The queue, each study's steps, sources' addresses, and what a shared server needs of a study."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def _study() -> sa.Column[str]:
    return sa.Column("study_id", sa.String(), sa.ForeignKey("studies.id"), nullable=False)


def _step() -> sa.Column[str]:
    return sa.Column("step_key", sa.String(), sa.ForeignKey("steps.key"), nullable=False)


def upgrade() -> None:
    op.add_column("studies", sa.Column("folder", sa.String(), nullable=False, server_default=""))
    op.add_column("studies", sa.Column("flow_run_id", sa.String()))
    for name, default in (("kept", sa.true()), ("cancel_requested", sa.false())):
        op.add_column(
            "studies", sa.Column(name, sa.Boolean(), nullable=False, server_default=default)
        )
    op.create_index("ix_studies_created_at", "studies", ["created_at", "id"])
    op.create_index("ix_studies_status", "studies", ["status", "created_at", "id"])

    op.create_table(
        "study_steps", _study(), _step(), sa.PrimaryKeyConstraint("study_id", "step_key")
    )
    op.create_index("ix_study_steps_step_key", "study_steps", ["step_key"])
    op.execute(
        """
        INSERT INTO study_steps (study_id, step_key)
        WITH RECURSIVE used (study_id, step_key) AS (
            SELECT study_id, step_key FROM runs JOIN run_steps ON run_number = number
            UNION
            SELECT study_id, input_key FROM used JOIN step_inputs USING (step_key)
        )
        SELECT study_id, step_key FROM used
        """
    )
    op.create_table(
        "sources",
        sa.Column("address", sa.String(), nullable=False),
        _step(),
        sa.PrimaryKeyConstraint("address", "step_key"),
    )
    op.create_index("ix_sources_step_key", "sources", ["step_key"])
    op.create_table(
        "jobs",
        sa.Column("number", sa.Integer(), primary_key=True),
        _study(),
        sa.Column("flow_run_id", sa.String(), unique=True),
        sa.Column("only_data", sa.Boolean(), nullable=False),
        sa.Column("tries", sa.Integer(), nullable=False),
        sa.Column("cancelled", sa.Boolean(), nullable=False),
        sqlite_autoincrement=True,
    )
    op.create_index("ix_jobs_study_id", "jobs", ["study_id"])
    op.create_table(
        "requests",
        sa.Column("key", sa.String(), primary_key=True),
        sa.Column("digest", sa.String(), nullable=False),
        _study(),
    )
