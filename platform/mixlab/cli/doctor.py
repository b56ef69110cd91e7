"""The checks of `mixlab doctor`, which use each service and device as a study would."""

import os
import shutil
import tempfile
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TypeVar

from sqlalchemy import func, select

from mixlab.cli.doctor_probes import ANSWER_SECONDS, probe
from mixlab.cluster.hardware import require_ray
from mixlab.cluster.parallel_map import usable_cores
from mixlab.data.sources.allowed_paths import AllowedPaths
from mixlab.diagnostics.stages import Check
from mixlab.environment import home, writable_home
from mixlab.errors import DiskFullError, MixlabError, UnavailableError, root_cause
from mixlab.lineage.binding import check_binding
from mixlab.lineage.db.database import check_password, database_name, is_shared, transaction
from mixlab.lineage.db.lock_wait import LockBusyError
from mixlab.lineage.db.sqlite import DamagedDatabaseError, check_integrity
from mixlab.lineage.db.tables import StudyRow
from mixlab.redaction import describe
from mixlab.remote.client import Client
from mixlab.retry import call_with_timeout
from mixlab.services.addresses import running_api_url
from mixlab.storage import artifact_storage, s3
from mixlab.variables import variables

T = TypeVar("T")

MIN_FREE = 10**9
_OWN = "not named; mixlab starts its own"


def _home() -> str:
    with tempfile.TemporaryFile(dir=writable_home()):
        free = shutil.disk_usage(home()).free
    if free < MIN_FREE:
        raise DiskFullError(f"{home()} has only {free / 1e6:,.0f} MB free.")
    return f"{home()}, {free / 1e9:,.0f} GB free"


def _lineage() -> str:
    if not is_shared():
        check_integrity(Path(database_name()))
    with transaction(wait=ANSWER_SECONDS / 2) as session:
        return f"{database_name()}, {session.scalar(select(func.count(StudyRow.id)))} revision(s)"


def _ask_store(address: str, call: Callable[[], T]) -> T:
    """Call the store with a short timeout, since S3 retries and a mounted folder may hang."""
    if on_s3 := address.startswith("s3://"):
        import_module("boto3")  # The import must not count towards the timeout.
    return call_with_timeout(ANSWER_SECONDS, call, f"S3 at {address}" if on_s3 else address)


def _artifacts() -> str:
    storage, folder = artifact_storage(), f"doctor-{uuid.uuid4().hex[:8]}"
    ask, name = partial(_ask_store, storage.address()), f"{folder}/probe"
    ask(lambda: storage.read(name))  # Read first: a write may create a missing bucket.
    try:
        ask(lambda: storage.write(name, "probe", replace=False))
        read = ask(lambda: storage.read(name))
        if read != "probe" or not ask(lambda: storage.list_files(folder)):
            raise MixlabError(f"{storage.address()} did not give back what was written.")
    finally:
        ask(lambda: storage.remove_folder(folder))
    return f"{storage.address()} can be written, read and listed"


def _service(service: str, setting: str) -> str:
    if address := os.environ.get(setting):
        check_password(address, setting)
        return probe(service, address)
    check_integrity(home() / service.lower() / f"{service.lower()}.db")
    return _OWN


def _ray() -> str:
    if not (address := os.environ.get("RAY_ADDRESS")):
        return _OWN
    require_ray()
    storage = artifact_storage()
    try:
        _ask_store(storage.address(), lambda: storage.read("doctor"))
    except UnavailableError:
        return f"{address} answers; its nodes are checked once the artifacts answer"
    return probe("Ray", address)


def _device() -> str:
    import torch

    from mixlab.kernels.choice import choose_backend
    from mixlab.kernels.passes import Heads

    if not torch.cuda.is_available():
        if any(Path("/dev").glob("nvidia[0-9]*")):
            raise MixlabError(
                f"There is an NVIDIA card, but torch {torch.__version__} cannot use it."
            )
        kernel = choose_backend("tiled", Heads(torch.device("cpu"), torch.float32, 2, 1, 32))
        return f"{usable_cores()} cores and no GPU; the {kernel.name} kernel matches the reference"
    found = []
    for index in range(torch.cuda.device_count()):
        with torch.cuda.device(index):
            heads = Heads(torch.device("cuda", index), torch.float16, 2, 1, 64)
            kernel = choose_backend("auto", heads)
        failed = "".join(f", {name} failed: {why}" for name, why in kernel.failures.items())
        found.append(f"{torch.cuda.get_device_name(index)} with the {kernel.name} kernel{failed}")
    return "; ".join(found)


def _roots() -> str:
    """Check the data roots, except those on the Hub, which may be owners and cannot be listed."""
    roots = AllowedPaths.from_environment()
    for folder in roots.folders:
        _ask_store(str(folder), partial(next, folder.iterdir(), None))
    for prefix in roots.prefixes:
        if not prefix.startswith("hf://"):
            bucket, key = s3.split_address(prefix)
            _ask_store(prefix, partial(s3.list_objects, bucket, key + uuid.uuid4().hex))
    named = ", ".join(map(str, (*roots.folders, *roots.prefixes)))
    return named or "none; submitted studies can read only `builtin:` sources"


def _api() -> str:
    if not variables().api_url and not running_api_url():
        return "not running; `mixlab serve` starts it"
    (client := Client()).request("GET", "/healthz", ANSWER_SECONDS)
    client.request("GET", "/v1/studies", 2 * ANSWER_SECONDS, params={"limit": 1})
    return client.url


_CHECKS: dict[str, tuple[Callable[[], str], str]] = {
    "home": (_home, "Set MIXLAB_HOME to a folder that you can write."),
    "lineage": (
        _lineage,
        "Check that Postgres is up, and MIXLAB_DATABASE_URL. Unset, it is SQLite in the home.",
    ),
    "artifacts": (
        _artifacts,
        "Check that the store is up and the bucket exists, MIXLAB_ARTIFACTS, AWS_ENDPOINT_URL "
        "and the AWS keys.",
    ),
    "prefect": (
        partial(_service, "Prefect", "PREFECT_API_URL"),
        "Check that it is up, PREFECT_API_URL, ending in /api, and PREFECT_API_AUTH_STRING "
        "(USER:PASSWORD) or PREFECT_API_KEY.",
    ),
    "mlflow": (
        partial(_service, "MLflow", "MLFLOW_TRACKING_URI"),
        "Check that it is up, MLFLOW_TRACKING_URI, its username and password, and after a 403 "
        "the server's MLFLOW_SERVER_ALLOWED_HOSTS.",
    ),
    "ray": (
        _ray,
        "Check that it is up, RAY_ADDRESS and RAY_AUTH_TOKEN. Every node needs the same mixlab "
        "and AWS variables.",
    ),
    "device": (_device, "Install a build of torch that suits the driver that `nvidia-smi` shows."),
    "data roots": (_roots, "Correct MIXLAB_DATA_ROOTS, or make what it names readable."),
    "api": (_api, "Check that `mixlab serve` is up, MIXLAB_API_URL and MIXLAB_API_TOKEN."),
}


def _check(name: str) -> Check:
    attempt, remedy = _CHECKS[name]
    try:
        return Check(name, True, attempt(), None)
    except Exception as error:
        cause = root_cause(error)
    if isinstance(cause, DamagedDatabaseError):
        remedy = cause.remedy
    elif isinstance(cause, DiskFullError):
        remedy = "Make room on that disk."
    elif isinstance(cause, LockBusyError):
        remedy = "Wait for that process, or resume or end it."
    return Check(name, False, describe(cause).removesuffix(f" {remedy}"), remedy)


def run_checks() -> list[Check]:
    variables()  # A wrong variable would fail every check, each with a misleading remedy.
    with ThreadPoolExecutor(len(_CHECKS)) as pool:
        found = {check.name: check for check in pool.map(_check, _CHECKS)}
    if found["lineage"].ok and found["artifacts"].ok:
        try:
            check_binding()
        except MixlabError as error:
            remedy = "Name a database and a store that belong together."
            found["artifacts"] = Check("artifacts", False, describe(error), remedy)
    return list(found.values())
