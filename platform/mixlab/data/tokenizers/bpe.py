"""Byte-level BPE with GPT-2's splitting, learned from all sources equally."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import ClassVar, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from mixlab.data.tokenizers.tokenizer import Corpus, Tokenizer, TokenizerKind
from mixlab.settings import Count

_PIECE = 8192
_WORD_END = re.compile(r"(?<=\S)[ \n]")


def _pieces(text: str) -> Iterator[str]:
    """Cuts a long text where the splitting would cut it anyway, which bounds memory."""
    start = 0
    while cut := _WORD_END.search(text, start + _PIECE):
        yield text[start : cut.start()]
        start = cut.start()
    yield text[start:]


def equal_sample(corpora: Sequence[Corpus], limit: int) -> Iterator[str]:
    """As many bytes from each corpus: a large one is thinned evenly, a small one repeated."""
    budget = min(limit, max(corpus.bytes for corpus in corpora))
    for corpus in corpora:
        credit = 0.5
        for text in corpus.texts:
            for piece in _pieces(text):
                copies, credit = divmod(credit + budget / corpus.bytes, 1)
                yield from [piece] * int(copies)


class _BpeTokenizer(Tokenizer):
    def __init__(self, path: Path, eos: int) -> None:
        import tokenizers

        self.eos = eos
        self._merges = tokenizers.Tokenizer.from_file(str(path))

    def encode_batch(self, texts: Sequence[str]) -> list[NDArray[np.int64]]:
        cut = [list(_pieces(text)) for text in texts]
        encoded = iter(self._merges.encode_batch_fast([piece for text in cut for piece in text]))
        return [
            np.concatenate([np.array(next(encoded).ids, np.int64) for _ in text]) for text in cut
        ]

    def decode(self, ids: Iterable[int]) -> str:
        text: str = self._merges.decode([int(id_) for id_ in ids if id_ != self.eos])
        return text


class Bpe(TokenizerKind):
    """Byte-pair encoding, learned from every source's training documents, never the mixture."""

    kind: Literal["bpe"] = "bpe"
    vocab_size: Count = Field(default=8192, ge=258, le=2**22)
    """Entries, counting the 256 bytes and the end of a document."""
    sample_bytes: Count = Field(default=20 * 10**6, ge=10**5)
    """The most text to learn from, per source."""

    learned: ClassVar[bool] = True

    @property
    def entries(self) -> int:
        return self.vocab_size

    @property
    def typical_bytes_per_token(self) -> float:
        return min(4.5, 1 + 0.56 * math.log2(self.vocab_size / 257))

    def build(self, corpora: Sequence[Corpus], folder: Path) -> list[str]:
        import tokenizers

        merges = tokenizers.Tokenizer(tokenizers.models.BPE())
        merges.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        merges.decoder = tokenizers.decoders.ByteLevel()
        trainer = tokenizers.trainers.BpeTrainer(
            vocab_size=self.vocab_size - 1,
            initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
            show_progress=False,
        )
        merges.train_from_iterator(equal_sample(corpora, self.sample_bytes), trainer)
        merges.save(str(folder / "tokenizer.json"))
        if (learned := merges.get_vocab_size() + 1) < self.vocab_size:
            return [
                f"The sources have text for only {learned:,} of the tokenizer's "
                f"{self.vocab_size:,} entries. The rest are never used."
            ]
        return []

    def load(self, folder: Path) -> Tokenizer:
        return _BpeTokenizer(folder / "tokenizer.json", eos=self.vocab_size - 1)
