import json
import sqlite3
from contextlib import closing
from itertools import count
from pathlib import Path

import pytest

import mixlab
from mixlab.lineage import copy_store, queue, transfer
from mixlab.storage import artifact_storage
from mixlab.storage.folder import FolderStorage
from tests.commands import as_json, command
from tests.examples import do_steps, scores_of, write_study
from tests.replay import machine, models, train


def contents(home):
    files = [home / "lineage.db", *(home / "artifacts").rglob("*")]
    return {path: path.read_bytes() for path in files if path.is_file()}


def seen(name):
    """All that a user can ask about a study, without the places that it names."""
    found = as_json("results", name)
    found["report"] = found["report"] and Path(found["report"]).read_text()
    traced = as_json("lineage", found["runs"][0]["id"])
    for step in traced["steps"]:
        del step["artifact"]["folder"]
        for attempt in step["attempts"]:
            for time in ("started_at", "ended_at"):
                attempt[time] = attempt[time].removesuffix("+00:00")
    return found, traced, as_json("batch", found["runs"][0]["id"], 3)


def test_the_first_releases_home_moves_to_a_team_and_back(lab, pins, new_team, tmp_path):
    FolderStorage(lab / "home" / "artifacts").write("reports/small-1.html", "<html>é</html>")
    with closing(sqlite3.connect(lab / "home" / "lineage.db")) as database, database:
        database.execute("UPDATE studies SET report = 'reports/small-1.html'")
    team, before = new_team(), contents(lab / "home")
    with machine(lab / "home", **team):
        assert as_json("transfer")["files"] > 0
        assert as_json("transfer")["files"] == 0
    assert contents(lab / "home") == before
    original = seen("small")
    assert "<html" in original[0]["report"]
    with machine(tmp_path / "mate", **team):
        assert seen("small") == original
        assert as_json("gc", "--delete")["garbage"] == []
        as_json("transfer", "--to", tmp_path / "back")
    with machine(tmp_path / "back"):
        assert seen("small") == original
        assert {n.step.kind for n in mixlab.plan(lab / "study.json").pending} <= {
            "text_leaks",
            "bpb",
        }
        do_steps(plan := mixlab.plan(lab / "stopped.json"))
        stopped = pins["home"]["stopped"]
        assert plan.latest_training(plan.runs[0]).facts["resumed_from"] == stopped["resumed_from"]
        assert scores_of(plan) == [pytest.approx(stopped["scores"], abs=1e-5)]


@pytest.fixture
def elsewhere(tmp_path):
    """The settings of a second installation, whose home is this folder."""
    folder = tmp_path / "second"
    return {
        "MIXLAB_DATABASE_URL": f"sqlite:///{folder}/lineage.db",
        "MIXLAB_ARTIFACTS": folder / "artifacts",
    }


@pytest.mark.parametrize(("module", "name"), [(copy_store, "_copy_file"), (transfer, "_copy_runs")])
def test_a_stopped_transfer_goes_on(tmp_path, home, replay, elsewhere, monkeypatch, module, name):
    made = [train(tmp_path, seeds=[seed]) for seed in (0, 1)]
    work, calls, numbers = getattr(module, name), [], count(1)

    def stop(*given):
        calls.append(given)
        if next(numbers) == (12 if module is copy_store else 2):
            raise OSError("It stopped.")
        return work(*given)

    monkeypatch.setattr(module, name, stop)
    with machine(home, **elsewhere):
        command("transfer", status=1)
        assert as_json("gc", "--delete")["garbage"] == []
        files = as_json("transfer")["files"]
        for study in made:
            assert (
                as_json("results", study["id"])["runs"][0]["metrics"] == study["runs"][0]["metrics"]
            )
        assert mixlab.plan(tmp_path / "study.json").pending == []
    if module is copy_store:
        assert len(calls) == len({call[2:] for call in calls}) + 1
    else:
        assert files == 0


def test_damage_is_found_on_both_sides(tmp_path, home, replay, elsewhere, monkeypatch):
    train(tmp_path, seeds=2)
    broken = next((home / "artifacts" / "train").rglob("curve.parquet"))
    broken.write_bytes(broken.read_bytes()[::-1])
    keep = FolderStorage.persist

    def garble(self, folder, files):
        (self.root / folder / files[0]).write_text("?")
        return keep(self, folder, files)

    with machine(home, **elsewhere):
        with monkeypatch.context() as patch:
            patch.setattr(FolderStorage, "persist", garble)
            assert "reads back differently" in command("transfer", status=1)[1]
        assert as_json("transfer", status=1)["damaged"] == [str(broken.parent)]
        pending = mixlab.plan(tmp_path / "study.json").pending
        assert sorted(node.step.kind for node in pending) == ["bpb", "bpb", "train"]


def test_it_joins_what_is_there_and_mixes_no_studies(tmp_path, home, replay, elsewhere):
    with machine(tmp_path / "second"):
        theirs = train(tmp_path / "theirs", seeds=[0])
    ours = train(tmp_path / "ours", seeds=[0, 1])
    waiting = queue.submit(mixlab.plan(write_study(tmp_path / "ours", name="next", seeds=[3])))
    with machine(home, **elsewhere):
        names = {study["id"]: study["name"] for study in as_json("transfer")["studies"]}
        assert names == {ours["id"]: "small (ours)", waiting: "next"}
        assert (mixlab.results(waiting).status, queue.jobs()) == ("cancelled", [])
        edited = train(tmp_path / "ours", seeds=[1, 2])
        assert (edited["name"], edited["revision"]) == ("small (ours)", 2)
        as_json("gc", "--delete")
        for study in (theirs, ours):
            assert as_json("batch", study["runs"][0]["id"], 0)["sequences"]
        as_json("transfer", "--to", home)
    assert (mixlab.results(edited["id"]).name, mixlab.results(edited["id"]).revision) == (
        "small",
        2,
    )
    assert mixlab.results(theirs["id"]).name == "small (theirs)"
    assert mixlab.results(waiting).status == "queued"


def test_only_the_files_move_when_only_the_store_changes(tmp_path, home, replay):
    train(tmp_path)
    assert "both the source and the target" in command("transfer", status=2)[1]
    assert "does not exist" in command("transfer", "--from", tmp_path / "none", status=2)[1]
    with machine(home, MIXLAB_ARTIFACTS=tmp_path / "new"):
        command("transfer")
        replay.made.clear()
        train(tmp_path, seeds=2)
        assert (replay.made.count("train"), len(models(artifact_storage()))) == (1, 2)
    assert str(tmp_path / "new") in json.dumps(train(tmp_path, status=2))
