"""`mixlab doctor`: tries each service and device as a study would, and says how to mend it."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import httpx
from sqlalchemy import create_engine, func, select

from mixlab.api.access import announced
from mixlab.api.client import Client
from mixlab.data.roots import Roots
from mixlab.diagnostics.check import Check
from mixlab.environment import home, service_environment
from mixlab.errors import MixlabError, UnavailableError
from mixlab.redaction import describe, redact, without_credentials
from mixlab.storage import artifact_storage, s3
from mixlab.store.database import database_name, transaction
from mixlab.store.tables import StudyRow

MIN_FREE = 10**9
_OWN = "not named; mixlab starts its own"


def _home() -> str:
    home().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=home()):
        free = shutil.disk_usage(home()).free
    if free < MIN_FREE:
        raise MixlabError(f"{home()} has only {free / 1e6:,.0f} MB free.")
    return f"{home()}, {free / 1e9:,.0f} GB free"


def _lineage() -> str:
    with transaction() as session:
        return f"{database_name()}, {session.scalar(select(func.count(StudyRow.id)))} revision(s)"


def _artifacts() -> str:
    storage, folder = artifact_storage(), f"doctor-{uuid.uuid4().hex[:8]}"
    storage.read(f"{folder}/probe")  # first, since some stores make a missing bucket on a write
    try:
        storage.write(f"{folder}/probe", "probe", replace=False)
        if storage.read(f"{folder}/probe") != "probe" or not storage.listing(folder):
            raise MixlabError(f"{storage.address()} did not give back what was written.")
    finally:
        storage.remove_folder(folder)
    return f"{storage.address()} can be written, read and listed"


def _http(url: str, path: str, authorization: tuple[str, str] | str | None, body: object) -> str:
    local = urlsplit(url).hostname in ("127.0.0.1", "localhost", "::1")
    headers = {"Authorization": f"Bearer {authorization}"} if isinstance(authorization, str) else {}
    auth = authorization if isinstance(authorization, tuple) else None
    address = url.rstrip("/") + path
    answer = httpx.post(address, json=body, auth=auth, headers=headers, trust_env=not local)
    if not answer.is_success:
        raise MixlabError(f"{without_credentials(url)} answered {answer.status_code}.")
    return without_credentials(url)


def _prefect() -> str:
    if not (url := os.environ.get("PREFECT_API_URL")):
        return _OWN
    user, _, password = os.environ.get("PREFECT_API_AUTH_STRING", "").partition(":")
    key = (user, password) if user else os.environ.get("PREFECT_API_KEY")
    return _http(url, "/flows/filter", key, {"limit": 1})


def _mlflow() -> str:
    if not (url := os.environ.get("MLFLOW_TRACKING_URI")):
        return _OWN
    if not url.startswith("http"):
        with create_engine(url).connect():
            return redact(url)
    user, password = (os.environ.get(f"MLFLOW_TRACKING_{n}", "") for n in ("USERNAME", "PASSWORD"))
    key = (user, password) if user else os.environ.get("MLFLOW_TRACKING_TOKEN")
    return _http(url, "/api/2.0/mlflow/experiments/search", key, {"max_results": 1})


def _ray() -> str:
    """Joins in a process of its own, because Ray keeps trying for minutes and may then abort."""
    if not (address := os.environ.get("RAY_ADDRESS")):
        return _OWN
    place = urlsplit(f"//{address.removeprefix('ray://')}")
    if place.port:
        socket.create_connection((place.hostname, place.port), timeout=5).close()
    command = [sys.executable, "-P", "-m", __name__]
    done = subprocess.run(command, env=service_environment(), capture_output=True, timeout=120)
    lines = (done.stderr if done.returncode else done.stdout).decode().strip().splitlines()
    if done.returncode:
        raise MixlabError(f"{address}: {lines[-1] if lines else 'it cannot be joined.'}")
    return f"{address}, {lines[-1]}"


def _visit_nodes() -> None:
    """Each node must run this very code, and reach the artifacts."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    from mixlab.cluster.connection import capacity
    from mixlab.store.origin import code_version

    storage, name = artifact_storage(), f"doctor-{uuid.uuid4().hex[:8]}"

    def visit() -> tuple[str, str | None]:
        return import_module("mixlab.store.origin").code_version(), storage.read(name)

    ray.init(log_to_driver=False)
    visiting: Any = ray.remote(visit)
    nodes = [node for node in ray.nodes() if node["Alive"]]
    storage.read(name)  # first, since some stores make a missing bucket on a write
    storage.write(name, "probe")
    try:
        for node in nodes:
            there = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
            task = visiting.options(num_cpus=0, scheduling_strategy=there).remote()
            version, probe = ray.get(task, timeout=60)
            host = node["NodeManagerHostname"]
            if version != code_version():
                sys.exit(f"{host} has mixlab {version}, and this machine {code_version()}.")
            if probe != "probe":
                sys.exit(f"{host} does not see {storage.address()}.")
    finally:
        storage.remove(name)
    print(f"{len(nodes)} node(s), {capacity().cpus:g} cores, {capacity().gpus:g} GPU(s)")


def _device() -> str:
    import torch

    from mixlab.kernels.choice import Heads, choose_backend

    if not torch.cuda.is_available():
        if any(Path("/dev").glob("nvidia[0-9]*")):
            raise MixlabError(
                f"There is an NVIDIA card, but torch {torch.__version__} cannot use it."
            )
        kernel = choose_backend("tiled", Heads(torch.device("cpu"), torch.float32, 2, 1, 32))
        return f"{os.cpu_count()} cores and no GPU; the {kernel.name} kernel matches the reference"
    found = []
    for index in range(torch.cuda.device_count()):
        with torch.cuda.device(index):
            heads = Heads(torch.device("cuda", index), torch.float16, 2, 1, 64)
            kernel = choose_backend("auto", heads)
        failed = "".join(f", {name} failed: {why}" for name, why in kernel.failures.items())
        found.append(f"{torch.cuda.get_device_name(index)} with the {kernel.name} kernel{failed}")
    return "; ".join(found)


def _roots() -> str:
    roots = Roots.from_environment()
    for folder in roots.folders:
        next(folder.iterdir(), None)
    for prefix in roots.prefixes:
        bucket, key = s3.split(prefix)
        s3.objects(bucket, key + uuid.uuid4().hex)
    named = ", ".join(map(str, (*roots.folders, *roots.prefixes)))
    return named or "none; submitted studies can read only `builtin:` sources"


def _api() -> str:
    named = os.environ.get("MIXLAB_API_URL")
    try:
        if named or announced():
            (client := Client()).ask("GET", "/v1/studies", params={"limit": 1})
            return client.url
    except UnavailableError:
        if named:
            raise
    return "not running; `mixlab serve` starts it"


_CHECKS: dict[str, tuple[Callable[[], str], str]] = {
    "home": (_home, "Make room, or set MIXLAB_HOME to a folder that you can write."),
    "lineage": (
        _lineage,
        "Start the database or correct MIXLAB_DATABASE_URL. Unset, it is SQLite.",
    ),
    "artifacts": (
        _artifacts,
        "Check MIXLAB_ARTIFACTS, AWS_ENDPOINT_URL and the AWS keys, and that the bucket exists.",
    ),
    "prefect": (
        _prefect,
        "Check PREFECT_API_URL, ending in /api, and PREFECT_API_AUTH_STRING or PREFECT_API_KEY.",
    ),
    "mlflow": (
        _mlflow,
        "Check MLFLOW_TRACKING_URI, its username and password, and after a 403 the server's "
        "MLFLOW_SERVER_ALLOWED_HOSTS.",
    ),
    "ray": (
        _ray,
        "Check RAY_ADDRESS and RAY_AUTH_TOKEN. Every node needs the same mixlab and AWS variables.",
    ),
    "device": (_device, "Install a build of torch that suits the driver that `nvidia-smi` shows."),
    "data roots": (_roots, "Correct MIXLAB_DATA_ROOTS, or make what it names readable."),
    "api": (_api, "Check MIXLAB_API_URL and MIXLAB_API_TOKEN."),
}


def _check(name: str) -> Check:
    attempt, remedy = _CHECKS[name]
    try:
        return Check(name, True, attempt(), None)
    except Exception as error:
        return Check(name, False, describe(error), remedy)


def examine() -> list[Check]:
    with ThreadPoolExecutor(len(_CHECKS)) as pool:
        return list(pool.map(_check, _CHECKS))


if __name__ == "__main__":
    _visit_nodes()
