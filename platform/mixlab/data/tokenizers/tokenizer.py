"""What every tokenizer offers.

No text encodes to the id that ends a document (EOS), or to a control token, whatever it spells.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from itertools import groupby
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from mixlab.data.sources.locations import FileFinder
from mixlab.data.tokenizers.conventions import FIM, Control, Conventions, Opening
from mixlab.errors import InputError
from mixlab.settings import Method


class Tokenizer(ABC):
    eos: int
    entries: int
    origin: str | None = None
    """A digest of the published file that it comes from, if it does."""
    conventions = Conventions()

    @property
    def opening(self) -> Opening:
        """A model from scratch begins with EOS. A published one keeps its own custom."""
        return self.conventions.opening or Opening(self.eos, always=True)

    @property
    def controls(self) -> dict[Control, int]:
        if self.conventions.controls is None:
            return {control: self.entries + control for control in Control}
        return {Control[name]: id_ for name, id_ in self.conventions.controls.items()}

    def with_conventions(self, conventions: Conventions) -> Self:
        changed = copy.copy(self)
        changed.conventions = conventions
        return changed

    def to_json(self) -> str:
        """As a `tokenizer.json`, for export."""
        raise InputError("This kind of tokenizer has no tokenizer.json, so it cannot be exported.")

    @abstractmethod
    def encode_batch(self, texts: Sequence[str]) -> list[NDArray[np.int64]]:
        """Each text's ids, without EOS."""

    @abstractmethod
    def decode_text(self, ids: list[int]) -> str:
        """Of ids that are all text. Those that start or end inside a character give U+FFFD."""

    def encode_continuations(self, texts: Sequence[str]) -> list[NDArray[np.int64]]:
        """As `encode_batch`, without the space that some tokenizers put before a text."""
        return self.encode_batch(texts)

    def decode_continuation(self, ids: list[int]) -> str:
        """As `decode_text`, with the first space that some tokenizers take off a text."""
        before = self.encode("a")
        return self.decode_text(before + ids)[len(self.decode_text(before)) :]

    def encode(self, text: str) -> list[int]:
        ids: list[int] = self.encode_batch([text])[0].tolist()
        return ids

    def decode(self, ids: Iterable[int], *, controls: bool = False, continues: bool = False) -> str:
        """The text without EOS. Control tokens and markers are left out, unless asked for.

        `continues` says that other text comes before these ids.
        """
        parts, hidden, known = [], False, {id_: each for each, id_ in self.controls.items()}
        # A table's spare rows spell nothing.
        kept = (n for n in map(int, ids) if n != self.eos and (n < self.entries or n in known))
        for is_control, run in groupby(kept, known.__contains__):
            if not is_control:
                read = self.decode_continuation if continues else self.decode_text
                parts += [] if hidden else [read(list(run))]
                continue
            for control in (known[id_] for id_ in run):
                parts += [f"<{control.name}>"] if controls else []
                hidden, continues = control is Control.MARKERS and not controls, control in FIM
        return "".join(parts)


class Corpus(NamedTuple):
    texts: Iterable[str]
    bytes: int
    weight: float = 1


class TokenizerKind(Method):
    @property
    @abstractmethod
    def entries(self) -> int:
        """The size of the vocabulary, with EOS and without control tokens."""

    @property
    @abstractmethod
    def typical_bytes_per_token(self) -> float:
        """For planning, before anything has been tokenized."""

    @property
    def adds_space(self) -> bool:
        """Whether it puts a space before a text, as Llama 2's does."""
        return False

    @property
    def has_byte_fallback(self) -> bool:
        """Whether it spells the characters that it lacks with a token for each byte."""
        return False

    @property
    def named_controls(self) -> dict[str, int]:
        """The control tokens among its entries: their ids by the names in `Control`."""
        return {}

    def learns_from(self, sources: Sequence[str]) -> dict[str, Fraction]:
        """The sources that `build` is to be given, with their weights."""
        return {}

    def pin(self, locate: FileFinder) -> Self:
        """As it goes into a key: without the names of sources, and with files by their digests."""
        return self

    def sample(self, corpora: Sequence[Corpus]) -> Iterator[str]:
        """The text that `build` learns from. It takes each text only when it needs it."""
        return (text for corpus in corpora for text in corpus.texts)

    def build(self, corpora: Sequence[Corpus], folder: Path) -> list[str]:
        """Writes what `load` needs into the folder. Returns notes for the user."""
        return []

    @abstractmethod
    def load(self, folder: Path) -> Tokenizer: ...
