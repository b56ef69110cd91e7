"""The result of one of `mixlab doctor`'s checks."""

from typing import Any, NamedTuple


class Check(NamedTuple):
    name: str
    ok: bool
    detail: str
    remedy: str | None = None
    figures: dict[str, Any] | None = None
    """The measurements, as plain data."""
