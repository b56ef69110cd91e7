"""Shards that are already tokens: NumPy arrays, bare arrays, and Megatron's .bin with its .idx."""

import struct
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from mixlab.data.reading import records
from mixlab.errors import InputError

NUMPY = b"\x93NUMPY"
MEGATRON = b"MMIDIDX\0\0"
_MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_BLOCK = 1 << 20


def _take(stream: IO[bytes], dtype: Any, count: int) -> NDArray[Any]:
    size = count * np.dtype(dtype).itemsize
    if len(data := stream.read(size)) < size:
        raise EOFError("it ends early")
    return np.frombuffer(data, dtype)


def _layout(stream: IO[bytes], dtype: str | None, label: str) -> tuple[np.dtype[Any], int | None]:
    """The ids' type, and their number if the file says."""
    has_header = stream.read(len(NUMPY)) == NUMPY
    stream.seek(0)
    if not has_header:
        if dtype is None:
            raise InputError(f"{label} has no header to give its ids' type. Set `dtype`.")
        return np.dtype(dtype), None
    try:
        read = {1: npy.read_array_header_1_0, 2: npy.read_array_header_2_0}[
            npy.read_magic(stream)[0]
        ]
        shape, by_column, kind = read(stream)
    except (ValueError, KeyError):
        raise EOFError("its header cannot be read") from None
    if kind.kind not in "iu" or (by_column and len(shape) > 1):
        raise InputError(f"{label} holds {kind} in the shape {shape}. Save whole numbers, by row.")
    return kind, int(np.prod(shape))


def array_documents(
    stream: IO[bytes], dtype: str | None, eos: int, label: str
) -> Iterator[NDArray[Any]]:
    """One stream of ids, cut at each EOS. Rows of a matrix follow one another."""
    kind, left = _layout(stream, dtype, label)
    held: list[NDArray[Any]] = []
    while data := stream.read(kind.itemsize * (_BLOCK if left is None else min(_BLOCK, left))):
        if len(data) % kind.itemsize:
            raise EOFError("it ends inside an id")
        block = np.frombuffer(data, kind)
        left = left and left - len(block)
        *whole, rest = np.split(block, np.flatnonzero(block == eos) + 1)
        for ids in whole:
            if len(document := np.concatenate([*held, ids[:-1]])):  # padding is a run of EOS
                yield document
            held = []
        held.append(rest)
        if sum(ids.nbytes for ids in held) > records.MAX_DOCUMENT:
            raise InputError(
                f"{label}: no id {eos} ends a document within {records.MAX_DOCUMENT / 10**6:g} MB. "
                "Set the source's `eos`, or check its `tokenizer` and `dtype`."
            )
    if left:
        raise EOFError("it ends early")
    if sum(map(len, held)):
        yield np.concatenate(held)


def megatron_documents(
    stream: IO[bytes], index: IO[bytes], bounds: IO[bytes], eos: int, label: str
) -> Iterator[NDArray[Any]]:
    """`index` and `bounds` are the .idx opened twice: for the sequences, and for the documents."""
    header = _take(index, "u1", len(MEGATRON) + 25).tobytes()
    version, code, sequences, entries = struct.unpack("<QBQQ", header[len(MEGATRON) :])
    if not header.startswith(MEGATRON) or version != 1 or code not in _MEGATRON_TYPES:
        raise InputError(f"The .idx of {label} is not a Megatron index of version 1. Name another.")
    kind = np.dtype(_MEGATRON_TYPES[code])
    bounds.seek(len(header) + 12 * sequences)
    first = int(_take(bounds, "<i8", 1)[0])
    for _ in range(entries - 1):
        end = int(_take(bounds, "<i8", 1)[0])
        if not first <= end <= sequences:
            raise EOFError("its index is out of order")
        length, first = int(_take(index, "<u4", end - first).sum()), end
        if length * kind.itemsize > records.MAX_DOCUMENT:
            raise records.too_long(label)
        ids = _take(stream, kind, length)
        yield ids[:-1] if length and ids[-1] == eos else ids
    if stream.read(1):
        raise EOFError("it is longer than its index says")
