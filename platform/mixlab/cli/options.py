"""The arguments that several commands share, their validation, and output as text or JSON."""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer
from pydantic import ValidationError

from mixlab import library
from mixlab.cli import views
from mixlab.errors import InputError
from mixlab.settings import Settings
from mixlab.study.changes import parse_changes
from mixlab.study.loading import Study
from mixlab.study.parsing import format_path, parse_yaml
from mixlab.study.problems import list_problems

if TYPE_CHECKING:
    from mixlab.analysis.results import Results

S = TypeVar("S", bound=Settings)


def option(text: str, *flags: str, **settings: Any) -> Any:
    """Return a Typer option with this help text."""
    return typer.Option(*flags, help=text, **settings)


StudyName = Annotated[
    str, typer.Argument(metavar="STUDY", help="A study file, or a shipped study's name.")
]
Scale = Annotated[str | None, option("One of the study's `scales`.")]
TrustCode = Annotated[
    bool, option("Run the stored code that the model needs, whoever wrote it.", "--trust-code")
]
Changes = Annotated[
    list[str] | None,
    option(
        "Change one setting, as in train.lr=3e-4. Repeat it for more.",
        "--set",
        metavar="PATH=VALUE",
    ),
]
Json = Annotated[bool, option("Print one JSON document.", "--json")]


def yaml_value(text: str, label: str) -> Any:
    return parse_yaml(f"value: {text}", label).data["value"]


def parse_options(settings: type[S], given: dict[str, Any]) -> S:
    """Validate a command's options as settings. An option that is None was left out."""
    try:
        return settings.model_validate({k: v for k, v in given.items() if v is not None})
    except ValidationError as error:
        problem = list_problems(error)[0]
        raise InputError(f"{format_path(problem.place)}: {problem.message}") from None


def load_changed(study: str, scale: str | None, changes: list[str] | None) -> Study:
    """Load a study with the values of its `--scale` and `--set` options."""
    return library.load(study, scale=scale, changes=parse_changes(changes or ()))


def recorded_name(name: str) -> str:
    """Return the id of a study file's latest revision in this home, and any other name as it is."""
    from mixlab.lineage.overview.records import Records

    return Records().find(name).id if Path(name).is_file() else name


def show(data: dict[str, Any], as_json: bool, view: Callable[[], None]) -> None:
    """Print the data as JSON, or else call `view` to print it as text."""
    if as_json:
        print(json.dumps(data, indent=2), flush=True)
    else:
        view()


def show_outcome(found: "Results", as_json: bool) -> None:
    """Print the results, and exit with status 1 unless the study finished."""
    show(found.model_dump(mode="json"), as_json, lambda: views.print_results(found))
    if found.status != "finished":
        if as_json:
            print(f"The study is {found.status}.", *found.notes, sep="\n", file=sys.stderr)
        raise typer.Exit(1)
