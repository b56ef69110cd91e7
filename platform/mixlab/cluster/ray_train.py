"""Start a run's workers with Ray Train, and join them in a torch process group.

mixlab handles checkpoints and retries itself, so that one worker and many behave alike.
"""

import ipaddress
import os
import socket
import uuid
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar, cast

import psutil
import ray
from ray.train import TrainingFailedError
from ray.train.torch import TorchConfig
from ray.train.torch.config import _TorchBackend
from ray.train.v2._internal.exceptions import WorkerGroupStartupTimeoutError
from ray.train.v2.api.config import FailureConfig, RunConfig, ScalingConfig
from ray.train.v2.torch.torch_trainer import TorchTrainer
from torch import distributed
from torch.distributed import TCPStore  # type: ignore[attr-defined]

from mixlab.cluster.resources import Placement, collective_timeout
from mixlab.errors import MixlabError

T = TypeVar("T")
_STORES: list[TCPStore] = []  # A store serves only while it is referenced.


class NoRoomError(Exception):
    """Ray Train did not get its workers' resources within its own timeout of a minute."""


def rank_variables(nodes: Sequence[str]) -> list[dict[str, str]]:
    """Return torchrun's environment variables for each rank. `nodes` lists each rank's node.

    Ray Train orders ranks by node, but counts local ranks by IP address, which nodes may share.
    """
    order = list(dict.fromkeys(nodes))
    return [
        {
            "RANK": str(rank),
            "WORLD_SIZE": str(len(nodes)),
            "LOCAL_RANK": str(nodes[:rank].count(node)),
            "LOCAL_WORLD_SIZE": str(nodes.count(node)),
            "NODE_RANK": str(order.index(node)),
        }
        for rank, node in enumerate(nodes)
    ]


def interface_variables(address: str) -> dict[str, str]:
    """Return the variables that bind gloo to the network interface with this address.

    By default gloo resolves the host's name, which often gives 127.0.1.1 or another network. NCCL
    is bound only on loopback, since between machines it may know a faster network than Ray's.
    """
    loopback = ipaddress.ip_address(address).is_loopback
    wanted = {address, "127.0.0.1"} if loopback else {address}
    for name, addresses in psutil.net_if_addrs().items():
        if wanted & {each.address for each in addresses}:
            return {"GLOO_SOCKET_IFNAME": name} | ({"NCCL_SOCKET_IFNAME": name} if loopback else {})
    return {}


def _node_id() -> str:
    return str(ray.get_runtime_context().get_node_id())


def _open_store(timeout: timedelta) -> tuple[str, int]:
    """Start the rendezvous store. By default it would listen on every address, even locally."""
    address = ray.util.get_node_ip_address()
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    host = address if ipaddress.ip_address(address).is_loopback else ""
    listener = socket.create_server((host, 0), family=family, backlog=socket.SOMAXCONN)
    port: int = listener.getsockname()[1]
    _STORES.append(
        TCPStore(
            address,
            port,
            is_master=True,
            timeout=timeout,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )
    )
    return address, port


def _join(backend: str, at: tuple[str, int], variables: dict[str, str], timeout: timedelta) -> None:
    interfaces = interface_variables(ray.util.get_node_ip_address())
    # The node's own settings take precedence.
    os.environ |= interfaces | dict(os.environ) | variables
    distributed.init_process_group(
        backend,
        store=TCPStore(*at, timeout=timeout),
        rank=int(variables["RANK"]),
        world_size=int(variables["WORLD_SIZE"]),
        timeout=timeout,
    )


class _Backend(_TorchBackend):
    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        backend, timeout = backend_config.backend, timedelta(seconds=backend_config.timeout_s)
        at = worker_group.execute_single(0, _open_store, timeout)
        ray.get(
            [
                worker_group.execute_single_async(rank, _join, backend, at, variables, timeout)
                for rank, variables in enumerate(rank_variables(worker_group.execute(_node_id)))
            ]
        )


class Rendezvous(TorchConfig):
    """Replaces only the rendezvous of the workers. Ray Train still selects each rank's GPU."""

    @property
    def backend_cls(self) -> type[_Backend]:
        return _Backend


def fit(
    loop: Callable[[], T],
    placement: Placement,
    name: str,
    scratch: Path,
    variables: Mapping[str, str],
    wait: float,
) -> T:
    """Run `loop` on every worker with these environment variables, and return rank 0's result."""
    needs, timeout = placement.resources, collective_timeout(wait).total_seconds()
    trainer: Any = TorchTrainer(  # Ray annotates the result with its v1 class.
        lambda: loop(),  # Ray Train would pass a config to a function that has a parameter.
        torch_config=Rendezvous("nccl" if needs.gpu else "gloo", timeout_s=int(timeout)),
        scaling_config=ScalingConfig(
            num_workers=needs.workers,
            use_gpu=needs.gpu > 0,
            resources_per_worker={"CPU": placement.cpus},
        ),
        run_config=RunConfig(
            # Ray Train would resume a run whose name it has seen.
            name=f"{name}-{uuid.uuid4().hex[:6]}",
            storage_path=str(scratch / "ray-train"),
            # By default, Ray Train retries without a limit.
            failure_config=FailureConfig(controller_failure_limit=0),
            worker_runtime_env={"env_vars": dict(variables)},
        ),
    )
    try:
        return cast(T, trainer.fit().return_value)
    except TrainingFailedError as error:
        if isinstance(getattr(error, "controller_failure", None), WorkerGroupStartupTimeoutError):
            raise NoRoomError from error
        for failure in getattr(error, "worker_failures", {}).values():
            if isinstance(cause := getattr(failure, "_base_exc", failure), MixlabError):
                raise cause from error
        raise
