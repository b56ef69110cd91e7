"""The commands that manage stored files: `gc` removes them, and `transfer` copies them."""

import time
from pathlib import Path
from typing import Annotated

import typer

from mixlab.cli import views
from mixlab.cli.options import Json, option, show
from mixlab.environment import home
from mixlab.errors import InputError

app = typer.Typer()


@app.command()
def gc(
    drop: Annotated[
        list[str] | None,
        option("Stop keeping a study, by name, or one revision, by id.", metavar="STUDY"),
    ] = None,
    old_revisions: Annotated[
        bool, option("Stop keeping revisions that a finished one replaced.", "--old-revisions")
    ] = False,
    delete: Annotated[bool, option("Remove the files that are listed.", "--delete")] = False,
    as_json: Json = False,
) -> None:
    """List the stored files that no kept or running study needs. Scores always stay."""
    from mixlab.lineage.gc import collect_garbage

    dropped, garbage, claims, unproven = collect_garbage(
        drop or [], old_revisions=old_revisions, delete=delete
    )
    listed = {
        "deleted": delete,
        "bytes": sum(item.bytes for item in garbage),
        "dropped": [{"id": s.id, "name": s.name, "revision": s.revision} for s in dropped],
        "garbage": [item._asdict() for item in garbage],
        "claims": [claim.model_dump(exclude={"format", "keys"}) for claim in claims],
        "unproven": [item._asdict() for item in unproven],
    }
    show(listed, as_json, lambda: views.print_garbage(listed))


@app.command()
def transfer(
    source: Annotated[
        Path | None, option("The home to copy (default: MIXLAB_HOME).", "--from", metavar="HOME")
    ] = None,
    target: Annotated[
        Path | None, option("Copy the other way, into this home.", "--to", metavar="HOME")
    ] = None,
    adopt: Annotated[
        bool, option("Copy nothing, and use MIXLAB_ARTIFACTS in place of a lost store.", "--adopt")
    ] = False,
    as_json: Json = False,
) -> None:
    """Copy a home's studies and files to MIXLAB_DATABASE_URL and MIXLAB_ARTIFACTS, or back."""
    from mixlab.lineage.binding import Installation, bind
    from mixlab.lineage.transfer import transfer_from, transfer_to

    if sum(map(bool, (source, target, adopt))) > 1:
        raise InputError("Give only one of --from, --to and --adopt.")
    if adopt:
        bind(installation := Installation(), adopt=True)
        store = installation.storage.address()
        show({"artifacts": store}, as_json, lambda: views.say(f"The store is now {store}."))
        return

    due = time.monotonic() + 2

    def progress(done: int, total: int) -> None:
        nonlocal due
        if time.monotonic() > due:
            views.say_progress(f"Copied {done:,} of {total:,} outputs.")
            due = time.monotonic() + 10

    folder = (target or source or home()).expanduser().absolute()
    copied = (transfer_to if target else transfer_from)(folder, progress)
    show(copied, as_json, lambda: views.print_transfer(copied))
    raise typer.Exit(1 if copied["damaged"] else 0)
