"""The checks of Prefect, MLflow and Ray for `mixlab doctor`, each in a subprocess.

They go through the library's own client, in a study's environment, so certificates, headers and
tokens count as they do for a study. Those clients keep trying for minutes, so an alarm ends the
process. It is set after the imports, whose time says nothing about the service.
"""

import os
import signal
import subprocess
import sys
import uuid
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

from mixlab.environment import service_environment
from mixlab.errors import MixlabError, UnavailableError
from mixlab.redaction import describe, redact, without_credentials

ANSWER_SECONDS = 10
NODE_SECONDS = 60
_NO_RETRIES = {"PREFECT_CLIENT_MAX_RETRIES": "0", "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0"}


def probe(service: str, address: str) -> str:
    """Check a service in a subprocess, and return its address with what was found there."""
    done = subprocess.run(
        [sys.executable, "-P", "-m", __name__, service],
        env=service_environment() | _NO_RETRIES,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    address = redact(without_credentials(address))
    if done.returncode == -signal.SIGALRM:
        raise UnavailableError(f"{service} at {address} does not answer.")
    said = (done.stdout.strip() or done.stderr.strip()).rpartition("\n")[2]
    if done.returncode:
        raise MixlabError(f"{service} at {address}: {said or 'it cannot be reached.'}")
    return f"{address}, {said}"


def _prefect() -> str:
    from prefect import get_client

    with get_client(sync_client=True) as client:
        signal.alarm(ANSWER_SECONDS)
        client.read_flows(limit=1)
    return "flows can be listed"


def _mlflow() -> str:
    from mlflow import MlflowClient
    from sqlalchemy import create_engine, inspect

    from mixlab.tracking.mlflow_client import DATABASES

    address = os.environ["MLFLOW_TRACKING_URI"]
    if not address.startswith(DATABASES):
        signal.alarm(ANSWER_SECONDS)
        MlflowClient(address).search_experiments(max_results=1)
        return "experiments can be listed"
    # MLflow's client would make its tables, which the alarm must not cut short.
    engine = create_engine(address)
    signal.alarm(ANSWER_SECONDS)
    if engine.name == "sqlite" and not Path(engine.url.database or "").exists():
        return "which the first study will make"
    return f"{len(inspect(engine).get_table_names())} table(s)"


def _ray() -> str:
    """Check that each node runs the same code as this process, and reaches the artifacts."""
    import ray
    from ray.exceptions import GetTimeoutError
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    from mixlab.cluster.connection import capacity
    from mixlab.steps.origin import code_version
    from mixlab.storage import artifact_storage

    storage, name = artifact_storage(), f"doctor-{uuid.uuid4().hex[:8]}"

    def visit() -> tuple[str, str | None]:
        return import_module("mixlab.steps.origin").code_version(), storage.read(name)

    signal.alarm(NODE_SECONDS)
    ray.init(log_to_driver=False)
    visiting: Any = ray.remote(visit)
    nodes = [node for node in ray.nodes() if node["Alive"]]
    storage.read(name)  # Read first: a write may create a missing bucket.
    storage.write(name, "probe")
    try:
        for node in nodes:
            signal.alarm(2 * NODE_SECONDS)
            there = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
            task = visiting.options(num_cpus=0, scheduling_strategy=there).remote()
            host = node["NodeManagerHostname"]
            try:
                version, found = ray.get(task, timeout=NODE_SECONDS)
            except GetTimeoutError:
                raise MixlabError(f"The node {host} does not answer.") from None
            if version != code_version():
                raise MixlabError(f"{host} has mixlab {version}, and we have {code_version()}.")
            if found != "probe":
                raise MixlabError(f"{host} does not see {storage.address()}.")
    finally:
        storage.remove(name)
    return f"{len(nodes)} node(s), {capacity().cpus:g} cores, {capacity().gpus:g} GPU(s)"


_PROBES: dict[str, Callable[[], str]] = {"Prefect": _prefect, "MLflow": _mlflow, "Ray": _ray}

if __name__ == "__main__":
    try:
        print(_PROBES[sys.argv[1]]())
    except Exception as error:
        print(describe(error))
        sys.exit(1)
    finally:
        signal.alarm(0)
