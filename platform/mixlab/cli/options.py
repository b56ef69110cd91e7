"""What the commands share: their common arguments, and the two ways to print."""

import json
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import typer

from mixlab.cli import views

if TYPE_CHECKING:
    from mixlab.analysis.results import Results

StudyName = Annotated[
    str, typer.Argument(metavar="STUDY", help="A study file, or a shipped study's name.")
]
Scale = Annotated[str | None, typer.Option(help="One of the study's `scales`.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]


def show(data: dict[str, Any], as_json: bool, view: Callable[[], None]) -> None:
    if as_json:
        print(json.dumps(data, indent=2), flush=True)
    else:
        view()


def show_ending(found: "Results", as_json: bool) -> None:
    """Exits with status 1 unless the study finished."""
    show(found.model_dump(mode="json"), as_json, lambda: views.results(found))
    if found.status != "finished":
        if as_json:
            print(f"The study is {found.status}.", *found.notes, sep="\n", file=sys.stderr)
        raise typer.Exit(1)
