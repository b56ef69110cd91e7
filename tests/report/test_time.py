"""A run's seconds: what they count, whose they are, and which runs share a panel."""

import itertools
from pathlib import Path
from types import SimpleNamespace

import pytest
from sqlalchemy import select

import mixlab
from mixlab.lineage.db.database import transaction
from mixlab.lineage.db.tables import RunRow
from mixlab.lineage.overview.run_time import describe_hardware
from mixlab.steps.models import train
from mixlab.train import step_metrics
from tests.examples import recorded, train_small, write_study


@pytest.fixture
def clock(monkeypatch):
    """A clock that the test moves, which the loop's meter reads. Each step takes `pace`."""
    clock, flush = SimpleNamespace(now=0.0, pace=1.0), step_metrics.MetricsBuffer.flush

    def after_the_steps(self):
        clock.now += clock.pace * len(self.pending)
        return flush(self)

    monkeypatch.setattr(step_metrics, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr(step_metrics.MetricsBuffer, "flush", after_the_steps)
    return clock


def mixture(steps):
    return {"shares": {"text": 1}, "tokens": 256 * steps}


def test_a_steps_time_has_no_warm_up_and_no_pause(tmp_path, clock):
    def score(run):
        clock.now, clock.pace = clock.now + 100, 2

    clock.pace = 50
    assert train_small(tmp_path, on_step=score, checkpoint_every=3).step_seconds == 2


def test_a_resumed_run_has_all_its_steps_and_a_cached_one_keeps_its_time(tmp_path, clock):
    changes = {"mixture": mixture(8), "evals": [{"max_bytes": 200}]}
    study = write_study(tmp_path, **changes, compute={"checkpoint_every": 2})
    steps = itertools.count()

    def stop_midway(self, run):
        if next(steps) == 6:
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(train._Progress, "__call__", stop_midway)
        with pytest.raises(KeyboardInterrupt):
            recorded(study)
    assert mixlab.results("small").runs[0].seconds is None
    clock.pace = 2
    recorded(study)
    clock.pace = 7
    recorded(write_study(tmp_path, **changes, name="other"))
    for name in ("small", "other"):
        (run,) = mixlab.results(name).runs
        assert (run.resumed_from in (4, 6), run.seconds, run.tokens_per_second) == (True, 16, 128)
        assert run.hardware.endswith(", 1 thread")


def test_a_trunk_counts_for_every_run_and_a_branch_only_for_its_own_scores(tmp_path, clock):
    phases = {"a": {"mixture": mixture(2)}, "b": {"mixture": mixture(4)}}
    vary, evals = {"phases.a.mixture.tokens": [512, 768]}, [{"max_bytes": 200, "every": 4}]
    sources = {"text": "text.jsonl"}
    recorded(
        write_study(
            tmp_path, sources=sources, mixture=mixture(3), phases=phases, vary=vary, evals=evals
        )
    )
    found = mixlab.results("small")
    assert found.to_frame()[["seconds", "tokens_per_second"]].to_numpy().tolist() == [
        [9, 256],
        [10, 256],
    ]
    for branch, seconds in {"a": [[4, 5], [4, 6]], "b": [[4, 7], [4, 7]]}.items():
        lines = found.figures()[f"time-{branch}-bpb-text"].axes[0].lines
        assert [list(line.get_xdata()) for line in lines[::2]] == seconds
        assert lines[1].get_ydata()[0] == found.runs[0].metrics[f"{branch}/bpb/text"]

    with transaction() as session:
        last = session.scalar(select(RunRow).filter_by(position=1))
        key = last.phases["a"]["key"]
        made = next(step.artifact for step in last.steps if step.step_key == key)
        origin = made.attempt.origin
        made.attempt.origin = origin | {"hardware": origin["hardware"] | {"workers": 2}}
        made.facts = {name: value for name, value in made.facts.items() if name != "seconds"}
    found = mixlab.results("small")
    assert (found.runs[1].seconds, found.runs[1].hardware) == (10, None)
    assert not any(name.startswith("time") for name in found.figures())


def test_the_report_plots_the_runs_that_did_not_diverge(paper):
    assert all(run.seconds > 0 for run in paper.runs)
    dots = paper.figures("bpb/text")["time-bpb-text"].axes[0].lines[1::2]
    assert [dot.get_xdata()[0] for dot in dots] == [run.seconds for run in paper.runs[:9]]
    assert f"<h3>{paper.runs[0].hardware}</h3>" in Path(paper.report).read_text()


@pytest.mark.parametrize(
    ("own", "name"),
    [
        ({"device": "cpu", "workers": 2}, "Xeon, 2 workers of 4 threads"),
        ({"gpu_share": 1}, "H100 (Xeon)"),
        ({"gpu_share": 0.333}, "H100 (Xeon), shared by up to 3 runs"),
        ({}, "H100 (Xeon), perhaps shared"),
        ({"workers": 8}, "8 x H100 (Xeon)"),
    ],
)
def test_hardware_names_all_that_sets_the_speed(own, name):
    hardware = {"host": "a", "processor": "Xeon", "device": "H100", "workers": 1, "threads": 4}
    assert describe_hardware(hardware | own) == name
