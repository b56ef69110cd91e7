"""The formats of HumanEval and MBPP, which are Python problems with unit tests."""

import textwrap
from collections.abc import Sequence
from typing import Literal

from mixlab.data.reading.records import Record, look_up
from mixlab.errors import InputError
from mixlab.evals.formats.format import Fields, TaskFormat, as_text
from mixlab.evals.items import Item, Task

_TOP_LEVEL = ("\nif ", "\nprint", "\nassert ")


class HumanEval(TaskFormat):
    """Each record is a function to complete, with `prompt`, `canonical_solution`, `test` and
    `entry_point`. With a `suffix` the model fills a gap, and first sees the code after the gap as a
    comment."""

    kind: Literal["humaneval"] = "humaneval"

    def claims(self, first: Fields) -> bool:
        return first.has("entry_point") or first.has("canonical_solution")

    def task(self, records: Sequence[Record]) -> Task:
        def item(fields: Fields) -> Item:
            if not (name := fields.text("entry_point")).isidentifier():
                raise InputError("`entry_point` is not the name of a function. Correct it.")
            prompt, suffix = fields.text("prompt"), look_up(fields, "suffix") or ""
            suffix = suffix if as_text(suffix, "suffix", empty=True).strip() else ""
            setup = [line for line in fields.lines("import", "test_setup") if line.strip()]
            checks = [*fields.lines("example_test"), fields.text("test")]
            shown = textwrap.indent(f"The code after the gap:\n{suffix.rstrip()}", "# ")
            return Item(
                context=suffix and f"{shown}\n\n",
                question=prompt,
                answers=(fields.text("canonical_solution"),),
                program="\n".join([*setup, prompt.rstrip()]),
                suffix=suffix,
                tests="\n".join(f"{check}\ncheck({name})" for check in checks),
            )

        # These fields restate the prompt for instruction-tuned models.
        known = ("declaration", "signature", "docstring", "instruction", "failure_symptoms")
        items = self.checked_items(records, item, *known)
        stop = ("\ndef ", "\nclass ", "\n#", *_TOP_LEVEL)
        if all(i.suffix and "\n" not in i.answers[0].strip() for i in items):
            return Task(judge="code", items=items, stop=("\n",))
        return Task(judge="code", items=items, stop=stop)


class Mbpp(TaskFormat):
    """Each record has `prompt` or `text`, `code` and `test_list`. The prompt is a docstring with
    the text and the tests. A program must also pass any `challenge_test_list` and `test`. In the
    published file, ids 11 to 510 are scored, and 1 to 10 are the few-shot examples."""

    kind: Literal["mbpp"] = "mbpp"

    def claims(self, first: Fields) -> bool:
        return first.has("test_list")

    def task(self, records: Sequence[Record]) -> Task:
        def item(fields: Fields) -> Item:
            if not (tests := "\n".join(fields.lines("test_list"))):
                raise InputError("`test_list` is empty. Give it some tests.")
            before = fields.lines("test_imports", "test_setup_code") or [""]
            further = fields.lines("challenge_test_list", "test")
            return Item(
                question=f'"""\n{fields.text("prompt", "text")}\n{tests}\n"""\n',
                answers=(fields.text("code").replace("\r\n", "\n"),),
                tests="\n".join([*before, tests, *further]),
            )

        items = self.checked_items(records, item)
        task = Task(judge="code", items=items, stop=('\n"""', *_TOP_LEVEL))
        numbers = [
            int(item.id) if item.id.isdecimal() and len(item.id) < 9 else 0 for item in items
        ]
        if (min(numbers), max(numbers)) not in ((1, 974), (2, 809)):  # full and sanitized MBPP
            return task
        examples, test = (
            tuple(item for item, n in zip(items, numbers, strict=True) if first <= n <= last)
            for first, last in ((1, 10), (11, 510))
        )
        note = f"MBPP's test split is scored: {len(test)} of the file's {len(items)} problems."
        return task.model_copy(update={"items": test, "examples": examples, "notes": (note,)})
