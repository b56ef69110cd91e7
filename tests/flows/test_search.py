"""A search on the real services and on two workers chooses what an undisturbed one does."""

import pytest

import mixlab
from mixlab.errors import NotFoundError
from tests.cli.test_train import on_two_processes
from tests.commands import as_json, kill_all, start, wait_until
from tests.examples import undisturbed, write_study
from tests.views import flow_runs

pytestmark = pytest.mark.long

SEARCH = {
    "sources": {"text": "text.jsonl"},
    "mixture": {"shares": {"text": 1}, "tokens": 4096},
    "tune": {
        "trials": 6,
        "halving": 2,
        "vary": {"train.lr": {"low": 1e-3, "high": 0.1, "log": True}},
    },
}
SCHEDULE = """
from mixlab.plugins import Schedule

class Half(Schedule):
    kind: str = "half"

    def remaining(self, progress):
        return 1 - progress / 2
"""


def trials_of(name):
    try:
        return mixlab.results(name).trial_runs
    except NotFoundError:
        return []


def assert_undisturbed(found, study, home):
    expected = undisturbed(study, home)
    assert (found.status, found.revision) == ("finished", 1)
    assert [run.id for run in (*found.trial_runs, *found.runs)] == [run.id for run in expected.runs]
    assert found.tuning[0].chosen == expected.runs[-1].arm.values


def test_a_search_that_is_killed_in_a_later_round_resumes(tmp_path, services, tracked):
    study = write_study(tmp_path, name="killed search", **SEARCH)
    process = start("run", study, "--json", services=services)
    wait_until(lambda: len(trials_of("killed search")) > 4, process)
    kill_all(process)
    stopped = mixlab.results("killed search")
    assert (stopped.status, stopped.tuning[0].chosen) == ("failed", None)

    assert as_json("run", study, services=services)["id"] == stopped.id
    assert_undisturbed(found := mixlab.results("killed search"), study, tmp_path / "other")
    assert flow_runs(services, "killed search")[-1]["state_name"] == "Completed"
    shown = tracked("killed search", "run")
    assert shown.keys() == {run.name for run in (*found.trial_runs, *found.runs)}
    assert {run.info.status for run in shown.values()} == {"FINISHED"}


def test_a_search_on_two_workers_of_ray(tmp_path, services):
    """The driver plans the later rounds, so it needs the study's plug-in too."""
    (tmp_path / "half.py").write_text(SCHEDULE)
    own = {"plugins": ["half.py"], "train": {"batch": 4, "schedule": "half"}}
    own["tune"] = {"trials": 5, "vary": SEARCH["tune"]["vary"]}  # Each training takes seconds.
    study = write_study(tmp_path, name="search on two", compute={"workers": 2}, **SEARCH | own)
    as_json("run", study, services=services)
    assert len(flow_runs(services, "search on two")) == 1
    assert_undisturbed(mixlab.results("search on two"), study, tmp_path / "other")


def test_a_search_under_torchrun(tmp_path):
    on_two_processes(study := write_study(tmp_path, **SEARCH))
    assert_undisturbed(mixlab.results("small"), study, tmp_path / "other")
