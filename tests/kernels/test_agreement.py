"""Ranks that agree on a kernel. Most tests run each rank's trial in turn, in one process."""

import json
import pickle

import pytest
import torch
from torch import distributed

import mixlab
from mixlab import MixlabError
from mixlab.kernels import backends, choice
from mixlab.kernels.choice import BACKENDS, BackendResults, Heads, agree_on_kernel, choose_backend
from mixlab.local.in_process import execute_plan
from tests.examples import CPU, write_study
from tests.kernels.cases import tiled_attention

GPU = Heads(torch.device("cuda", 0), torch.bfloat16, 2, 1, 16)


def broken(q, k, v, spans):
    raise RuntimeError("ptxas was not found\nand more")


@pytest.fixture
def rank(monkeypatch, fresh_choices):
    """Gives a function that becomes a new rank, whose GPU's trials really run on the CPU."""
    run_trial = choice.measure_backends
    monkeypatch.setattr(choice, "TIMED_LENGTH", 16)
    monkeypatch.setattr(choice, "CHECKED_LENGTH", 40)
    monkeypatch.setattr(choice, "unsupported_reason", lambda name, heads: None)
    monkeypatch.setattr(
        choice,
        "measure_backends",
        lambda c, heads: run_trial(c, heads._replace(device=torch.device("cpu"))),
    )

    def become(**seconds):
        """A backend that is given no time is broken."""
        fresh_choices.clear()
        choice._own_trial.cache_clear()
        for name in backends.MODULES:
            works = lambda *inputs: tiled_attention(*inputs)  # noqa: E731
            works.seconds = seconds.get(name)
            monkeypatch.setitem(BACKENDS, name, works if name in seconds else broken)
        monkeypatch.setattr(choice, "_time", lambda backend, *_: getattr(backend, "seconds", 0))

    return become


def agree(rank, *timings, asked="auto"):
    """Every rank's choice, or its error."""
    trials, choices = [], []
    for seconds in timings:
        rank(**seconds)
        trials.append(pickle.loads(pickle.dumps(choice._own_trial(asked, GPU))))
    for seconds in timings:
        rank(**seconds)
        try:
            choices.append(agree_on_kernel(asked, GPU, lambda own: trials))
            assert choose_backend(asked, GPU._replace(device=torch.device("cuda"))) is choices[-1]
        except MixlabError as error:
            choices.append(str(error))
    assert choices == choices[:1] * len(timings)
    return choices[0]


def test_a_kernel_that_fails_on_rank_1_is_used_by_no_rank(rank, caplog):
    chosen = agree(rank, {"triton": 1, "flex": 3, "flash": 2}, {"flex": 3, "flash": 2})
    assert (chosen.name, chosen.packed, list(chosen.failures)) == ("flex", "flash", ["triton"])
    assert chosen.notes == (
        "The triton attention kernel failed its check on rank 1 and is not used: "
        "RuntimeError: ptxas was not found",
    )
    assert "The triton attention kernel failed its check" in caplog.records[0].message
    assert json.loads(json.dumps(chosen._asdict()))["packed_seconds"] == {"flash": 2}


def test_the_slowest_rank_decides(rank):
    chosen = agree(rank, {"triton": 1, "flex": 2, "flash": 5}, {"triton": 4, "flex": 3, "flash": 1})
    assert (chosen.name, chosen.packed, chosen.notes) == ("flex", "triton", ())
    assert chosen.seconds == {"triton": 4, "flex": 3}


def test_a_gpu_takes_tiled_only_by_name(rank):
    message = agree(rank, {"triton": 1, "tiled": 1}, {"flex": 1, "tiled": 1})
    for cause in ("flex: on rank 0", "triton: on rank 1", "flash: on every rank", "only if named"):
        assert cause in message
    assert agree(rank, {"tiled": 1}, {"tiled": 1}, asked="tiled").name == "tiled"


def test_a_lone_process_warns_of_a_failure_once_and_at_once(rank, caplog):
    rank(triton=1, flash=1)
    assert [choose_backend("auto", GPU).name for _ in range(2)] == ["triton"] * 2
    [record] = caplog.records
    assert (record.levelname, "flex" in record.message) == ("WARNING", True)


def test_a_rank_that_has_chosen_alone_still_joins_the_others(rank):
    rank(triton=1, flex=2, flash=1)
    assert choose_backend("auto", GPU).name == "triton"
    other = BackendResults({}, {"triton": "It ran out of memory."}, {"flex": 2}, {"flash": 1})
    agree_on_kernel("auto", GPU, lambda own: [own, other])
    assert choose_backend("auto", GPU).name == "flex"


def test_scoring_tells_of_a_failed_kernel(rank, monkeypatch, tmp_path):
    rank(triton=1, flash=1)
    chosen, events = choose_backend("auto", GPU), []
    monkeypatch.setattr(choice, "choose_backend", lambda asked, heads: chosen)
    plan = mixlab.plan(write_study(tmp_path, mixture={"shares": {"text": 1}, "tokens": 256}))
    monkeypatch.setitem(BACKENDS, "tiled", tiled_attention)
    execute_plan(plan, events.append)
    told = {event["key"] for event in events if event.get("note") == chosen.notes[0]}
    assert told
    assert told >= {node.key for node in plan.runs[0].evals.values()}


def join_as(rank, folder):
    def gather(own):
        distributed.all_gather_object(everyone := [None, None], own)
        return everyone

    distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    BACKENDS["triton"] = broken if rank == 1 else tiled_attention
    with pytest.raises(MixlabError) as raised:
        agree_on_kernel("triton", GPU._replace(device=CPU), gather)
    (folder / str(rank)).write_text(str(raised.value))
    distributed.destroy_process_group()


@pytest.mark.long
def test_over_gloo_both_ranks_stop_when_a_named_kernel_fails_on_rank_1(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(join_as, (tmp_path,), 2)
    [message] = {(tmp_path / name).read_text() for name in "01"}
    assert "triton: on rank 1, RuntimeError: ptxas was not found" in message
