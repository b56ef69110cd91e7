"""Pack documents end to end, in the order of the source."""

from collections.abc import Iterable, Iterator, Sequence
from typing import ClassVar, Literal

from mixlab.data.packers.packer import Packer, Piece, PoolDocument, PoolPacker, cut_into_rows


class Concatenate(Packer):
    """Joins documents end to end and cuts wherever a row ends, but never within an example of
    `fim`. Documents do not attend to each other."""

    kind: Literal["concatenate"] = "concatenate"


class PlannedConcatenation(PoolPacker):
    """The packer that replaces `concatenate` when some examples must not be cut."""

    kind: Literal["concatenate"] = "concatenate"

    pool_size: ClassVar[int] = 50 * 10**6

    def arrange(
        self, entries: Sequence[PoolDocument], texts: Iterable[str], context: int
    ) -> Iterator[list[Piece]]:
        return cut_into_rows(((entry, False) for entry in entries), context)
