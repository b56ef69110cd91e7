"""Formats without choices, in which the model must produce the answer itself."""

from collections.abc import Mapping, Sequence
from typing import Literal

from mixlab.data.reading.records import Cell, Record, look_up, parse_cell
from mixlab.errors import InputError
from mixlab.evals.answer_match import last_number
from mixlab.evals.formats.format import Fields, QuestionFormat, TaskFormat, as_texts
from mixlab.evals.items import Item, Task, with_leading_space

_ANSWERS = ("answer", "answers", "target", "output", "completion", "response", "label")


def answer_stops(items: Sequence[Item]) -> tuple[str, ...]:
    """Return the stop string: a line break, a blank line, or none if the answers contain both."""
    answers = [answer.strip() for item in items for answer in item.answers]
    return next(((stop,) for stop in ("\n", "\n\n") if not any(stop in a for a in answers)), ())


def _is_list_of_texts(value: object) -> bool:
    """Return whether a table's cell holds a list of texts. `[1, 2]` is a common single answer."""
    listed = parse_cell(value) if isinstance(value, Cell) else None
    return isinstance(listed, list) and any(isinstance(one, str) for one in listed)


class Continuation(TaskFormat):
    """As in LAMBADA, each token of `continuation` must be the most likely one after `context`. If a
    record has only a `text`, its last word is the continuation."""

    kind: Literal["continuation"] = "continuation"

    def claims(self, first: Fields) -> bool:
        only_text = first.has("text") and not first.first(_ANSWERS)
        return only_text or first.has("continuation")

    def task(self, records: Sequence[Record]) -> Task:
        def item(fields: Fields) -> Item:
            if fields.has("text") and not fields.has("continuation"):
                context, _, end = fields.text("text").rstrip().rpartition(" ")
            else:
                context = fields.text("context", "prompt", empty=True)
                end = fields.text("continuation")
            return Item(context=context, answers=(with_leading_space(context, end),))

        return Task(judge="greedy", items=self.checked_items(records, item))


class Questions(QuestionFormat):
    """Each record has a question, and an answer or a list of answers. The line that the model
    generates must equal one of them, apart from surrounding spaces."""

    kind: Literal["questions"] = "questions"

    def claims(self, first: Fields) -> bool:
        return bool(first.first(self.questions) and first.first(_ANSWERS))

    def task(self, records: Sequence[Record]) -> Task:
        names = [self.answer] if self.answer else _ANSWERS
        are_lists = self.map_records(
            records, lambda fields: _is_list_of_texts(fields.value(*names))
        )

        def item(fields: Fields) -> Item:
            asked, name = self.prompt_fields(fields), fields.first(names) or ""
            value = fields.value(*names)
            if name == "answers" or all(are_lists):
                value = parse_cell(value)
            elif _is_list_of_texts(value):
                raise InputError(
                    f"`{name}` looks like a list of answers here, and not in other rows. Call the "
                    "column `answers` if it is one, or save the task as JSON Lines."
                )
            if isinstance(value, Mapping) and value.get("text"):  # SQuAD nests them.
                value = value["text"]
            answers = as_texts(value, name)
            return Item(
                **asked, answers=tuple(with_leading_space(asked["question"], a) for a in answers)
            )

        items = self.checked_items(records, item)
        return Task(judge="text", items=items, stop=answer_stops(items))


class Gsm8k(TaskFormat):
    """Each record has a `question`, and a worked `answer` that ends in `#### NUMBER`. The model's
    answer is the number after its own `####`, or else its last number."""

    kind: Literal["gsm8k"] = "gsm8k"

    def claims(self, first: Fields) -> bool:
        return first.has("question") and "####" in str(look_up(first, "answer"))

    def task(self, records: Sequence[Record]) -> Task:
        def item(fields: Fields) -> Item:
            answer = fields.text("answer")
            if "####" not in answer or last_number(answer) is None:
                raise InputError("`answer` does not end in `#### NUMBER`. Add that.")
            question = f"Question: {fields.text('question')}\nAnswer:"
            context = fields.context(None, "question")
            return Item(
                context=context, question=question, answers=(with_leading_space(question, answer),)
            )

        return Task(judge="number", items=self.checked_items(records, item), stop=("Question:",))
