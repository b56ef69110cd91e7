"""The command `mixlab check`, which tests the kinds that a researcher's files define."""

from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import typer

from mixlab.cli import views
from mixlab.cli.options import Json, option, show, yaml_value
from mixlab.errors import InputError
from mixlab.usercode.scope import CodeScope

app = typer.Typer()


def _settings_by_kind(given: list[str]) -> dict[str, dict[str, Any]]:
    settings: dict[str, dict[str, Any]] = {}
    for setting in given:
        path, equals, value = setting.partition("=")
        kind, _, key = path.rpartition(".")
        if not (equals and kind):
            raise InputError(f"--set {setting}: write KIND.KEY=VALUE, such as --set mine.rank=8.")
        settings.setdefault(kind, {})[key] = yaml_value(value, f"--set {path}")
    return settings


@app.command()
def check(
    paths: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Python files.")],
    settings: Annotated[
        list[str] | None,
        option("A setting of a kind or function, in YAML.", "--set", metavar="KIND.KEY=VALUE"),
    ] = None,
    files: Annotated[list[str] | None, option("Data that the code reads.", "--files")] = None,
    as_json: Json = False,
) -> None:
    """Run each kind and plain function in a file through its checks, such as causality."""
    given, scope = _settings_by_kind(settings or []), CodeScope.of_files(paths, files or [])
    from mixlab.conformance.runner import check_files

    with scope.active():
        results = [*check_files(given)]
    counts = Counter(result.status for result in results)

    def view() -> None:
        names: dict[tuple[str, str, str], list[str]] = {}
        for each in results:
            names.setdefault((each.kind, each.family, each.status), []).append(each.check)
        rows = [[*key, ", ".join(checks)] for key, checks in names.items()]
        views.say(views.text_table(["Kind", "Family", "Result", "Checks"], rows))
        for each in (each for each in results if each.reason):
            views.say(f"{each.kind} {each.status} '{each.check}': {each.reason}")

    status = "failed" if counts["failed"] else "passed" if counts["passed"] else "skipped"
    show({"status": status, "checks": [each._asdict() for each in results]}, as_json, view)
    if counts["failed"]:
        raise typer.Exit(1)
