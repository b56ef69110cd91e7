"""Generate `builtin:recall`, a synthetic source that teaches associative recall.

A document lists pairs of a capital and a small letter among dots, and then repeats every pair in
another order: `Kc..Ax.Qm...AxQmKc`. Each repeated value can be predicted only by recall.
"""

import io
from typing import NamedTuple
from urllib.parse import parse_qsl

import numpy as np
from numpy.typing import NDArray

from mixlab.errors import InputError, hint
from mixlab.files import json_digest
from mixlab.storage.ranges import open_in_blocks

LETTERS = 26
MAX_BYTES = 10**9
MAX_LENGTH = 2**20
_VERSION = 1
_OPEN, _CLOSE = b'{"text": "', b'"}\n'


def recall_documents(pairs: int, length: int, count: int, seed: list[int]) -> NDArray[np.uint8]:
    """Return [count, length] ASCII codes. The last 2 x `pairs` are the questions and answers."""
    rng = np.random.RandomState(seed)  # Unlike Generator, its stream never changes.

    def some(choices: int) -> NDArray[np.int64]:
        return rng.rand(count, choices).argsort(axis=1)[:, :pairs]

    keys, values = ord("A") + some(LETTERS), ord("a") + rng.randint(LETTERS, size=(count, pairs))
    listed = np.sort(some(length - 3 * pairs), axis=1) + np.arange(pairs)
    asked = length - 2 * pairs + 2 * some(pairs)
    text = np.full((count, length), ord("."), np.uint8)
    for places in (listed, asked):
        np.put_along_axis(text, places, keys, axis=1)
        np.put_along_axis(text, places + 1, values, axis=1)
    return text


def check_sizes(pairs: int, length: int) -> None:
    if not 1 <= pairs <= LETTERS or length < 4 * pairs:
        raise InputError(
            f"recall takes 1 to {LETTERS} pairs and a length of at least 4 for each, not "
            f"{pairs} in {length}. Change one."
        )


class RecallFile(NamedTuple):
    """A JSON Lines file whose blocks are generated when they are read."""

    pairs: int = 16
    length: int = 255
    documents: int = 20_000

    @classmethod
    def at(cls, address: str) -> "RecallFile":
        given = dict(parse_qsl(address.partition("?")[2], keep_blank_values=True))
        for key, value in given.items():
            if key not in cls._fields:
                raise InputError(f"builtin:recall has no '{key}'. {hint(key, cls._fields)}")
            if not (value.isdecimal() and len(value) < 12 and int(value)):
                raise InputError(f"`{key}` is '{value}'. Write a whole number, such as 16.")
        file = cls(**{key: int(value) for key, value in given.items()})
        check_sizes(file.pairs, file.length)
        if file.size > MAX_BYTES or file.length > MAX_LENGTH:
            raise InputError(
                f"builtin:recall makes up to 1 GB, in documents of up to {MAX_LENGTH:,} "
                "characters. Lower `documents` or `length`."
            )
        return file

    def __str__(self) -> str:
        return "builtin:recall?" + "&".join(f"{k}={v}" for k, v in self._asdict().items())

    @property
    def name(self) -> str:
        return "recall.jsonl"

    @property
    def size(self) -> int:
        return self.documents * (len(_OPEN) + self.length + len(_CLOSE))

    def digest(self) -> str:
        return json_digest(["recall", _VERSION, *self])

    def open(self, _mode: str = "rb") -> io.BufferedReader:
        line = self.size // self.documents

        def generate(start: int, end: int) -> bytes:
            seed = [0, self.pairs, self.length, start // line]
            texts = recall_documents(self.pairs, self.length, (end - start) // line, seed)
            return b"".join(_OPEN + text.tobytes() + _CLOSE for text in texts)

        return open_in_blocks(generate, self.size, line * max(1, 10**6 // self.length), held=2)
