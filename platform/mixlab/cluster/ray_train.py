"""Ray Train starts a run's workers and joins them in a process group.

Checkpoints and retries stay with mixlab, so that one worker and many behave alike.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray.train import RunConfig, ScalingConfig, TrainingFailedError
from ray.train.torch import TorchConfig, TorchTrainer
from ray.train.torch.config import _TorchBackend
from torch import distributed

from mixlab.cluster.connection import is_local
from mixlab.cluster.needs import Needs
from mixlab.errors import MixlabError


def _join(backend: str, meeting: str, rank: int, size: int) -> None:
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(size)}
    distributed.init_process_group(backend, meeting, rank=rank, world_size=size)


class _FileBackend(_TorchBackend):
    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        size = len(worker_group)
        arguments = (backend_config.backend, backend_config.meeting)
        ray.get(
            [
                worker_group.execute_single_async(rank, _join, *arguments, rank, size)
                for rank in range(size)
            ]
        )


@dataclass
class FileRendezvous(TorchConfig):
    """Workers on one machine meet in a file, because torch's own store listens on every address."""

    meeting: str = ""

    @property
    def backend_cls(self) -> type[_FileBackend]:
        return _FileBackend


def fit(loop: Callable[[], None], needs: Needs, cpus: float, name: str, scratch: Path) -> None:
    backend = "nccl" if needs.gpu else "gloo"
    trainer = TorchTrainer(
        loop,
        torch_config=(
            FileRendezvous(backend, meeting=f"file://{scratch}/meeting-{name}")
            if is_local()
            else TorchConfig(backend)
        ),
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
