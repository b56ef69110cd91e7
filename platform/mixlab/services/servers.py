"""Start local Prefect and MLflow servers, for one study or, together with Ray, for many.

Whoever starts a server must run under a guard, which stops it. `local_services` starts that guard.
"""

import os
import secrets
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext, suppress
from http.client import HTTPConnection
from pathlib import Path
from typing import NamedTuple

from tenacity import RetryError, Retrying, retry_if_result, stop_after_delay, wait_fixed

from mixlab.cluster.child import Parent, Result, child_main, start_child
from mixlab.cluster.hardware import OWN_RAY
from mixlab.credentials import UI_PASSWORD, UI_USER, Service, filter_secrets
from mixlab.environment import guard_database_creation, home, service_environment, writable_home
from mixlab.errors import DiskFullError, MixlabError
from mixlab.lineage.db.sqlite import check_integrity
from mixlab.redaction import pop_secret, without_credentials
from mixlab.services.addresses import LOOPBACK, client_host, listen, public_api_url, url_of
from mixlab.storage.folder import is_full
from mixlab.tracking.mlflow_client import DATABASES, local_mlflow
from mixlab.variables import variables

START_SECONDS = 300
# This exceeds the clients' idle timeout, so that no connection closes just as it is reused.
KEEP_ALIVE_SECONDS = 120
# These services run schedules and automations, which a server for a single study does not need.
_IDLE = ("SCHEDULER", "LATE_RUNS", "FOREMAN", "PAUSE_EXPIRATIONS", "TRIGGERS")
_SECRETS: dict[str, tuple[Service, ...]] = {
    "prefect": ("prefect", "postgres"),
    "mlflow": ("mlflow", "postgres", "s3"),  # It serves the weights from the store.
}
# The server sends any file under a model version's source, so an `s3://` source would give out
# all that its keys can read. A bare word is the source of a prompt.
_SOURCES = "MLFLOW_CREATE_MODEL_VERSION_SOURCE_VALIDATION_REGEX"
_OWN_SOURCES = r"^((models|runs|mlflow-artifacts):|[\w-]+$)"


class BindSettings(NamedTuple):
    """The host and ports on which the Prefect and MLflow UIs listen."""

    host: str = LOOPBACK
    public_host: str = LOOPBACK
    """The host name that is used in links."""
    prefect_port: int | None = None
    mlflow_port: int | None = None


def report_url(study_id: str) -> str | None:
    """Return the address of a study's report, or None if no `mixlab serve` is running."""
    address = variables().public_url or public_api_url()
    return f"{without_credentials(address)}/reports/{study_id}" if address else None


class Server:
    """A uvicorn subprocess. This process owns the socket, so a restart keeps the port."""

    def __init__(self, app: str, listener: socket.socket, settings: Mapping[str, str]) -> None:
        self.app, self.listener = app, listener
        # uvicorn takes an inherited socket for a Unix one and leaves Nagle's algorithm on, which
        # delays each answer by 40 ms. Connections inherit this option.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.environment = {**filter_secrets(os.environ, *_SECRETS[app]), **settings}
        self._start()

    def _start(self) -> None:
        descriptor = self.listener.fileno()
        uvicorn = ["uvicorn", "--factory", f"mixlab.services.auth:{self.app}", "--no-access-log"]
        options = [f"--fd={descriptor}", f"--timeout-keep-alive={KEEP_ALIVE_SECONDS}"]
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", *uvicorn, *options],
            env=self.environment,
            stdin=subprocess.DEVNULL,
            pass_fds=[descriptor],
            umask=0o077,
        )

    def revive(self) -> None:
        if self.process.poll() is not None:
            self._start()

    def _is_healthy(self) -> bool:
        host, port, *_ = self.listener.getsockname()
        with suppress(OSError), closing(HTTPConnection(client_host(host), port, timeout=2)) as http:
            http.request("GET", "/api/health" if self.app == "prefect" else "/health")
            return http.getresponse().status == 200
        return False

    def wait(self) -> None:
        """Wait until the server answers. If it dies or takes too long, raise the likely cause."""
        retrying = Retrying(
            retry=retry_if_result(lambda healthy: not healthy and self.process.poll() is None),
            stop=stop_after_delay(START_SECONDS),
            wait=wait_fixed(0.2),
        )
        with suppress(RetryError):
            if retrying(self._is_healthy):
                return
        if is_full(home()):
            raise DiskFullError.at(home())
        check_integrity(home() / self.app / f"{self.app}.db")
        raise MixlabError(f"The local {self.app} server did not start.")


@contextmanager
def prefect_server(ui: BindSettings | None = None) -> Iterator[Server | None]:
    """Start a Prefect server unless PREFECT_API_URL names one, and wait for it as the block ends.

    Enter the block before importing Prefect. Without `ui`, the server is for a single study and has
    a random password.
    """
    if os.environ.get("PREFECT_API_URL"):
        yield None
        return
    folder, at = home() / "prefect", ui or BindSettings(prefect_port=0)
    with guard_database_creation(folder):
        listener = listen(at.host, at.prefect_port, usual=4200)
        port = listener.getsockname()[1]
        os.environ["PREFECT_API_URL"] = f"{url_of(client_host(at.host), port)}/api"
        settings = {
            "PREFECT_HOME": str(folder),
            "PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS": url_of(at.public_host, port),
            "PREFECT_SERVER_DATABASE_CONNECTION_TIMEOUT": "60",
            "PREFECT_SERVER_DATABASE_TIMEOUT": "60",
            "PREFECT_SERVER_LOG_RETRYABLE_ERRORS": "true",  # Otherwise a 503 is not logged.
            # Prefect rounds this down to whole seconds, and at 0 it spins on a core.
            "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_FLUSH_INTERVAL": "1",
            "PREFECT_SERVER_UI_ENABLED": str(bool(ui)),
            "PREFECT_SERVER_UI_API_URL": "/api",
            "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(home() / "cache" / "prefect-ui"),
        }
        if ui:
            (home() / "cache" / "prefect-ui").mkdir(parents=True, exist_ok=True)
            os.environ.setdefault("PREFECT_UI_URL", url_of(at.public_host, port))
        else:
            settings |= {f"PREFECT_SERVER_SERVICES_{name}_ENABLED": "false" for name in _IDLE}
        password = UI_PASSWORD.get_or_create(home()) if ui else secrets.token_hex(16)
        os.environ["PREFECT_API_AUTH_STRING"] = f"{UI_USER}:{password}"
        settings["PREFECT_SERVER_API_AUTH_STRING"] = f"{UI_USER}:{password}"
        yield (server := Server("prefect", listener, settings))
        server.wait()


@contextmanager
def mlflow_server(ui: BindSettings) -> Iterator[Server | None]:
    """Start an MLflow UI on the tracking database, unless MLFLOW_TRACKING_URI names a server."""
    named = os.environ.get("MLFLOW_TRACKING_URI")
    if named and not named.startswith(DATABASES):
        yield None
        return
    with nullcontext() if named else guard_database_creation(home() / "mlflow"):
        listener = listen(ui.host, ui.mlflow_port, usual=5000)
        public = url_of(ui.public_host, listener.getsockname()[1])
        address = os.environ.setdefault("MIXLAB_MLFLOW_UI_URL", public)
        settings = {
            "MLFLOW_TRACKING_URI": named or local_mlflow(),
            "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
            "MLFLOW_SERVER_CORS_ALLOWED_ORIGINS": address,
            "MLFLOW_SERVER_ALLOWED_HOSTS": "*",  # The password guards against DNS rebinding.
            _SOURCES: os.environ.get(_SOURCES, _OWN_SOURCES),
            UI_PASSWORD.variable: UI_PASSWORD.get_or_create(home()),
        }
        yield (server := Server("mlflow", listener, settings))
        server.wait()


class Services(NamedTuple):
    environment: dict[str, str]
    """The variables that point a process at the services."""
    alive: Callable[[], bool]
    log: Path


@contextmanager
def local_services(ui: BindSettings) -> Iterator[Services]:
    """Start whichever of Prefect, MLflow and Ray the environment does not name."""
    log = writable_home() / "logs" / "services.log"
    needed: tuple[Service, ...] = ("postgres", "prefect", "mlflow", "ray", "s3", "hub")
    environment = filter_secrets(service_environment(), *needed)
    environment[UI_PASSWORD.variable] = UI_PASSWORD.get_or_create(home())
    with start_child(__name__, ui, environment=environment, log=log) as child:
        theirs = child.result("The services did not start.")
        changed = dict(theirs.items() - os.environ.items())
        yield Services(changed, lambda: child.process.poll() is None, log)


def _supervise(parent: Parent, ui: BindSettings) -> None:
    """Start the services, and then restart any server that dies. This returns if Ray dies."""
    own_ray = not os.environ.get("RAY_ADDRESS")
    with prefect_server(ui) as prefect, mlflow_server(ui) as mlflow:
        if own_ray:
            from mixlab.cluster.connection import connect, node_sizes

            os.environ["RAY_ADDRESS"] = os.environ[OWN_RAY] = connect(parent.scratch)
    pop_secret(UI_PASSWORD.variable)
    parent.emit(Result(dict(os.environ)))
    while not own_ray or node_sizes():  # This raises if Ray's head has died.
        time.sleep(2)
        for server in filter(None, (prefect, mlflow)):
            server.revive()


if __name__ == "__main__":
    child_main(_supervise)
