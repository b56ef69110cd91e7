"""Refuse a task file that has running text or code which its items would leave out."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import lru_cache

from mixlab.data.reading.records import Record, normalize_key, parse_cell
from mixlab.errors import InputError
from mixlab.evals.items import Item

_REMARKS = re.compile(
    r"(^|_)(canary|meta|metadata|comment|note|remark|annotation|citation|licen[cs]e|explanation"
    r"|rationale|reason|reasoning|cot|justification|solution|feedback|lecture)s?$"
)
_LABELS = re.compile(
    r"(^|_)(u?u?id|idx|index|name|title|url|link|filename|path|repo|repository|subject|topic"
    r"|category|categories|subcategory|domain|subdomain|field|subfield|discipline|tag|type|kind"
    r"|level|grade|difficulty|skill|concept|split|subset|dataset|language|lang|author|annotator"
    r"|date|time|timestamp|version|activity_label)s?$"
)
_LABELS_OR_TEXTS = re.compile(r"(^|_)(source|origin|file|task|case|key)s?$")
_FURTHER_TESTS = ("base_input", "plus_input")
_CODE_OR_SENTENCE = re.compile(
    r"\w\(.*\)|[\w\]] [-+*/]?= \S|\S\s*\n\s*\S|^\s*(import|return|assert) \S|\S \S*\w[.?!]\s*$"
    r"|[\u0e00-\u0eff\u3040-\u9fff]{8}|[\u3002\uff1f\uff01]"
)
_WORD = re.compile(r"\S*[^\W\d_]\S*")
MIN_WORDS = 4  # Fewer words do not count as running text.
MAX_LABEL_WORDS = 40


@lru_cache(maxsize=1024)
def _as_words(name: str) -> str:
    return re.sub(r"\W+|(?<=[a-z])(?=[A-Z])", "_", name.strip()).lower().rstrip("_0123456789")


def _is_metadata(name: str, value: object) -> bool:
    """Return whether a field only describes its item.

    A `source` may be a book's title or a sentence to translate, so there the value decides.
    """
    words, text = _as_words(name), value if isinstance(value, str) else ""
    if _LABELS_OR_TEXTS.search(words) and (_CODE_OR_SENTENCE.search(text[:500]) or not text):
        return False
    is_label = _LABELS.search(words) or _LABELS_OR_TEXTS.search(words)
    return bool(_REMARKS.search(words) or (is_label and len(text.split()) <= MAX_LABEL_WORDS))


def _is_running_text(text: str) -> bool:
    start = text[:500]
    return len(_WORD.findall(start)) >= MIN_WORDS or bool(_CODE_OR_SENTENCE.search(start))


def _plain(text: str) -> str:
    return "".join(text.casefold().split())


def _left_out(value: object, used: str) -> Iterator[str]:
    """Yield the running text and binary data in a value that `used` does not contain."""
    if isinstance(value, bytes):
        yield f"{len(value):,} bytes"
    elif isinstance(value, Mapping):
        for name, inner in value.items():
            yield from () if _is_metadata(str(name), inner) else _left_out(inner, used)
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _left_out(inner, used)
    elif isinstance(value, str) and _plain(value) not in used:
        if (parsed := parse_cell(value)) is not value:
            yield from _left_out(parsed, used)
        elif _is_running_text(value):
            yield value


def refuse_unused(
    records: Sequence[Record], items: Sequence[Item], known: Collection[str], remedy: str
) -> None:
    """Raise InputError for a field whose text is not in its item, unless it is in `known`."""
    for (number, place, fields), item in zip(records, items, strict=True):
        assert isinstance(fields, Mapping)
        parts = (item.context, item.question, *item.answers, item.suffix, item.program, item.tests)
        used = _plain("".join(parts))
        for name, value in fields.items():
            if normalize_key(name) in known or _is_metadata(name, value):
                continue
            tests = item.tests and name in _FURTHER_TESTS and parse_cell(value)
            if text := str(value) if tests else next(_left_out(value, used), ""):
                raise InputError(
                    f"item {number}{place and f' ({place})'}: the field `{name}` "
                    f"({text[:50]!r}) would not be used. {remedy.replace('FIELD', name)} To score "
                    f"without it, give the task `ignore: [{name}]`."
                )
