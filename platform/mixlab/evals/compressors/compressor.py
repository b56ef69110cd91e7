"""What a prompt compressor is: it shortens an item's context before the model reads it."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Protocol, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from mixlab.settings import Count, Method, Real, error_at


class LanguageModel(Protocol):
    """The model that is being evaluated."""

    context: int

    def encode(self, text: str) -> list[int]: ...

    def losses(self, pairs: Sequence[tuple[list[int], list[int]]]) -> list[NDArray[np.float64]]:
        """Of each second's tokens after its first, in nats."""


class Compressor(Method):
    ratio: Real | None = Field(default=None, ge=0, lt=1)
    """The share of the context's tokens to remove. By default a half."""
    tokens: Count | None = None
    """Instead, the most tokens to leave."""

    @model_validator(mode="after")
    def _one_budget(self) -> Self:
        if self.ratio is not None and self.tokens:
            raise error_at(("tokens",), "`ratio` is a budget too. Keep one.")
        return self

    def shorten(self, context: str, question: str, reader: LanguageModel) -> str:
        size = len(reader.encode(context))
        budget = self.tokens or max(1, int(size * (0.5 if self.ratio is None else 1 - self.ratio)))
        return context if size <= budget else self.compress(context, question, budget, reader)

    @abstractmethod
    def compress(self, context: str, question: str, budget: int, reader: LanguageModel) -> str:
        """At most `budget` tokens."""
