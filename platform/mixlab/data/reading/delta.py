"""The files of a Delta table's latest version, by its log. Older files stay beside them."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from mixlab.data.sources.locations import SourceFile
from mixlab.errors import InputError

_COMMIT = re.compile(r"(\d{20})\.json")
_CHECKPOINT = re.compile(r"(\d{20})\.checkpoint(?:\.\d{10}\.(\d{10}))?\.parquet")
_REMEDY = "Write the table out as plain Parquet, and name that folder."


def live_files(log: Mapping[str, SourceFile], label: str) -> set[str]:
    """Takes the files of `_delta_log` by name, and gives paths within the table."""
    live: dict[str, Any] = {}
    settings: dict[str, str] = {}
    for actions in _versions(log, label):
        for action in actions:  # one version may remove a file and add it again
            if removed := action.get("remove"):
                live.pop(removed["path"], None)
        for action in actions:
            if added := action.get("add"):
                live[added["path"]] = added.get("deletionVector")
            if described := action.get("metaData"):
                settings = dict(described.get("configuration") or {})
            if action.get("sidecar"):
                raise InputError(f"{label} is a Delta table with V2 checkpoints. {_REMEDY}")
    if any(live.values()):
        raise InputError(f"{label} is a Delta table with deletion vectors. {_REMEDY}")
    if settings.get("delta.columnMapping.mode", "none") != "none":
        raise InputError(f"{label} is a Delta table with column mapping. {_REMEDY}")
    return set(map(unquote, live))


def _versions(log: Mapping[str, SourceFile], label: str) -> Iterator[list[dict[str, Any]]]:
    """The actions of the last whole checkpoint, and of each commit after it."""
    commits = {int(found[1]): log[found[0]] for found in map(_COMMIT.fullmatch, log) if found}
    checkpoints: dict[tuple[int, int], list[SourceFile]] = {}
    for found in filter(None, map(_CHECKPOINT.fullmatch, log)):
        checkpoints.setdefault((int(found[1]), int(found[2] or 1)), []).append(log[found[0]])
    whole = [key for key, parts in checkpoints.items() if len(parts) == key[1]]
    last = max(whole, default=(-1, 0))
    if whole:
        yield [row for part in checkpoints[last] for row in _checkpoint_rows(part)]
    for version in range(last[0] + 1, max(commits, default=0) + 1):
        if version not in commits:
            raise InputError(
                f"{label} is a Delta table whose log lacks version {version}. Copy it again."
            )
        with commits[version].path.open("rb") as lines:
            yield [json.loads(line) for line in lines if line.strip()]


def _checkpoint_rows(file: SourceFile) -> list[dict[str, Any]]:
    import pyarrow.parquet as pq

    wanted = ["add.path", "add.deletionVector", "metaData.configuration", "sidecar"]
    with file.path.open("rb") as stream:
        return list(pq.ParquetFile(stream).read(wanted, use_threads=False).to_pylist())
