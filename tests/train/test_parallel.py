"""Two real processes over gloo. They start once, and do every case in turn."""

import os
import pickle
from contextlib import suppress

import pytest
import torch
from torch import distributed, multiprocessing

from tests.examples import architecture, counting_batches, train_small
from tests.train.test_loop import Stop, stop_after
from tests.train.uneven import ONE_AND_NINE, gradients_of

RUN = {
    "model": architecture("gist"),
    "steps": 12,
    "size": 5,
    "micro_batch": 2,
    "checkpoint_every": 4,
}


def worker(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
    found = {
        "uneven": gradients_of(ONE_AND_NINE, 1),
        "idle rank": gradients_of(ONE_AND_NINE[1:], 1),
        "straight": train_small(folder, "two", **RUN),
        "from one": train_small(folder, "one then two", **RUN),
    }
    with suppress(Stop):
        train_small(folder, "two then one", **RUN, on_step=stop_after(7))
    (folder / f"rank-{rank}").write_bytes(pickle.dumps(found))
    distributed.destroy_process_group()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parallel")
    counting_batches(folder)
    with suppress(Stop):
        train_small(folder, "one then two", **RUN, on_step=stop_after(7))
    multiprocessing.spawn(worker, (folder,), nprocs=2)
    return folder


def result(folder, name, rank=0):
    return pickle.loads((folder / f"rank-{rank}").read_bytes())[name]


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize(("case", "loss"), [("uneven", 1.3), ("idle rank", 1.0)])
def test_faults_1_and_11_ranks_with_unequal_or_no_data(folder, rank, case, loss):
    found, gradients, expected = result(folder, case, rank)
    assert found == pytest.approx(loss, abs=1e-4)
    torch.testing.assert_close(gradients, expected)


def test_fault_3_any_number_of_workers_goes_on_with_the_same_batches(folder):
    alone = train_small(folder, "alone", **RUN).curve
    runs = [result(folder, "straight"), result(folder, "from one")]
    runs.append(train_small(folder, "two then one", **RUN))
    assert [run.resumed_from for run in runs] == [None, 4, 4]
    for run in runs:
        for name in ("loss", "loss/0", "loss/1", "grad_norm", "lr"):
            expected = [row[name] for row in alone]
            assert [row[name] for row in run.curve] == pytest.approx(expected, abs=1e-4)
