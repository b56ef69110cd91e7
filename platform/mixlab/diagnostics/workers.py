"""Checks of distributed training. Every rank of the process group calls `check_workers`."""

import socket
import time

import torch

from mixlab.diagnostics.single_device import LOSS_TOLERANCE, REPORT, time_training
from mixlab.diagnostics.stages import Check
from mixlab.diagnostics.workload import small_model, time_steps
from mixlab.train.compute import Compute
from mixlab.train.parallel_context import ParallelContext, single_process
from mixlab.train.settings import TrainSettings

MESSAGE_BYTES = {"cuda": 2**28, "cpu": 2**22}
TCP_RATE = 12.5e9  # bytes a second: all that 100 Gb/s Ethernet can carry


def check_workers(kind: str) -> list[Check]:
    device = torch.device(f"cuda:{torch.cuda.current_device()}" if kind == "cuda" else kind)
    group = ParallelContext()
    return [
        _time_all_reduce(group, device),
        *_check_losses(group, device),
        time_training(f"train on {group.size}", "full", device, group.size),
    ]


def _time_all_reduce(group: ParallelContext, device: torch.device) -> Check:
    size, times = MESSAGE_BYTES[device.type], []
    values = torch.empty(size // 4, device=device)
    for _ in range(6):
        began = time.perf_counter()
        total = float(group.all_reduce(values.fill_(1))[-1])  # waits for the device
        times.append(time.perf_counter() - began)
    # NCCL's bus bandwidth: the rate on each link, which does not depend on the number of workers.
    rate = 2 * size * (group.size - 1) / group.size / min(times[1:])
    machines = len(set(group.gather(socket.gethostname())))
    detail = f"{rate / 1e9:,.1f} GB/s among {group.size} workers on {machines} machine(s)"
    remedy = None
    if device.type == "cuda" and machines > 1 and rate < TCP_RATE:
        remedy = "At this rate NCCL probably uses TCP. NCCL_DEBUG=INFO shows whether it found RDMA."
    return Check("all-reduce", total == group.size, detail, remedy, {"bytes_per_second": rate})


def _check_losses(group: ParallelContext, device: torch.device) -> list[Check]:
    cases = {"ddp": Compute(sharding="ddp"), "hsdp": Compute(sharding="hsdp")}
    if group.size % 2 == 0:
        cases["context parallel"] = Compute(sharding="fsdp", context_parallel=2)
    model, checks = small_model("gist", device), []
    recipe = TrainSettings.model_validate({"batch": max(8, group.size), "optimizer": "muon"})
    with single_process():
        wanted = time_steps(model, recipe, Compute(), device, steps=6)
    for name, compute in cases.items():
        found = time_steps(model, recipe, compute, device, steps=6)["losses"]
        error = float((torch.tensor(found) - torch.tensor(wanted["losses"])).abs().max())
        ok = error <= LOSS_TOLERANCE[wanted["precision"]]
        detail = f"the losses differ from one worker's by {error:.2g} at most"
        checks.append(Check(name, ok, detail, None if ok else REPORT, {"difference": error}))
    return checks
