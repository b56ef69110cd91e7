"""Fill in the middle, after Bavarian et al. (arXiv 2207.14255)."""

import random
from collections.abc import Callable, Iterator
from functools import partial
from typing import ClassVar, Literal

from pydantic import Field

from mixlab.data.reading.records import Document
from mixlab.data.tokenizers.conventions import FIM, Control
from mixlab.data.transforms.transform import Example, Made, Part, Transform, below
from mixlab.settings import Count, Real

Span = tuple[int, int]


def chunks(text: str, size: int) -> Iterator[Span]:
    """They end with a line, where one ends in their second half."""
    start = 0
    while len(text) - start > size:
        end = text.rfind("\n", start + size // 2, start + size) + 1 or start + size
        yield start, end
        start = end
    yield start, len(text)


def random_span(start: int, end: int, draw: random.Random) -> Span:
    low, high = sorted(start + below(draw, end - start + 1) for _ in range(2))
    return low, high


class Filling(Transform):
    rate: Real = Field(default=0.5, ge=0, le=1)
    """The share of chunks that are rearranged."""
    spm: Real = Field(default=0.5, ge=0, le=1)
    """The share of those in the order suffix, prefix, middle. The rest are prefix first."""
    chunk: Count = Field(default=2048, ge=8)
    """Characters. A longer document is taken in chunks, so that the three parts fit a context."""

    uses_controls: ClassVar[bool] = True
    controls: ClassVar[tuple[Control, ...]] = FIM
    cuts_text: ClassVar[bool] = True

    def rearranged(
        self, text: str, middle_of: Callable[[int, int], Span], draw: random.Random
    ) -> list[Example]:
        """Each rearranged chunk is an example, and so is each stretch between them."""
        examples, done = [], 0
        for start, end in chunks(text, self.chunk):
            if draw.random() < self.rate:
                low, high = middle_of(start, end)
                prefix, middle, suffix = text[start:low], text[low:high], text[high:end]
                parts: list[Part] = [Control.PRE, prefix, Control.SUF, suffix, Control.MID, middle]
                if draw.random() < self.spm:
                    parts = [Control.PRE, Control.SUF, suffix, Control.MID, prefix, middle]
                examples += [Example([text[done:start]])] * (done < start) + [Example(parts)]
                done = end
        return examples + [Example([text[done:]])] * (done < len(text) or not examples)


class Fim(Filling):
    """Moves a random span of characters to the end, so that a model learns to fill gaps."""

    kind: Literal["fim"] = "fim"

    def apply(self, document: Document, language: str | None, draw: random.Random) -> Made:
        return Made(self.rearranged(document.text, partial(random_span, draw=draw), draw))
