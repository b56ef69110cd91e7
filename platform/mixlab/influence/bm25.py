"""The BM25 baseline, which scores one text at a time so that the corpus is never in memory."""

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
    """Return whether a text contains the answer as whole words, ignoring case and punctuation."""
    if wanted := _words(answer):
        return f" {' '.join(wanted)} " in f" {' '.join(_words(text))} "
    return answer.strip() in text


class Bm25(NamedTuple):
    queries: list[dict[str, float]]
    """Each query's words, with their inverse document frequencies."""
    mean_length: float

    @classmethod
    def of(cls, queries: Sequence[str], sample: Iterable[str]) -> "Bm25":
        """Estimate document frequencies and the mean length from a sample of the corpus."""
        wanted, count, length = {word for query in queries for word in _words(query)}, 0, 0
        frequency: Counter[str] = Counter()
        for words in map(_words, sample):
            frequency.update(wanted.intersection(words))
            count, length = count + 1, length + len(words)
        idfs = {word: math.log((count + 1) / (frequency[word] + 0.5)) for word in wanted}
        return cls([{w: idfs[w] for w in _words(q)} for q in queries], max(1, length / count))

    def scores(self, texts: Iterable[str]) -> NDArray[np.float64]:
        """Return the scores as [texts, queries]."""
        rows = []
        for counts in (Counter(_words(text)) for text in texts):
            saturation = K1 * (1 - B + B * counts.total() / self.mean_length)
            rows.append(
                [
                    sum(idf * counts[w] / (counts[w] + saturation) for w, idf in q.items())
                    for q in self.queries
                ]
            )
        return np.array(rows, np.float64)
