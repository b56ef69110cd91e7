"""Find out whether a GPU is available to a study, before the study is planned.

This module runs itself as a short-lived subprocess that asks Ray or torch, so the caller never
imports Ray or starts CUDA.
"""

import ctypes
import functools
import json
import os
import re
import signal
import socket
import subprocess
import sys
from collections.abc import Iterable, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from mixlab.credentials import filter_secrets
from mixlab.environment import service_environment
from mixlab.errors import InputError, MixlabError, UnavailableError

OWN_RAY = "MIXLAB_OWN_RAY"
"""This variable repeats RAY_ADDRESS when mixlab started that Ray itself."""
ANSWER_SECONDS = 10
GPU_LABEL = "mixlab/gpu"
"""A label on the head, whose value is the type of GPU that the autoscaler can add."""

# These are Ray's names for NVIDIA's GPUs before Ampere.
_WITHOUT_BF16 = re.compile(
    r"(?:Tesla-)?(?:[KM]\d\d|P\d{1,4}|G?[PV]100S?|T4G?|T\d{3,4})(?:-.*)?"
    r"|.*(?:GTX|TITAN|Quadro|GeForce-RTX-20).*"
)


class Hardware(NamedTuple):
    external: bool
    """Whether the study runs on a cluster that the user named, and not on this machine."""
    gpu: bool
    """Whether there is a GPU, or the cluster's autoscaler can add one."""
    bf16: bool
    """Whether the GPUs support bfloat16 natively. A cluster's unknown GPUs are assumed to."""


def uses_external_cluster() -> bool:
    """Return whether the user named a cluster in RAY_ADDRESS. Such a cluster may grow."""
    return os.environ.get("RAY_ADDRESS", "") not in ("", os.environ.get(OWN_RAY))


def find_hardware(*, local: bool = False) -> Hardware:
    """Describe the external cluster, or this machine if there is none or `local` is set.

    Raises UnavailableError if the external cluster does not answer.
    """
    if uses_external_cluster() and not local:
        return _cluster_hardware(os.environ["RAY_ADDRESS"])
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible == "" or not _has_driver():
        return Hardware(external=False, gpu=False, bf16=False)
    return _machine_hardware(visible)


def require_ray() -> None:
    """Raise UnavailableError within seconds if the external cluster is down. Ray takes minutes."""
    if uses_external_cluster():
        find_hardware()


def _has_driver() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return Path("/dev/kfd").exists()  # This is AMD's driver. torch calls its GPUs `cuda` too.
    return True


@functools.cache
def _machine_hardware(_visible: str | None) -> Hardware:
    probe = _run_probe()
    if probe.returncode:
        raise MixlabError(f"PyTorch could not list this machine's GPUs: {_last_line(probe)}")
    return Hardware(external=False, **json.loads(probe.stdout.splitlines()[-1]))


def _cluster_hardware(address: str) -> Hardware:
    def unavailable(cause: str) -> UnavailableError:
        return UnavailableError(
            f"Ray at RAY_ADDRESS={address} does not answer: {cause.rstrip('.')}. "
            "Start it, or unset RAY_ADDRESS to run on this machine."
        )

    if address != "auto":
        try:  # Ray would retry a refused connection, and not say why.
            socket.create_connection(_host_and_port(address), timeout=ANSWER_SECONDS).close()
        except OSError as error:
            raise unavailable(error.strerror or str(error)) from None
    probe = _run_probe(address)
    if probe.returncode == -signal.SIGALRM:
        raise unavailable(f"it was silent for {ANSWER_SECONDS} seconds")
    if probe.returncode:
        raise unavailable(_last_line(probe))
    answer = json.loads(probe.stdout.splitlines()[-1])
    if answer is None:
        raise MixlabError(
            f"Ray at RAY_ADDRESS={address} refuses this client. Set RAY_AUTH_MODE=token, and "
            "RAY_AUTH_TOKEN to the cluster's token."
        )
    return Hardware(external=True, **answer)


def _host_and_port(address: str) -> tuple[str, int]:
    try:
        place = urlsplit(f"//{address}")
        if place.hostname and place.port and not place.path:
            return place.hostname, place.port
    except ValueError:
        pass
    raise InputError(
        f"RAY_ADDRESS is '{address}'. Set it to the host and port of the cluster's head, such as "
        "head:6379, or unset it to run on this machine."
    )


def _run_probe(*address: str) -> "subprocess.CompletedProcess[str]":
    return subprocess.run(
        [sys.executable, "-P", "-m", __name__, *address],
        env=filter_secrets(service_environment(), "ray"),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )


def _last_line(probe: "subprocess.CompletedProcess[str]") -> str:
    return (probe.stderr.strip() or f"its process ended with {probe.returncode}").splitlines()[-1]


def describe_gpus(groups: Iterable[Mapping[str, float]]) -> dict[str, bool]:
    """Return whether there are GPUs and bf16, given the Ray resources of each node or node type."""
    with_gpus = [group for group in groups if group.get("GPU")]
    types = [name.partition("accelerator_type:")[2] for group in with_gpus for name in group]
    return {"gpu": bool(with_gpus), "bf16": not any(map(_WITHOUT_BF16.fullmatch, types))}


def possible_nodes(nodes: Iterable[Any], config: Any) -> list[dict[str, float]]:
    """Return the resources of the live nodes, and of the nodes that an autoscaler can add.

    Ray has a place for the autoscaler's configuration, which its open-source autoscalers leave
    empty. So a node that an autoscaler took away also counts, as does the head's label.
    """
    found = [dict(group.resources) for group in config.node_group_configs if group.max_count]
    for node in nodes:
        death = node.death_info
        drained = death.reason in (death.AUTOSCALER_DRAIN_IDLE, death.AUTOSCALER_DRAIN_PREEMPTED)
        if node.state == node.ALIVE or drained:
            found.append(dict(node.resources_total))
        if node.state == node.ALIVE and GPU_LABEL in node.labels:
            found.append({"GPU": 1, f"accelerator_type:{node.labels[GPU_LABEL]}": 1})
    return found


def _ask_cluster(address: str) -> dict[str, bool] | None:
    """Describe the cluster's GPUs without starting a job. Return None if it refuses this client."""
    from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled
    from ray._private.services import canonicalize_bootstrap_address_or_die
    from ray.exceptions import AuthenticationError

    raylet = import_module("ray._raylet")  # These two modules have no type stubs.
    messages = import_module("ray.core.generated.autoscaler_pb2")
    signal.alarm(ANSWER_SECONDS)  # Ray's own retries take minutes.
    try:
        # Without this check, a missing token would abort the process.
        ensure_token_if_auth_enabled(create_token_if_missing=False)
        client = raylet.GcsClient(canonicalize_bootstrap_address_or_die(address))
        nodes = client.get_all_node_info().values()
    except AuthenticationError:
        return None
    stored = client.internal_kv_get(
        raylet.GCS_AUTOSCALER_CLUSTER_CONFIG_KEY.encode(),
        raylet.GCS_AUTOSCALER_STATE_NAMESPACE.encode(),
    )
    config = messages.ClusterConfig.FromString(stored or b"")
    return describe_gpus(possible_nodes(nodes, config))


def _ask_torch() -> dict[str, bool]:
    import torch

    cards = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    native = all(torch.cuda.get_device_capability(card) >= (8, 0) for card in cards)
    return {"gpu": bool(cards), "bf16": bool(cards) and native}


if __name__ == "__main__":
    print(json.dumps(_ask_cluster(sys.argv[1]) if sys.argv[1:] else _ask_torch()), flush=True)
    os._exit(0)
