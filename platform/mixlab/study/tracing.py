"""Follows a run back: to its steps and artifacts, to its model, and to any step's documents."""

from pathlib import Path
from typing import Any

from sqlalchemy import select
from sqlalchemy.orm import Session

from mixlab.errors import InputError, MixlabError
from mixlab.steps.tokenizer import load_tokenizer
from mixlab.steps.train import Train, last_checkpoint, tokens_role
from mixlab.store.artifacts import Artifact, is_whole
from mixlab.store.database import transaction
from mixlab.store.lineage import as_artifact, inputs_of
from mixlab.store.tables import ArtifactRow, RunRow, StepRow

MIN_PREFIX = 4


def _matching(session: Session, column: Any, prefix: str) -> str | None:
    query = select(column).where(column.startswith(prefix, autoescape=True)).distinct().limit(2)
    found: list[str] = list(session.scalars(query)) if len(prefix) >= MIN_PREFIX else []
    if len(found) > 1:
        raise InputError(f"Several ids start with '{prefix}'. Give more of it.")
    return found[0] if found else None


def _find_run(session: Session, prefix: str) -> RunRow:
    """Of the studies that share a run, the latest that has its model."""
    if (run_id := _matching(session, RunRow.id, prefix)) is None:
        raise InputError(f"No run has the id '{prefix}'. `mixlab results NAME` lists a study's.")
    query = select(RunRow).where(RunRow.id == run_id).order_by(RunRow.number.desc())
    return max(session.scalars(query), key=lambda row: row.steps[0].artifact_id is not None)


def trace(identifier: str) -> dict[str, Any]:
    """A run, or a step by its key, with every step behind it, nearest first."""
    with transaction() as session:
        found: dict[str, Any] = {"run": None}
        todo: list[tuple[StepRow, ArtifactRow | None]]
        if key := _matching(session, StepRow.key, identifier):
            step = session.get_one(StepRow, key)
            outputs = [attempt.artifact for attempt in step.attempts if attempt.artifact]
            todo = [(step, outputs[-1] if outputs else None)]
        else:
            run = _find_run(session, identifier)
            names = ("id", "name", "arm", "seed", "status", "tokens", "settings")
            found["run"] = {name: getattr(run, name) for name in names} | {
                "study": run.study.name,
                "revision": run.study.revision,
            }
            todo = [(session.get_one(StepRow, s.step_key), s.artifact) for s in run.steps[::-1]]
        steps: dict[str, Any] = {}
        for step, made in todo:
            if step.key not in steps:
                steps[step.key] = _describe(step, made)
                todo += inputs_of(session, step, made).values()
        return found | {"steps": list(steps.values())}


def _describe(step: StepRow, made: ArtifactRow | None) -> dict[str, Any]:
    artifact = as_artifact(made) if made else None
    return {
        "key": step.key,
        "kind": step.kind,
        "version": step.version,
        "name": step.label,
        "settings": step.settings,
        "inputs": {edge.role: edge.input_key for edge in step.inputs},
        "artifact": artifact and artifact.model_dump() | {"folder": str(artifact.folder)},
        "attempts": [
            {
                "id": attempt.id,
                "status": attempt.status,
                "error": attempt.error,
                "started_at": attempt.started_at.isoformat(),
                "ended_at": attempt.ended_at and attempt.ended_at.isoformat(),
                **attempt.origin,
            }
            for attempt in step.attempts
        ],
    }


def _stored(made: ArtifactRow | None, what: str) -> Artifact:
    if made is None or not is_whole(artifact := as_artifact(made)):
        raise MixlabError(f"The run's {what} is missing or damaged. Run its study to make it.")
    return artifact


def _training(session: Session, run: RunRow) -> tuple[Train, list[dict[str, Artifact]]]:
    """The run's training step, and each of its sources' `tokens`, `documents` and `tokenizer`."""
    step = session.get_one(StepRow, run.steps[0].step_key)
    training = Train.model_validate(step.settings)
    inputs = inputs_of(session, step, run.steps[0].artifact)
    sources = []
    for number in range(len(training.quotas)):
        tokenize, tokens = inputs[tokens_role(number)]
        behind = {role: made for role, (_, made) in inputs_of(session, tokenize, tokens).items()}
        sources.append(
            {r: _stored(made, "data") for r, made in {**behind, "tokens": tokens}.items()}
        )
    return training, sources


def model_of(run_id: str) -> tuple[Path, Artifact]:
    """The folder of a run's last checkpoint, and its tokenizer."""
    with transaction() as session:
        run = _find_run(session, run_id)
        checkpoint = last_checkpoint(_stored(run.steps[0].artifact, "model"))
        if checkpoint is None:
            raise MixlabError(f"The run {run.name} diverged before its first checkpoint.")
        return checkpoint, _training(session, run)[1][0]["tokenizer"]


def batch_of(run_id: str, step: int) -> dict[str, Any]:
    """The sequences of one training step, with the documents that each was cut from."""
    from mixlab.data.documents import stored_column

    with transaction() as session:
        run = _find_run(session, run_id)
        training, sources = _training(session, run)
    batches = training.batches({tokens_role(i): made["tokens"] for i, made in enumerate(sources)})
    try:
        batch = batches.at(step)
    except IndexError as error:
        raise InputError(str(error)) from None
    tokenizer = load_tokenizer(sources[0]["tokenizer"])
    ids = [stored_column(made["documents"].folder, "train", "id") for made in sources]
    sequences = [
        {
            "source": run.trained_on[source],
            "documents": [
                {
                    "id": ids[source][number].as_py(),
                    "start": start,
                    "end": end,
                    "text": tokenizer.decode(tokens[start:end]),
                }
                for number, tokens, start, end in segments
            ],
        }
        for source, segments in batch
    ]
    return {"run": run.id, "name": run.name, "step": step, "sequences": sequences}
