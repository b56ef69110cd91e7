"""The commands for a shared installation: `serve`, `submit`, `cancel` and `doctor`."""

import signal
import sys
from collections import Counter
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from mixlab.cli import views
from mixlab.cli.options import Json, Scale, StudyName, show, show_final_results
from mixlab.errors import InputError
from mixlab.services.api_address import PORT

if TYPE_CHECKING:
    from mixlab.analysis.results import Results

app = typer.Typer()

Url = Annotated[
    str | None,
    typer.Option(
        help="The server's address (default: MIXLAB_API_URL, or the one on this machine)."
    ),
]


@app.command()
def serve(
    port: Annotated[int, typer.Option(min=0, max=65535, help="The API's port.")] = PORT,
    host: Annotated[str, typer.Option(help="The address of the API and both UIs.")] = "127.0.0.1",
    public_host: Annotated[str | None, typer.Option(help="This machine's name in links.")] = None,
    prefect_port: Annotated[
        int | None,
        typer.Option(min=0, max=65535, help="Prefect's port (default: 4200 if it is free)."),
    ] = None,
    mlflow_port: Annotated[
        int | None,
        typer.Option(min=0, max=65535, help="MLflow's port (default: 5000 if it is free)."),
    ] = None,
    concurrency: Annotated[int, typer.Option(min=1, help="The most studies that run at once.")] = 2,
    as_json: Json = False,
) -> None:
    """Start the HTTP API, the Prefect and MLflow UIs, and the runner of the queue."""
    from mixlab.api import server

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    print("Starting Prefect, MLflow and Ray, which takes about half a minute.", file=sys.stderr)
    server.serve(
        port,
        server.bind_settings(host, public_host, (prefect_port, mlflow_port)),
        concurrency,
        lambda addresses: show(addresses, as_json, lambda: views.serving(addresses)),
    )


@app.command()
def submit(
    study: StudyName,
    wait: Annotated[bool, typer.Option("--wait", help="Wait, and then show the results.")] = False,
    scale: Scale = None,
    url: Url = None,
    as_json: Json = False,
) -> None:
    """Queue a study on a server. After a cancel or a failure, submit it again to resume."""
    from mixlab.api.client import Client

    client, said = Client(url), set()
    accepted = client.submit(study, scale)
    if not wait:
        show(accepted, as_json, lambda: print(f"{accepted['id']} is {accepted['status']}."))
        return

    def watch(found: "Results") -> None:
        counts = Counter(run.status for run in found.runs)
        line = f"{found.id} is {found.status}: " + ", ".join(f"{n} {s}" for s, n in counts.items())
        if found.error and found.status in ("queued", "running"):
            line += f". {found.error}"
        if line not in said:
            said.add(line)
            print(line, file=sys.stderr)

    try:
        show_final_results(client.wait(accepted["id"], watch), as_json)
    except KeyboardInterrupt:
        print(f"It goes on. To stop it: mixlab cancel {accepted['id']}", file=sys.stderr)
        raise typer.Exit(1) from None


@app.command()
def cancel(
    study: Annotated[str, typer.Argument(metavar="ID", help="A study's id, or its name.")],
    url: Url = None,
    as_json: Json = False,
) -> None:
    """Stop a study on a server, and wait until it has. Its checkpoints are kept."""
    from mixlab.api.client import Client

    found = Client(url).cancel(study)
    show(found.model_dump(mode="json"), as_json, lambda: print(f"{found.id} is {found.status}."))


@app.command()
def doctor(
    gpu: Annotated[
        bool, typer.Option("--gpu", help="Check and time the GPUs, by training on them.")
    ] = False,
    workers: Annotated[
        int | None,
        typer.Option(
            min=1, help="With --gpu, the number of GPUs to check together (default: all)."
        ),
    ] = None,
    rehearse: Annotated[
        bool,
        typer.Option("--rehearse", help="With --gpu, run small versions of its checks on CPUs."),
    ] = False,
    as_json: Json = False,
) -> None:
    """Check each service and device, and say how to fix what fails."""
    if gpu:
        from mixlab.cli.doctor_gpu import run_gpu_checks

        found = run_gpu_checks(workers, rehearse=rehearse, say=partial(print, file=sys.stderr))
    elif workers or rehearse:
        raise InputError("--workers and --rehearse apply only to --gpu. Add that.")
    else:
        from mixlab.cli.doctor import run_checks

        found = run_checks()
    checks = [check._asdict() for check in found]
    well = all(check["ok"] for check in checks)
    show({"ok": well, "checks": checks}, as_json, lambda: views.checks(checks))
    raise typer.Exit(0 if well else 1)
