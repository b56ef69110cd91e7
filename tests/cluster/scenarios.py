"""Uses a pool on the cluster at RAY_ADDRESS, and prints what happened as JSON.

It is a script, so that Ray stays out of pytest's process and workers import nothing of the tests.
"""

import builtins
import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import psutil
import ray
from ray.autoscaler.v2.sdk import get_cluster_resource_state

from mixlab.cluster.connection import connect
from mixlab.cluster.parallel_map import map_on_ray, usable_cores
from mixlab.cluster.pool import WorkerPool
from mixlab.cluster.resources import Resources
from mixlab.errors import MixlabError


def until(condition):
    deadline = time.monotonic() + 200
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


def demand():
    """The groups of resources that Ray tells an autoscaler are pending."""
    state = get_cluster_resource_state(ray._raylet.GcsClient(os.environ["RAY_ADDRESS"]))
    return [
        [dict(request.resources_bundle) for request in gang.requests]
        for gang in state.pending_gang_resource_requests
    ]


def note_card(path, send):
    """CUDA would keep the first value that the process sees. Then it waits to be let go."""
    first = vars(builtins).setdefault("first_card", os.environ.get("CUDA_VISIBLE_DEVICES"))
    given = ",".join(map(str, ray.get_gpu_ids()))
    path.with_suffix(".json").write_text(json.dumps([first, given, os.getpid()]))
    until(path.with_suffix(".go").exists)


def one_device_tasks(folder):
    """On two cards. Every task but the first two waits behind others for longer than the limit."""
    said, names = [], ["cpu", *"abcde"]
    pool = WorkerPool(folder, print, wait=0.1, on_wait=said.append)
    (folder / "cpu.go").touch()
    pool.run(partial(note_card, folder / "cpu"), Resources(), "cpu")
    with ThreadPoolExecutor(5) as threads:
        tasks = {}
        for name, ends in zip("abcde", [None, None, "b", "a", "d"], strict=True):
            job = partial(note_card, folder / name)
            tasks[name] = threads.submit(pool.run, job, Resources(gpu=1), name)
            if ends:
                time.sleep(0.7)
                (folder / f"{ends}.go").touch()
            until((folder / f"{name}.json").exists)
        for name, task in tasks.items():
            (folder / f"{name}.go").touch()
            task.result()
    cards = {name: json.loads((folder / f"{name}.json").read_text()) for name in names}
    until(lambda: not any(psutil.pid_exists(cards[name][2]) for name in tasks))
    found = {"cards": cards, "said_behind_others": list(said), "left": psutil.pids()}

    pool.admission.wait = 3
    with ThreadPoolExecutor(1) as threads:
        waiting = threads.submit(pool.admission.admit, lambda capacity: Resources(64, gpu=1))
        found["demand"] = until(lambda: demand() or waiting.done())
        assert isinstance(waiting.exception(), MixlabError)
    until(lambda: not demand())
    return found | {"said": said, "error": str(waiting.exception())}


def describe_rank():
    from ray.train.torch import get_device
    from torch import device, distributed

    group = distributed.group.WORLD
    visible = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
    own = {
        "node": ray.get_runtime_context().get_node_id(),
        "given": str(*ray.get_gpu_ids()),
        "current": visible[get_device().index],
        "timeouts": [
            group.get_group_store().timeout.total_seconds(),
            group._get_backend(device("cpu")).options._timeout.total_seconds(),
        ],
        **{name: int(os.environ[name]) for name in ("RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE")},
    }
    distributed.all_gather_object(ranks := [None] * distributed.get_world_size(), own)
    return ranks


def gpu_group(folder):
    """Asks for three GPUs, and says in the file `waiting` when the cluster has too few."""
    from mixlab.cluster import ray_train

    def on_wait(why):
        said.append(why)
        (folder / "waiting").touch()

    def fit_after_a_rival(*arguments):
        """Other work takes a card just before the first start, until Ray Train has given up."""
        ray_train.fit = fit
        (rival := ray.util.placement_group([{"GPU": 1}])).wait()
        try:
            raise AssertionError(fit(*arguments))
        finally:
            ray.util.remove_placement_group(rival)

    os.environ["RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S"] = "5"
    said, rendezvous, fit = [], ray_train.Rendezvous, ray_train.fit
    ray_train.fit = fit_after_a_rival
    ray_train.Rendezvous = lambda nccl, **options: rendezvous("gloo", **options)
    pool = WorkerPool(folder, print, wait=5000, on_wait=on_wait)
    return {"ranks": pool.run_in_group(describe_rank, Resources(3, gpu=1), "group"), "said": said}


def local_parts(folder):
    """Three steps read local files at once. Gives each part's node, start and end."""

    def part():
        began = time.time()
        time.sleep(1)
        return ray.get_runtime_context().get_node_id(), began, time.time()

    def step(name, send):
        parts = list(map_on_ray([part] * 2 * usable_cores(), here=True))
        (folder / f"{name}.json").write_text(json.dumps(parts))

    pool, names = WorkerPool(folder, print), "abc"
    with ThreadPoolExecutor(3) as threads:
        list(
            threads.map(lambda n: pool.run(partial(step, n), Resources(local_files=True), n), names)
        )
    parts = [part for name in names for part in json.loads((folder / f"{name}.json").read_text())]
    return {"parts": parts, "here": ray.get_runtime_context().get_node_id()}


if __name__ == "__main__":
    answer, folder = os.fdopen(os.dup(1), "w"), Path(sys.argv[2])
    os.dup2(2, 1)
    connect(folder)
    print(json.dumps(globals()[sys.argv[1]](folder)), file=answer, flush=True)
    os._exit(0)
