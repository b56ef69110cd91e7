"""Unrelated studies of one name stay apart, and one study is edited from anywhere."""

import json
import shutil
from pathlib import Path

import pytest
from sqlalchemy import delete, update

import mixlab
from mixlab.lineage import queue
from mixlab.lineage.db.database import transaction
from mixlab.lineage.db.tables import PlaceRow, StudyRow
from mixlab.lineage.study_names import with_recorded_name
from mixlab.storage import artifact_storage
from mixlab.study.loading import load_submitted
from tests.commands import as_json, command
from tests.examples import recorded, write_study
from tests.replay import machine, models, train


def named(found):
    return found["name"], found["revision"]


@pytest.mark.parametrize("name", ["study", "pilot"])
def test_two_folders_are_two_studies(tmp_path, replay, name):
    a, b = tmp_path / "a", tmp_path / "b"
    first, second = train(a, name=name, seeds=[0]), train(b, name=name, seeds=[1])
    assert (named(first), named(second)) == ((name, 1), (f"{name} (b)", 1))
    for folder, own in ((a, first), (b, second)):
        assert as_json("results", name, cwd=folder)["id"] == own["id"]
        assert as_json("results", folder / "study.json")["id"] == own["id"]
    assert second["id"] in command("results", name, status=2)[1]
    assert first["id"] in command("gc", "--drop", name, status=2)[1]
    assert as_json("gc", "--old-revisions", "--delete", cwd=a)["dropped"] == []
    assert named(train(b, name=name, seeds=[1, 2])) == (f"{name} (b)", 2)
    dropped = as_json("gc", "--drop", name, cwd=a)["dropped"]
    assert [study["id"] for study in dropped] == [first["id"]]


def test_the_same_starter_file_twice_is_two_studies_and_a_moved_one_is_one(tmp_path, replay):
    train(tmp_path / "a", name="study")
    (tmp_path / "b").mkdir()
    assert (
        "has not been run"
        in command("results", write_study(tmp_path / "b", name="study"), status=2)[1]
    )
    assert named(train(tmp_path / "b", name="study")) == ("study (b)", 1)
    shutil.move(tmp_path / "a", tmp_path / "moved")
    assert named(train(tmp_path / "moved", name="study")) == ("study", 1)
    assert named(train(tmp_path / "moved", name="study", seeds=2)) == ("study", 2)


def test_copies_and_mappings_that_nobody_named_stay_apart(tmp_path, replay, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(write_study(tmp_path, name="study", seeds=[1]), "big.json")
    first = train(tmp_path, name="study")
    assert "has not been run" in command("results", "big.json", status=2)[1]
    assert named(as_json("train", "big.json")) == named(as_json("results", "big.json"))
    assert as_json("results", "big.json")["name"] == "study (big)"
    assert as_json("results", "study.json")["id"] == first["id"]
    mapping = json.loads(Path("big.json").read_text())
    del mapping["name"]
    plans = (mixlab.plan(mapping | {"seeds": [seed]}) for seed in (2, 3, 2))
    one, other, again = (with_recorded_name(plan).study.name for plan in plans)
    assert one == again
    assert len({one, other, "study", "study (big)"}) == 4


def test_a_team_edits_a_named_study_from_several_machines(tmp_path, replay, monkeypatch):
    shared = {"MIXLAB_DATABASE_URL": f"sqlite:///{tmp_path}/db", "MIXLAB_ARTIFACTS": tmp_path / "s"}
    found = []
    for seed, who in enumerate(["ann", "bob", "ann"]):
        with machine(tmp_path / f"home-{who}", **shared):
            for name in ("small", "study"):
                found.append(named(train(tmp_path / who, name=name, seeds=[seed])))
    assert found[::2] == [("small", 1), ("small", 2), ("small", 3)]
    assert found[1::2] == [("study", 1), ("study (bob)", 1), ("study", 2)]

    def submit(folder, **changes):
        folder.mkdir()
        study = load_submitted(write_study(folder, **changes).read_text(), folder=str(folder))
        return mixlab.results(queue.submit(mixlab.plan(study))).name

    with machine(tmp_path / "server", MIXLAB_DATA_ROOTS=tmp_path, **shared):
        assert submit(tmp_path / "cat") == "small"
        others = {"sources": {"text": "builtin:prose", "code": "builtin:python"}}
        assert submit(tmp_path / "dan", **others) == "small (dan)"
        assert submit(tmp_path / "eve", name="study") == "study (eve)"


def test_folders_that_the_first_format_took_for_one_study_lose_nothing(tmp_path, replay):
    for seed, folder in enumerate("ab"):
        (tmp_path / folder).mkdir()
        recorded(write_study(tmp_path / folder, name="study", seeds=[seed]))
    with transaction() as session:
        session.execute(update(StudyRow).values(identified=False))
        session.execute(delete(PlaceRow))
    assert as_json("results", "study", cwd=tmp_path / "a")["revision"] == 1
    assert named(train(tmp_path / "b", name="study", seeds=[2])) == ("study", 3)
    assert [s["revision"] for s in as_json("gc", "--old-revisions", "--delete")["dropped"]] == [2]
    as_json("gc", "--drop", "study", "--delete", cwd=tmp_path / "b")
    assert len(models(artifact_storage())) == 1
    assert mixlab.plan(tmp_path / "a" / "study.json").pending == []
