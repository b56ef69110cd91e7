"""The pool on real Ray nodes, whose GPUs are faked."""

import os
import socket

import psutil
import pytest
from torch import distributed

from mixlab.cluster.call import call_on_workers
from mixlab.cluster.parallel_map import usable_cores
from mixlab.errors import MixlabError
from tests.cluster.nodes import Cluster, findings
from tests.commands import wait_until


@pytest.fixture(scope="module")
def on_two_cards(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cards")) as cluster:
        cluster.start("head", cpus=2, gpus=2)
        return findings(cluster.driver("one_device_tasks"))


def test_every_task_runs_on_the_card_that_it_was_given(on_two_cards):
    cards = on_two_cards["cards"]
    assert all(first == given for first, given, _ in cards.values())
    assert cards["cpu"][0] == ""
    a, b, c, d, e = (cards[name][0] for name in "abcde")
    assert ({a, b}, c, d, e) == ({"0", "1"}, b, a, a)


def test_no_process_that_had_a_card_stays_behind(on_two_cards):
    processes = {name: pid for name, (_, _, pid) in on_two_cards["cards"].items()}
    assert len(set(processes.values())) == len(processes)
    assert not {processes[name] for name in "abcde"} & set(on_two_cards["left"])


def test_waiting_behind_other_work_is_no_failure(on_two_cards):
    assert on_two_cards["said_behind_others"] == []


def test_a_small_cluster_says_what_it_waits_for_asks_for_it_and_gives_up(on_two_cards):
    (said,) = on_two_cards["said"]
    assert "waiting for 64 GPUs; the cluster has 2. It gives up after 3 seconds" in said
    assert on_two_cards["demand"] == [[{"CPU": 1, "GPU": 1}] * 64]
    assert "gave up after 3 seconds of waiting for 64 GPUs" in on_two_cards["error"]


def test_ranks_are_counted_by_node_and_gloo_stays_on_rays_network():
    from mixlab.cluster.ray_train import interface_variables, rank_variables

    ranks = rank_variables(["a", "a", "b", "a"])
    assert [(r["NODE_RANK"], r["LOCAL_RANK"], r["LOCAL_WORLD_SIZE"]) for r in ranks] == [
        ("0", "0", "3"),
        ("0", "1", "3"),
        ("1", "0", "1"),
        ("0", "2", "3"),
    ]
    interface = interface_variables("127.0.0.2")["GLOO_SOCKET_IFNAME"]
    assert (socket.AF_INET, "127.0.0.1") in [each[:2] for each in psutil.net_if_addrs()[interface]]
    assert interface_variables("192.0.2.255") == {}


@pytest.mark.long
def test_a_group_starts_when_its_last_node_joins_and_each_rank_has_its_own_card(tmp_path):
    with Cluster(tmp_path) as cluster:
        cluster.start("head", cpus=2, gpus=2)
        driver = cluster.driver("gpu_group")
        wait_until((tmp_path / "waiting").exists, driver)
        cluster.start("late", cpus=1, gpus=1)
        found = findings(driver)

    waits, over = found["said"]
    assert ("waiting for 3 GPUs; the cluster has 2" in waits, over) == (True, None)
    ranks = found["ranks"]
    assert [rank["RANK"] for rank in ranks] == [0, 1, 2]
    assert all(rank["current"] == rank["given"] for rank in ranks)
    assert len({(rank["node"], rank["current"]) for rank in ranks}) == 3
    local = sorted((rank["LOCAL_WORLD_SIZE"], rank["LOCAL_RANK"]) for rank in ranks)
    assert local == [(1, 0), (2, 0), (2, 1)]
    assert all(timeout > 5000 for rank in ranks for timeout in rank["timeouts"])


@pytest.mark.long
@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="It limits the head's cores.")
def test_all_steps_on_local_files_together_keep_to_the_heads_own_cores(tmp_path):
    allowed = os.sched_getaffinity(0)
    with Cluster(tmp_path) as cluster:
        os.sched_setaffinity(0, {min(allowed)})  # the head inherits it
        try:
            assert usable_cores() == 1
            cluster.start("head", cpus=0)
        finally:
            os.sched_setaffinity(0, allowed)
        cluster.start("worker", cpus=1)
        found = findings(cluster.driver("local_parts"))

    nodes, starts, ends = zip(*sorted(found["parts"]), strict=True)
    assert nodes == (found["here"],) * 6
    assert all(end <= start for end, start in zip(ends, starts[1:], strict=False))


@pytest.mark.long
def test_a_function_is_called_on_a_group_of_this_machines_workers():
    assert call_on_workers(distributed.get_world_size, 2, gpu=False, say=print) == 2
    with pytest.raises(MixlabError, match="needs 4096 GPU"):
        call_on_workers(distributed.get_world_size, 4096, gpu=True, say=print)
