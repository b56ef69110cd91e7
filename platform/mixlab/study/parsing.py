"""Turns a study's text into plain data, and remembers the line of every key.

The syntax is libyaml's. Types follow YAML 1.2's core schema, which PyYAML's loaders do not:
`1e-4` is a number, `no` is a word, and a key is always text. Limits apply as the text is read.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import yaml

from mixlab.errors import InputError

MAX_BYTES = 10**6
MAX_DEPTH = 32
MAX_VALUES = 200_000  # with every alias written out
MAX_TEXT = 10_000
TEXT_PER_VALUE = 100  # characters of a text that count as one more value

KeyPath = tuple[str | int, ...]

_WORDS = {
    **dict.fromkeys(["", "~", "null", "Null", "NULL"]),
    **dict.fromkeys(["true", "True", "TRUE"], True),
    **dict.fromkeys(["false", "False", "FALSE"], False),
}
_INTEGER = re.compile(r"[-+]?[0-9]{1,100}")
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?")
_PASTED = re.compile(r"^ {0,80}(```|//)", re.MULTILINE)
_TOO_DEEP = f"a study may nest {MAX_DEPTH} levels deep. Flatten this."
_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


@dataclass
class ParsedYaml:
    label: str
    """What to call the file in messages."""
    data: Any = None
    lines: dict[KeyPath, int] = field(default_factory=dict)

    def error(self, place: KeyPath, message: str, subject: str | None = None) -> InputError:
        """An error that names the file, the nearest line and the setting."""
        known = next((place[:n] for n in range(len(place), 0, -1) if place[:n] in self.lines), None)
        where = f"{self.label}, line {self.lines[known]}" if known else self.label
        subject = format_path(place) if subject is None else subject
        error = InputError(f"{where}: {subject}: {message}" if subject else f"{where}: {message}")
        error.field = subject.partition(" (with ")[0] or None
        return error


def format_path(place: KeyPath) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in place).lstrip(
        "."
    )


def too_large_error(label: str) -> InputError:
    return InputError(
        f"{label}: a study may have {MAX_BYTES:,} bytes (1 MB). Use `vary` to shorten it, "
        "and check that this is the study and not a corpus."
    )


def parse_yaml(text: str, label: str) -> ParsedYaml:
    if len(text.encode()) > MAX_BYTES:
        raise too_large_error(label)
    try:
        return _Builder(text, label).build()
    except yaml.YAMLError as error:
        try:  # JSON has a few forms that libyaml refuses, such as escaped surrogate pairs
            pairs = json.loads(text, object_pairs_hook=_without_repeats)
            document = _Builder(json.dumps(pairs, ensure_ascii=False), label).build()
            return ParsedYaml(label, document.data)
        except (ValueError, RecursionError, yaml.YAMLError):
            raise _syntax_error(error, text, label) from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(dict(pairs)) < len(pairs):
        raise ValueError("a key is repeated")
    return dict(pairs)


def _syntax_error(error: yaml.YAMLError, text: str, label: str) -> InputError:
    mark = getattr(error, "problem_mark", None)
    if mark is None:
        return InputError(f"{label}: it holds control characters. Save the study as plain text.")
    problem = getattr(error, "problem", "")
    if "nesting depth" in problem:  # libyaml looks ahead, and may meet its own limit before ours
        return InputError(f"{label}, line {mark.line + 1}: {_TOO_DEEP}")
    if pasted := _PASTED.search(text, 0, mark.index + 3):
        number = text.count("\n", 0, pasted.start()) + 1
        remedy = "Start a comment with #." if pasted[1] == "//" else "Remove the Markdown fence."
        return InputError(f"{label}, line {number}: not valid YAML ('{pasted[1]}'). {remedy}")
    line = "".join(text.split("\n")[mark.line : mark.line + 1])
    remedy = "Check the indentation, brackets and quotes here and just above."
    if "\t" in line:
        remedy = "Indent with spaces, not tabs."
    elif "\N{NO-BREAK SPACE}" in text:
        remedy = "The file has no-break spaces, as text pasted from a page does. Retype them."
    elif re.search(r":\s+\*", line):
        remedy = "Put a value that starts with * in quotes."
    return InputError(f"{label}, line {mark.line + 1}: not valid YAML ({problem}). {remedy}")


class _Builder:
    def __init__(self, text: str, label: str) -> None:
        self.events: Iterator[Any] = yaml.parse(text, _Loader)
        self.document = ParsedYaml(label)
        self.anchors: dict[str, tuple[Any, int, int]] = {}
        self.values = self.deepest = 0

    def build(self) -> ParsedYaml:
        found = False
        for event in self.events:
            if isinstance(event, yaml.NodeEvent):
                value = self.value(event, ())
                if found and value is not None:
                    raise self.error(event, "a second document starts here. Give it its own file.")
                if value is not None:
                    self.document.data, found = value, True
        return self.document

    def error(self, event: Any, message: str) -> InputError:
        return InputError(f"{self.document.label}, line {event.start_mark.line + 1}: {message}")

    def check_text(self, event: Any, depth: int) -> None:
        if len(event.value) > MAX_TEXT:
            message = f"a key or value may have {MAX_TEXT:,} characters. Look for a missing quote."
            raise self.error(event, message)
        self.spend(event, len(event.value) // TEXT_PER_VALUE, depth)
        if "\0" in event.value:
            raise self.error(event, "text may not hold a NUL character. Remove it.")

    def spend(self, event: Any, values: int, depth: int) -> None:
        self.values += values
        self.deepest = max(self.deepest, depth)
        if depth > MAX_DEPTH:
            raise self.error(event, _TOO_DEEP)
        if self.values > MAX_VALUES:
            raise self.error(
                event,
                f"a study may hold {MAX_VALUES:,} values, counting each use of an alias. "
                "Use `vary` in place of long lists.",
            )

    def value(self, event: Any, place: KeyPath) -> Any:
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                raise self.error(event, f"the alias *{event.anchor} has no &anchor above it.")
            value, size, height = self.anchors[event.anchor]
            self.spend(event, size, len(place) + height)
            return value
        if event.tag not in (None, "!", "tag:yaml.org,2002:str"):
            raise self.error(event, f"a study has no tags such as {event.tag}. Remove it.")
        before, deepest, self.deepest = self.values, self.deepest, 0
        self.spend(event, 1, len(place))
        if isinstance(event, yaml.ScalarEvent):
            self.check_text(event, len(place))
            value = _typed(event.value) if event.implicit[0] and not event.tag else event.value
        elif isinstance(event, yaml.SequenceStartEvent):
            value = self.sequence(place)
        else:
            value = self.mapping(place)
        if event.anchor:
            self.anchors[event.anchor] = (value, self.values - before, self.deepest - len(place))
        self.deepest = max(self.deepest, deepest)
        return value

    def sequence(self, place: KeyPath) -> list[Any]:
        items: list[Any] = []
        while not isinstance(event := next(self.events), yaml.SequenceEndEvent):
            self.document.lines[*place, len(items)] = event.start_mark.line + 1
            items.append(self.value(event, (*place, len(items))))
        return items

    def mapping(self, place: KeyPath) -> dict[str, Any]:
        items: dict[str, Any] = {}
        while not isinstance(event := next(self.events), yaml.MappingEndEvent):
            key = event.value if isinstance(event, yaml.ScalarEvent) else None
            if key is None:
                raise self.error(event, "a key must be plain text.")
            self.check_text(event, len(place))
            if key in items:
                first = self.document.lines[*place, key]
                raise self.error(event, f"'{key}' is already set on line {first}. Keep one.")
            self.document.lines[*place, key] = event.start_mark.line + 1
            items[key] = self.value(next(self.events), (*place, key))
        merged = items.pop("<<", [])
        whole: dict[str, Any] = {}
        for inherited in reversed(merged) if isinstance(merged, list) else [merged]:
            if not isinstance(inherited, dict):
                raise self.document.error((*place, "<<"), "only mappings can be merged.")
            whole |= inherited
        return whole | items


def _typed(text: str) -> Any:
    if text in _WORDS:
        return _WORDS[text]
    if _INTEGER.fullmatch(text):
        return int(text)
    return float(text) if _FLOAT.fullmatch(text) else text
