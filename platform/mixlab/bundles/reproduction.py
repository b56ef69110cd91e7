"""Prepare a bundle's study to run here, and judge its results against the bundle's."""

import hashlib
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Literal

from pydantic import BaseModel
from sqlalchemy import select

from mixlab.analysis.results import Results
from mixlab.bundles.agreement import (
    InputCheck,
    NumberCheck,
    VerdictCheck,
    compare_inputs,
    compare_numbers,
    compare_verdicts,
)
from mixlab.bundles.archive import read_bundle, unpack
from mixlab.bundles.bundling import bundled_results
from mixlab.bundles.inputs import planned_inputs
from mixlab.bundles.manifest import StudyInput
from mixlab.bundles.provenance import recorded_versions
from mixlab.data.sources.locations import find_files, full_address
from mixlab.environment import writable_home
from mixlab.errors import InputError, hint
from mixlab.files import file_digest
from mixlab.lineage.db.database import transaction
from mixlab.lineage.db.tables import StudyRow
from mixlab.lineage.origins import with_runs
from mixlab.lineage.results import runs_of, study_by_id
from mixlab.planning.plan import Plan
from mixlab.planning.planner import plan_study
from mixlab.study.loading import Study, load_study

_IF_MOVED = (
    "If the inputs have moved, give --data FOLDER for the start of relative paths, or --source "
    "NAME=PLACE for each."
)


class BundledFile(BaseModel):
    path: str
    bytes: int
    sha256: str


class ReproductionReport(BaseModel):
    """The document that `mixlab reproduce --json` prints."""

    status: Literal["untrusted", "changed", "checked", "agrees", "differs", "failed"] = "checked"
    name: str
    folder: str
    """The folder into which the study and its code were unpacked."""
    code: list[BundledFile]
    inputs: list[InputCheck] = []
    study_id: str | None = None
    numbers: list[NumberCheck] = []
    verdicts: list[VerdictCheck] = []
    versions: dict[str, tuple[list[str], list[str]]] = {}
    """The bundle's value and this machine's, for each version or device that differs."""
    notes: list[str] = []
    error: str | None = None


def _is_path(address: str) -> bool:
    return bool(address) and "://" not in address and not address.startswith("builtin:")


def _exists(address: str, folder: Path) -> bool:
    with suppress(InputError, OSError, ValueError):
        return bool(find_files(address, folder, as_source=True))
    return False


def _moves(inputs: Sequence[StudyInput], places: Mapping[str, str]) -> dict[str, str]:
    """Return the new address of each old one. `places` names an input, or gives its address."""
    moved = {}
    known = dict.fromkeys(each.name for each in inputs)
    for name, place in places.items():
        written = {each.address for each in inputs if each.name == name}
        listed = {part for each in inputs for part in [each.address, *each.address.split(", ")]}
        if name in listed and len(written) != 1:
            written = {name}
        if len(written) > 1:
            raise InputError(
                f"--source {name}: the arms read it from {', '.join(sorted(written))}. Give "
                "--source ADDRESS=PLACE for each."
            )
        if not written:
            raise InputError(f"--source: the bundle has no input '{name}'. {hint(name, known)}")
        is_here = _is_path(place) and _exists(place, Path.cwd())
        moved[written.pop()] = full_address(place, Path.cwd()) if is_here else place
    return moved


class Reproduction:
    """A bundle that has been read and unpacked. None of its code has run until `plan`."""

    def __init__(self, path: Path, data: Path | None, places: Mapping[str, str]) -> None:
        """`data` is the folder for relative paths, and `places` has the inputs that have moved."""
        self.bundle = bundle = read_bundle(path)
        self.manifest, self.moved = bundle.manifest, _moves(bundle.manifest.inputs, places)
        self.folder = writable_home() / "bundles" / file_digest(path)[:16]
        unpack(bundle, self.folder)
        usual = [Path.cwd(), path.absolute().parent, Path(self.manifest.folder)]
        self.data = data.absolute() if data else max(usual, key=self._count_inputs)
        code = [
            BundledFile(path=name, bytes=len(content), sha256=hashlib.sha256(content).hexdigest())
            for name, content in bundle.code.items()
        ]
        self.report = ReproductionReport(
            name=self.manifest.name, folder=str(self.folder), code=code, notes=self.manifest.notes
        )

    def _address(self, written: str) -> str:
        return self.moved.get(written, written)

    def _count_inputs(self, folder: Path) -> int:
        addresses = {self._address(each.address) for each in self.manifest.inputs}
        return sum(_exists(each, folder) for each in addresses if _is_path(each))

    def _missing(self) -> list[StudyInput]:
        """Return the local sources that are not here. Other inputs may be names of public ones."""
        sought = (each for each in self.manifest.inputs if each.kind in ("source", "file"))
        places = ((each, self._address(each.address)) for each in sought)
        return [each for each, at in places if _is_path(at) and not _exists(at, self.data)]

    def _check(self, bundled: Sequence[StudyInput], found: Sequence[StudyInput]) -> None:
        self.report.inputs = checks = compare_inputs(bundled, found)
        for check in checks:
            check.address = self._address(check.address)
            if check.kind in ("source", "file"):
                check.address = full_address(check.address, self.data)
        if different := [
            f"the {c.kind} '{c.name}' is {c.status}" for c in checks if c.status != "same"
        ]:
            self.report.status = "changed"
            self.report.error = f"The inputs are not the bundle's: {', '.join(different)}."

    def _fetch_data_files(self) -> list[StudyInput]:
        """Copy the data files that the bundle left out to where its code expects them."""
        found = []
        for each in (each for each in self.manifest.inputs if each.kind == "file"):
            (target := self.folder / each.name).parent.mkdir(parents=True, exist_ok=True)
            if each.name in self.bundle.files:
                raise InputError(f"The bundle both holds and lacks {each.name}. Ask for it again.")
            shutil.copyfile(full_address(self._address(each.address), self.data), target)
            found.append(each.model_copy(update={"digest": file_digest(target)}))
        return found

    def _own_name(self, study: Study) -> str:
        """Return the study's name, changed if it would become a revision of another study."""
        name, query = self.manifest.name, select(StudyRow.id).where(StudyRow.text != study.text)
        with transaction(write=False) as session:
            is_taken = session.scalar(query.filter_by(name=name).limit(1))
        return f"{name[:85]} (reproduced)" if is_taken else name

    def plan(self, *, trust_code: bool, local: bool) -> Plan | None:
        """Check the inputs and plan the study. Return None if it cannot run, and report why."""
        report = self.report
        if report.code and not trust_code:
            report.status = "untrusted"
            report.error = (
                f"The bundle has code, which would run with your rights: "
                f"{', '.join(each.path for each in report.code)}. Read it in {self.folder}, and "
                "pass --trust-code if you trust it."
            )
            return None
        if missing := self._missing():
            self._check(missing, [])
            report.error = f"{report.error} {_IF_MOVED}"
            return None
        files = self._fetch_data_files() if trust_code else []
        file = self.folder / self.manifest.study
        study = load_study(file, self.manifest.scale, allow_code=trust_code)
        study = replace(study, name=self._own_name(study), folder=self.data, moved=self.moved)
        try:
            plan = plan_study(with_runs(study), local=local)
        except InputError as error:
            if not error.field:
                raise
            raise InputError(f"{error} {_IF_MOVED}") from None
        self._check(self.manifest.inputs, [*planned_inputs(plan), *files])
        ids = {run.id for run in self.manifest.runs}
        reported = plan.without_trials().runs
        if (other := sum(run.id not in ids for run in reported)) and report.status != "changed":
            report.notes.append(
                f"{other:,} of {len(plan.runs):,} run(s) have other ids than in the bundle, so the "
                "precision, the code or one of mixlab's defaults differs."
            )
        if cached := sum(run.train.key in plan.artifacts for run in plan.runs):
            report.notes.append(
                f"{cached:,} of {len(plan.runs):,} run(s) were in this home's cache, and so are "
                "not trained again. To repeat them, set MIXLAB_HOME to a new folder."
            )
        return plan

    def judge(self, results: Results, tolerance: float) -> None:
        """Fill in the report from the results of the study."""
        report, (runs, effects) = self.report, bundled_results(results)
        report.name, report.study_id, report.error = results.name, results.id, None
        report.numbers = compare_numbers(self.manifest.runs, runs, tolerance)
        report.verdicts = compare_verdicts(self.manifest.effects, effects)
        with transaction(write=False) as session:
            ours = recorded_versions(runs_of(session, study_by_id(session, results.id)))
        theirs = self.manifest.versions
        pairs = {name: (theirs.get(name, []), ours.get(name, [])) for name in theirs | ours}
        report.versions = {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}
        agree = all(each.status in ("identical", "close") for each in report.numbers)
        agree &= all(each.bundled == each.reproduced for each in report.verdicts)
        report.status = "agrees" if agree else "differs"
        if results.status != "finished":
            report.status = "failed"
            report.error = " ".join([f"The study is {results.status}.", *results.notes[:3]])
