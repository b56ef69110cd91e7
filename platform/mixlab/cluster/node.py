"""Start a Ray node that serves only what mixlab uses, and that contacts nothing outside.

`python -m mixlab.cluster.node SCRATCH OPTION...` is `ray start OPTION...` for such a node.
Ray opens its own folder to every user, so name one within SCRATCH in `--temp-dir`.
Ray has no settings for any of this, so this module relies on how Ray starts its processes.
"""

import os
import sys
from collections.abc import Iterator, MutableMapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

from ray._private.node import Node

from mixlab.credentials import filter_secrets
from mixlab.files import atomic_write
from mixlab.home_folder import restrict_to_owner


@contextmanager
def _override(mapping: MutableMapping[str, Any], name: str, value: str | None) -> Iterator[None]:
    """Set one entry during the block. `patch.dict` would also undo Ray's own changes."""
    before = {name: mapping[name]} if name in mapping else {}
    mapping[name] = value
    try:
        yield
    finally:
        del mapping[name]
        mapping.update(before)


@contextmanager
def _minimal_mode(scratch: Path) -> Iterator[None]:
    """Make Ray start as if its `default` extra, which only KubeRay needs, were not installed.

    With the extra, a node opens more ports, one of them for the job API. Each of Ray's processes
    looks for the extra by importing its packages, so one that only Ray uses is hidden.
    """
    hidden = scratch / "hidden"
    atomic_write(hidden / "aiohttp_cors.py", "raise ModuleNotFoundError('hidden by mixlab')\n")
    path = os.pathsep.join(filter(None, [str(hidden), os.environ.get("PYTHONPATH")]))
    with (
        _override(os.environ, "PYTHONPATH", path),
        _override(sys.modules, "ray.dashboard.optional_deps", None),
    ):
        yield


@contextmanager
def _private_home(scratch: Path) -> Iterator[None]:
    """Keep a head node from querying the cloud providers' metadata addresses.

    No setting turns the query off, but Ray skips it if it finds this file in HOME. The raylet gets
    the real HOME, so that every driver's workers find the user's AWS and Hugging Face files.
    """
    real, private, start_raylet = str(Path.home()), scratch / "home", Node.start_raylet
    atomic_write(private / "ray_bootstrap_config.yaml", "{}")

    def start_in_real_home(*args: Any, **kwargs: Any) -> None:
        with _override(os.environ, "HOME", real):
            start_raylet(*args, **kwargs)

    with (
        _override(os.environ, "HOME", str(private)),
        patch.object(Node, "start_raylet", start_in_real_home),
    ):
        yield


@contextmanager
def _only_workers_secrets() -> Iterator[None]:
    """Hide the secrets that workers do not need. Steps never reach lineage, Prefect or MLflow."""
    others = os.environ.keys() - filter_secrets(os.environ, "ray", "s3", "hub").keys()
    removed = {name: os.environ.pop(name) for name in others}
    try:
        yield
    finally:
        os.environ.update(removed)


@contextmanager
def node_environment(scratch: Path) -> Iterator[None]:
    """Set up the environment in which a node is started. No other thread may be working."""
    with _minimal_mode(scratch), _private_home(scratch), _only_workers_secrets():
        yield


def _main(scratch: str, *options: str) -> None:
    from ray.scripts.scripts import start

    folder = Path(scratch)
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != os.geteuid():  # Ray's processes will import from it.
        sys.exit(f"{folder} belongs to another user. Name another folder.")
    restrict_to_owner(folder)
    # A head that can import gRPC also opens a port for Ray Client.
    with node_environment(folder), _override(sys.modules, "grpc", None):
        start(options)


if __name__ == "__main__":
    _main(*sys.argv[1:])
