"""One worker's part of a batch, laid out and tiled on the host ahead of its step."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from mixlab.data.batches import BatchSource, PackedSequence
from mixlab.data.rows import fill_rows
from mixlab.kernels.attention import prepare_attention
from mixlab.kernels.heads import Heads
from mixlab.kernels.transfer import to_pinned
from mixlab.model.architecture import Architecture
from mixlab.model.context_parallel import ContextShard
from mixlab.model.dropout import Dropout
from mixlab.model.inputs import ModelInputs
from mixlab.train.mesh import batch_mesh
from mixlab.train.parallel_context import ParallelContext


class Batch(Protocol):
    """A step's rows over all workers. A list will do."""

    def __len__(self) -> int: ...

    def __getitem__(self, rows: slice, /) -> Sequence[PackedSequence]: ...


class LazyBatch:
    """Builds only the rows that are asked for."""

    def __init__(self, source: BatchSource, step: int) -> None:
        self.source, self.step = source, step

    def __len__(self) -> int:
        return self.source.size(self.step)

    def __getitem__(self, rows: slice) -> Sequence[PackedSequence]:
        return self.source.at(self.step, rows)


class MicroBatch(NamedTuple):
    inputs: ModelInputs
    targets: Tensor
    sources: Tensor


class LocalBatch(NamedTuple):
    micro_batches: list[MicroBatch]
    counts: Tensor
    """This worker's targets from each source, then its tokens but for padding, and its FLOPs."""
    flops: float


def heads_of(shape: Architecture, device: torch.device, *, bf16: bool) -> Heads:
    dtype = torch.bfloat16 if bf16 else torch.float32
    return Heads(device, dtype, shape.heads, shape.kv_heads, shape.head_dim)


class Collator:
    """Touches no weight and starts no collective once made, so another thread may call it."""

    def __init__(
        self, shape: Architecture, heads: Heads, kernel: str, dropout: float, context_parallel: int
    ) -> None:
        self.shape, self.heads, self.kernel, self.dropout = shape, heads, kernel, dropout
        self.device, self.sharing, group = heads.device, context_parallel, ParallelContext()
        self.rank, self.ranks = group.rank // context_parallel, group.size // context_parallel
        self.context = None
        if context_parallel > 1:
            self.context = batch_mesh(self.device.type, context_parallel).get_group("context")

    def __call__(self, batch: Batch, size: int, sources: int, eos: int, name: str) -> LocalBatch:
        """`size` is that of a micro-batch. The batch's `name` seeds dropout."""
        shape, mine = self.shape, batch[self.rank :: self.ranks]
        counts, passes, flops = np.zeros(sources + 2), [], 0.0
        # Every worker makes as many passes as the busiest one, if need be over padding.
        for start in range(0, -(-len(batch) // self.ranks), size):
            part = (drawn := mine[start : start + size]) or [PackedSequence(0, [])]
            tokens, targets, offsets = fill_rows([row.segments for row in part], shape.context, eos)
            arranged, shard = shape.attention.arrange(offsets), None
            if self.context is not None:
                shard = ContextShard(arranged, self.context, self.device)
                arranged, tokens = shard.arrangement, shard.take_raw(tokens, eos)
                targets, offsets = shard.take_raw(targets, -1), shard.take_raw(offsets, -1)
            rows = [f"{name}/{self.rank + self.ranks * (start + n)}" for n in range(len(part))]
            inputs = ModelInputs.of(tokens, arranged, self.device)._replace(
                dropout=Dropout(self.dropout, rows) if self.dropout else None, shard=shard
            )
            self._prepare_attention(inputs)

            origins = np.array([row.source for row in part])
            np.add.at(counts, origins, (targets >= 0).sum(axis=1))
            counts[-2] += (offsets >= 0).sum()
            pairs = [spans.pairs * self.sharing for spans, _ in inputs.patterns]
            flops += shape.flops(len(drawn), pairs) / self.sharing if drawn else 0
            passes.append(
                MicroBatch(inputs, *(to_pinned(x, self.device) for x in (targets, origins)))
            )
        counts[-1] = flops
        return LocalBatch(passes, to_pinned(counts, self.device), flops)

    def _prepare_attention(self, inputs: ModelInputs) -> None:
        if self.device.type == "cpu":  # where this thread would only take a core from the step
            return
        for number, (spans, _) in enumerate(inputs.patterns):
            keys = inputs.shard.exchanges[number].keys if inputs.shard else spans.ranges.shape[1]
            prepare_attention(spans, self.heads, keys, self.kernel)
