"""Describes what the installed mixlab offers. It runs under the release and under today's code."""

import json
import os
import re
import shutil
from pathlib import Path

import typer

import mixlab
from mixlab.cli.main import app
from mixlab.flows.forms import FORMS
from mixlab.settings import Settings

HERE = Path(__file__).parent
# The names under which renamed settings classes were pinned. No key holds a class's name.
PINNED_NAMES = {
    "CorpusTask": "FromText",
    "GeneratedTask": "Generated",
    "InferenceStep": "ScoreInPrecision",
    "InfluenceSettings": "Tracing",
    "ModelStep": "ScoreModel",
    "ParentProgress": "Before",
    "PoolPacker": "Arranger",
    "QuestionFormat": "Asking",
    "ReadDocuments": "Documents",
    "SuggestionGoal": "Goal",
    "TraceInfluence": "Trace",
    "TrainSettings": "Recipe",
    "TrainingDataStep": "OnTraining",
}


def pinned_name(cls):
    return PINNED_NAMES.get(cls.__name__, cls.__name__)


def flags():
    commands = typer.main.get_command(app).commands.items()
    return {
        name: sorted(flag for each in command.params for flag in each.opts if flag.startswith("-"))
        for name, command in commands
    }


def form_fields():
    return {name: list(form.__annotations__)[:-1] for name, form in FORMS.items()}


def make_targets(root):
    return re.findall(r"^([a-z-]+):", (root / "Makefile").read_text(), re.MULTILINE)


def settings_classes(base=Settings):
    for cls in base.__subclasses__():
        if cls.__module__.startswith("mixlab."):
            yield cls
        yield from settings_classes(cls)


def as_json(value):
    def plain(each):
        return {"settings": pinned_name(type(each))} if isinstance(each, Settings) else repr(each)

    return json.loads(json.dumps(value, default=plain))


def study_keys(folder):
    """The keys of all steps of each study in `studies/`.

    These are the release's shipped studies, with a fixed file in place of the standard library,
    which differs between Pythons.
    """
    shutil.copytree(HERE / "studies", folder, dirs_exist_ok=True)
    lines = (json.dumps({"text": f"x = f({n})\n" * 2000}) + os.linesep for n in range(400))
    (folder / "code.jsonl").write_text("".join(lines))
    plans = {file.stem: mixlab.plan(file) for file in sorted(folder.glob("*.yaml"))}
    return {
        name: {
            "runs": [run.id for run in plan.runs],
            "steps": sum(not node.step.kind.endswith(("_leaks", "_check")) for node in plan.nodes),
        }
        for name, plan in plans.items()
    }
