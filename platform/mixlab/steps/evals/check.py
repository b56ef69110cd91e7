"""Checks that a task can be scored as it is asked for, before any model is trained."""

from typing import ClassVar

from mixlab.evals.checks import check_tasks
from mixlab.evals.settings import Scoring
from mixlab.steps.data.tokenizer import load_tokenizer
from mixlab.steps.evals.leaks import leaked_items
from mixlab.steps.evals.task import load_tasks
from mixlab.steps.step import Step, StepContext
from mixlab.storage.artifacts import StepOutput


class CheckTask(Step):
    kind: ClassVar[str] = "task_check"

    scoring: Scoring
    """Only what decides the prompts, with the context that they must fit."""
    skips_long: bool

    def run(self, work: StepContext) -> StepOutput:
        from mixlab.evals.leaks.items import without_items

        leaked = leaked_items(work.inputs["leaks"]) if "leaks" in work.inputs else []
        tasks = without_items(load_tasks(work.inputs["task"]), leaked)
        tokenizer, context = load_tokenizer(work.inputs["tokenizer"]), self.scoring.context or 0
        check_tasks(tasks, tokenizer, self.scoring, context, skips_long=self.skips_long)
        return StepOutput()
