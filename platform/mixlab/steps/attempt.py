"""One attempt at a step, as a worker runs it."""

import errno
import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from mixlab.cluster.needs import Needs
from mixlab.cluster.spread import Spread, in_processes
from mixlab.errors import MixlabError
from mixlab.files import json_digest
from mixlab.steps.parts import Parts
from mixlab.steps.step import Step, Work, plugins_in
from mixlab.storage.folder import Folder
from mixlab.store.artifacts import Artifact, Artifacts, Stored, checkpoints_of
from mixlab.store.origin import origin
from mixlab.train.checkpoints import Checkpoints
from mixlab.train.compute import Compute

Send = Callable[[dict[str, Any]], None]


def digests_of(inputs: Mapping[str, Artifact]) -> dict[str, str]:
    return {role: artifact.digest for role, artifact in inputs.items()}


def _check_plugins(step: Step, planned: Mapping[str, str]) -> None:
    """A reused worker keeps the code that it first imported."""
    if differing := dict(plugins_in(step).items() - planned.items()):
        raise MixlabError(
            f"A worker has other code for {', '.join(differing)} than the study was planned "
            "with. Install the same on every machine, and restart `mixlab serve` or Ray."
        )


@dataclass(frozen=True)
class Attempt:
    step: Step
    key: str
    inputs: Mapping[str, Artifact]
    store: Artifacts
    compute: Compute
    needs: Needs
    spread: Spread = in_processes
    id: str = field(default_factory=lambda: uuid.uuid4().hex[:12])
    plugins: dict[str, str] = field(default_factory=dict)
    """Their code's digests in the process that planned the step, and so in its key."""

    def __post_init__(self) -> None:
        self.plugins.update(self.plugins or plugins_in(self.step))
        if isinstance(self.store.storage, Folder):  # so that a worker can tell whether it sees it
            self.store.storage.root.mkdir(parents=True, exist_ok=True)

    def output(self) -> Artifact | None:
        """The step's output from these very inputs, by whichever attempt."""
        made = self.store.find(self.step.kind, self.key)
        return made if made and made.inputs == digests_of(self.inputs) else None

    def ensure(self, run: Callable[["Attempt"], None], note: Callable[[str], None]) -> Artifact:
        """Has `run` make the output, unless it exists. The caller holds the step's lock."""
        if (made := self.output()) is None:
            if self.store.withdraw(self.step.kind, self.key):
                note("Its stored output is damaged or out of date, so it is made again.")
            run(self)
            if (made := self.output()) is None:
                address = self.store.storage.address()
                raise MixlabError(f"its output did not arrive whole in {address}.")
        return made

    def __call__(self, send: Send) -> None:
        storage, location = self.store.storage, f"{self.step.kind}/{self.key}/{self.id}"
        if isinstance(storage, Folder) and not storage.root.is_dir():
            raise MixlabError(
                f"A worker cannot see {storage.root}. Set MIXLAB_ARTIFACTS to an S3 address, "
                "or to a folder that every machine of the cluster shares."
            )
        _check_plugins(self.step, self.plugins)
        try:
            self._work(location, send)
        except Exception as error:
            if not self._may_have_won():
                with suppress(MixlabError):
                    storage.remove_folder(location)
            full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
            if not isinstance(error, MixlabError) and (full or "No space left" in str(error)):
                raise MixlabError(
                    f"The disk is full on {origin()['hardware']['host']}. Checkpoints are whole. "
                    "Make room (`mixlab gc` helps), and run the study again."
                ) from error
            raise

    def _may_have_won(self) -> bool:
        with suppress(MixlabError):
            first = self.store.published(self.step.kind, self.key)
            return first is not None and first.attempt == self.id
        return True

    def _work(self, location: str, send: Send) -> None:
        store, inputs = self.store, digests_of(self.inputs)
        # Attempts share checkpoints and parts, as long as they have the same inputs.
        shared = f"{checkpoints_of(self.key)}/{json_digest(inputs)[:12]}"

        check = partial(_check_plugins, self.step, self.plugins) if self.plugins else None

        def tell(message: dict[str, Any]) -> None:
            send({"key": self.key, **message})

        with store.storage.writing(location) as folder:
            work = Work(
                {role: Stored(store, made) for role, made in self.inputs.items()},
                folder,
                Checkpoints(store.storage, shared),
                Parts(store, shared, self.spread, tell, check),
                self.compute,
                self.needs,
                tell,
            )
            if (product := self.step.run(work)) is not None:
                made_by = origin(**work.hardware) | (
                    {"plugins": self.plugins} if self.plugins else {}
                )
                store.commit(location, folder, product, inputs, made_by, work.parts.kept)
                store.storage.remove_folder(checkpoints_of(self.key))
