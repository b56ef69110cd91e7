"""The commands that operate an installation: its server, its checks and its stored files."""

import signal
import time
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mixlab.cli import views
from mixlab.cli.options import (
    Changes,
    Json,
    Scale,
    StudyName,
    load_changed,
    option,
    show,
    show_outcome,
)
from mixlab.environment import home
from mixlab.errors import InputError
from mixlab.services.addresses import PORT

if TYPE_CHECKING:
    from mixlab.remote.messages import StudyEvent

app = typer.Typer()

_port = partial(option, min=0, max=65535)
Url = Annotated[
    str | None,
    option("The server's address (default: MIXLAB_API_URL, or the one on this machine)."),
]


@app.command()
def serve(
    port: Annotated[int, _port("The API's port.")] = PORT,
    host: Annotated[str, option("The address of the API and both UIs.")] = "127.0.0.1",
    public_host: Annotated[str | None, option("This machine's name in links.")] = None,
    prefect_port: Annotated[int | None, _port("Prefect's port (default: 4200, if free).")] = None,
    mlflow_port: Annotated[int | None, _port("MLflow's port (default: 5000, if free).")] = None,
    concurrency: Annotated[int, option("The most studies that run at once.", min=1)] = 2,
    as_json: Json = False,
) -> None:
    """Start the HTTP API, the Prefect and MLflow UIs, and the runner of the queue."""
    from mixlab.api import server

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    views.say_progress("Starting Prefect, MLflow and Ray, which takes about half a minute.")
    server.serve(
        port,
        server.bind_settings(host, public_host, prefect_port, mlflow_port),
        concurrency,
        lambda addresses: show(addresses, as_json, lambda: views.print_addresses(addresses)),
    )


@app.command()
def submit(
    study: StudyName,
    wait: Annotated[bool, option("Wait, and then show the results.", "--wait")] = False,
    scale: Scale = None,
    changes: Changes = None,
    url: Url = None,
    as_json: Json = False,
) -> None:
    """Queue a study on a server. After a cancel or a failure, submit it again to resume."""
    from mixlab.remote.client import Client

    client, printed = Client(url), set()
    text = load_changed(study, scale, changes).text if changes else None
    accepted = client.submit(study, scale, text)
    if not wait:
        show(accepted, as_json, lambda: print(f"{accepted['id']} is {accepted['status']}."))
        return

    def watch(event: "StudyEvent") -> None:
        counts = ", ".join(f"{count} {status}" for status, count in event.runs.items())
        line = f"{event.id} is {event.status}: {counts}"
        if event.error and not event.ended:
            line += f". {event.error}"
        if line not in printed:
            printed.add(line)
            views.say_progress(line)

    try:
        show_outcome(client.wait(accepted["id"], watch), as_json)
    except KeyboardInterrupt:
        views.say_progress(f"The study keeps running. To stop it: mixlab cancel {accepted['id']}")
        raise typer.Exit(1) from None


@app.command()
def cancel(
    study: Annotated[str, typer.Argument(metavar="ID", help="A study's id, or its name.")],
    url: Url = None,
    as_json: Json = False,
) -> None:
    """Stop a study on a server, and wait until it has. Its checkpoints are kept."""
    from mixlab.remote.client import Client

    found = Client(url).cancel(study)
    show(found.model_dump(mode="json"), as_json, lambda: print(f"{found.id} is {found.status}."))


@app.command()
def doctor(
    gpu: Annotated[bool, option("Check and time the GPUs, by training on them.", "--gpu")] = False,
    workers: Annotated[
        int | None,
        option("With --gpu, the number of GPUs to check together (default: all).", min=1),
    ] = None,
    rehearse: Annotated[
        bool, option("With --gpu, run small versions of its checks on CPUs.", "--rehearse")
    ] = False,
    as_json: Json = False,
) -> None:
    """Check each service and device, and say how to fix what fails."""
    if gpu:
        from mixlab.cli.doctor_gpu import run_gpu_checks

        found = run_gpu_checks(workers, rehearse=rehearse, say=views.say_progress)
    elif workers or rehearse:
        raise InputError("--workers and --rehearse apply only to --gpu. Add --gpu.")
    else:
        from mixlab.cli.doctor import run_checks

        found = run_checks()
    checks = [check._asdict() for check in found]
    passed = all(check.ok for check in found)
    show({"ok": passed, "checks": checks}, as_json, lambda: views.print_checks(checks))
    raise typer.Exit(0 if passed else 1)


@app.command()
def gc(
    drop: Annotated[
        list[str] | None,
        option("Stop keeping a study, or one revision: NAME@REVISION or its id.", metavar="STUDY"),
    ] = None,
    old_revisions: Annotated[
        bool, option("Stop keeping revisions that a finished one replaced.", "--old-revisions")
    ] = False,
    delete: Annotated[bool, option("Remove the files that are listed.", "--delete")] = False,
    as_json: Json = False,
) -> None:
    """List the stored files that no kept or running study needs. Scores always stay."""
    from mixlab.lineage.gc import collect_garbage
    from mixlab.tracking.registry import claim_before_removal

    claim_before_removal()
    found = collect_garbage(drop or [], old_revisions=old_revisions, delete=delete)
    listed = {
        "deleted": delete,
        "bytes": sum(item.bytes for item in found.garbage),
        "dropped": [{"id": s.id, "name": s.name, "revision": s.revision} for s in found.dropped],
        "garbage": [item._asdict() for item in found.garbage],
        "claims": [claim.model_dump(exclude={"format", "keys"}) for claim in found.claims],
        "unproven": [item._asdict() for item in found.unproven],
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
