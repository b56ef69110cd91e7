"""Four real ranks over gloo read from an S3 that counts. A node is the ranks that share a home.

They start once, and do every case in turn.
"""

import json
import os
import pickle
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import torch
from torch import distributed, multiprocessing

from mixlab.cluster.resources import Resources
from mixlab.steps.attempt import Attempt
from mixlab.storage.artifacts import ArtifactHandle, ArtifactStore
from mixlab.storage.bucket import S3Storage
from mixlab.train.compute import Compute
from tests.examples import architecture, counting_batches, train_small
from tests.rehearsal.corpus import as_released, study_of, with_data
from tests.rehearsal.counting_s3 import BUCKET, counting_s3, name_the_node
from tests.train.test_loop import Stop, untimed

CONTEXT = 1024
# The rows that are read, of the corpus's 105, and the number of nodes.
READS = {"some": (16, 1), "split": (32, 2), "nearly-all": (96, 1)}
RUN = {"model": architecture(vocab_size=4096, layers=1), "steps": 4}
# The sharding and the number of nodes.
RESUMES = {
    "fsdp": ("fsdp", 1),
    "ddp": ("ddp", 1),
    "halves": ("fsdp", 2),
    "damaged": ("fsdp", 1),
    "released": ("fsdp", 1),
}


def join_node(folder, case, nodes):
    node = f"{case}-{distributed.get_rank() * nodes // 4}"
    os.environ["MIXLAB_HOME"] = str(folder / node)
    distributed.barrier()


def train_in_s3(folder, name, sharding, **settings):
    """Stops after the third step, which is too early for any checkpoint but the first two."""

    def stop(run):
        if len(run.curve) == 3:
            raise Stop(run)

    storage = S3Storage(f"s3://{BUCKET}/checkpoints")
    with pytest.raises(Stop) as stopped:
        train_small(
            folder, name, storage=storage, sharding=sharding, on_step=stop, **RUN | settings
        )
    return stopped.value.args[0]


def read_own_rows(attempt, rank):
    """As training does, without its cost."""
    inputs = {role: ArtifactHandle(attempt.store, made) for role, made in attempt.inputs.items()}
    with ExitStack() as stack:
        batches = attempt.step.batches(inputs, stack, node_share=1)
        for step in range(batches.steps):
            batches.at(step, slice(2 * rank, 2 * rank + 2))


def rank_main(rank, folder, attempts, parent):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=4)
    for case, attempt in attempts.items():
        join_node(folder, case, READS[case][1])
        if case == "nearly-all":
            read_own_rows(attempt, rank)
        else:
            attempt(lambda message: None)
    join_node(folder, "writer", 1)
    runs = {}
    for sharding in ("fsdp", "ddp"):
        runs[f"first-{sharding}"] = train_in_s3(
            folder, f"first-{sharding}", sharding, checkpoint_every=1
        )
    if rank == 0:
        parent.send("saved")
        parent.recv()
    for case, (sharding, nodes) in RESUMES.items():
        join_node(folder, case, nodes)
        runs[case] = train_in_s3(folder, case, sharding)
    (folder / f"rank-{rank}").write_bytes(pickle.dumps(runs))
    distributed.destroy_process_group()


def fork_ranks(_, *arguments):
    """The ranks are forks of one fresh process, so that torch is imported once."""
    import torch._dynamo
    import torch.distributed.fsdp  # noqa: F401

    name_the_node()
    multiprocessing.start_processes(rank_main, arguments, nprocs=4, start_method="fork")


def attempt_at(folder, rows):
    plan = with_data(study_of(folder, "concatenate", documents=100, context=CONTEXT, rows=rows))
    node, compute = plan.runs[0].train, Compute(workers=4, device="cpu")
    inputs = {role: plan.artifacts[source.key] for role, source in node.inputs.items()}
    return Attempt(node.step, node.key, inputs, ArtifactStore(), compute, Resources())


def copy_checkpoints(s3):
    """Gives each case its own run to resume. Returns the sizes of the newest one's files."""
    sizes = {}
    for case, (sharding, _) in RESUMES.items():
        first, own = f"checkpoints/first-{sharding}/", f"checkpoints/{case}/"
        for key in [key for key in s3.objects if key.startswith(first)]:
            s3.put(copy := key.replace(first, own), s3.objects[key])
            if "step-000002" in key and key.endswith("manifest.json"):
                sizes[case] = json.loads(s3.objects[key])["sizes"]
            if case == "damaged" and "step-000002" in key and "optimizer-00003" in key:
                s3.flip(copy, -100)
    as_released(s3, "checkpoints/released/")
    return sizes


@pytest.fixture(scope="module")
def done(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    counting_batches(folder)
    with counting_s3() as s3, pytest.MonkeyPatch.context() as patch:
        patch.setenv("MIXLAB_HOME", str(folder / "home"))
        attempts = {case: attempt_at(folder, rows) for case, (rows, _) in READS.items()}
        s3.delay = 0.005  # so that the ranks do race
        ours, theirs = multiprocessing.Pipe()
        ranks = multiprocessing.spawn(fork_ranks, (folder, attempts, theirs), join=False)
        while not ours.poll(0.1):
            assert not ranks.join(0)
        sizes = copy_checkpoints(s3)
        ours.send("copied")
        ranks.join()
    runs = [pickle.loads((folder / f"rank-{rank}").read_bytes()) for rank in range(4)]
    return SimpleNamespace(s3=s3, sizes=sizes, runs=runs)


@pytest.mark.parametrize("case", READS)
def test_a_node_fetches_little_more_than_its_rows_and_nothing_twice(done, case):
    rows, nodes = READS[case]
    for node in (f"{case}-{number}" for number in range(nodes)):
        assert 1 <= done.s3.fetched(node=node) / (rows / nodes * CONTEXT * 2) <= 1.2
        assert done.s3.fetched_twice(node=node) == 0


@pytest.mark.parametrize("case", ["fsdp", "ddp", "halves", "released"])
def test_a_resume_fetches_little_more_than_the_nodes_own_part(done, case):
    nodes = RESUMES[case][1]
    for node in (f"{case}-{number}" for number in range(nodes)):
        assert 0.95 < done.s3.fetched(node=node) / (sum(done.sizes[case].values()) / nodes) <= 1.2
    for runs in done.runs:
        assert (runs[case].resumed_from, runs[case].notes) == (2, [])
        # DDP regroups its buckets after a first step, which can change the last bit of a sum.
        first = untimed(runs[f"first-{RESUMES[case][0]}"].curve)
        assert untimed(runs[case].curve) == [pytest.approx(row, rel=1e-6) for row in first]


def test_all_ranks_pass_over_a_checkpoint_that_only_one_finds_damaged(done):
    note = "The checkpoint of step 2 is damaged, so training resumed from step 1."
    for runs in done.runs:
        assert (runs["damaged"].resumed_from, runs["damaged"].notes) == (1, [note])
        assert untimed(runs["damaged"].curve) == untimed(runs["first-fsdp"].curve)
