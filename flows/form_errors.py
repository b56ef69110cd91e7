"""Words a form's errors in the form's own field names, and not in those of the study behind it."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from pydantic import ValidationError

from mixlab.errors import InputError
from mixlab.study.parsing import format_path
from mixlab.study.problems import list_problems

_ARGUMENTS = {
    "unexpected_keyword_argument": "the form has no such field. Remove it.",
    "missing_argument": "this is required. Fill it in.",
}
_PLACE = re.compile(r"^the study(, line \d+)?: ")
_SETTING = re.compile(r"(?<![\w./'-])(?:mixture|model|train|compute)(?:\.\w+)+(?![\w/'])")


def invalid_values(error: ValidationError) -> InputError:
    """Prefect's API checks no more than the JSON Schema."""
    problem = list_problems(error)[0]
    message = _ARGUMENTS.get(error.errors()[0]["type"], problem.message)
    return InputError(f"{format_path(problem.place)}: {message}")


@contextmanager
def errors_in_field(field: str) -> Iterator[None]:
    """For a field whose value is checked by itself."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{field}: {str(error).removeprefix('the study, ')}") from None


@contextmanager
def errors_by_form_field(fields: Mapping[str, str]) -> Iterator[None]:
    """For a study that a form has written. `fields` are the form's, by the paths that they set."""
    try:
        yield
    except InputError as error:
        raise InputError(_reword(str(error), error.field, fields)) from None


def _reword(message: str, setting: str | None, fields: Mapping[str, str]) -> str:
    """A setting that no field sets is one that only a study of one's own can change."""

    def field_of(path: str) -> str | None:
        setting = path.removeprefix("vary.")
        within = [p for p in fields if re.match(rf"{re.escape(p)}($|[.\[])", setting)]
        return fields[max(within, key=len)] if within else None

    message, subject = _PLACE.sub("", message), None
    if setting and (lead := re.match(rf"{re.escape(setting)}( \(with .*?\))?: ", message)):
        message, subject = message[lead.end() :], field_of(setting)
        if subject and setting.startswith(subject):  # the field has parts of its own
            subject = setting
    message = _SETTING.sub(lambda m: field_of(m[0]) or f"{m[0]} (in run-study)", message)
    message = message.replace("relative to the study file", "relative to the first data root")
    return f"{subject}: {message}" if subject else message[:1].upper() + message[1:]
