"""The format of input-output pairs, on which a model is fine-tuned and scored by exact match."""

from collections.abc import Sequence
from typing import Annotated, Literal

from mixlab.data.reading.records import Record, look_up
from mixlab.evals.formats.format import Fields, TaskFormat, as_text, has_placeholder
from mixlab.evals.items import Item, Task, safe_name, with_leading_space
from mixlab.settings import Text

_INPUTS = ("input", "source", "src", "translation.src", "sentence", "question", "prompt")
_OUTPUTS = ("output", "target", "tgt", "translation.tgt", "logical_form", "answer", "completion")
_PREFIXES = ("prefix", "translation.prefix")


class Pairs(TaskFormat):
    """Each record has an `input`, its `output` and optionally a `case`. A TSV needs no header if
    its columns are in that order. The whole generated text must equal the output, apart from
    surrounding spaces. This format is never detected automatically."""

    kind: Literal["pairs"] = "pairs"
    input: Text | None = None
    """The field with the input. By default `input`, `source`, `src` or the like. A field called
    `prefix` goes before it."""
    output: Text | None = None
    """The field with the output. By default `output`, `target`, `tgt` or the like."""
    context: Text | tuple[Text, ...] | None = None
    """The field or fields to put before the prompt. By default `context`, `passage` and the
    like."""
    case: Text | None = None
    """The field whose values are scored separately. By default `case`, `category` or `prefix`."""
    structural: tuple[Text, ...] = ("cp_recursion", "obj_pp_to_subj_pp", "pp_recursion")
    """The cases of structural generalisation: by default those of COGS. In a file that has any,
    the others count as lexical."""
    template: Annotated[Text, has_placeholder("input")] = "{input} =>"
    """The template of the prompt."""

    @property
    def inputs(self) -> Sequence[str]:
        return [self.input] if self.input else _INPUTS

    @property
    def outputs(self) -> Sequence[str]:
        return [self.output] if self.output else _OUTPUTS

    def claims(self, first: Fields) -> bool:
        return False

    def task(self, records: Sequence[Record]) -> Task:
        def optional(fields: Fields, *names: str) -> str:
            name = fields.first(names)
            value = look_up(fields, name) if name else None
            return "" if value is None else as_text(value, name or "", empty=True)

        def item(fields: Fields) -> Item:
            prefix, name = optional(fields, *_PREFIXES), fields.first(self.inputs)
            given = prefix + with_leading_space(prefix, fields.text(*self.inputs))
            question = self.template.replace("{input}", given.strip())
            answers = (with_leading_space(question, fields.text(*self.outputs).strip()),)
            case = optional(fields, "case", "category", *_PREFIXES)
            case = fields.text(self.case, empty=True) if self.case else case
            context = fields.context(self.context, name, self.output)
            return Item(context=context, question=question, answers=answers, case=case.strip(" :"))

        items = self.checked_items(records, item)
        grouped = any(each.case in self.structural for each in items)

        def named(case: str) -> str:
            group = "structural/" if case in self.structural else "lexical/"
            return group * grouped + safe_name(case or "other")

        items = tuple(each.model_copy(update={"case": named(each.case)}) for each in items)
        return Task(judge="exact", items=items, stop=())
