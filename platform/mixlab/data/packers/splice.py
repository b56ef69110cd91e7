"""SPLiCe, after Staniszewski et al. (arXiv 2312.17296): related documents share a row."""

import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import ClassVar, Literal

import numpy as np
from pydantic import Field

from mixlab.data.packers.packer import Piece, PoolDocument, PoolPacker, cut_into_rows
from mixlab.data.shuffle import permute_index
from mixlab.settings import Count, Whole

QUERY_WORDS = 32
_WORD = re.compile(r"[^\W_]{2,}")
_LIMIT = 100_000  # Only this many characters of each document are indexed.


class NeighbourIndex:
    """A BM25 index of a pool. A document's query is its highest-weighted shared words."""

    def __init__(self, texts: Iterable[str]) -> None:
        import bm25s
        from scipy import sparse

        numbers: dict[str, int] = {}
        words = []
        for text in texts:
            found = _WORD.findall(text[:_LIMIT].lower())
            words.append([numbers.setdefault(word, len(numbers)) for word in found])
        self._by_word = sparse.csc_array((len(words), 1), dtype=np.float32)
        if numbers:
            index = bm25s.BM25(k1=1.2, b=0.75, method="lucene")
            index.index((words, numbers), create_empty_token=False, show_progress=False)
            stored = tuple(index.scores[name] for name in ("data", "indices", "indptr"))
            self._by_word = sparse.csc_array(stored, shape=(len(words), len(numbers)))
        self._by_word = self._by_word[:, np.diff(self._by_word.indptr) > 1]
        self._by_document = self._by_word.tocsr()

    def best(self, document: int, unused: np.ndarray, count: int) -> list[int]:
        """Return up to `count` of the nearest unused documents that share a word with this one."""
        own, table = self._by_document, self._by_word
        span = slice(*own.indptr[document : document + 2])
        query = own.indices[span][np.argsort(-own.data[span].round(4), kind="stable")[:QUERY_WORDS]]
        scores = np.zeros(len(unused), np.float32)
        for word in query.tolist():
            span = slice(*table.indptr[word : word + 2])
            scores[table.indices[span]] += table.data[span]
        found: list[int] = []
        scores = (scores * unused).round(3)
        while len(found) < count and scores[nearest := int(scores.argmax())] > 0:
            found.append(nearest)
            scores[nearest] = 0
        return found


class Splice(PoolPacker):
    """Starts from a random document and adds each document's nearest unused neighbours by BM25,
    breadth first. They attend to each other. The document that overflows a row is the root of the
    next."""

    kind: Literal["splice"] = "splice"
    neighbours: Count = Field(default=1, le=64)
    """The number of neighbours that are retrieved for each document."""
    pool: Count = 10 * 10**6
    """The number of tokens among which neighbours are sought."""
    seed: Whole = 0
    """The seed for the order of the roots."""

    reads_text: ClassVar[bool] = True

    @property
    def pool_size(self) -> int:
        return self.pool

    def arrange(
        self, entries: Sequence[PoolDocument], texts: Iterable[str], context: int
    ) -> Iterator[list[Piece]]:
        return cut_into_rows(self._ordered(entries, NeighbourIndex(texts), context), context)

    def _ordered(
        self, entries: Sequence[PoolDocument], neighbours: NeighbourIndex, context: int
    ) -> Iterator[tuple[PoolDocument, bool]]:
        unused, filled = np.ones(len(entries), bool), 0
        for number in range(len(entries)):
            if not unused[root := permute_index(number, len(entries), f"splice/{self.seed}")]:
                continue
            found, queue = deque([root]), deque[int]()
            while found or queue:
                if not found:
                    found += neighbours.best(queue.popleft(), unused, self.neighbours)
                    continue
                unused[document := found.popleft()] = False
                yield entries[document], document != root
                rows, filled = divmod(filled + entries[document].tokens, context)
                if rows:
                    found.clear()
                    queue.clear()
                if filled:
                    queue.append(document)
