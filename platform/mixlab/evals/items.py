"""What every task comes down to, whether it was read from a file or generated."""

import re
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

Judge = Literal[
    "choice", "greedy", "text", "exact", "caseless", "number", "roughly", "code", "likelihood"
]
GENERATIVE_JUDGES: tuple[Judge, ...] = ("text", "exact", "caseless", "number", "roughly", "code")


class Item(BaseModel):
    """Its prompt is `context + question`, and each answer follows that with nothing between."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    id: str = ""
    context: str = ""
    """What may be compressed before the question is in view."""
    question: str = ""
    answers: tuple[str, ...]
    """The choices, or else every answer that counts as right."""
    credit: tuple[float, ...] = ()
    """Of each choice."""
    tests: str = ""
    """Python, to be run after a generated program."""
    program: str = ""
    """What a generated program starts with."""
    suffix: str = Field(default="", exclude_if=lambda text: not text)
    """What it ends with, if the model fills a gap."""
    case: str = ""
    """A file's cases become its subtasks."""
    length: int | None = None
    depth: float | None = None
    needle: tuple[int, int] | None = None
    """The characters of the context that hold the answer."""

    @property
    def prompt(self) -> str:
        return self.context + self.question

    def with_prefix(self, prefix: str) -> "Item":
        """Return the item with text, such as few-shot examples, put before its context."""
        needle = self.needle and (self.needle[0] + len(prefix), self.needle[1] + len(prefix))
        return self.model_copy(update={"context": prefix + self.context, "needle": needle})

    @property
    def gold_index(self) -> int:
        return self.credit.index(max(self.credit)) if self.credit else 0

    def full_program(self, written: str) -> str:
        """The whole program. A model that fills a gap may write on into the code after it."""
        if not self.suffix:
            return f"{self.program}{written}\n"
        after = next(filter(str.strip, self.suffix.splitlines()), "")
        if after not in self.answers[0]:
            written = written.partition(after)[0]
        ending = self.answers[0][len(self.answers[0].rstrip()) :]
        return f"{self.program}{written.rstrip()}{ending}{self.suffix}\n"


class Task(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    judge: Judge
    items: tuple[Item, ...]
    examples: tuple[Item, ...] = ()
    """Set aside for few-shot prompts. Without them, other items serve."""
    header: str = ""
    separator: str = "\n\n"
    stop: tuple[str, ...] = ("\n",)
    pattern: str | None = None
    """Its first match in what was generated is the answer."""
    max_tokens: int | None = None
    """By default, enough for its longest answer."""
    chance: float = 0
    """For items that have no choices."""
    notes: tuple[str, ...] = ()


Tasks = dict[str, Task]
"""By subtask. A lone task has the empty name."""


def split_by_case(task: Task) -> Tasks:
    cases: dict[str, list[Item]] = {}
    for item in task.items:
        cases.setdefault(item.case, []).append(item)
    if len(cases) == 1:
        return {"": task}
    return {name: task.model_copy(update={"items": tuple(cases[name])}) for name in sorted(cases)}


def with_leading_space(prompt: str, answer: str) -> str:
    """With a space before it, unless there already is one."""
    return answer if not prompt or prompt[-1].isspace() or answer[:1].isspace() else f" {answer}"


def safe_name(name: str) -> str:
    """Fit to be part of a metric's name or an override's path."""
    return re.sub(r"[^\w -]+", "_", name)[:64].strip(" -") or "task"


def stem_of(name: str) -> str:
    """A task file's path without its endings. BIG-bench names a task by its folder."""
    endings = "jsonl?|jsonlines|ndjson|csv|tsv|tab|txt|parquet|arrow|feather|tar|tgz"
    stem = re.sub(rf"(\.({endings}))?(\.(gz|zst|bz2|xz))?$", "", name, flags=re.I)
    return stem.removesuffix("/task")
