"""Drop documents that share an n-gram with test items, as GPT-3's decontamination did."""

import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import BeforeValidator, Field, model_validator

from mixlab.data.cleaning.cleaner import Judge, ListCleaner, Verdict
from mixlab.data.cleaning.ngrams import Hashes, longest_ngram_hashes, ngram_hashes, word_hashes
from mixlab.data.cleaning.string_lists import read_strings
from mixlab.data.reading.records import Document
from mixlab.data.sources.locations import SourceFile
from mixlab.errors import InputError
from mixlab.settings import Count, Flag, Text, as_list, error_at

_PUNCTUATION = re.compile("[\x00-\x2f\x3a-\x40\x5b-\x60\x7b-\xbf\u2000-\u206f\u3000-\u303f]")
_SIEVE = 1 << 24


def _words(text: str) -> Hashes:
    return word_hashes(_PUNCTUATION.sub(" ", unicodedata.normalize("NFKC", text).casefold()))


class Decontaminate(ListCleaner):
    """Drops as `contaminated` a document that shares a run of words with any string, cell or
    line of the files. Case, punctuation and spacing do not count."""

    kind: Literal["decontaminate"] = "decontaminate"
    files: Annotated[tuple[Text, ...], BeforeValidator(as_list)] = ()
    """Further files, folders or globs with text to look for. `task:NAME` is a named task."""
    tasks: Flag = True
    """Whether to look for the task files in the study's `evals` too. Adding a task then changes the
    data."""
    words: Count = Field(default=13, le=100)
    """The number of consecutive words that must match."""
    min_words: Count | None = None
    """The fewest words in a string that is looked for, by default 8. A string with fewer than
    `words` must match whole."""

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        if (self.min_words or 0) > self.words:
            raise error_at(("min_words",), f"it is above `words` ({self.words}). Lower it.")
        return self

    @property
    def _least(self) -> int:
        return self.min_words or min(8, self.words)

    def prepare(self, files: Sequence[SourceFile], folder: Path) -> list[str]:
        found, short = [], 0
        for words in map(_words, read_strings(files)):
            if len(words) >= self._least:
                found.append(longest_ngram_hashes(words, self.words))
            short += 4 <= len(words) < self._least
        if not found:
            raise InputError(
                f"{files[0].path} has no text of {self._least} words or more to look for. "
                "Lower `min_words`, or name other files."
            )
        np.save(folder / "runs.npy", np.unique(np.concatenate(found)))
        note = f"{short:,} test string(s) have under {self._least} words and were not looked for."
        return [note] if short else []

    def judge(self, folder: Path) -> Judge:
        known = np.load(folder / "runs.npy")
        sieve = np.zeros(_SIEVE, bool)  # One look-up rules out most n-grams.
        sieve[known >> np.uint64(40)] = True

        def verdict(document: Document, _: str | None) -> Verdict:
            for length, hashes in enumerate(ngram_hashes(_words(document.text), self.words), 1):
                if length >= self._least and len(maybe := hashes[sieve[hashes >> np.uint64(40)]]):
                    nearest = known[np.searchsorted(known, maybe).clip(max=len(known) - 1)]
                    if (nearest == maybe).any():
                        return "contaminated", f"a run of {length} words"
            return None

        return verdict
