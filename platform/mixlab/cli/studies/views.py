"""Prints the results of `list`, `status`, `diff`, `disk` and `delete` as text."""

import json
from collections import Counter
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from rich.filesize import decimal

from mixlab.cli.views import printable, registered_note, say, text_table
from mixlab.evals.metrics import principal_metrics
from mixlab.planning.cost.durations import format_duration
from mixlab.report.table import format_cell
from mixlab.settings import format_count

MAX_RUNS = 40
"""In a larger study, `status` lists only the runs that are under way or have gone wrong."""
SILENT_SECONDS = 120


def _section(title: str, columns: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Print a table without its empty columns, unless it has no rows."""
    used = [number for number in range(len(columns)) if any(row[number] for row in rows)]
    if rows:
        table = text_table([columns[n] for n in used], [[row[n] for n in used] for row in rows])
        say(*([title] if title else []), table)


def print_studies(studies: list[dict[str, Any]]) -> None:
    rows = [
        [
            *(study["name"], str(study["revision"]), study["scale"] or ""),
            study["status"] + ("" if study["kept"] else ", dropped"),
            f"{study['finished']}/{study['runs']}",
            f"{datetime.fromisoformat(study['created_at']).astimezone():%Y-%m-%d %H:%M}",
            study["id"],
        ]
        for study in studies
    ]
    _section("", ["study", ">revision", "scale", "status", ">finished runs", "created", "id"], rows)
    if not studies:
        say("No study has been run yet. `mixlab run quickstart` runs one.")


def _status_row(run: dict[str, Any]) -> list[str]:
    rate, left = run["tokens_per_second"], run["seconds_left"]
    return [
        *(run["name"], run["id"][:8], run["status"]),
        "" if run["phase"] in (None, "main") else run["phase"],
        "" if run["step"] is None else f"{run['step']:,}/{run['steps']:,}",
        "" if run["loss"] is None else f"{run['loss']:.3f}",
        "" if rate is None else format_count(rate),
        "" if left is None else format_duration(left),
    ]


def print_status(found: dict[str, Any]) -> None:
    runs, left = found["runs"], found["seconds_left"]
    counts = Counter(run["status"] for run in runs)
    title = f"{printable(found['name'])}, revision {found['revision']}: {found['status']}"
    title += "" if left is None else f", with about {format_duration(left)} of training left"
    say(title, *(["Runs: " + ", ".join(f"{n:,} {s}" for s, n in counts.items())] if runs else []))
    if later := found["later_runs"]:
        say(f"Later rounds of tuning will add up to {later:,} more.")
    if len(runs) > MAX_RUNS:
        runs = [run for run in runs if run["status"] not in ("finished", "queued", "cancelled")]
    columns = ["run", "id", "status", "phase", ">step", ">loss", ">tokens/s", ">left"]
    _section(" ", columns, [_status_row(run) for run in runs])
    lines = [
        ": ".join(filter(None, ["Working on", step["name"], step["progress"]]))
        for step in found["working_on"]
    ]
    lines += [f"{run['name']} {run['status']}: {run['error']}" for run in runs if run["error"]]
    if (found["seconds_since_report"] or 0) > SILENT_SECONDS:
        lines.append(f"The last report came {format_duration(found['seconds_since_report'])} ago.")
    lines += filter(None, [found["error"]])
    say(*([""] if lines else []), *map(printable, lines))


def _value(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _change_rows(changes: list[dict[str, Any]]) -> list[list[str]]:
    return [
        [each["path"], _value(each["a"]), _value(each["b"]), "; ".join(each.get("arms") or ())]
        for each in changes
    ]


def print_diff(found: dict[str, Any]) -> None:
    say(*(f"{s.upper()}: {printable(found[s]['name'])} ({found[s]['id']})" for s in "ab"))
    _section(" ", ["setting", "A", "B", "in the arms"], _change_rows(found["settings"]))
    if not found["settings"]:
        say("\nThe settings and the sources are the same.")
    if runs := found.get("runs"):
        say("\nRuns: {same} in both, {removed} only in A, {added} only in B".format_map(runs))
        for side, arms in zip("AB", found["arms"].values(), strict=True):
            say(*(f"Only {side} has the arm {printable(arm)}" for arm in arms))
    _section(" ", ["made with", "A", "B", ""], _change_rows(found["origin"]))
    shown = principal_metrics(each["metric"] for each in found["scores"])
    rows = [
        [
            *(each.get("arm", ""), each["metric"]),
            *("" if each[k] is None else format_cell(each[k]) for k in ("a", "b", "difference")),
            each["note"] or "",
        ]
        for each in found["scores"]
        if each["metric"] in shown
    ]
    _section(" ", ["arm", "metric", ">A", ">B", ">B - A", "note"], rows)
    if any(each["difference"] for each in found["scores"]):
        say("\nThese differences have no intervals. To test a change, make it an arm of a study.")


def print_disk_use(found: dict[str, Any]) -> None:
    rows = [
        [
            *(study["name"], str(study["revisions"])),
            *(decimal(study["own"]), decimal(study["shared"]), "; ".join(study["shared_with"])),
        ]
        for study in found["studies"]
    ]
    _section("", ["study", ">kept revisions", ">own", ">shared", "shared with"], rows)
    others = ", ".join(f"{name} {decimal(size)}" for name, size in found["home"].items())
    say(
        f"\nThe store {found['store']} holds {decimal(found['bytes'])}. "
        f"Of that, no kept study needs {decimal(found['unused'])}.",
        f"The rest of the home: {others}",
        "`mixlab delete NAME` frees a study's own bytes.",
    )


def print_deletion(found: dict[str, Any]) -> None:
    verb, size = "Deleted" if found["deleted"] else "To delete", decimal(found["bytes"])
    say(*(f"{verb}: {printable(s['name'])}, revision {s['revision']}" for s in found["studies"]))
    if found["shared"]:
        say(f"{decimal(found['shared'])} stay, since other studies or revisions may need them.")
    say(*(registered_note(model["name"], model["version"]) for model in found["registered"]))
    if found["deleted"]:
        say(f"Removed {size}.")
    else:
        say(
            f"Nothing was deleted. Add --yes to delete the results and {size} of files. "
            "To keep the results, use `mixlab gc --drop NAME --delete`."
        )
