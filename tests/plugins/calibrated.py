"""A kind of task that ranks choices by pointwise mutual information (arXiv 2104.08315)."""

from typing import Literal

import numpy as np

from mixlab.plugins import Item, ItemRequest, Task, TaskInputs, TaskKind


class Calibrated(TaskKind):
    """Each line of the file is `question|correct choice|wrong choice|...`."""

    kind: Literal["calibrated"] = "calibrated"
    file: str
    neutral: str = "Answer:"
    """A prompt that gives each choice's prior probability."""

    def inputs(self, locate):
        return TaskInputs(files=locate(self.file))

    def load(self, materials):
        with materials.files[0].path.open("rb") as file:
            rows = [line.split("|") for line in file.read().decode().splitlines()]
        items = [
            Item(id=str(n), question=question, answers=choices, credit=np.eye(len(choices))[0])
            for n, (question, *choices) in enumerate(rows)
        ]
        return {"": Task(judge="choice", items=items)}

    def requests(self, task, item, encode):
        return [ItemRequest(item.prompt, item.answers), ItemRequest(self.neutral, item.answers)]

    def score(self, task, item, responses):
        given, prior = (
            np.array([response.answers[n].logprobs.sum() for n in range(len(item.answers))])
            for response in responses
        )
        pmi = given - prior
        own = {"pmi": pmi[0], "accuracy_pmi": pmi.argmax() == 0}
        return super().score(task, item, responses) | own
