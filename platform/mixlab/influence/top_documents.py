"""What is kept of the scores: each query's top documents, and sums. Its size does not grow."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel


class PieceLocation(NamedTuple):
    """Of a piece: the part of one document that one training sequence held."""

    source: int
    document: int
    sequence: int
    part: int


class TopDocuments(BaseModel):
    top: list[list[tuple[float, PieceLocation]]]
    """For each query, the best first. A document counts by its best piece."""
    tokens: dict[int, int]
    """By source."""
    moments: list[list[float]]
    """The sums of products of 1 and the queries' scores."""

    @classmethod
    def of(
        cls,
        scores: NDArray[np.float64],
        origins: Sequence[PieceLocation],
        sizes: Sequence[int],
        most: int,
    ) -> "TopDocuments":
        tokens: Counter[int] = Counter()
        for origin, size in zip(origins, sizes, strict=True):
            tokens[origin.source] += size
        top = [_best([*zip(column, origins, strict=True)], most) for column in scores.T.tolist()]
        padded = np.column_stack([np.ones(len(scores)), scores])
        return cls(top=top, tokens=tokens, moments=(padded.T @ padded).tolist())

    def merge(self, other: "TopDocuments", most: int) -> "TopDocuments":
        return TopDocuments.model_construct(
            top=[_best(a + b, most) for a, b in zip(self.top, other.top, strict=True)],
            tokens=dict(Counter(self.tokens) + Counter(other.tokens)),
            moments=np.add(self.moments, other.moments).tolist(),
        )

    @property
    def correlations(self) -> NDArray[np.float64]:
        """Pearson's, between queries over all pieces. NaN for one whose scores are all equal."""
        means = np.array(self.moments) / self.moments[0][0]
        covariances = means[1:, 1:] - np.outer(means[0, 1:], means[0, 1:])
        spreads = np.sqrt(covariances.diagonal().clip(min=0))
        spreads = np.where(spreads > 1e-6 * abs(means[0, 1:]), spreads, np.nan)
        return np.asarray(covariances / np.outer(spreads, spreads))


def _best(
    scored: list[tuple[float, PieceLocation]], most: int
) -> list[tuple[float, PieceLocation]]:
    found: dict[tuple[int, int], tuple[float, PieceLocation]] = {}
    for score, origin in sorted(scored, key=lambda pair: (-pair[0], pair[1])):
        found.setdefault((origin.source, origin.document), (score, origin))
    return list(found.values())[:most]
