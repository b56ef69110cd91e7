"""A corpus in S3 gives the batches that it gives in a folder, and what that costs."""

import hashlib
import json
import shutil
from contextlib import ExitStack
from itertools import pairwise

import numpy as np
import pytest

import mixlab
from mixlab.data.packers.repository import Repository
from mixlab.data.rows import fill_rows
from mixlab.storage.artifacts import ArtifactStore
from mixlab.storage.storage import DamagedError
from tests.examples import do_steps, stored
from tests.rehearsal.corpus import as_released, study_of, study_of_shards, with_data
from tests.rehearsal.counting_s3 import counting_s3

# What the first release gave for `study_of(folder, packing)`, with pools of 50,000 tokens.
RELEASED = {
    "concatenate": "ce2a4348393d61d3",
    "best_fit": "c3521a70a27ed779",
    "repository": "8195920bbeb94c16",
}


def open_batches(plan, stack, **how):
    node = plan.runs[0].train
    inputs = {role: stored(plan, source) for role, source in node.inputs.items()}
    return node.step.batches(inputs, stack, **how)


def digest_of(batches, context=256, ranks=1):
    digest = hashlib.sha256()
    for step in range(batches.steps):
        edges = (batches.size(step) * rank // ranks for rank in range(ranks + 1))
        rows = [row.segments for own in pairwise(edges) for row in batches.at(step, slice(*own))]
        digest.update(np.stack(fill_rows(rows, context, batches.eos)).astype("<i8").tobytes())
        digest.update(json.dumps([[int(each.document) for each in row] for row in rows]).encode())
    return digest.hexdigest()[:16]


def read_all(plan, **how):
    with ExitStack() as stack:
        return digest_of(open_batches(plan, stack, **how))


@pytest.fixture(autouse=True)
def small_pools(monkeypatch):
    monkeypatch.setattr(Repository, "pool_size", 50_000)


@pytest.fixture
def s3():
    with counting_s3() as server:
        yield server


def on_a_new_node(s3, home):
    shutil.rmtree(home / "cache")
    s3.requests.clear()


@pytest.mark.parametrize("packing", RELEASED)
def test_batches_from_a_folder_are_the_first_releases(tmp_path, packing):
    assert read_all(with_data(study_of(tmp_path, packing))) == RELEASED[packing]


@pytest.mark.parametrize("packing", ["concatenate", "repository"])
def test_so_are_batches_from_s3_however_they_were_stored(s3, tmp_path, home, packing):
    plan = with_data(study := study_of(tmp_path, packing))
    on_a_new_node(s3, home)
    assert read_all(plan, node_share=0.25) == RELEASED[packing]
    assert not any(home.glob("cache/artifacts/*/tokens-*"))

    as_released(s3)
    on_a_new_node(s3, home)
    plan = mixlab.plan(study)
    assert all(node.key in plan.artifacts for node in plan.only_data().nodes)
    assert read_all(plan, node_share=0.25) == RELEASED[packing]


def test_a_corpus_larger_than_the_cache_is_prepared_and_trains(s3, tmp_path, home, monkeypatch):
    monkeypatch.setenv("MIXLAB_CACHE_GB", f"{(limit := 150_000) / 10**9:.9f}")
    plan = with_data(study := study_of(tmp_path, "concatenate", context=2048, rows=96))
    assert sum(len(data) for key, data in s3.objects.items() if "/tokens-" in key) > 2.5 * limit
    on_a_new_node(s3, home)
    with ExitStack() as stack:
        found = digest_of(open_batches(plan, stack, node_share=1), 2048, ranks=8)
        files = [path.stat() for path in home.glob("cache/artifacts/**/*") if path.is_file()]
    assert limit / 2 < sum(min(file.st_size, file.st_blocks * 512) for file in files) <= limit
    assert s3.fetched() < 1.2 * 96 * 2048 * 2
    assert do_steps(study_of(tmp_path, "concatenate", rows=8))[-2].startswith("train")

    monkeypatch.delenv("MIXLAB_ARTIFACTS")
    with ExitStack() as stack:
        study = study_of(tmp_path, "concatenate", context=2048, rows=96)
        assert digest_of(open_batches(with_data(study), stack), 2048) == found


def test_a_damaged_token_is_not_trained_on_and_its_shard_is_made_again(s3, tmp_path, home):
    plan = with_data(study := study_of(tmp_path, "concatenate"))
    on_a_new_node(s3, home)
    read_all(plan)
    longest = max(s3.gets("/tokens-"), key=lambda request: request.sent)
    s3.flip(longest.key, longest.start + longest.sent // 2)
    on_a_new_node(s3, home)
    with pytest.raises(DamagedError, match="makes it again"):
        do_steps(study)
    assert ArtifactStore().read_manifest("train", plan.runs[0].train.key) is None
    assert [label.split()[0] for label in do_steps(study)] == ["tokenize", "train", "score"]


@pytest.mark.parametrize("shards", [2, pytest.param(20, marks=pytest.mark.long)])
def test_ten_times_the_shards_cost_at_most_twelve_times_the_requests(
    s3, tmp_path, home, monkeypatch, shards
):
    monkeypatch.setattr(Repository, "pool_size", 2000)

    def cost(shards):
        """From reading the source to reading its batches: the requests, and the keys listed."""
        s3.requests.clear()
        plan = with_data(study_of_shards(tmp_path / str(shards), shards))
        shutil.rmtree(home / "cache")
        read_all(plan)
        files = stored(plan, plan.runs[0].train.inputs["tokens/0"]).files
        assert sum(name.startswith("tokens-") for name in files) == shards
        listed = sum(each.sent for each in s3.requests if each.method == "LIST")
        return np.array([len(s3.requests), listed])

    few, many = cost(shards), cost(10 * shards)
    assert max(many / few) <= 12
