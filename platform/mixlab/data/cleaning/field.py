"""Keep the documents whose record has a value in a range or a list, such as a quality score."""

import math
import reprlib
from decimal import Decimal
from pathlib import Path
from typing import Annotated, ClassVar, Literal, Self

from pydantic import BeforeValidator, model_validator

from mixlab.data.cleaning.cleaner import Cleaner, Judge, Verdict
from mixlab.data.reading.records import MAX_FIELD, Document, as_record, look_up
from mixlab.errors import InputError, hint
from mixlab.settings import Flag, Real, Text

_NO_NUMBER = ("na", "n/a", "#n/a", "null", "none")
"""How R, spreadsheets, SQL and Python write a missing number in a table."""


def _as_number(value: object) -> float | None:
    """Return the number that a value is, or that it spells, as every cell of a CSV file does."""
    try:
        return float(value) if isinstance(value, str | int | float | Decimal) else None
    except (ValueError, OverflowError):
        return None


def _matches(value: object, wanted: bool | float | str) -> bool:
    if isinstance(wanted, bool):
        return str(value).strip().lower() == str(wanted).lower() or _as_number(value) == wanted
    if isinstance(wanted, str):  # A date is a date in planning's sample, and text in the shards.
        return value is not None and str(value).strip() == wanted.strip()
    return _as_number(value) == wanted


class FieldFilter(Cleaner):
    """Keeps the documents whose `field` lies between `min` and `max`, or is among `values`. The
    field's name is the reason for a drop."""

    kind: Literal["field"] = "field"
    field: Text
    """The field of each record. A dotted path, such as `meta.score`, names a nested one."""
    min: Real | None = None
    """The smallest value that is kept."""
    max: Real | None = None
    """The largest value that is kept."""
    values: Annotated[
        tuple[Flag | Real | str, ...],
        BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value]),
    ] = ()
    """The values that are kept, in place of a range."""
    missing: Literal["error", "keep", "drop"] = "error"
    """What to do with a document whose field is absent, null, empty or NaN, or for a range `NA`."""

    repeats: ClassVar[bool] = True

    @model_validator(mode="after")
    def _has_one_rule(self) -> Self:
        if (self.min is None and self.max is None) != bool(self.values):
            raise ValueError("`field` needs either a range, with `min` or `max`, or `values`.")
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError(f"`min` ({self.min:g}) is above `max` ({self.max:g}). Swap them.")
        return self

    @property
    def needs_long_fields(self) -> bool:
        """Whether a long field could hold the value, or could silently pass for a missing one."""
        return "." in self.field or self.missing != "error"

    def judge(self, folder: Path) -> Judge:
        return self._verdict

    def _verdict(self, document: Document, _: str | None) -> Verdict:
        number = _as_number(value := look_up(as_record(document), self.field))
        if any(_matches(value, wanted) for wanted in self.values):  # `nan` is a language's code.
            return None
        is_nan = number is not None and math.isnan(number)
        blanks = ("",) if self.values else ("", *_NO_NUMBER)
        if value is None or is_nan or (isinstance(value, str) and value.strip().lower() in blanks):
            return self._without_value(document)
        if self.values:
            kept = False
        elif number is None:
            raise InputError(
                f"the field '{self.field}' of the document '{document.id}' is "
                f"{reprlib.repr(value)}, and a range needs a number. Mend it, or use `values`."
            )
        else:
            kept = (self.min is None or number >= self.min) and (
                self.max is None or number <= self.max
            )
        return None if kept else (self.field, "" if number is None else str(value))

    def _without_value(self, document: Document) -> Verdict:
        if self.missing != "error":
            return None if self.missing == "keep" else (f"no_{self.field}", "")
        record = as_record(document)
        is_absent = look_up(record, self.field, document) is document
        names = f" {hint(self.field, record)}" if is_absent and document.fields else ""
        raise InputError(
            f"the document '{document.id}' has no value in the field '{self.field}', or one of "
            f"over {MAX_FIELD:,} characters.{names} If some documents lack it, give the cleaner "
            "`missing: keep` or `missing: drop`."
        )
