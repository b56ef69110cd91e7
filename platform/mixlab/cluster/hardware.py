"""Find out whether a GPU is available to a study, before the study is planned.

A short-lived subprocess does the probing, so the caller never imports Ray or starts CUDA.
"""

import ctypes
import functools
import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from mixlab.credentials import filter_secrets
from mixlab.environment import service_environment
from mixlab.errors import InputError, MixlabError, UnavailableError

OWN_RAY = "MIXLAB_OWN_RAY"
"""This variable repeats RAY_ADDRESS when mixlab started that Ray itself."""
ANSWER_SECONDS = 10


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
        [sys.executable, "-P", "-m", "mixlab.cluster.probe", *address],
        env=filter_secrets(service_environment(), "ray"),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )


def _last_line(probe: "subprocess.CompletedProcess[str]") -> str:
    return (probe.stderr.strip() or f"its process ended with {probe.returncode}").splitlines()[-1]
