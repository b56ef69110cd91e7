"""Hashes of runs of words, computed on arrays. They are the same on every machine."""

import re
import zlib
from collections import deque
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

Hashes = NDArray[np.uint64]

_STEP = np.uint64(0x9E3779B97F4A7C15)
_UNSPACED = re.compile("[\u0e00-\u0eff\u3040-\u9fff]")  # Thai, Lao, Japanese and Chinese
_SPACE = re.compile(r"\s")
_BLOCK = 1 << 20


def splitmix64(values: Hashes) -> Hashes:
    """SplitMix64's finaliser."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def _blocks(text: str) -> Iterator[str]:
    start = 0
    while cut := _SPACE.search(text, start + _BLOCK):
        yield text[start : cut.start()]
        start = cut.start()
    yield text[start:]


def word_hashes(text: str) -> Hashes:
    """Words end at whitespace. In scripts that have no spaces, each character is a word."""
    found = []
    for block in _blocks(text):
        words = (block if block.isascii() else _UNSPACED.sub(r" \g<0> ", block)).encode().split()
        found.append(np.fromiter(map(zlib.crc32, words), np.uint64, len(words)))
    return splitmix64(np.concatenate(found) + _STEP)


def ngram_hashes(words: Hashes, longest: int) -> Iterator[Hashes]:
    """The hashes of all runs of 1 word, then of 2, and so on while there are any."""
    hashes = words
    for length in range(1, min(longest, len(words)) + 1):
        hashes = hashes[:-1] * _STEP + words[length - 1 :] if length > 1 else hashes
        yield hashes


def longest_ngram_hashes(words: Hashes, longest: int) -> Hashes:
    """All runs of that length, or the one run that fewer words make."""
    last = deque(ngram_hashes(words, longest), maxlen=1)
    return last[0] if last else np.zeros(1, np.uint64)
