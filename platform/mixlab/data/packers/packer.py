"""What a packer is: it puts every token of a pool of documents into exactly one row."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import ClassVar, NamedTuple

from mixlab.data.packed import Piece
from mixlab.settings import Method


class PoolDocument(NamedTuple):
    """One tokenized document."""

    number: int
    tokens: int
    repository: str = ""
    path: str = ""
    whole: bool = False
    """It must lie in one row, which it is sure to fit."""


class Packer(Method):
    """Only a `PoolPacker` needs a plan. Other packers cut rows from the stream as it lies."""


class PoolPacker(Packer):
    reads_text: ClassVar[bool] = False
    by_repository: ClassVar[bool] = False
    """A pool has whole repositories. Otherwise it has neighbouring shards."""

    @property
    @abstractmethod
    def pool_size(self) -> int:
        """The tokens that are arranged together, which bounds memory."""

    @abstractmethod
    def arrange(
        self, entries: Sequence[PoolDocument], texts: Iterable[str], context: int
    ) -> Iterable[Sequence[Piece]]:
        """`texts` has each entry's text before any transform, if the packer `reads_text`."""


def cut_into_rows(
    ordered: Iterable[tuple[PoolDocument, bool]], context: int
) -> Iterator[list[Piece]]:
    """Fills rows in this order. With each entry comes whether it sees the one before it.

    A whole entry that would be cut goes into a row of such entries instead.
    """
    row: list[Piece] = []
    aside: list[Piece] = []
    room = context
    for entry, joined in ordered:
        if entry.whole and entry.tokens > room:
            if sum(piece.end for piece in aside) + entry.tokens > context:
                yield aside
                aside = []
            aside.append(Piece(entry.number, 0, entry.tokens))
            continue
        start = 0
        while start < entry.tokens:
            end = min(entry.tokens, start + room)
            row.append(Piece(entry.number, start, end, joined and bool(row)))
            start, room = end, room - (end - start)
            if not room:
                yield row
                row, room = [], context
    yield from filter(None, (row, aside))
