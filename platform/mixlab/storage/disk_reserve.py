"""Reserve a little disk space, which `mixlab gc` frees so that it can write on a full disk."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mixlab.environment import home

BYTES = 512 << 10


def _path() -> Path:
    return home() / "locks" / "reserve"


def reserve_space() -> None:
    with suppress(OSError):
        if not (path := _path()).exists() or path.stat().st_size < BYTES:
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(bytes(BYTES))


@contextmanager
def using_reserve() -> Iterator[None]:
    with suppress(OSError):
        _path().unlink()
    try:
        yield
    finally:
        reserve_space()
