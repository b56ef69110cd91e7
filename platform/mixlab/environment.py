"""The home folder, and the environment that keeps local services on loopback without telemetry.

Ray, Prefect and MLflow read these variables when they are imported, so they are put in the
environment of the process that runs a study before it starts. The user's own values win.
"""

import ipaddress
import os
import secrets
import shutil
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

from mixlab.credentials import filter_secrets
from mixlab.files import atomic_write, file_lock
from mixlab.home_folder import home_path, make_private, require_writable, restrict_to_owner

_SERVICE_DEFAULTS = {
    "DO_NOT_TRACK": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_ENABLE_AI_GATEWAY": "false",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",  # What MLflow misses is filled in afterwards.
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.2",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
}


def home() -> Path:
    """Return MIXLAB_HOME, after creating it and making its contents private if need be."""
    make_private(path := home_path())
    return path


def writable_home() -> Path:
    """Return `home()`, or raise HomeError if it cannot be written."""
    require_writable(path := home())
    return path


def service_environment() -> dict[str, str]:
    """Return the environment for a process that runs studies, with defaults for local services."""
    defaults = {**_SERVICE_DEFAULTS, "PREFECT_HOME": str(home() / "prefect")}
    if not os.environ.get("RAY_ADDRESS"):
        defaults |= {
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Otherwise Ray uses the LAN address.
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_worker_niceness": "0",
            "GLOO_SOCKET_IFNAME": _loopback_interface(),
            "NCCL_SOCKET_IFNAME": _loopback_interface(),
        }
    given = filter_secrets(
        os.environ, "lineage", "postgres", "prefect", "mlflow", "ray", "s3", "hub"
    )
    return {**defaults, **given, **proxy_exceptions(), "MIXLAB_HOME": str(home())}


def _loopback_interface() -> str:
    return "lo0" if "lo0" in (name for _, name in socket.if_nameindex()) else "lo"


def database_id(folder: Path) -> str | None:
    """Return the random id of a service's local database, or None until it is fully created."""
    try:
        found = (folder / "ready").read_text(errors="replace") or None
        return found if any(folder.glob("*.db")) else None
    except FileNotFoundError:
        return None


@contextmanager
def guard_database_creation(folder: Path) -> Iterator[None]:
    """Hold a lock while a service opens its SQLite file in `folder`, and undo a half-made one.

    Prefect and MLflow create their tables outside a transaction, so a first start that was
    interrupted leaves a database that never opens again. It is still empty, so it is removed.
    """
    with file_lock(folder.with_suffix(".lock")):
        creating = folder / "creating"
        if creating.exists():
            shutil.rmtree(folder)
        if not any(folder.glob("*.db")):
            (folder / "ready").unlink(missing_ok=True)
            atomic_write(creating, "")
        restrict_to_owner(folder)
        yield
        for database in folder.glob("*.db*"):
            with suppress(FileNotFoundError):  # SQLite may just have removed a journal.
                restrict_to_owner(database)
        creating.unlink(missing_ok=True)
        if database_id(folder) is None:
            atomic_write(folder / "ready", secrets.token_hex(8))


def is_loopback(url: str) -> bool:
    try:
        host = urlsplit(url).hostname or ""
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def proxy_exceptions(*hosts: str) -> dict[str, str]:
    """Return the variables that add loopback and these hosts to the user's own NO_PROXY.

    httpx, requests, boto3 and websockets all send even a call to 127.0.0.1 to the proxy, password
    included, unless NO_PROXY names that host.
    """
    names = (name.lower() for name, value in os.environ.items() if value)
    if not any(name.endswith("_proxy") and not name.startswith("no_") for name in names):
        return {}

    def extend(listed: str) -> str:
        entries = [entry.strip() for entry in listed.split(",") if entry.strip()]
        if entries == ["*"]:  # A star means every host only when it stands alone.
            return "*"
        return ",".join(dict.fromkeys([*entries, "127.0.0.1", "localhost", "::1", *hosts]))

    # Where both spellings are set, libraries prefer the one in lower case.
    usual = extend(os.environ.get("no_proxy") or os.environ.get("NO_PROXY", ""))
    found = {"no_proxy": usual, "NO_PROXY": usual}
    if "no_grpc_proxy" in os.environ:
        found["no_grpc_proxy"] = extend(os.environ["no_grpc_proxy"])  # noqa: SIM112
    return found
