"""One attempt at a step, as a worker runs it."""

import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mixlab.cluster.needs import Needs
from mixlab.environment import home
from mixlab.errors import MixlabError
from mixlab.steps.step import Step, Work
from mixlab.store.artifacts import Artifact, Artifacts
from mixlab.store.origin import origin
from mixlab.train.compute import Compute


def digests_of(inputs: Mapping[str, Artifact]) -> dict[str, str]:
    return {role: artifact.digest for role, artifact in inputs.items()}


def step_lock(key: str) -> Path:
    """Whoever holds it is the only one making that step."""
    return home() / "locks" / key


@dataclass(frozen=True)
class Attempt:
    id: str
    step: Step
    key: str
    inputs: Mapping[str, Artifact]
    store: Artifacts
    compute: Compute
    needs: Needs

    def __call__(self, send: Callable[[dict[str, Any]], None]) -> None:
        inputs = digests_of(self.inputs)
        if not self.store.root.is_dir():
            raise MixlabError(
                f"A worker cannot see {self.store.root}. "
                "Put MIXLAB_HOME on a file system that every machine of the cluster shares."
            )
        work = Work(
            self.inputs,
            self.store.attempt_folder(self.step.kind, self.key, self.id),
            self.store.checkpoint_folder(self.key, inputs),
            self.compute,
            self.needs,
            lambda message: send({"key": self.key, **message}),
        )
        work.folder.mkdir(parents=True, exist_ok=True)
        try:
            product = self.step.run(work)
        except Exception:
            shutil.rmtree(work.folder, ignore_errors=True)
            raise
        if product is not None:
            self.store.commit(work.folder, product, inputs, origin(**work.hardware))
            shutil.rmtree(work.checkpoints.parent, ignore_errors=True)
