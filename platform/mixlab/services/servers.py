"""Prefect and MLflow servers of our own. Start them under a guard, which is what stops them."""

import os
import secrets
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from http.client import HTTPConnection
from typing import NamedTuple

from mixlab.credentials import UI_PASSWORD, UI_USER, Service, filter_secrets
from mixlab.environment import guard_database_creation, home
from mixlab.errors import DiskFullError, InputError, MixlabError
from mixlab.lineage.db.sqlite import check_integrity
from mixlab.redaction import without_credentials
from mixlab.services.api_address import public_api_url
from mixlab.storage.folder import is_full
from mixlab.tracking.mlflow_client import DATABASES, local_mlflow
from mixlab.variables import variables

LOOPBACK = "127.0.0.1"
START_SECONDS = 300
# Longer than clients keep an idle connection, or one may be closed just as it is used again.
KEEP_ALIVE_SECONDS = 120
# These serve schedules and automations, which a server that lives for one study does not have.
_IDLE = ("SCHEDULER", "LATE_RUNS", "FOREMAN", "PAUSE_EXPIRATIONS", "TRIGGERS")
_SECRETS: dict[str, tuple[Service, ...]] = {
    "prefect": ("prefect", "postgres"),
    "mlflow": ("mlflow", "postgres", "s3"),  # An experiment's files may be in a bucket.
}


class BindSettings(NamedTuple):
    """Where the two UIs are to listen."""

    host: str = LOOPBACK
    public_host: str = LOOPBACK
    """The name in links."""
    prefect_port: int | None = None
    mlflow_port: int | None = None


def report_url(study_id: str) -> str | None:
    """The address of a study's report for a browser. None without a `mixlab serve` here."""
    address = variables().public_url or public_api_url()
    return f"{without_credentials(address)}/reports/{study_id}" if address else None


def listen(host: str, port: int | None, usual: int) -> socket.socket:
    """With no port named it takes the usual one, or any other if that is in use."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, usual if port is None else port), family=family)
    except OSError as error:
        if port is None:
            return listen(host, 0, usual)
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise InputError(f"Cannot listen on {host}, port {port}: {cause}. Name another.") from None


def url_of(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def client_host(host: str) -> str:
    """The address at which this machine finds what listens on that one."""
    return {"0.0.0.0": LOOPBACK, "::": "::1"}.get(host, host)


class Server:
    """The socket is ours, so the port stays the same if the server has to start again."""

    def __init__(self, app: str, listener: socket.socket, settings: Mapping[str, str]) -> None:
        self.app, self.listener = app, listener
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

    def wait(self) -> None:
        deadline = time.monotonic() + START_SECONDS
        host, port, *_ = self.listener.getsockname()
        while self.process.poll() is None and time.monotonic() < deadline:
            connection = HTTPConnection(client_host(host), port, timeout=2)
            try:
                connection.request("GET", "/api/health" if self.app == "prefect" else "/health")
                if connection.getresponse().status == 200:
                    return
            except OSError:
                pass
            finally:
                connection.close()
            time.sleep(0.2)
        if is_full(home()):
            raise DiskFullError.at(home())
        check_integrity(home() / self.app / f"{self.app}.db")
        raise MixlabError(f"The local {self.app} server did not start.")


@contextmanager
def prefect_server(ui: BindSettings | None = None) -> Iterator[Server | None]:
    """Starts a server unless PREFECT_API_URL names one, and waits for it as the block ends.

    Enter it before importing Prefect. Without `ui` it is for one study, behind a random password.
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
            "PREFECT_SERVER_LOG_RETRYABLE_ERRORS": "true",  # or a 503 leaves no trace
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
    """Starts a UI on the database that studies write to, unless they write to a server."""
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
            UI_PASSWORD.variable: UI_PASSWORD.get_or_create(home()),
        }
        yield (server := Server("mlflow", listener, settings))
        server.wait()
