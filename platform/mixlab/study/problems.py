"""Turn pydantic's validation errors into sentences that say what is wrong and what to write."""

import json
from typing import NamedTuple

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from mixlab.errors import hint
from mixlab.study.parsing import KeyPath

_EXPECTED = {
    "bool_type": "true or false",
    "dict_type": "a mapping, such as {key: value}",
    "finite_number": "a finite number",
    "float_type": "a number, such as 0.25 or 3e-4",
    "list_type": "a list, such as [a, b]",
    "model_type": "a mapping, such as {key: value}",
    "string_too_short": "some text",
    "string_type": "text",
    "too_short": "at least one entry",
    "tuple_type": "a list, such as [a, b]",
}


class SettingProblem(NamedTuple):
    """What is wrong with the setting at one path."""

    place: KeyPath
    message: str
    unknown_key: bool = False


def list_problems(error: ValidationError) -> list[SettingProblem]:
    """List an error's problems. Unknown keys come first, as a typo also leaves a key missing."""
    found = [
        SettingProblem(
            (*detail["loc"], *detail.get("ctx", {}).get("where", ())),
            _sentence(detail),
            detail["type"] == "unknown_key",
        )
        for detail in error.errors()
    ]
    return sorted(found, key=lambda problem: not problem.unknown_key)


def _sentence(detail: ErrorDetails) -> str:
    kind, context = detail["type"], detail.get("ctx", {})
    if "message" in context or kind == "value_error":
        return str(context.get("message", context.get("error")))
    if kind == "missing":
        return "this is required. Add it."
    given = json.dumps(detail["input"], ensure_ascii=False, default=str)
    given = "nothing" if given == "null" else given if len(given) < 60 else f"{given[:57]}..."
    if kind == "literal_error":
        choices = context["expected"].replace(" or ", ", ").replace("'", "").split(", ")
        return f"{given} is not a choice here. {hint(str(detail['input']), choices)}"
    if kind in _EXPECTED:
        return f"found {given}. Write {_EXPECTED[kind]}."
    rule = detail["msg"].partition(" should ")[2] or detail["msg"]
    return f"found {given}. It must {rule}."
