"""WebDataset's samples: files of a tar shard that share a name up to its first dot."""

import json
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from mixlab.data.reading import records
from mixlab.data.sources.locations import SourceFile


def group_samples(files: Sequence[SourceFile]) -> tuple[list[SourceFile], dict[str, Any]]:
    """The files to read, and the fields of each by its name.

    Where most samples have a `.txt` and more, the `.txt` is the document and a `.json` its fields.
    """
    samples: dict[tuple[str, str], dict[str, SourceFile]] = defaultdict(dict)
    for file in files:
        key, _, ending = file.path.name.partition(".")
        samples[file.name.removesuffix(file.path.name), key][ending] = file
    texts = [(_member(sample, "txt", "text"), sample) for sample in samples.values()]
    if 2 * sum(bool(text and len(sample) > 1) for text, sample in texts) <= len(samples):
        return list(files), {}
    kept: list[SourceFile] = []
    fields = {}
    for text, sample in texts:
        kept += [text] if text else sample.values()
        if text and (described := _member(sample, "json")):
            with described.path.open("rb") as opened, suppress(ValueError, RecursionError):
                if isinstance(value := json.loads(opened.read(records.MAX_DOCUMENT)), dict):
                    fields[text.name] = value
    return kept, fields


def _member(sample: dict[str, SourceFile], *endings: str) -> SourceFile | None:
    named = (ending + compression for ending in endings for compression in ("", ".gz"))
    return next((sample[name] for name in named if name in sample), None)
