"""The `mixlab serve` process, which hosts the API, the Prefect and MLflow UIs, and the runner."""

import logging
import os
import signal
import socket
import threading
from collections.abc import Callable

import uvicorn

from mixlab.api.app import create_app
from mixlab.credentials import API_TOKEN, UI_PASSWORD
from mixlab.environment import proxy_exceptions, service_environment, writable_home
from mixlab.errors import MixlabError
from mixlab.lineage import queue
from mixlab.lineage.db.database import check_password
from mixlab.redaction import pop_secret, redact_logs
from mixlab.services.addresses import client_host, listen, publish_api_url, url_of
from mixlab.services.servers import KEEP_ALIVE_SECONDS, BindSettings, local_services
from mixlab.tracking.mlflow_client import mlflow_ui
from mixlab.variables import variables


def serve(
    port: int, ui: BindSettings, concurrency: int, announce: Callable[[dict[str, str | None]], None]
) -> None:
    """Serve until a signal arrives. `announce` gets the addresses once everything is up."""
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    logging.getLogger("mixlab").setLevel(logging.INFO)
    redact_logs()
    # Check the settings first, since the services take half a minute to start.
    home = writable_home()
    token, password = API_TOKEN.get_or_create(home), UI_PASSWORD.get_or_create(home)
    files = {
        name: None if secret.from_environment() else str(home / secret.file)
        for name, secret in (("token_file", API_TOKEN), ("password_file", UI_PASSWORD))
    }
    check_password(os.environ.get("MLFLOW_TRACKING_URI", ""), "MLFLOW_TRACKING_URI")
    queue.require_stores()
    listen(ui.host, port, port).close()

    shutdown = threading.Event()
    os.environ |= proxy_exceptions(client_host(ui.host))
    with local_services(ui) as services:
        os.environ |= services.environment
        os.environ |= service_environment()
        os.environ["PYTHONSAFEPATH"] = "1"  # The planners import nothing from the working folder.
        for secret in (API_TOKEN, UI_PASSWORD):
            pop_secret(secret.variable)
        from mixlab.flows.flow_runs import prefect_ui
        from mixlab.flows.runner import Runner

        runner = Runner(concurrency)
        listener = listen(ui.host, port, port)
        port = listener.getsockname()[1]
        public = url_of(ui.public_host, port)
        os.environ.setdefault("MIXLAB_PUBLIC_URL", public)
        config = uvicorn.Config(
            create_app(token, password, shutdown),
            log_config=None,
            access_log=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=3,
        )
        server = uvicorn.Server(config)
        api_thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        for stop in (signal.SIGINT, signal.SIGTERM):
            signal.signal(stop, lambda *_: shutdown.set())
        with runner.running():
            with publish_api_url(url_of(client_host(ui.host), port), variables().public_url):
                api_thread.start()
                announce({"api": public, "prefect": prefect_ui(), "mlflow": mlflow_ui(), **files})
                while api_thread.is_alive() and services.alive() and not shutdown.wait(0.5):
                    pass
            server.should_exit, ray_lives = True, services.alive()
        api_thread.join(5)
    if not shutdown.is_set():
        cause = "The API stopped" if ray_lives else "Ray stopped, perhaps for lack of memory"
        raise MixlabError(
            f"{cause}. Start `mixlab serve` again: the queue is kept, and studies resume from "
            f"their checkpoints. The log is {services.log}."
        )


def bind_settings(host: str, public_host: str | None, *ports: int | None) -> BindSettings:
    everywhere = client_host(host) != host
    return BindSettings(host, public_host or (socket.gethostname() if everywhere else host), *ports)
