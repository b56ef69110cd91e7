import shutil

import pytest

import mixlab
from mixlab import MixlabError
from mixlab.storage.artifacts import ArtifactHandle, ArtifactStore, StepOutput
from mixlab.storage.storage import DamagedError
from tests.examples import do_steps, scores_of, write_study

MANIFEST = "kind/key/manifest.json"


@pytest.fixture
def store(backend):
    return ArtifactStore()


def commit(store, attempt, text):
    with store.storage.staging_folder(f"kind/key/{attempt}") as folder:
        (folder / "out.txt").write_text(text)
        store.commit(
            f"kind/key/{attempt}", folder, StepOutput(scores={"bpb": 1.25}), {"in": "d"}, {}
        )


def test_the_first_manifest_wins_also_against_its_own_repeat(store):
    for attempt in "aba":
        commit(store, attempt, attempt)
    with ArtifactHandle(store, store.find("kind", "key")).open_file() as path:
        assert path.read_text() == "a"
    assert sorted(store.storage.list_files("kind/key")) == ["a/out.txt", "manifest.json"]


def edit_manifest(storage, old, new):
    storage.write(MANIFEST, storage.read(MANIFEST).replace(old, new))


@pytest.mark.parametrize(
    "damage",
    [
        lambda storage: storage.write("kind/key/a/out.txt", "firsT"),
        lambda storage: storage.remove("kind/key/a/out.txt"),
        lambda storage: edit_manifest(storage, "1.25", "1.26"),
        lambda storage: edit_manifest(storage, "}", ""),
    ],
)
def test_a_damaged_output_is_not_cached(store, damage):
    commit(store, "a", "first")
    damage(store.storage)
    assert store.find("kind", "key") is None


def test_an_output_that_proves_damaged_when_opened_is_withdrawn(store, home):
    commit(store, "a", "first")
    found = store.find("kind", "key")
    store.storage.write("kind/key/a/out.txt", "firsT")
    shutil.rmtree(home / "cache", ignore_errors=True)
    with (
        pytest.raises(DamagedError, match="makes it again"),
        ArtifactHandle(store, found).open_folder(),
    ):
        pass
    assert store.storage.read(MANIFEST) is None


def test_a_newer_format_is_refused_rather_than_replaced(store):
    commit(store, "a", "first")
    edit_manifest(store.storage, '"format": 1', '"format": 99')
    with pytest.raises(MixlabError, match="newer mixlab"):
        store.find("kind", "key")


def test_what_is_damaged_or_deleted_is_rebuilt_with_all_that_was_made_from_it(store, tmp_path):
    do_steps(plan := mixlab.plan(study := write_study(tmp_path)))
    before, trained = scores_of(plan), plan.artifacts[plan.runs[0].train.key]
    tokens = plan.artifacts[plan.runs[0].train.inputs["tokens/0"].key]
    store.storage.remove_folder(tokens.location)
    assert [label.split()[0] for label in do_steps(study)] == ["tokenize"]  # to the same bytes
    store.storage.write(f"{trained.location}/checkpoints/step-000016/model.safetensors", "rot")
    assert [label.split()[0] for label in do_steps(study)] == ["train", "score", "score"]
    assert scores_of(mixlab.plan(study)) == before
