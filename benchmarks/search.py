"""How near a search over the rate and the weight decay comes to the best of a 48-point grid.

The grid and each search choose on the tuning seed and the validation text. Their winners are then
trained on the same three other seeds and scored on the other text. Each case trains 126 runs.
Set MIXLAB_HOME to keep the runs, and otherwise they go to a temporary folder.
"""

import os
import tempfile
from collections.abc import Iterator
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple

from harness import Row, main, say

import mixlab
from mixlab.local.in_process import run_standalone

STUDY = {
    "sources": {"text": "builtin:prose"},
    "tokenizer": {"kind": "bpe", "vocab_size": 1024, "sample_bytes": "1M"},
    "mixture": {"shares": {"text": 1}, "tokens": "100k"},
    "model": {"size": "tiny", "context": 256},
    "evals": [{"task": "bpb", "max_bytes": "64k"}],
    "seeds": 3,
}
GRID = {
    "train.lr": [0.001, 0.00193, 0.00373, 0.0072, 0.0139, 0.0268, 0.0518, 0.1],
    "train.weight_decay": [0.001, 0.00398, 0.0158, 0.0631, 0.251, 1.0],
}
RANGES = {path: {"low": each[0], "high": each[-1], "log": True} for path, each in GRID.items()}
SAMPLER_SEEDS, NEEDED, MARGIN, SHARE = range(5), 4, 0.02, 0.25
TRIALS = 12
CASES: dict[str, dict[str, Any]] = {
    "search-adamw": {"train": {"batch": 4, "optimizer": "adamw"}},
    "search-muon": {"train": {"batch": 4, "optimizer": "muon"}},
    "search-adamw-recipe": {"recipe": "muon", "train": {"batch": 4, "optimizer": "adamw"}},
}


class Outcome(NamedTuple):
    score: float
    """The winner's mean bits per byte."""
    tokens: int
    """The tokens of all the trials, at every length."""


def tune(case: str, name: str, section: dict[str, Any]) -> Outcome:
    plan = mixlab.plan(STUDY | CASES[case] | {"name": f"{case} {name}", "tune": section})
    if (results := run_standalone(plan, report=False)).status != "finished":
        raise SystemExit(f"{results.name} is {results.status}.")
    (tuning,) = results.tuning
    score = fmean(run.metrics["bpb/text"] for run in results.runs)
    tokens = sum(trial.tokens for trial in tuning.trials)
    say(f"  {results.name}: {score:.4f} at {tuning.chosen}, after {tokens:,} tokens")
    return Outcome(score, tokens)


def compare(case: str) -> Iterator[Row]:
    best, search = tune(case, "grid", GRID), {"trials": TRIALS, "vary": RANGES}
    found = [tune(case, f"seed {seed}", search | {"seed": seed}) for seed in SAMPLER_SEEDS]
    met = sum(s.score <= best.score + MARGIN and s.tokens <= SHARE * best.tokens for s in found)
    gaps = ", ".join(f"{each.score - best.score:+.3f}" for each in found)
    share = max(each.tokens for each in found) / best.tokens
    detail = f"{gaps} bits per byte from its {best.score:.3f}, for {share:.0%} of its tokens"
    yield Row(case, "48-point grid", met / NEEDED, 1, detail)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ.setdefault("MIXLAB_HOME", folder)
        main({(case,): partial(compare, case) for case in CASES})
