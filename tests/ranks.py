"""Runs a function on real processes that share a gloo process group."""

import multiprocessing
import os
import pickle
from concurrent.futures import ProcessPoolExecutor

import torch
from torch import distributed

# The ranks fork from one process that has imported these, which saves seconds for each.
multiprocessing.set_forkserver_preload(
    ["tests.examples", "torch.distributed.fsdp", "torch._dynamo"]
)


def _rank(rank, ranks, per_node, folder, function):
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "LOCAL_WORLD_SIZE": str(per_node)}
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=ranks)
    (folder / f"rank-{rank}").write_bytes(pickle.dumps(function(folder)))
    distributed.destroy_process_group()


def on_ranks(function, folder, ranks, per_node=None):
    """What `function(folder)` returns on each rank."""
    given = (ranks, per_node or ranks, folder, function)
    torch.multiprocessing.start_processes(_rank, given, ranks, start_method="forkserver")
    return [pickle.loads((folder / f"rank-{rank}").read_bytes()) for rank in range(ranks)]


def in_new_process(function, *given):
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(function, *given).result()
