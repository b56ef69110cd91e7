"""Hive partitions: a folder called `KEY=VALUE` gives that field to every record under it."""

import re
from urllib.parse import unquote

_PARTITION = re.compile(r"([^=]+)=(.*)")
_NULL = "__HIVE_DEFAULT_PARTITION__"


def partition_fields(name: str) -> dict[str, str | None]:
    """Takes a file's path within its source. Values stay text."""
    found = filter(None, map(_PARTITION.fullmatch, name.split("/")[:-1]))
    return {unquote(each[1]): None if each[2] == _NULL else unquote(each[2]) for each in found}
