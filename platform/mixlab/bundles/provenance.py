"""Describe what made some recorded runs: the versions and devices, and for an export the study."""

import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sqlalchemy.orm import Session

from mixlab.bundles.inputs import recorded_inputs
from mixlab.bundles.scrubbing import scrub
from mixlab.exchange.checkpoint_folder import PROVENANCE_FILE, is_checkpoint_folder
from mixlab.lineage.db.tables import RunRow
from mixlab.lineage.origins import parse_run
from mixlab.lineage.trained_runs import run_by_id


def recorded_versions(runs: Sequence[RunRow]) -> dict[str, list[str]]:
    """Return every version and device that the runs' steps ran with. It names no host."""
    found: dict[str, set[str]] = defaultdict(set)
    for made in (step.artifact for run in runs for step in run.steps if step.artifact):
        origin = made.attempt.origin
        hardware = {key: origin["hardware"].get(key) for key in ("device", "processor")}
        told = {"mixlab": origin["code_version"], **origin["libraries"], **hardware}
        told["precision"] = made.facts.get("precision")
        for name in filter(told.get, told):
            found[name].add(told[name])
    return {name: sorted(values) for name, values in found.items()}


def recorded_code(runs: Sequence[RunRow]) -> list[dict[str, Any]]:
    """Return the snapshots of the researcher's own code that the runs' study names."""
    return [*{code["digest"]: code for run in runs for code in run.design.get("code", [])}.values()]


def run_provenance(
    session: Session, run: RunRow, phase: str | None, step: int | None
) -> dict[str, Any]:
    study = {key: getattr(run.study, key) for key in ("name", "revision", "scale")}
    return {
        "format": 1,
        "run": {"id": run.id, "name": scrub(run.name), "seed": run.seed}
        | {"phase": phase, "step": step},
        "study": study | {"text": scrub(run.study.text)},
        "inputs": [each.model_dump() for each in recorded_inputs(session, [run])],
        "code": [
            {key: code[key] for key in ("digest", "entry", "files")}
            for code in recorded_code([run])
        ],
        "versions": recorded_versions([run]),
    }


def model_provenance(name: str, phase: str | None) -> dict[str, Any] | None:
    """Return the contents of an export's `provenance.json`, or None if the model is no run's."""
    if model := parse_run(name):
        with run_by_id(model.id) as (session, run):
            return run_provenance(session, run, phase, model.step)
    folder = Path(name).expanduser()
    if is_checkpoint_folder(folder) and (path := folder / PROVENANCE_FILE).is_file():
        return dict(json.loads(path.read_bytes()))
    return None
