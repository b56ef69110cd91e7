"""Multiple-choice formats, in which the model's answer is the most likely choice."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from mixlab.data.reading.records import Record, look_up, normalize_key, parse_cell
from mixlab.errors import InputError
from mixlab.evals.formats.format import Fields, QuestionFormat, TaskFormat, as_texts, preview_json
from mixlab.evals.items import Item, Task, with_leading_space
from mixlab.settings import Text

_LISTS = ("choices", "options", "endings")
_COLUMN = re.compile(r"(?:(?:choice|option|sol|ending|answer)[ _-]?([a-j]|\d\d?))|([a-j])")
_ANSWERS = ("gold", "answer", "answerKey", "label", "target", "correct", "correct_answer")
Form = Literal["text", "letter", "from_0", "from_1"]
_READINGS = {
    "text": "texts",
    "letter": "letters",
    "from_0": "places from 0",
    "from_1": "places from 1",
}
MIN_ITEMS = 8  # Among fewer items, it may be chance that no answer is 0.


class Blimp(TaskFormat):
    """Each item is a minimal pair, in which `sentence_good` must be more likely than
    `sentence_bad`."""

    kind: Literal["blimp"] = "blimp"

    def claims(self, first: Fields) -> bool:
        return first.has("sentence_good") or first.has("sentence_bad")

    def task(self, records: Sequence[Record]) -> Task:
        def item(fields: Fields) -> Item:
            pair = fields.text("sentence_good"), fields.text("sentence_bad")
            return Item(answers=pair, credit=(1, 0))

        return Task(judge="choice", items=self.checked_items(records, item))


class _Choices(NamedTuple):
    """One record's choices, their labels, and its answer as the file gives it."""

    choices: list[str]
    labels: list[str]
    answer: Any
    has_labels: bool

    def matches(self, form: Form) -> list[int]:
        """Return the indices of the choices that the answer names, when it is read in this form."""
        said = json.dumps(self.answer) if type(self.answer) is bool else str(self.answer).strip()
        if form == "text":
            return [n for n, choice in enumerate(self.choices) if choice.strip() == said]
        if form == "letter":
            return [n for n, label in enumerate(self.labels) if label == said.strip("().").lower()]
        number = said.removesuffix(".0")
        return [n for n in range(len(self.choices)) if str(n + (form == "from_1")) == number]


def _columns(fields: Fields) -> list[tuple[str, str]]:
    """Return the label and the field of each choice that has a column of its own."""
    found = ((_COLUMN.fullmatch(normalize_key(key)), key) for key in fields)
    named = sorted(((match[1] or match[2]).rjust(2), key) for match, key in found if match)
    # Letters must be consecutive from A, so that a column `i` is not taken for a choice.
    return [
        (label, key)
        for place, (label, key) in enumerate(named)
        if label.strip() == chr(ord("a") + place) or label.strip().isdecimal()
    ]


class MultipleChoice(QuestionFormat):
    """Each record has a question, its choices as a list or in columns (`A`, `B`, or `choice1`,
    `choice2`), and the correct answer."""

    kind: Literal["multiple_choice"] = "multiple_choice"
    choices: Text | None = None
    """The field with the list of choices. By default `choices`, `options` or `endings`."""
    answers_by: Form | None = None
    """How an answer names its choice. By default by its text, its letter or its place from 0,
    whichever fits every item. If two fit and disagree, this must be set."""

    def claims(self, first: Fields) -> bool:
        return first.first(_LISTS) is not None or len(_columns(first)) > 1

    def _read_choices(self, fields: Fields) -> _Choices:
        labels = None
        if not self.choices and not fields.first(_LISTS) and (columns := _columns(fields)):
            listed: Any = [fields[key] for _, key in columns]
            while listed and listed[-1] in ("", None):  # A row may leave columns empty.
                listed.pop()
        else:
            listed = fields.value(*([self.choices] if self.choices else _LISTS))
        listed = parse_cell(listed)
        if isinstance(listed, Mapping):  # ARC has `text` and `label`; others map label to text.
            labels = listed.get("label") if "text" in listed else [*listed]
            listed = listed["text"] if "text" in listed else [*listed.values()]
        if not isinstance(listed, list) or len(listed) < 2:
            raise InputError(f"its choices are {preview_json(listed)}. Give a list of two or more.")
        given = isinstance(labels, list) and len(labels) == len(listed)
        if not (given and isinstance(labels, list)):
            labels = [chr(ord("a") + n) for n in range(len(listed))]
        answer = fields.value(*([self.answer] if self.answer else _ANSWERS))
        return _Choices(as_texts(listed, "choices"), [*map(normalize_key, labels)], answer, given)

    def _form(self, rows: Sequence[_Choices], first: Fields) -> Form:
        """Infer how the answers name their choices, and refuse a file that is ambiguous."""
        forms: list[Form] = ["text", "letter", "from_0"]
        if type(rows[0].answer) is int or look_up(first, "gold") is not None:
            forms.reverse()
        fitting = {form: sum(bool(row.matches(form)) for row in rows) for form in forms}
        form = self.answers_by or max(fitting, key=fitting.__getitem__)
        if self.answers_by or fitting[form] < len(rows):
            return form
        if rows[0].has_labels and fitting["letter"] == len(rows):
            return "letter"
        if form == "from_0" and look_up(first, "gold") is not None:  # `gold` is always an index.
            return form
        alternatives: list[Form] = [*forms, "from_1"] if len(rows) >= MIN_ITEMS else forms
        for other in alternatives:
            pairs = [(row.matches(form), row.matches(other)) for row in rows]
            differing = sum(not {*ours} & {*theirs} for ours, theirs in pairs)
            if differing and all(theirs for _, theirs in pairs):
                raise InputError(
                    f"its answers can be read as {_READINGS[form]} or as {_READINGS[other]}, which "
                    f"disagree on {differing:,} of {len(rows):,} items. Give the task `format: "
                    f"{{kind: multiple_choice, answers_by: {form}}}`, or `answers_by: {other}`."
                )
        return form

    def task(self, records: Sequence[Record]) -> Task:
        rows = self.map_records(records, self._read_choices)
        form = self._form(rows, self.map_records(records[:1], Fields)[0])

        def item(fields: Fields) -> Item:
            row, asked = self._read_choices(fields), self.prompt_fields(fields)
            if not (matches := row.matches(form)):
                raise InputError(
                    f"the answer {preview_json(row.answer)} is not among {len(row.choices)} "
                    "choices. Give a choice's text, its letter or its place from 0, the same way "
                    "in every item. For places from 1, set the format's `answers_by: from_1`."
                )
            answers = tuple(with_leading_space(asked["question"], text) for text in row.choices)
            credit = tuple(float(n in matches) for n in range(len(answers)))
            return Item(**asked, answers=answers, credit=credit)

        items, notes = self.checked_items(records, item), []
        if not self.answers_by and form == "from_0" and all(each.gold_index for each in items):
            notes.append("No answer is 0. If places count from 1, set `answers_by: from_1`.")
        return Task(judge="choice", items=items, notes=tuple(notes))
