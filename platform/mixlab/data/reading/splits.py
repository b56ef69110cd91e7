"""Read a data file's split and its Hive partitions from its path.

Splits are recognised by the words that `datasets` looks for.
"""

import re
from collections.abc import Collection
from urllib.parse import unquote

from mixlab.errors import InputError

_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "dev", "val"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_HUB_SHARD = re.compile(r"(?:(.*)/)?([\w.]+)-\d{5}-of-\d{5}[^/]*")
_PARTITION = re.compile(r"([^=]+)=(.*)")
_NULL = "__HIVE_DEFAULT_PARTITION__"


def _split_in(part: str) -> str | None:
    found = [_WORDS[word] for word in re.split(r"[-._ \d]+", part.lower()) if word in _WORDS]
    return "train" if "train" in found else next(iter(found), None)


def split_of(path: str) -> str | None:
    """Return the split that the outermost part of a path names, ignoring Hive partitions."""
    splits = (_split_in(part) for part in path.split("/") if "=" not in part)
    return next(filter(None, splits), None)


def choose_splits(splits: Collection[str], label: str) -> list[str]:
    """Return the splits of a data set that are read when the user names none."""
    chosen = [name for name in splits if _split_in(name) == "train" or len(splits) == 1]
    if not chosen:
        raise InputError(
            f"{label} has the splits {', '.join(sorted(splits))}, and none is called train. Name "
            "one in the path, by its folder or with a glob."
        )
    return ["train"] if "train" in chosen else chosen


def other_splits(names: Collection[str], label: str) -> set[str]:
    """Return the data files that are skipped because a training split is beside them."""
    shards = list(filter(None, map(_HUB_SHARD.fullmatch, names)))
    with_train = {shard[1] for shard in shards if shard[2] == "train"}
    others = {shard[0] for shard in shards if shard[1] in with_train and shard[2] != "train"}
    by_path = {name: split_of(name) for name in names}
    by_name = {name: _split_in(name.rpartition("/")[2]) for name in names}
    for splits in (by_path, by_name):
        if "train" in (found := set(splits.values())) and found - {"train", None}:
            return others | {name for name, split in splits.items() if split not in ("train", None)}
    if all(by_path.values()) and names:
        choose_splits(set(filter(None, by_path.values())), label)
    return others


def partition_fields(name: str) -> dict[str, str | None]:
    """Return the fields that folders named `KEY=VALUE` give to the records of a file, as text."""
    found = filter(None, map(_PARTITION.fullmatch, name.split("/")[:-1]))
    return {unquote(each[1]): None if each[2] == _NULL else unquote(each[2]) for each in found}
