"""Writes `pins.json` and `home.tar.xz`. Run it only with the release's code, as README.md says."""

import json
import os
import platform
import re
import shutil
import sys
import tarfile
from contextlib import suppress
from pathlib import Path

import torch
from mixlab.study.direct import perform_plan
from mixlab.study.trained import batch_of
from surface import HERE, as_json, flags, form_fields, make_targets, settings_classes, study_keys

import mixlab
from mixlab.exchange.export import export_model
from tests.examples import recorded, write_study

MODEL = {"layers": 1, "width": 16, "heads": 2, "ffn": 16, "context": 64}
RECALL = {"name": "recall", "task": {"kind": "recall", "pairs": 2, "samples": 4}}
COOLDOWN = {"mixture": {"shares": {"text": 1}, "tokens": 512}, "train": {"lr": 0.001}}
ARMS = [
    {"name": "base"},
    {"name": "gist", "set": {"model.attention": {"kind": "gist", "window": 8}}},
    {"name": "fp32", "set": {"train.precision": "fp32", "train.optimizer": "muon"}},
    {"name": "bf16", "set": {"train.precision": "bf16", "packing": "best_fit"}},
]


class Stop(Exception):
    pass


def make_home(lab):
    """A finished study, an exported model, and a study that was stopped after a checkpoint."""
    os.environ["MIXLAB_HOME"] = str(lab / "home")
    platform.node = lambda: "laptop"
    tokenizer = {"kind": "bpe", "vocab_size": 280}
    study = write_study(
        lab,
        model=MODEL,
        tokenizer=tokenizer,
        evals=["bpb", RECALL],
        phases={"cooldown": COOLDOWN},
        arms=ARMS,
    )
    run = recorded(study).runs[1].id
    model, tokenizer = mixlab.load_model(run)
    export_model(model, tokenizer, lab / "exported")
    found = {
        "results": mixlab.results("small").model_dump(mode="json"),
        "batch": batch_of(run, 3),
        "logits": model.logits(torch.arange(8)[None])[0, -1, :8].tolist(),
    }

    stopped = {"name": "stopped", "model": MODEL, "compute": {"checkpoint_every": 4}}
    stopped = json.loads(study.read_text()) | stopped
    stopped = {key: stopped[key] for key in stopped.keys() - {"arms", "phases", "evals"}}
    (lab / "stopped.json").write_text(json.dumps(stopped | {"seeds": [1]}, sort_keys=True))

    def stop(event):
        if "curve" in event:
            raise Stop

    with suppress(Exception):
        perform_plan(mixlab.plan(lab / "stopped.json"), stop)
    shutil.copytree(lab / "home", lab.parent / "finished")
    os.environ["MIXLAB_HOME"] = str(lab.parent / "finished")
    perform_plan(plan := mixlab.plan(lab / "stopped.json"))
    (trained,) = plan.runs
    scores = {name: plan.artifacts[node.key].scores["bpb"] for name, node in trained.evals.items()}
    resumed = plan.artifacts[trained.train.key].facts["resumed_from"]
    return found | {"stopped": {"scores": scores, "resumed_from": resumed}}


def without_owner(entry):
    if entry.name.endswith((".lock", "-shm")) or "memo" in entry.name or "/locks" in entry.name:
        return None
    return entry.replace(uid=0, gid=0, uname="", gname="", deep=False)


def examples(root):
    """The fenced blocks of the README and the docs."""
    text = "".join(
        page.read_text() for page in [root / "README.md", *sorted(root.glob("docs/*.md"))]
    )
    blocks = re.findall(r"^```(\w*)\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    studies = []
    for block in (block for language, block in blocks if language == "yaml"):
        Path("example.yaml").write_text(block)
        with suppress(mixlab.InputError):  # a fragment
            mixlab.load("example.yaml")
            studies.append(block)
    return {
        "yaml": studies,
        "python": [block for language, block in blocks if language == "python"],
    }


if __name__ == "__main__":
    release, scratch = Path(mixlab.__file__).parents[2], Path(sys.argv[1])
    scratch.mkdir()
    os.chdir(scratch)
    pins = {"home": make_home(scratch / "lab")}
    from mixlab.store.database import database_url, engine

    os.environ["MIXLAB_HOME"] = str(scratch / "lab" / "home")
    engine(database_url()).dispose()
    with tarfile.open(HERE / "home.tar.xz", "w:xz") as archive:
        archive.add(scratch / "lab", ".", filter=without_owner)
    os.environ["MIXLAB_HOME"] = str(scratch / "empty")
    pins |= {
        "studies": study_keys(scratch / "studies"),
        "examples": examples(release),
        "flags": flags(),
        "forms": form_fields(),
        "targets": make_targets(release),
        "settings": {
            cls.__name__: {
                name: as_json(field.get_default(call_default_factory=True))
                for name, field in cls.model_fields.items()
                if not field.is_required()
            }
            for cls in settings_classes()
        },
    }
    (HERE / "pins.json").write_text(json.dumps(pins, indent=1, ensure_ascii=False) + "\n")
