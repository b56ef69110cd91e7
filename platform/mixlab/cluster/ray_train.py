"""Ray Train starts a run's workers and joins them in a process group.

Checkpoints and retries stay with mixlab, so that one worker and many behave alike.
"""

import os
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ray
from ray.train import RunConfig, ScalingConfig, TrainingFailedError
from ray.train.torch import TorchConfig, TorchTrainer
from ray.train.torch.config import _TorchBackend
from torch import distributed
from torch.distributed import TCPStore  # type: ignore[attr-defined]

from mixlab.cluster.connection import is_local
from mixlab.cluster.needs import Needs
from mixlab.errors import MixlabError

_STORES: list[TCPStore] = []  # a store serves only while it is held


def _open_store() -> int:
    listener = socket.create_server(("127.0.0.1", 0))
    port: int = listener.getsockname()[1]
    _STORES.append(
        TCPStore(
            "127.0.0.1",
            port,
            is_master=True,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )
    )
    return port


def _join(backend: str, port: int, rank: int, size: int) -> None:
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(size)}
    store = TCPStore("127.0.0.1", port)
    distributed.init_process_group(backend, store=store, rank=rank, world_size=size)


class _LoopbackBackend(_TorchBackend):
    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        size, port = len(worker_group), worker_group.execute_single(0, _open_store)
        ray.get(
            [
                worker_group.execute_single_async(
                    rank, _join, backend_config.backend, port, rank, size
                )
                for rank in range(size)
            ]
        )


class LoopbackRendezvous(TorchConfig):
    """For workers on one machine. Left to itself, torch's store listens on every address."""

    @property
    def backend_cls(self) -> type[_LoopbackBackend]:
        return _LoopbackBackend


def fit(loop: Callable[[], None], needs: Needs, cpus: float, name: str, scratch: Path) -> None:
    backend = "nccl" if needs.gpu else "gloo"
    trainer = TorchTrainer(
        loop,
        torch_config=(LoopbackRendezvous if is_local() else TorchConfig)(backend),
        scaling_config=ScalingConfig(
            num_workers=needs.workers, use_gpu=needs.gpu > 0, resources_per_worker={"CPU": cpus}
        ),
        run_config=RunConfig(name=name, storage_path=str(scratch / "ray-train")),
    )
    try:
        trainer.fit()
    except TrainingFailedError as error:
        for failure in getattr(error, "worker_failures", {}).values():
            if isinstance(cause := getattr(failure, "_base_exc", failure), MixlabError):
                raise cause from error
        raise
