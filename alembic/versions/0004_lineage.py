"""Create the tables of the first release: studies, runs, steps, attempts, scores and the queue."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = None

TIME = sa.DateTime(timezone=True)


def _required(kind: Any, *names: str, **options: Any) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind, nullable=False, **options) for name in names]


def _optional(kind: Any, *names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind) for name in names]


def _reference(name: str, target: str, *, nullable: bool = False, **options: Any) -> sa.Column[str]:
    return sa.Column(name, sa.String, sa.ForeignKey(target), nullable=nullable, **options)


def upgrade() -> None:
    op.create_table(
        "steps",
        sa.Column("key", sa.String, primary_key=True),
        *_required(sa.String, "kind", "label"),
        *_required(sa.Integer, "version"),
        *_required(sa.JSON, "settings"),
    )
    op.create_table(
        "step_inputs",
        _reference("step_key", "steps.key", primary_key=True),
        sa.Column("role", sa.String, primary_key=True),
        _reference("input_key", "steps.key", index=True),
    )
    op.create_table(
        "sources",
        sa.Column("address", sa.String, primary_key=True),
        _reference("step_key", "steps.key", primary_key=True, index=True),
    )
    op.create_table(
        "studies",
        sa.Column("id", sa.String, primary_key=True),
        *_required(sa.String, "name", "digest", "text", "status"),
        *_required(sa.Integer, "revision"),
        *_optional(sa.String, "scale", "error", "report", "tracked", "flow_run_id"),
        *_required(TIME, "created_at"),
        *_required(sa.String, "folder", server_default=""),
        *_required(sa.Boolean, "kept", server_default=sa.true()),
        *_required(sa.Boolean, "cancel_requested", server_default=sa.false()),
        sa.UniqueConstraint("name", "revision"),
        sa.Index("ix_studies_created_at", "created_at", "id"),
        sa.Index("ix_studies_status", "status", "created_at", "id"),
    )
    op.create_table(
        "study_steps",
        _reference("study_id", "studies.id", primary_key=True),
        _reference("step_key", "steps.key", primary_key=True, index=True),
    )
    op.create_table(
        "attempts",
        sa.Column("id", sa.String, primary_key=True),
        _reference("step_key", "steps.key", index=True),
        _reference("study_id", "studies.id", nullable=True, index=True),
        *_required(sa.String, "status"),
        *_optional(sa.String, "error"),
        *_required(sa.JSON, "origin"),
        *_required(TIME, "started_at"),
        *_optional(TIME, "ended_at"),
    )
    op.create_table(
        "artifacts",
        _reference("attempt_id", "attempts.id", primary_key=True),
        *_required(sa.String, "digest", index=True),
        *_required(sa.String, "location"),
        *_required(sa.JSON, "inputs", "files", "facts", "notes"),
        *_optional(sa.String, "diverged"),
    )
    op.create_table(
        "scores",
        _reference("artifact_id", "artifacts.attempt_id", primary_key=True),
        sa.Column("measure", sa.String, primary_key=True),
        *_required(sa.Double, "value"),
    )
    op.create_table(
        "runs",
        sa.Column("number", sa.Integer, primary_key=True),
        _reference("study_id", "studies.id", index=True),
        *_required(sa.Integer, "position"),
        *_required(sa.String, "id", index=True),
        *_required(sa.String, "name", "arm_name", "status"),
        *_optional(sa.String, "baseline", "error"),
        *_required(sa.BigInteger, "seed"),
        *_required(sa.Boolean, "cached"),
        *_required(sa.JSON, "arm", "settings", "tokens"),
        *_required(sa.JSON, "phases", "design", server_default="{}"),
    )
    op.create_table(
        "run_steps",
        sa.Column("run_number", sa.Integer, sa.ForeignKey("runs.number"), primary_key=True),
        sa.Column("position", sa.Integer, primary_key=True),
        *_optional(sa.String, "metric", "basis"),
        _reference("step_key", "steps.key", index=True),
        _reference("artifact_id", "artifacts.attempt_id", nullable=True),
    )
    op.create_table(
        "jobs",
        sa.Column("number", sa.Integer, primary_key=True),
        _reference("study_id", "studies.id", index=True),
        sa.Column("flow_run_id", sa.String, unique=True),
        *_required(sa.Boolean, "only_data", "cancelled"),
        *_required(sa.Integer, "tries"),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "requests",
        sa.Column("key", sa.String, primary_key=True),
        *_required(sa.String, "digest"),
        _reference("study_id", "studies.id"),
    )
