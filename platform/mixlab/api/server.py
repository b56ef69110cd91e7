"""`mixlab serve`: the API, the two UIs and the runner, until a signal ends them."""

import logging
import os
import signal
import socket
import threading
from collections.abc import Callable

import uvicorn

from mixlab.api import access
from mixlab.api.app import create_app
from mixlab.environment import service_environment
from mixlab.errors import MixlabError
from mixlab.flows.servers import Exposure, listen, reachable, url_of
from mixlab.flows.services import local_services
from mixlab.redaction import describe, redact_logs
from mixlab.storage import artifact_storage
from mixlab.store.tracking import mlflow_ui
from mixlab.study import queue


def serve(
    port: int, ui: Exposure, concurrency: int, announce: Callable[[dict[str, str | None]], None]
) -> None:
    """`announce` is given the addresses, once everything answers."""
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    logging.getLogger("mixlab").setLevel(logging.INFO)
    redact_logs()
    # A wrong setting shows now, and not after the half minute that the services take.
    token = access.server_token()
    queue.room()
    artifact_storage().read("reports/none")
    listen(ui.host, port, port).close()

    leaving = threading.Event()
    with local_services(ui) as services:
        os.environ |= services.environment
        os.environ |= service_environment()
        import httpx

        from mixlab.flows.flow_runs import prefect_ui
        from mixlab.flows.runner import Runner

        try:
            runner = Runner(concurrency)
        except httpx.HTTPError as error:
            raise MixlabError(
                f"Prefect does not answer as it should ({describe(error)}). Run `mixlab doctor`."
            ) from None
        listener = listen(ui.host, port, port)
        port = listener.getsockname()[1]
        config = uvicorn.Config(
            create_app(token), log_config=None, access_log=False, timeout_graceful_shutdown=3
        )
        server = uvicorn.Server(config)
        answering = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        for stop in (signal.SIGINT, signal.SIGTERM):
            signal.signal(stop, lambda *_: leaving.set())
        with runner.running():
            answering.start()
            access.announce(url_of(reachable(ui.host), port))
            token_file = None if access.given_token() else str(access.token_path())
            addresses = {"prefect": prefect_ui(), "mlflow": mlflow_ui(), "token_file": token_file}
            announce({"api": url_of(ui.public_host, port), **addresses})
            while answering.is_alive() and services.alive() and not leaving.wait(0.5):
                pass
            server.should_exit = True
        answering.join(5)
    if not leaving.is_set():
        raise MixlabError(f"A service died. Start again; the queue is kept. See {services.log}.")


def exposure(host: str, public_host: str | None, ports: tuple[int | None, int | None]) -> Exposure:
    everywhere = reachable(host) != host
    return Exposure(host, public_host or (socket.gethostname() if everywhere else host), *ports)
