"""BM25, a text at a time, so that the corpus is never in memory."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

K1, B = 1.5, 0.75


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text.casefold())


def occurs_in(answer: str, text: str) -> bool:
    """As whole words, whatever their case and punctuation."""
    if wanted := _words(answer):
        return f" {' '.join(wanted)} " in f" {' '.join(_words(text))} "
    return answer.strip() in text


class Bm25(NamedTuple):
    queries: list[dict[str, float]]
    """Their words, each with its inverse document frequency."""
    mean_length: float

    @classmethod
    def of(cls, queries: Sequence[str], sample: Iterable[str]) -> "Bm25":
        wanted, count, length = {word for query in queries for word in _words(query)}, 0, 0
        having: Counter[str] = Counter()
        for words in map(_words, sample):
            having.update(wanted.intersection(words))
            count, length = count + 1, length + len(words)
        rarity = {word: math.log((count + 1) / (having[word] + 0.5)) for word in wanted}
        return cls([{w: rarity[w] for w in _words(q)} for q in queries], max(1, length / count))

    def scores(self, texts: Iterable[str]) -> NDArray[np.float64]:
        rows = []
        for counts in (Counter(_words(text)) for text in texts):
            half = K1 * (1 - B + B * counts.total() / self.mean_length)
            rows.append(
                [
                    sum(idf * counts[w] / (counts[w] + half) for w, idf in q.items())
                    for q in self.queries
                ]
            )
        return np.array(rows, np.float64)
