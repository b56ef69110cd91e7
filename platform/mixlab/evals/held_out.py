"""Which held-out text is scored. The choice is made in bytes, so it ignores the tokenizer."""

from pathlib import Path

import numpy as np

from mixlab.data.documents import stored_column, stored_rows
from mixlab.data.reading import Document

SPREAD = 16


def held_out_sample(folder: Path, max_bytes: int) -> list[Document]:
    """Documents in the order of their hashes, up to `max_bytes`.

    Long ones are cut short, just enough for the first 16 to fit, so that no single document
    stands for the source. If everything fits, nothing is cut.
    """
    order = np.argsort(stored_column(folder, "held_out", "draw").to_numpy(), kind="stable")
    sizes = stored_column(folder, "held_out", "bytes").to_numpy()[order]
    sizes = np.minimum(sizes, _longest(sorted(sizes[:SPREAD].tolist()), max_bytes))
    sizes = np.diff(np.minimum(sizes.cumsum(), max_bytes), prepend=0)
    allowed = dict(zip(order[sizes > 0].tolist(), sizes[sizes > 0].tolist(), strict=True))
    sample = [
        Document(document.id, document.text.encode()[: allowed[row]].decode(errors="ignore"))
        for row, document in stored_rows(folder, "held_out", list(allowed))
    ]
    return [document for document in sample if document.text]


def _longest(ascending: list[int], room: int) -> int:
    """The greatest length to which documents can be cut so that together they fit."""
    whole = room
    for index, size in enumerate(ascending):
        if size > (even := room // (len(ascending) - index)):
            return even
        room -= size
    return whole
