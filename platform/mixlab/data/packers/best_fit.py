"""Best-fit packing, after Ding et al. (arXiv 2404.10830)."""

import bisect
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

from mixlab.data.packers.packer import Piece, PoolDocument, PoolPacker
from mixlab.settings import Count


class BestFit(PoolPacker):
    """Cuts only documents longer than the context, and pads what it cannot fill."""

    kind: Literal["best_fit"] = "best_fit"
    pool: Count = 50 * 10**6
    """The number of tokens that are packed together."""

    @property
    def pool_size(self) -> int:
        return self.pool

    def arrange(
        self, entries: Sequence[PoolDocument], texts: Iterable[str], context: int
    ) -> Iterator[list[Piece]]:
        rests = []
        for number, tokens, *_ in entries:
            whole = tokens - tokens % context
            yield from ([Piece(number, at, at + context)] for at in range(0, whole, context))
            rests += [Piece(number, whole, tokens)] * (whole < tokens)
        rooms: list[int] = []  # The free sizes are distinct and sorted, so at most `context`.
        rows: dict[int, list[list[Piece]]] = defaultdict(list)
        for piece in sorted(rests, key=lambda piece: piece.start - piece.end):
            room, row = context, []
            if (at := bisect.bisect_left(rooms, piece.end - piece.start)) < len(rooms):
                row = rows[room := rooms[at]].pop()
                if not rows[room]:
                    del rooms[at]
            row.append(piece)
            if not rows[room := room - (piece.end - piece.start)]:
                bisect.insort(rooms, room)
            rows[room].append(row)
        yield from (row for room in rooms for row in rows[room])
