"""What every tokenizer offers.

The last id ends a document (EOS). It lies outside the text's vocabulary, so no text encodes
to it, whatever that text spells.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mixlab.settings import Method


class Tokenizer(ABC):
    eos: int

    @abstractmethod
    def encode_batch(self, texts: Sequence[str]) -> list[NDArray[np.int64]]:
        """Each text's ids, without EOS."""

    @abstractmethod
    def decode(self, ids: Iterable[int]) -> str:
        """The text, leaving out EOS. Ids that start or end inside a character give U+FFFD."""

    def encode(self, text: str) -> list[int]:
        ids: list[int] = self.encode_batch([text])[0].tolist()
        return ids


class Corpus(NamedTuple):
    texts: Iterable[str]
    bytes: int


class TokenizerKind(Method):
    learned: ClassVar[bool] = False
    """Whether `build` reads the sources, and so depends on them."""

    @property
    @abstractmethod
    def entries(self) -> int:
        """The size of the vocabulary, with EOS."""

    @property
    @abstractmethod
    def typical_bytes_per_token(self) -> float:
        """For planning, before anything has been tokenized."""

    def build(self, corpora: Sequence[Corpus], folder: Path) -> list[str]:
        """Writes what `load` needs into the folder. Returns notes for the user."""
        return []

    @abstractmethod
    def load(self, folder: Path) -> Tokenizer: ...
