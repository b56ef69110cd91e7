# ruff: noqa: C408 - rows read best as keywords
"""A lineage database with many finished studies, and the questions that people ask of one."""

from collections import defaultdict
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import Any

from sqlalchemy import insert

from mixlab.files import json_digest
from mixlab.lineage.db.database import transaction
from mixlab.lineage.db.tables import Base
from mixlab.lineage.provenance import trace_lineage
from mixlab.lineage.results import list_studies, read_results
from mixlab.steps.origin import describe_origin

RUNS_EACH = 10
ORIGIN = describe_origin(device="cpu")
Rows = dict[str, list[dict[str, Any]]]


def _id(*parts: object) -> str:
    return json_digest(parts)[:16]


def _add_step(rows: Rows, study: str, kind: str, key: str, behind: str | None) -> None:
    rows["steps"].append(dict(key=key, kind=kind, version=1, label=kind, settings={}))
    rows["study_steps"].append(dict(study_id=study, step_key=key))
    if behind:
        rows["step_inputs"].append(dict(step_key=key, role="input", input_key=behind))
    rows["attempts"].append(dict(id=key, step_key=key, status="finished", origin=ORIGIN))
    facts = {"resumed_from": None, "precision": "fp32"}
    made = dict(inputs={"input": behind or ""}, files={}, facts=facts, notes=[])
    rows["artifacts"].append(dict(attempt_id=key, digest=key, location=key, **made))


def crowd_lineage(runs: int) -> None:
    rows: Rows = defaultdict(list)
    for number in range(runs):
        index, position = divmod(number, RUNS_EACH)
        study, source = _id("study", index), _id("source", index)
        if not position:
            created = datetime(2026, 1, 1, tzinfo=UTC) + timedelta(minutes=index)
            fixed = dict(revision=1, digest="", text="", status="finished", created_at=created)
            rows["studies"].append(dict(id=study, name=f"study {index}", **fixed))
            _add_step(rows, study, "documents", source, None)
            rows["sources"].append(dict(address=f"s3://corpora/{index}", step_key=source))
        trained, scored = _id("train", number), _id("bpb", number)
        _add_step(rows, study, "train", trained, source)
        _add_step(rows, study, "bpb", scored, trained)
        rows["scores"].append(dict(artifact_id=scored, measure="bpb", value=number % 7))
        arm, seed = divmod(position, 5)
        design = dict(
            group=None, varied=[], candidate_for=None, tuned=[], traits=dict(parameters=1)
        )
        rows["runs"].append(
            dict(number=number + 1, study_id=study, position=position, id=_id("run", number))
            | dict(name=str(position), arm_name=str(arm), arm={}, baseline="0" if arm else None)
            | dict(seed=seed, settings={"train": {"precision": "auto"}}, tokens={}, phases={})
            | dict(cached=False, status="finished", design=design)
        )
        for place, (key, metric) in enumerate([(trained, None), (scored, "bpb/text")]):
            step = dict(position=place, metric=metric, step_key=key, artifact_id=key)
            rows["run_steps"].append(dict(run_number=number + 1, **step))
    with transaction() as session:
        for table in Base.metadata.sorted_tables:
            if rows[table.name]:
                session.execute(insert(table), rows[table.name])


def lookups(runs: int) -> dict[str, Callable[[], object]]:
    middle = runs // RUNS_EACH * 3 // 4
    return {
        "list": lambda: list_studies(50),
        "page": lambda: list_studies(50, after=_id("study", middle)),
        "results": lambda: read_results(f"study {middle}"),
        "run": lambda: trace_lineage(_id("run", runs // 2)[:8]),
        "source": lambda: trace_lineage(f"s3://corpora/{middle}"),
    }
