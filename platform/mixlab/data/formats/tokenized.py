"""Read shards that are already tokenized: NumPy, raw arrays, llm.c, Megatron and datatrove."""

import io
import struct
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from mixlab.data.reading import records
from mixlab.data.reading.opening import DamagedFileError
from mixlab.errors import InputError

NUMPY = b"\x93NUMPY"
MEGATRON = b"MMIDIDX\0\0"
_MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_LLM_C = {struct.pack("<I", 20240520): "<u2", struct.pack("<I", 20240801): "<u4"}
_NUMPY_HEADERS = {1: npy.read_array_header_1_0, 2: npy.read_array_header_2_0}
_WIDTHS = {2: "uint16", 4: "uint32", 8: "int64"}
_BLOCK = 1 << 20


def _take(stream: IO[bytes], dtype: Any, count: int) -> NDArray[Any]:
    size = count * np.dtype(dtype).itemsize
    if len(data := stream.read(size)) < size:
        raise DamagedFileError("it ends early")
    return np.frombuffer(data, dtype)


def _bare_type(start: bytes, dtype: str | None, entries: int, label: str) -> np.dtype[Any]:
    """Check `dtype` against the ids of a file that has no header, and return it.

    Ids that are read too narrow still fall within the vocabulary, so the true width is the widest
    at which all of the first ids do.
    """
    fitting = [
        width
        for width in _WIDTHS
        if len(start) >= 4 * width
        and len(start) % width == 0
        and 0 < np.frombuffer(start, f"<u{width}").max() < entries <= 256**width
    ]
    likely = _WIDTHS[max(fitting)] if fitting else None
    if dtype is None:
        advice = f"Set `dtype`{f', which seems to be {likely}' if likely else ''}."
        raise InputError(f"{label} has no header to give its ids' type. {advice}")
    if fitting and max(fitting) != np.dtype(dtype).itemsize:
        raise InputError(
            f"{label} holds ids of {8 * max(fitting)} bits, which `dtype: {dtype}` would "
            f"{'cut apart' if max(fitting) > np.dtype(dtype).itemsize else 'run together'}. "
            f"Set `dtype: {likely}`."
        )
    if entries > 256 ** np.dtype(dtype).itemsize:
        raise InputError(
            f"{label}: {dtype} cannot hold the ids of a tokenizer with {entries:,}. Check the "
            "source's `tokenizer` and `dtype`."
        )
    return np.dtype(dtype)


def _layout(
    stream: IO[bytes], dtype: str | None, entries: int, label: str
) -> tuple[np.dtype[Any], int | None]:
    """Return the type of the ids, and their number if the header gives it."""
    start = stream.read(1 << 16)
    stream.seek(0)
    if start[:4] in _LLM_C:  # llm.c's and modded-nanogpt's shards start with 256 numbers.
        return np.dtype(_LLM_C[start[:4]]), int(_take(stream, "<u4", 256)[2])
    if not start.startswith(NUMPY):
        return _bare_type(start, dtype, entries, label), None
    try:
        version, _ = npy.read_magic(stream)
        shape, by_column, kind = _NUMPY_HEADERS[version](stream)
    except (ValueError, KeyError):
        raise DamagedFileError("its header cannot be read") from None
    if kind.kind not in "iu" or (by_column and len(shape) > 1):
        raise InputError(f"{label} holds {kind} in the shape {shape}. Save whole numbers, by row.")
    return kind, int(np.prod(shape))


def array_documents(
    stream: IO[bytes], dtype: str | None, eos: int, entries: int, label: str
) -> Iterator[NDArray[Any]]:
    """Split a stream of ids at each EOS. The rows of a matrix are read one after another."""
    kind, left = _layout(stream, dtype, entries, label)
    held: list[NDArray[Any]] = []
    while data := stream.read(kind.itemsize * (_BLOCK if left is None else min(_BLOCK, left))):
        if len(data) % kind.itemsize:
            raise DamagedFileError("it ends inside an id")
        block = np.frombuffer(data, kind)
        left = left and left - len(block)
        *whole, rest = np.split(block, np.flatnonzero(block == eos) + 1)
        for ids in whole:
            if len(document := np.concatenate([*held, ids[:-1]])):  # A run of EOS is padding.
                yield document
            held = []
        held.append(rest)
        if sum(ids.nbytes for ids in held) > records.MAX_DOCUMENT:
            raise InputError(
                f"{label}: no id {eos} ends a document within {records.MAX_DOCUMENT / 10**6:g} MB. "
                "Set the source's `eos`, or check its `tokenizer` and `dtype`."
            )
    if left:
        raise DamagedFileError("it ends early")
    if sum(map(len, held)):
        yield np.concatenate(held)


def _document(stream: IO[bytes], dtype: Any, length: int, eos: int, label: str) -> NDArray[Any]:
    """Read the next `length` ids, and return them without a final EOS."""
    if length * np.dtype(dtype).itemsize > records.MAX_DOCUMENT:
        raise records.too_long_error(label)
    ids = _take(stream, dtype, length)
    return ids[:-1] if length and ids[-1] == eos else ids


def megatron_documents(
    stream: IO[bytes], index: IO[bytes], bounds: IO[bytes], eos: int, label: str
) -> Iterator[NDArray[Any]]:
    """Yield each document's ids. `index` and `bounds` are two separate handles on the .idx file."""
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
            raise DamagedFileError("its index is out of order")
        length, first = int(_take(index, "<u4", end - first).sum()), end
        yield _document(stream, kind, length, eos, label)
    if stream.read(1):
        raise DamagedFileError("it is longer than its index says")


def datatrove_documents(
    stream: IO[bytes], size: int, index: IO[bytes], eos: int, label: str
) -> Iterator[NDArray[Any]]:
    """Yield each document's ids. The width of an id follows from `size` and the index."""
    total = 0
    if index.seek(0, io.SEEK_END):
        index.seek(max(0, index.tell() - 8))
        total = int(_take(index, "<u8", 1)[0])
    if size not in (2 * total, 4 * total):
        raise DamagedFileError("it is not as long as its index says")
    kind, first = np.dtype("<u2" if size == 2 * total else "<u4"), 0
    index.seek(0)
    while first < total:
        if (end := int(_take(index, "<u8", 1)[0])) < first:
            raise DamagedFileError("its index is out of order")
        yield _document(stream, kind, end - first, eos, label)
        first = end
