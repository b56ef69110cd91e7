"""Writes a study's revision, its runs and their outcomes into lineage."""

import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path

from sqlalchemy import select
from sqlalchemy.orm import Session, selectinload

from mixlab.analysis.results import Status
from mixlab.environment import home
from mixlab.files import json_digest
from mixlab.steps.step import Node
from mixlab.store.database import transaction
from mixlab.store.lineage import end_attempts, record_artifact
from mixlab.store.tables import AttemptRow, RunRow, RunStepRow, StepInputRow, StepRow, StudyRow
from mixlab.study.graph import Run
from mixlab.study.outcome import outcome_of
from mixlab.study.plan import Plan


def study_lock(name: str) -> Path:
    """Held for as long as any process is running the study."""
    return home() / "locks" / f"study-{json_digest(name)[:16]}"


def latest_revision(session: Session, name: str) -> StudyRow | None:
    query = select(StudyRow).where(StudyRow.name == name).order_by(StudyRow.revision.desc())
    return session.scalar(query.limit(1))


class Record:
    """One revision of a study. Whoever writes to it holds the study's lock."""

    def __init__(self, plan: Plan) -> None:
        """Goes on with the latest revision, unless the file or its sources have changed."""
        self.plan, study = plan, plan.study
        digest = json_digest([study.text, study.scale, [run.id for run in plan.runs]])
        with transaction() as session:
            _add_steps(session, plan.nodes)
            row = latest_revision(session, study.name)
            if row and row.status == "running":
                _end(session, row, "failed", KILLED)
            if row is None or row.digest != digest:
                row = StudyRow(
                    id=uuid.uuid4().hex[:16],
                    name=study.name,
                    revision=row.revision + 1 if row else 1,
                    digest=digest,
                    text=study.text,
                    scale=study.scale,
                    runs=[_run_row(position, run) for position, run in enumerate(plan.runs)],
                )
            row.status, row.error = "running", None
            for run, run_row in zip(plan.runs, row.runs, strict=True):
                run_row.cached = plan.complete(run)
            session.add(row)
            self.id, self.revision, self.tracked = row.id, row.revision, row.tracked
        self.settle(range(len(plan.runs)), {}, "queued")

    def settle(
        self, positions: Sequence[int], failures: Mapping[str, str], otherwise: Status
    ) -> None:
        """Brings the rows of the runs at these positions up to date with the plan's artifacts."""
        query = select(RunRow).where(RunRow.study_id == self.id, RunRow.position.in_(positions))
        with transaction() as session:
            known = set()
            for row in session.scalars(query.options(selectinload(RunRow.steps))).all():
                run = self.plan.runs[row.position]
                row.status, row.error, _, _ = outcome_of(run, self.plan, failures, otherwise)
                todo = [run.train, *run.evals.values()]
                while todo:
                    if (node := todo.pop()).key not in known:
                        known.add(node.key)
                        todo += node.inputs.values()
                        if node.key in self.plan.artifacts:
                            record_artifact(session, node.key, self.plan.artifacts[node.key])
                for step in row.steps:
                    artifact = self.plan.artifacts.get(step.step_key)
                    step.artifact_id = artifact.attempt if artifact else None

    def close(self, failures: Mapping[str, str], stopped: Status | None, error: str | None) -> None:
        """`stopped` says why the study did not run to its end, if it did not."""
        self.settle(range(len(self.plan.runs)), failures, stopped or "failed")
        whole = all(map(self.plan.complete, self.plan.runs))
        with transaction() as session:
            status = "finished" if whole else stopped or "failed"
            _end(session, session.get_one(StudyRow, self.id), status, None if whole else error)

    def note(self, **columns: str | None) -> None:
        with transaction() as session:
            row = session.get_one(StudyRow, self.id)
            for name, value in columns.items():
                setattr(row, name, value)


KILLED = "The process that ran the study was killed. Run it again to resume."


def _end(session: Session, row: StudyRow, status: str, error: str | None) -> None:
    row.status, row.error = status, error
    for run in row.runs:
        if run.status in ("queued", "running"):
            run.status = status
    end_attempts(session, AttemptRow.study_id == row.id, status, error)


def _add_steps(session: Session, nodes: Sequence[Node]) -> None:
    for start in range(0, len(nodes), 500):
        part = nodes[start : start + 500]
        keys = [node.key for node in part]
        known = set(session.scalars(select(StepRow.key).where(StepRow.key.in_(keys))))
        session.add_all(
            StepRow(
                key=node.key,
                kind=node.step.kind,
                version=node.step.version,
                label=node.label,
                settings=node.step.model_dump(mode="json"),
                inputs=[StepInputRow(role=r, input_key=n.key) for r, n in node.inputs.items()],
            )
            for node in part
            if node.key not in known
        )
        session.flush()


def _run_row(position: int, run: Run) -> RunRow:
    steps = [RunStepRow(position=0, step_key=run.train.key)] + [
        RunStepRow(position=i, step_key=node.key, metric=metric, basis=run.basis(metric))
        for i, (metric, node) in enumerate(run.evals.items(), 1)
    ]
    return RunRow(
        position=position,
        id=run.id,
        name=run.name,
        arm_name=run.arm.name,
        arm=run.arm.values,
        baseline=run.arm.baseline,
        seed=run.seed,
        settings=run.arm.settings.model_dump(mode="json"),
        tokens=run.tokens,
        trained_on=run.trained_on,
        status="queued",
        steps=steps,
    )
