"""A source's documents in Parquet, split into those for training and those held out.

A document is held out when the hash of its text falls in the lowest 2%. Membership therefore
ignores order, names and the other documents, and exact copies land on the same side.
"""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Literal

import pyarrow as pa
import pyarrow.parquet as pq

from mixlab.data.reading import Document
from mixlab.errors import InputError

HELD_OUT = 0.02
_GROUP_BYTES = 8 << 20
_SCHEMA = pa.schema(
    {"id": pa.string(), "text": pa.large_string(), "bytes": pa.int64(), "draw": pa.float64()}
)

Split = Literal["train", "held_out"]


def draw(text: str) -> float:
    """A number in [0, 1) that depends on the text alone."""
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:6]) / 2**48


class _Writer:
    def __init__(self, folder: Path, split: Split) -> None:
        self.file = pq.ParquetWriter(folder / f"{split}.parquet", _SCHEMA, compression="zstd")
        self.rows: list[dict[str, object]] = []
        self.documents = self.bytes = self.flushed = 0

    def add(self, document: Document, number: float) -> None:
        size = len(document.text.encode())
        self.rows.append({**document._asdict(), "bytes": size, "draw": number})
        self.documents += 1
        self.bytes += size
        if self.bytes - self.flushed >= _GROUP_BYTES:
            self.flush()

    def flush(self) -> None:
        if self.rows:
            self.file.write_table(pa.Table.from_pylist(self.rows, _SCHEMA))
        self.rows, self.flushed = [], self.bytes


def split_documents(read: Callable[[], Iterable[Document]], folder: Path) -> dict[str, int]:
    """Writes both splits and returns their sizes. A source of few documents is read twice."""
    sizes, lowest, highest = _write(read(), folder, HELD_OUT)
    if lowest > highest:
        raise InputError("it holds no text. Add documents, or correct the path.")
    if lowest == highest:
        sizes, _, _ = _write(read(), folder, None)
    elif not lowest <= HELD_OUT < highest:
        sizes, _, _ = _write(read(), folder, lowest)
    return sizes


def _write(
    documents: Iterable[Document], folder: Path, threshold: float | None
) -> tuple[dict[str, int], float, float]:
    """Without a threshold there is only one text, and it gives up its end."""
    train, held_out = _Writer(folder, "train"), _Writer(folder, "held_out")
    lowest, highest = 1.0, 0.0
    with train.file, held_out.file:
        for document in documents:
            number = draw(document.text)
            lowest, highest = min(lowest, number), max(highest, number)
            if threshold is not None:
                (held_out if number <= threshold else train).add(document, number)
                continue
            cut = int(len(document.text) * (1 - HELD_OUT))
            if not cut:
                raise InputError("one character is too little to train on and score. Add text.")
            train.add(Document(document.id, document.text[:cut]), number)
            held_out.add(Document(document.id, document.text[cut:]), number)
        train.flush()
        held_out.flush()
    sizes = {
        "documents": train.documents,
        "bytes": train.bytes,
        "held_out_documents": held_out.documents,
        "held_out_bytes": held_out.bytes,
    }
    return sizes, lowest, highest


def stored_documents(folder: Path, split: Split) -> Iterator[Document]:
    with pq.ParquetFile(folder / f"{split}.parquet") as file:
        for group in range(file.num_row_groups):
            table = file.read_row_group(group, ["id", "text"])
            yield from map(Document, table["id"].to_pylist(), table["text"].to_pylist())


def stored_column(folder: Path, split: Split, name: str) -> pa.ChunkedArray:
    return pq.read_table(folder / f"{split}.parquet", columns=[name])[name]


def stored_rows(folder: Path, split: Split, rows: Sequence[int]) -> Iterator[tuple[int, Document]]:
    """The documents with the given numbers, in stored order."""
    wanted = set(rows)
    return (pair for pair in enumerate(stored_documents(folder, split)) if pair[0] in wanted)
