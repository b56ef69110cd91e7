"""The commands that list, watch, compare, measure and delete the studies that have been run."""

from typing import Annotated

import typer

from mixlab.cli.options import Json, option, recorded_name, show
from mixlab.cli.studies import views

app = typer.Typer()

OptionalName = Annotated[
    str | None, typer.Argument(metavar="[NAME]", help="A study's name, id or file.")
]


@app.command("list")
def list_studies(name: OptionalName = None, as_json: Json = False) -> None:
    """List the studies, newest first. Given a study, list its revisions."""
    from mixlab.remote.lookup import find_revisions

    found = find_revisions(name)
    show({"studies": found}, as_json, lambda: views.print_studies(found))


@app.command()
def status(name: OptionalName = None, as_json: Json = False) -> None:
    """Show each run's step and loss, and the time left. The default is the study that runs now."""
    from mixlab.remote.lookup import find_study

    records, study_id = find_study(name)
    found = records.status(study_id)
    show(found, as_json, lambda: views.print_status(found))


@app.command()
def diff(
    first: Annotated[
        str, typer.Argument(metavar="A", help="A run's id, or a study, or NAME@REVISION.")
    ],
    second: Annotated[
        str | None,
        typer.Argument(metavar="[B]", help="Another. The default compares A with the one before."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Show how two runs or two revisions differ in settings, data, code and scores."""
    from mixlab.lineage.overview import diff as comparing

    found = comparing.diff(recorded_name(first), second and recorded_name(second))
    show(found, as_json, lambda: views.print_diff(found))


@app.command()
def disk(as_json: Json = False) -> None:
    """Show the disk use of each study, with what it shares with other studies apart."""
    from mixlab.lineage.overview.disk_use import measure_disk_use

    found = measure_disk_use()
    show(found, as_json, lambda: views.print_disk_use(found))


@app.command()
def delete(
    names: Annotated[
        list[str],
        typer.Argument(
            metavar="NAME...", help="A study, or one revision as NAME@REVISION or by id."
        ),
    ],
    yes: Annotated[bool, option("Delete. Without it, only say what would go.", "--yes")] = False,
    as_json: Json = False,
) -> None:
    """Delete studies, with their results and the files that no other study needs."""
    from mixlab.lineage.deletion import delete_studies
    from mixlab.tracking.registry import claim_before_removal

    claim_before_removal()
    found = delete_studies(names, confirmed=yes)
    show(found, as_json, lambda: views.print_deletion(found))
