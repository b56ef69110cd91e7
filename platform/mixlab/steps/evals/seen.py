"""The sequences that a model was trained on, through all its phases, and their documents' ids."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

from mixlab.data.batches import Batches, Drawn
from mixlab.data.rows import Segment
from mixlab.data.shards import Shards
from mixlab.evals.prompts import seed_of
from mixlab.influence.tally import Origin
from mixlab.steps.models.train import Train
from mixlab.storage.artifacts import Stored


def document_ids(tokens: Stored) -> Callable[[int], Any]:
    """From a document's number among a source's tokens."""
    from mixlab.data.documents import stored_columns

    with tokens.only(["index.json"]).opened() as folder:
        shards = Shards(folder)

    @cache
    def ids_in(shard: int) -> Any:
        with tokens.only([f"names-{shards.listed[shard].name}.parquet"]).file() as path:
            return stored_columns(path, "id")[0]

    def id_of(document: int) -> Any:
        shard, row = shards.place_of(document)
        return ids_in(shard)[row].as_py()

    return id_of


@dataclass
class Seen:
    phases: list[Batches]

    def __len__(self) -> int:
        return sum(sum(phase.counts) for phase in self.phases)

    def phase_of(self, place: int) -> tuple[int, int]:
        """With the sequence's place in that phase."""
        for number, phase in enumerate(self.phases):
            if place < sum(phase.counts):
                return number, place
            place -= sum(phase.counts)
        raise IndexError(place)

    def __getitem__(self, place: int) -> Drawn:
        phase, place = self.phase_of(place)
        return self.phases[phase].between(place, place + 1)[0]

    def sample(self, count: int | None) -> Sequence[int]:
        """One at random from each of so many stretches, as sources take turns at even strides."""
        if count is None or count >= (total := len(self)):
            return range(len(self))
        stretches = (range(n * total // count, (n + 1) * total // count) for n in range(count))
        return [each[seed_of(each.start) % len(each)] for each in stretches]

    def pieces(self, places: Sequence[int]) -> dict[Origin, Segment]:
        """Those that bear any loss."""
        return {
            Origin(drawn.source, int(segment.document), place, part): segment
            for place in places
            if (drawn := self[place])
            for part, segment in enumerate(drawn.segments)
            if segment.scored
        }


def role_in(phase: int, role: str) -> str:
    """What an input of a phase is called by a step that reads several phases' data."""
    return f"phase-{phase}/{role}"


@contextmanager
def seen_by(trainings: Sequence[Train], inputs: Mapping[str, Stored]) -> Iterator[Seen]:
    def own(phase: int) -> dict[str, Stored]:
        return {role.removeprefix(role_in(phase, "")): made for role, made in inputs.items()}

    with ExitStack() as stack:
        yield Seen([step.batches(own(n), stack, node_share=1) for n, step in enumerate(trainings)])
