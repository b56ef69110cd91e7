"""Settles what `compute` leaves open: sharding, micro-batch, recomputation, lanes, compiling.

The answers come from sizes alone, never from timings or free memory, so a resumed run gets
the same ones and repeats bit for bit.
"""

import math
import os
import shutil
from typing import NamedTuple

from mixlab.errors import MixlabError
from mixlab.model.architecture import Architecture
from mixlab.train.compute import Compute

USABLE = 0.8  # of a device's memory; the rest is for fragmentation and the libraries' own
PASS_TOKENS = {"cpu": 2048, "cuda": 65536}  # more is no faster
LOSS_BYTES = {"cpu": 50e6, "cuda": 3e9}
# Work per CPU thread, or per GPU, that takes about ten times as long as compiling does.
COMPILE_FLOPS = {"cpu": 3e13, "cuda": 5e16}


class Device(NamedTuple):
    kind: str
    memory: float
    """Bytes."""
    share: float
    """The part of that memory which is this worker's."""
    threads: int


class Strategy(NamedTuple):
    micro_batch: int
    fsdp: bool = False
    recompute: bool = False
    compile: bool = False
    lanes: int = 1
    """Micro-batches that a CPU takes side by side."""


def state_bytes(model: Architecture, shards: int) -> float:
    """Weights, gradients and two moments in fp32, and the copies that a step makes of weights."""
    gathered = 0.0
    if shards > 1:  # the embeddings and two blocks are whole at any time
        gathered = model.parameters - model.block_weights * (1 - 2 / model.layers)
    return 20 * model.parameters / shards + 10 * gathered


def sequence_bytes(model: Architecture, *, bf16: bool, recompute: bool) -> float:
    """The activations that one sequence keeps for the backward pass, and those it then makes."""
    size, copies = (2, 5) if bf16 else (4, 2)  # autocast copies a norm's output for each matrix
    heads = (model.heads + model.kv_heads) * model.head_dim
    block = 8 * model.width + size * (copies * model.width + 2 * heads + 4 * model.ffn)
    block += 4 * heads * model.qk_norm
    kept = model.layers * (4 * model.width if recompute else block)
    return model.length * (kept + (1 + recompute) * block)


def choose_strategy(
    model: Architecture,
    compute: Compute,
    device: Device,
    *,
    workers: int,
    batch: int,
    steps: int,
    bf16: bool,
) -> Strategy:
    memory = device.memory * device.share
    crowded = state_bytes(model, 1) > memory / 2
    fsdp = workers > 1 and (compute.sharding == "fsdp" or (compute.sharding == "auto" and crowded))
    shards = workers if fsdp else 1
    if (least := 16 * model.parameters / shards) > device.memory:
        raise MixlabError(
            f"The model and its optimizer need {least / 1e9:.0f} GB on each of {workers} "
            f"worker(s), and the {device.kind} device has {device.memory / 1e9:.0f} GB. "
            "Use more compute.workers with compute.sharding at auto, or a smaller model."
        )
    room = USABLE * memory - state_bytes(model, shards) - LOSS_BYTES[device.kind]

    def sequences_that_fit(recompute: bool) -> int:
        return int(room // sequence_bytes(model, bf16=bf16, recompute=recompute))

    mine = -(-batch // workers)
    recompute = compute.activation_checkpointing
    if recompute is None:
        recompute = sequences_that_fit(False) < min(mine, compute.micro_batch or 1)
    most = max(1, min(sequences_that_fit(recompute), PASS_TOKENS[device.kind] // model.context))
    even = -(-mine // -(-mine // most))  # the smallest size that takes no more passes
    micro_batch, lanes = compute.micro_batch or even, 1
    if workers == 1 and not compute.compile:
        each = micro_batch * sequence_bytes(model, bf16=bf16, recompute=recompute)
        each += 8 * model.parameters + LOSS_BYTES[device.kind]  # its gradients, and their sum
        balanced = math.gcd(device.threads, -(-mine // micro_batch))
        lanes = max(
            n for n in range(1, balanced + 1) if n == 1 or (balanced % n == 0 and n * each <= room)
        )

    compiles = compute.compile
    if compiles is None:
        flops = model.flops_per_token * model.context * mine * steps
        flops /= device.threads if device.kind == "cpu" else 1
        has_compiler = shutil.which(os.environ.get("CXX", "g++")) is not None
        compiles = flops >= COMPILE_FLOPS[device.kind] and has_compiler and lanes == 1
    return Strategy(micro_batch, fsdp, recompute, compiles, lanes)
