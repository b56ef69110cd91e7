"""Train a byte-level BPE tokenizer on a weighted sample of the sources."""

import math
import re
from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from mixlab.data.mixture import Share, as_fractions, check_shares
from mixlab.data.sources.locations import FileFinder
from mixlab.data.tokenizers.library import LINE_END, WORD_END, LibraryTokenizer, split_text
from mixlab.data.tokenizers.tokenizer import Corpus, Tokenizer, TokenizerKind
from mixlab.errors import hint
from mixlab.settings import Count, Text, Whole

PIECE = 8192
_CONTRACTION = r"(?i:'(?:[sdmt]|ll|ve|re))"
_CAPITAL, _SMALL = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_REST = rf"\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"
_SPLITS = {
    "gpt2": None,  # ByteLevel has this pattern built in.
    "gpt4": rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|{_REST}",
    "gpt4o": (
        rf"{_LEAD}(?:{_CAPITAL}*{_SMALL}+|{_CAPITAL}+{_SMALL}*){_CONTRACTION}?|\p{{N}}{{1,3}}"
        rf"| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"
    ),
    "punctuation": rf" ?\p{{L}}+|{_REST}",
    "lines": r"[^\n]*\n|[^\n]+",
}


@lru_cache(maxsize=1024)
def _check_pattern(pattern: str) -> None:
    """Refuse a pattern that is invalid, or that backtracks exponentially on repeated characters."""
    import tokenizers

    try:
        splitter = tokenizers.pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated")
    except Exception as error:  # The library raises a bare Exception.
        raise ValueError(f"this is not a regular expression ({error}). Mend it.") from None
    try:
        for unit in ("a", "A", "1", " ", "\n", ".", "ab "):
            splitter.pre_tokenize_str(f"{unit * 48}\0 a1 {pattern}")
    except BaseException as error:  # A Rust panic is not an Exception.
        if "retry-limit" not in str(error):
            raise
        raise ValueError(
            "this expression backtracks without end on a long word or gap. Remove the repeat "
            "within a repeat, as in (a+)+."
        ) from None


class Bpe(TokenizerKind):
    """Byte-pair encoding, learned from the sources' training documents, never the mixture. It
    gets none of the text that any arm redacts, or drops by `opt_out` or `licence`."""

    kind: Literal["bpe"] = "bpe"
    vocab_size: Count = Field(default=8192, ge=257, le=2**22)
    """The size of the vocabulary, including the 256 bytes and the end-of-document token."""
    split: Text = Field(default="gpt2", max_length=1000)
    """The pre-tokenizer, whose splits no token crosses: `gpt2`, `gpt4`, `gpt4o`, `punctuation`
    (never joined to a word), `lines`, or a regular expression that matches the pieces."""
    sources: dict[str, Share] = Field(default_factory=dict)
    """The sources to learn from, with weights that sum to 1. They need not be in the mixture. The
    default is all sources, equally."""
    sample_bytes: Count = 20 * 10**6
    """The most bytes to learn from, in the source with the highest weight."""
    min_frequency: Whole = 0
    """The number of times that a pair must occur to be merged."""

    @field_validator("split")
    @classmethod
    def _usable(cls, split: str) -> str:
        if split not in _SPLITS:
            if re.fullmatch(r"[\w -]+", split):
                raise ValueError(f"unknown splitting '{split}'. {hint(split, _SPLITS)}")
            _check_pattern(split)
        return split

    @model_validator(mode="after")
    def _weights_add_up(self) -> Self:
        if self.sources:
            check_shares(self.sources, "sources")
        return self

    @property
    def entries(self) -> int:
        return self.vocab_size

    @property
    def typical_bytes_per_token(self) -> float:
        return min(4.5, 1 + 0.56 * math.log2(self.vocab_size / 257))

    @property
    def _boundary(self) -> re.Pattern[str]:
        return LINE_END if self.split == "lines" else WORD_END

    def learns_from(self, sources: Sequence[str]) -> dict[str, Fraction]:
        return as_fractions(self.sources) or dict.fromkeys(sources, Fraction(1, len(sources)))

    def pin(self, locate: FileFinder) -> Self:
        return self.model_copy(update={"sources": {}})

    def sample(self, corpora: Sequence[Corpus]) -> Iterator[str]:
        """Yield each corpus's text by its weight. A large one is thinned, a small one repeated."""
        budget = min(self.sample_bytes, max(corpus.bytes for corpus in corpora))
        heaviest = max(corpus.weight for corpus in corpora)
        for corpus in corpora:
            credit, rate = 0.5, budget * (corpus.weight / heaviest) / corpus.bytes
            for text in corpus.texts:
                for piece in split_text(text, PIECE, self._boundary):
                    copies, credit = divmod(credit + rate, 1)
                    yield from [piece] * int(copies)

    def build(self, corpora: Sequence[Corpus], folder: Path) -> list[str]:
        import tokenizers
        from tokenizers import pre_tokenizers

        merges = tokenizers.Tokenizer(tokenizers.models.BPE())
        pattern = _SPLITS.get(self.split, self.split)
        splitter: Any = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not pattern)
        if pattern:
            first = pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated")
            splitter = pre_tokenizers.Sequence([first, splitter])
        merges.pre_tokenizer, merges.decoder = splitter, tokenizers.decoders.ByteLevel()
        trainer = tokenizers.trainers.BpeTrainer(
            vocab_size=self.vocab_size - 1,
            min_frequency=self.min_frequency,
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
            max_token_length=256,
            show_progress=False,
        )
        merges.train_from_iterator(self.sample(corpora), trainer)
        merges.save(str(folder / "tokenizer.json"))
        if (learned := merges.get_vocab_size() + 1) < self.vocab_size:
            return [
                f"The sources have text for only {learned:,} of the tokenizer's "
                f"{self.vocab_size:,} entries. The rest are never used."
            ]
        return []

    def load(self, folder: Path) -> Tokenizer:
        described = (folder / "tokenizer.json").read_text(encoding="utf-8")
        return LibraryTokenizer(described, self.entries - 1, self.entries, PIECE, self._boundary)
