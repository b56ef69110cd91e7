import pytest

import mixlab
from mixlab import InputError
from mixlab.lineage import queue
from mixlab.lineage.attempts import begin_attempt, fail_attempt
from mixlab.lineage.db.locks import lock, study_lock
from mixlab.lineage.gc import collect_garbage
from mixlab.lineage.recorder import StudyRecorder
from mixlab.storage import artifact_storage
from tests.commands import as_json
from tests.examples import do_steps, recorded, write_study


def kinds(found):
    return sorted(item.folder.partition("/")[0] for item in found.garbage)


def test_it_lists_first_and_removes_only_what_no_kept_study_needs(tmp_path, backend):
    storage = artifact_storage()
    recorded(write_study(tmp_path, name="a", seeds=[0, 1]))
    kept = recorded(write_study(tmp_path, name="b", seeds=[1]))
    do_steps(unknown := mixlab.plan(write_study(tmp_path, seeds=[7])))
    before = storage.list_files("")
    assert collect_garbage([], old_revisions=True, delete=True).garbage == []

    listed = as_json("gc", "--drop", "a")
    assert [item["name"].split()[-1] for item in listed["garbage"]] == ["seed=0"] * 3
    assert (listed["deleted"], storage.list_files("")) == (False, before)
    collect_garbage(["a"], old_revisions=False, delete=True)
    claim, *gone = sorted(
        before.keys() - storage.list_files("").keys(), key=lambda n: "claims/" not in n
    )
    assert claim.endswith(f"/{listed['dropped'][0]['id']}.json")
    freed = sum(before[name].size for name in gone)
    assert freed == listed["bytes"] > 0
    assert mixlab.plan(kept.study).pending == mixlab.plan(unknown.study).pending == []
    assert all(run.metrics for run in mixlab.results("a").runs)

    again = recorded(write_study(tmp_path, name="a", seeds=[0, 1]))
    assert collect_garbage([], old_revisions=True, delete=True).garbage == again.pending == []


def test_old_revisions_go_only_when_asked_and_never_another_scales(tmp_path):
    scales = {"paper": {"seeds": [5]}}
    recorded(mixlab.load(write_study(tmp_path, scales=scales), scale="paper"))
    for seed in (0, 1):
        recorded(write_study(tmp_path, scales=scales, seeds=[seed]))
    assert collect_garbage([], old_revisions=False, delete=False).garbage == []
    found = collect_garbage([], old_revisions=True, delete=False)
    assert ([study.revision for study in found.dropped], kinds(found)) == (
        [2],
        ["bpb", "bpb", "train"],
    )


def test_leftovers_go_but_not_while_a_study_runs_or_waits(tmp_path, backend):
    storage, plan = artifact_storage(), recorded(write_study(tmp_path))
    unfinished = StudyRecorder(mixlab.plan(write_study(tmp_path, name="unfinished", seeds=[1])))
    unfinished.close("cancelled", None)
    key = plan.runs[0].train.key
    begin_attempt("dead", key, unfinished.id)
    fail_attempt("dead", "killed")
    storage.write(f"train/{key}/dead/half", "x")
    for run in (plan.runs[0], unfinished.plan.runs[0]):
        storage.write(f"checkpoints/{run.train.key}/inputs/step-000001-a/file", "x")

    with lock(study_lock("small")):
        record = StudyRecorder(plan)
        assert collect_garbage([], old_revisions=True, delete=True).garbage == []
        with pytest.raises(InputError, match="running or queued"):
            collect_garbage(["small"], old_revisions=False, delete=True)
        record.close("finished", None)
    waiting = queue.submit(plan)
    assert collect_garbage([], old_revisions=True, delete=True).garbage == []
    queue.cancel(waiting)

    assert kinds(collect_garbage([], old_revisions=False, delete=True)) == ["checkpoints", "train"]
    assert len(storage.list_files("checkpoints")) == 1
    assert mixlab.plan(plan.study).pending == []
