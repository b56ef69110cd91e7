"""Build the global batch of any training step.

A batch is a pure function of the quotas, the seed and the step, so there is no loader state.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from mixlab.data.mixture import interleave
from mixlab.data.packed import PackedSource
from mixlab.data.rows import Segment
from mixlab.storage.ranges import map_reads

ALL_ROWS = slice(None)


class PackedSequence(NamedTuple):
    """One row of a batch: the index of its source, and the document segments that fill it."""

    source: int
    segments: list[Segment]


class BatchSource(Protocol):
    """The interface through which the training loop reads its batches."""

    first: int
    steps: int
    eos: int
    """The input token before each document. For a pretrained model it may be BOS."""
    counts: list[int]

    @property
    def end(self) -> int: ...

    def size(self, step: int) -> int: ...

    def at(self, step: int, rows: slice = ALL_ROWS) -> list[PackedSequence]: ...


class Batches:
    """The batches of one training phase, which interleave the sources by their quotas.

    `quotas` and `size` count full sequences. If a source's rows have padding, more of them are
    drawn, so that a packer changes neither the tokens, the mixture nor the number of steps.

    A later phase starts at step `first`, when each source has already given `read` tokens. A source
    with no quota may be None. `node_share` is the share of each step's rows that this machine's
    ranks will ask for. It decides how remote sources are fetched, and never what a batch holds.
    """

    def __init__(
        self,
        sources: Sequence[PackedSource | None],
        quotas: Sequence[int],
        size: int,
        first: int = 0,
        read: Sequence[int] = (),
        node_share: float = 0,
        opening: int | None = None,
    ) -> None:
        self.first, self.steps = first, sum(quotas) // size
        self._packed = {n: packed for n, packed in enumerate(sources) if packed and quotas[n]}
        self.eos = next(iter(self._packed.values())).shards.eos if opening is None else opening
        self._quotas, self._node_share, self._earliest = quotas, node_share, math.inf
        self._remote = any(packed.shards.arrays.remote for packed in self._packed.values())
        self.counts, self._starts = [0] * len(quotas), [*read, *[0] * len(quotas)]
        for n, packed in self._packed.items():
            start = packed.sequences_for(self._starts[n])
            end = packed.sequences_for(self._starts[n] + quotas[n] * packed.context)
            self._starts[n], self.counts[n] = start, max(quotas[n], end - start)

    @property
    def end(self) -> int:
        return self.first + self.steps

    def _positions(self, step: int) -> tuple[int, int]:
        if not self.first <= step < self.end:
            raise IndexError(f"The run has the steps 0 to {self.end - 1}, not {step}.")
        start, end = (sum(self.counts) * (n - self.first) // self.steps for n in (step, step + 1))
        return start, end

    def size(self, step: int) -> int:
        """Return the number of sequences in a step, over all workers."""
        start, end = self._positions(step)
        return end - start

    def at(self, step: int, rows: slice = ALL_ROWS) -> list[PackedSequence]:
        """Return the given rows of a step's batch. Steps count from 0 across all phases."""
        return self.between(*self._positions(step), rows)

    def between(self, start: int, end: int, rows: slice = ALL_ROWS) -> list[PackedSequence]:
        """Return the sequences at positions `start` to `end` among all those of this phase."""
        if start < self._earliest:  # The first request shows where a resumed run starts.
            self._earliest, left = start, 1 - start / sum(self.counts)
            for source, packed in self._packed.items():
                packed.expect(left * self._quotas[source] * packed.context, self._node_share)

        def build(place: tuple[int, int]) -> PackedSequence:
            source, number = place
            return PackedSequence(
                source, self._packed[source].sequence(self._starts[source] + number)
            )

        if not (places := range(start, end)[rows]):
            return []
        order = interleave(self.counts, low := min(places), max(places) + 1)
        return map_reads(build, [order[place - low] for place in places], remote=self._remote)
