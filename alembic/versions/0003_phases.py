"""A run has phases, each with its own sources."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.add_column("runs", sa.Column("phases", sa.JSON(), nullable=False, server_default="{}"))
    runs = sa.table(
        "runs", sa.column("number"), sa.column("trained_on", sa.JSON), sa.column("phases", sa.JSON)
    )
    steps = sa.table("run_steps", *map(sa.column, ("run_number", "position", "step_key")))
    trainings = sa.select(runs.c.number, runs.c.trained_on, steps.c.step_key).where(
        steps.c.run_number == runs.c.number, steps.c.position == 0
    )
    for number, sources, key in op.get_bind().execute(trainings).all():
        phases = {"main": {"from": None, "key": key, "sources": sources}}
        op.get_bind().execute(runs.update().where(runs.c.number == number).values(phases=phases))
    op.drop_column("runs", "trained_on")
