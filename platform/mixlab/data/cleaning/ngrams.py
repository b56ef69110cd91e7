"""Hash words and word n-grams with NumPy. The hashes are the same on every machine."""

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
    """Apply SplitMix64's finaliser to each value."""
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
    """Hash each whitespace-separated word. In scripts without spaces, a character is a word."""
    found = []
    for block in _blocks(text):
        words = (block if block.isascii() else _UNSPACED.sub(r" \g<0> ", block)).encode().split()
        found.append(np.fromiter(map(zlib.crc32, words), np.uint64, len(words)))
    return splitmix64(np.concatenate(found) + _STEP)


def ngram_hashes(words: Hashes, longest: int) -> Iterator[Hashes]:
    """Yield the hashes of all 1-grams, then of all 2-grams, and so on up to `longest`."""
    hashes = words
    for length in range(1, min(longest, len(words)) + 1):
        hashes = hashes[:-1] * _STEP + words[length - 1 :] if length > 1 else hashes
        yield hashes


def longest_ngram_hashes(words: Hashes, longest: int) -> Hashes:
    """Return the hashes of all n-grams of length `longest`, or one hash for a shorter text."""
    last = deque(ngram_hashes(words, longest), maxlen=1)
    return last[0] if last else np.zeros(1, np.uint64)
