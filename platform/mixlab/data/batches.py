"""A batch is a pure function of the quotas, the seed and the step: there is no loader state."""

from collections.abc import Sequence
from typing import NamedTuple

from mixlab.data.mixture import interleave
from mixlab.data.packing import Concatenation, Segment
from mixlab.data.shards import Shards


class Drawn(NamedTuple):
    source: int
    segments: list[Segment]


class Batches:
    def __init__(
        self, sources: Sequence[Shards], quotas: Sequence[int], context: int, size: int, seed: int
    ) -> None:
        self.quotas, self.context, self.size = quotas, context, size
        self.steps = sum(quotas) // size
        self.eos = sources[0].eos
        self._packed = [Concatenation(shards, context, seed) for shards in sources]

    def at(self, step: int) -> list[Drawn]:
        """All the sequences of a step, over all workers. Steps count from 0."""
        if not 0 <= step < self.steps:
            raise IndexError(f"The run has the steps 0 to {self.steps - 1}, not {step}.")
        order = interleave(self.quotas, step * self.size, (step + 1) * self.size)
        return [Drawn(source, self._packed[source].sequence(number)) for source, number in order]
