"""A source's tokens on disk: safetensors shards of whole documents, read by memory map.

A shard has `tokens`, in which every document ends with EOS, and `ends`, where each one ends.
"""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save_file

from mixlab.errors import MixlabError

FORMAT = 1
SHARD_TOKENS = 1 << 26
_DTYPES = {"U16": "<u2", "U32": "<u4", "I64": "<i8"}

Ints = NDArray[np.int64]


def write_shards(
    documents: Iterable[Ints], eos: int, folder: Path, shard_tokens: int = SHARD_TOKENS
) -> int:
    """Returns how many tokens it wrote. No id may exceed `eos`."""
    end = np.array([eos], np.uint16 if eos < 2**16 else np.uint32)
    pending: list[NDArray[Any]] = []
    shards = total = written = 0

    def flush() -> None:
        tensors = {
            "tokens": np.concatenate(pending),
            "ends": np.cumsum([len(ids) for ids in pending], dtype=np.int64),
        }
        save_file(tensors, folder / f"tokens-{shards:06d}.safetensors", {"format": str(FORMAT)})

    for ids in documents:
        if ids.max(initial=0) >= eos:
            raise MixlabError(f"The tokenizer gave the id {ids.max()}, but EOS is {eos}.")
        pending.append(np.concatenate([ids.astype(end.dtype), end]))
        total += len(ids) + 1
        if total - written >= shard_tokens:
            flush()
            pending, shards, written = [], shards + 1, total
    if pending:
        flush()
    return total


def _mapped(path: Path) -> dict[str, NDArray[Any]]:
    with path.open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(size))
    if int(header.pop("__metadata__")["format"]) > FORMAT:
        raise MixlabError(f"{path} was written by a newer mixlab. Upgrade to read it.")
    data = np.memmap(path, np.uint8, "r", offset=8 + size)
    return {
        name: data[slice(*tensor["data_offsets"])].view(_DTYPES[tensor["dtype"]])
        for name, tensor in header.items()
    }


class Shards:
    """All of a source's tokens, as one stream."""

    def __init__(self, folder: Path) -> None:
        self._shards = [_mapped(path) for path in sorted(folder.glob("tokens-*.safetensors"))]
        if not self._shards:
            raise MixlabError(f"{folder} holds no tokens.")
        self._token_starts = np.cumsum([0, *(len(shard["tokens"]) for shard in self._shards)])
        self._first_documents = np.cumsum([0, *(len(shard["ends"]) for shard in self._shards)])
        self.tokens = int(self._token_starts[-1])
        self.eos = int(self._shards[0]["tokens"][-1])

    def documents_from(self, position: int) -> Iterator[tuple[int, int, NDArray[Any]]]:
        """(number, offset, ids) of the document at a position and those after it, round and round.

        The ids are the whole document's, and the offset is the position within it.
        """
        number = int(np.searchsorted(self._token_starts, position, side="right")) - 1
        position -= int(self._token_starts[number])
        while True:
            tokens, ends = self._shards[number]["tokens"], self._shards[number]["ends"]
            for index in range(int(np.searchsorted(ends, position, side="right")), len(ends)):
                start, end = int(ends[index - 1]) if index else 0, int(ends[index])
                yield (
                    int(self._first_documents[number]) + index,
                    position - start,
                    tokens[start:end],
                )
                position = end
            number, position = (number + 1) % len(self._shards), 0
