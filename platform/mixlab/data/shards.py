"""A source's tokens on disk: safetensors shards of whole documents, read by memory map.

A shard has `tokens`, in which every document ends with EOS; `ends`, where each one ends; and
`unscored`, how many of each one's first tokens bear no loss. `index.json` lists the shards.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save_file

from mixlab.errors import MixlabError

FORMAT = 1
OPEN_FILES = 64  # each map holds a file descriptor
_DTYPES = {"U16": "<u2", "U32": "<u4", "I64": "<i8"}

Ints = NDArray[np.int64]


class Encoded(NamedTuple):
    ids: NDArray[Any]
    unscored: int = 0


class Shard(NamedTuple):
    name: str
    documents: int
    tokens: int


def save_arrays(arrays: dict[str, NDArray[Any]], path: Path) -> None:
    save_file(arrays, path, {"format": str(FORMAT)})


def mapped_arrays(path: Path) -> dict[str, NDArray[Any]]:
    with path.open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(size))
    if int(header.pop("__metadata__")["format"]) > FORMAT:
        raise MixlabError(f"{path} was written by a newer mixlab. Upgrade to read it.")
    data = np.asarray(np.memmap(path, np.uint8, "r", offset=8 + size))
    return {
        name: data[slice(*tensor["data_offsets"])]
        .view(_DTYPES[tensor["dtype"]])
        .reshape(tensor["shape"])
        for name, tensor in header.items()
    }


def write_shard(documents: Iterable[Encoded], eos: int, entries: int, path: Path) -> Ints:
    """Adds each document's EOS, and returns their lengths. Ids must be below `entries`."""
    kind = np.uint16 if entries <= 2**16 else np.uint32
    end, data, lengths, unscored = kind(eos).tobytes(), bytearray(), [], []
    for ids, skipped in documents:
        if ids.max(initial=0) >= entries:
            raise MixlabError(f"The tokenizer gave the id {ids.max()}, past its {entries} entries.")
        data += ids.astype(kind).tobytes() + end
        lengths.append(len(ids) + 1)
        unscored.append(skipped)
    arrays = {"tokens": np.frombuffer(data, kind), "ends": np.cumsum(lengths, dtype=np.int64)}
    save_arrays(arrays | {"unscored": np.array(unscored, np.uint32)}, path)
    return np.array(lengths, np.int64)


def write_index(shards: Sequence[Shard], eos: int, folder: Path) -> None:
    (folder / "index.json").write_text(json.dumps({"format": FORMAT, "eos": eos, "shards": shards}))


class Shards:
    """All of a source's tokens, as one stream. A shard is opened when it is first read."""

    def __init__(self, folder: Path) -> None:
        index = json.loads((folder / "index.json").read_text())
        self.listed, self.eos = [Shard(*entry) for entry in index["shards"]], int(index["eos"])
        self._token_starts = np.cumsum([0, *(shard.tokens for shard in self.listed)])
        self.first_documents = np.cumsum([0, *(shard.documents for shard in self.listed)])
        self.tokens = int(self._token_starts[-1])
        self._arrays = lru_cache(OPEN_FILES)(
            lambda shard: mapped_arrays(folder / f"tokens-{self.listed[shard].name}.safetensors")
        )

    def place_of(self, document: int) -> tuple[int, int]:
        """Its shard, and its number within that."""
        shard = int(np.searchsorted(self.first_documents, document, side="right")) - 1
        return shard, document - int(self.first_documents[shard])

    def document(self, number: int) -> Encoded:
        shard, index = self.place_of(number)
        arrays = self._arrays(shard)
        start, end = arrays["ends"][index - 1] if index else 0, arrays["ends"][index]
        return Encoded(arrays["tokens"][start:end], int(arrays["unscored"][index]))

    def documents_from(self, position: int) -> Iterator[tuple[int, int]]:
        """The document at a position with the offset into it, and those after, round and round."""
        shard = int(np.searchsorted(self._token_starts, position, side="right")) - 1
        ends, position = self._arrays(shard)["ends"], position - int(self._token_starts[shard])
        index = int(np.searchsorted(ends, position, side="right"))
        number = int(self.first_documents[shard]) + index
        yield number, position - (int(ends[index - 1]) if index else 0)
        while True:
            yield (number := (number + 1) % int(self.first_documents[-1])), 0
