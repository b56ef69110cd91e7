"""What a task must satisfy before a model is scored on it. None of it needs the model."""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache

from mixlab.data.tokenizers.tokenizer import Tokenizer
from mixlab.errors import InputError
from mixlab.evals.items import Item, Tasks
from mixlab.evals.prompts import encode_pair, few_shot_prompts
from mixlab.evals.sandbox import SECONDS, ProgramResult, run_tests
from mixlab.evals.settings import Scoring

MIN_FIT = 0.9
SLOW_SECONDS = 30

Sizes = Mapping[str, Sequence[int]]
"""The context that each item needs, by subtask."""


def check_tasks(
    tasks: Tasks, tokenizer: Tokenizer, scoring: Scoring, context: int, *, skips_long: bool
) -> None:
    """Raises InputError for too few examples, nothing to compress, or too few items that fit."""
    if scoring.compress and not all(any(i.context for i in t.items) for t in tasks.values()):
        raise InputError("its items have no context to compress. Remove `compress`.")
    sizes = item_sizes(tasks, tokenizer, scoring)
    if not skips_long:
        require_fit(sizes, context)


def item_sizes(tasks: Tasks, tokenizer: Tokenizer, scoring: Scoring) -> Sizes:
    """A compressor may shorten a context to nothing, so with one these are lower bounds."""
    sizes: dict[str, list[int]] = {}
    for name, task in tasks.items():
        items = scoring.select_items(task)
        starts = few_shot_prompts(task, items, scoring.shots, scoring.seed or 0)
        for item, start in zip(items, starts, strict=True):
            text = start + ("" if scoring.compress else item.context) + item.question
            ids, answers = encode_pair(tokenizer, text, task.scored_answers(item))
            sizes.setdefault(name, []).append(len(ids) + max(map(len, answers)) - 1)
    return sizes


def context_needed(sizes: Sizes) -> int:
    ranked = sorted(size for own in sizes.values() for size in own) or [0]
    shortest = (min(own, default=0) for own in sizes.values())
    return max([ranked[math.ceil(MIN_FIT * len(ranked)) - 1], *shortest])


def require_fit(sizes: Sizes, context: int) -> None:
    if (enough := context_needed(sizes)) <= context:
        return
    ranked = sorted(size for own in sizes.values() for size in own)
    lost = [name for name, own in sizes.items() if name and min(own) > context]
    raise InputError(
        f"{sum(size <= context for size in ranked):,} of its {len(ranked):,} items fit the context "
        f"of {context:,} tokens"
        + (f", and none of {', '.join(lost[:5])}" if lost else "")
        + f". A score needs {MIN_FIT:.0%} of them and some of each subtask. That takes a `context` "
        f"of {enough:,}, and all fit in {ranked[-1]:,}. To score just those that fit, set "
        "`too_long: skip` (`--too-long skip`)."
    )


def check_programs(tasks: Tasks, scoring: Scoring) -> None:
    """Runs each code item's tests on its reference solution, and on no solution."""
    for name, task in tasks.items():
        for item in scoring.select_items(task) if task.judge == "code" else ():
            if fault := _fault_of(item):
                raise InputError(
                    f"{name and f'{name}, '}item {item.id}: {fault} Mend or remove the item, or "
                    "score by likelihood alone with `generate: false` (`--no-generate`)."
                )


def _space_before(item: Item) -> str:
    """What ends the prompt, which a model writes again."""
    return item.question[len(item.question.rstrip()) :]


@lru_cache(maxsize=4096)
def _run_reference(item: Item) -> tuple[ProgramResult, int]:
    program = item.full_program(_space_before(item) + item.answers[0])
    if (outcome := run_tests(program, item.tests, 1)).verdict != "timed out":
        return outcome, SECONDS
    return run_tests(program, item.tests, SLOW_SECONDS), SLOW_SECONDS


def time_limit(item: Item) -> int:
    """In seconds. It is longer where the reference solution itself takes over one."""
    return _run_reference(item)[1]


@lru_cache(maxsize=4096)
def _fault_of(item: Item) -> str | None:
    solution, (verdict, error) = item.answers[0], _run_reference(item)[0]
    if verdict != "passed":
        return (
            f"its reference solution does not pass its tests ({error or verdict}), so no program "
            "could. Programs have the standard library and NumPy, and no files or network."
        )
    # A gap may be in a line that the tests never reach, and any answer to it is then right.
    indent = solution[: len(solution) - len(solution.lstrip())]
    empty = f"{item.program}{_space_before(item)}{indent}pass\n"
    if not item.suffix and run_tests(empty, item.tests).verdict == "passed":
        return "an empty program passes its tests, so they tell nothing."
    if item.suffix and run_tests("", item.tests).verdict == "passed":
        return "its tests pass without any program, so they tell nothing."
    return None
