"""The commands that hand a study over: `bundle` and `reproduce`."""

import re
import signal
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mixlab.cli import views
from mixlab.cli.options import Json, option, recorded_name, show
from mixlab.errors import InputError
from mixlab.outputs import require_new

if TYPE_CHECKING:
    from mixlab.analysis.results import Results
    from mixlab.bundles.reproduction import ReproductionReport
    from mixlab.planning.plan import Plan

app = typer.Typer()

MAX_ROWS = 20
_EXIT_STATUS = {"agrees": 0, "checked": 0, "differs": 1, "failed": 1, "untrusted": 2, "changed": 2}


@app.command()
def bundle(
    name: Annotated[str, typer.Argument(help="A study's name, id or file.")],
    file: Annotated[
        Path | None, typer.Argument(help="A new file (default: NAME.mixlab.tar.gz).")
    ] = None,
    as_json: Json = False,
) -> None:
    """Write a study, its code, the digests of its inputs, its versions and results to one file."""
    from mixlab.bundles.archive import write_bundle
    from mixlab.bundles.bundling import bundle_study
    from mixlab.lineage.results import read_results

    results = read_results(recorded_name(name))
    stem = re.sub(r"\W+", "-", results.name).strip("-") or "study"
    require_new(path := file or Path(f"{stem}.mixlab.tar.gz"), "The file")
    write_bundle(made := bundle_study(results), path)
    manifest = made.manifest
    described = manifest.model_dump(exclude={"study", "folder", "runs", "effects"})
    described |= {"path": str(path.absolute()), "bytes": path.stat().st_size, "code": [*made.code]}

    def view() -> None:
        rows = [(each.kind, each.name, each.address, each.digest[:12]) for each in manifest.inputs]
        views.say(
            f"Wrote {path}, with the study, {len(made.code)} file(s) of code and the results of "
            f"{len(manifest.runs):,} run(s). It holds only the digests of these inputs:",
            views.text_table(["kind", "name", "address", "digest"], rows),
            *manifest.notes,
        )

    show(described, as_json, view)


def _places(given: list[str]) -> dict[str, str]:
    places: dict[str, str] = {}
    for text in given:
        name, _, place = text.partition("=")
        if not (name and place) or name in places:
            raise InputError(f"--source {text}: write NAME=PLACE, once for each name.")
        places[name] = place
    return places


def _run(plan: "Plan", *, standalone: bool) -> "Results":
    from mixlab.lineage.study_names import with_recorded_name
    from mixlab.local.progress import ProgressDisplay
    from mixlab.planning.planner import require_known_device

    require_known_device(plan)
    if standalone:
        from mixlab.local.in_process import run_standalone

        with ProgressDisplay(plan) as watch:
            return run_standalone(plan, watch)
    from mixlab.flows.launch import StudyInterrupted, run_plan

    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.default_int_handler)
    try:
        with ProgressDisplay(plan := with_recorded_name(plan)) as watch:
            return run_plan(plan, watch)
    except StudyInterrupted as interrupted:
        return interrupted.results


@app.command()
def reproduce(
    file: Annotated[Path, typer.Argument(metavar="BUNDLE", help="A file from `mixlab bundle`.")],
    trust_code: Annotated[bool, option("Run the bundle's code.", "--trust-code")] = False,
    data: Annotated[
        Path | None, option("The folder that the study's relative paths start from.")
    ] = None,
    source: Annotated[
        list[str] | None, option("The new place of a source or task.", metavar="NAME=PLACE")
    ] = None,
    check: Annotated[bool, option("Only check the inputs.", "--check")] = False,
    allow_changed: Annotated[
        bool, option("Run the study even if an input has changed.", "--allow-changed")
    ] = False,
    tolerance: Annotated[
        float, option("The relative difference up to which two numbers agree.")
    ] = 1e-3,
    standalone: Annotated[
        bool, option("Run without services, as `mixlab train` does.", "--standalone")
    ] = False,
    as_json: Json = False,
) -> None:
    """Run a bundle's study here, and say which of its numbers agree."""
    from mixlab.bundles.reproduction import Reproduction

    if not 0 <= tolerance < 1:
        raise InputError("--tolerance is a share of the number. Give one from 0 to below 1.")
    if data and not data.is_dir():
        raise InputError(f"--data {data} is not a folder. Name the one that has the sources.")
    reproduction = Reproduction(file, data, _places(source or []))
    report = reproduction.report
    for each in report.code if trust_code else ():
        views.say_progress(f"The bundle's code: {each.path} ({each.sha256[:12]})")
    plan = reproduction.plan(trust_code=trust_code, local=standalone)
    if plan and report.status == "changed" and not allow_changed:
        report.error = f"{report.error} To run the study all the same, pass --allow-changed."
    elif plan and not check:
        for line in filter(None, [report.error, *report.notes]):
            views.say_progress(line)
        reproduction.judge(_run(plan, standalone=standalone), tolerance)
    show(report.model_dump(mode="json"), as_json, lambda: _print_report(report, tolerance))
    if report.error:
        views.say_progress(f"mixlab: {report.error}")
    raise typer.Exit(_EXIT_STATUS[report.status])


def _print_table(columns: list[str], rows: list[list[str]], most: int | None = None) -> None:
    if rows:
        more = [f"--json lists the other {len(rows) - most:,}."] if most and rows[most:] else []
        views.say(views.text_table(columns, rows[:most]), *more, "")


def _print_report(report: "ReproductionReport", tolerance: float) -> None:
    code = [[each.path, f"{each.bytes:,}", each.sha256[:12]] for each in report.code]
    _print_table(["code", ">bytes", "sha256"], code)
    inputs = [[each.kind, each.name, each.status, each.address] for each in report.inputs]
    _print_table(["input", "name", "status", "address"], inputs)
    order = ["differs", "missing", "close", "identical"]
    numbers = [
        [each.run, each.metric]
        + ["" if value is None else f"{value:.6g}" for value in (each.bundled, each.reproduced)]
        + [each.status]
        for each in sorted(report.numbers, key=lambda each: order.index(each.status))
    ]
    _print_table(["run", "metric", ">bundled", ">here", "status"], numbers, MAX_ROWS)
    verdicts = [
        [each.metric, each.arm, each.bundled, each.reproduced or "missing"]
        for each in report.verdicts
        if each.bundled != each.reproduced
    ]
    _print_table(["metric", "arm", "bundled verdict", "here"], verdicts, MAX_ROWS)
    versions = [[name, *map(", ".join, pair)] for name, pair in report.versions.items()]
    _print_table(["differs", "bundled", "here"], versions)
    views.say(*report.notes)
    if report.study_id:
        counts, total = Counter(each.status for each in report.numbers), len(report.verdicts)
        views.say(
            f"Of {len(numbers):,} number(s), {counts['identical']:,} are identical, "
            f"{counts['close']:,} agree within {tolerance * 100:g}%, {counts['differs']:,} differ "
            f"and {counts['missing']:,} are missing. Of {total:,} verdict(s), "
            f"{total - len(verdicts):,} are the same."
        )
    elif report.status == "checked":
        views.say("Every input is the bundle's. Nothing was trained.")
