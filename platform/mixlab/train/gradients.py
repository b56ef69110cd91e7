"""One step's gradient: the mean over all the batch's targets, however the batch is divided."""

from collections.abc import Sequence
from contextlib import nullcontext

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from mixlab.data.batches import Drawn
from mixlab.data.packing import fill_rows
from mixlab.model.decoder import Decoder
from mixlab.train.group import Group


class Gradients:
    def __init__(
        self, model: Decoder, *, sources: int, eos: int, micro_batch: int, bf16: bool
    ) -> None:
        self.model, self.group = model, Group()
        self.sources, self.eos, self.micro_batch, self.bf16 = sources, eos, micro_batch, bf16
        self.parallel = DistributedDataParallel(model) if self.group.size > 1 else None

    def accumulate(self, batch: Sequence[Drawn]) -> Tensor:
        """Adds the whole batch's gradient to the model's, on every worker.

        Returns [2, sources]: each source's summed loss, and its number of targets.
        """
        device, context = self.model.embedding.device, self.model.architecture.context
        targets = sum(part.end - part.start for drawn in batch for part in drawn.segments)
        mine = batch[self.group.rank :: self.group.size]
        # Every worker makes as many passes as the busiest one, if need be over padding.
        starts = range(0, -(-len(batch) // self.group.size), self.micro_batch)
        totals = torch.zeros(2, self.sources, dtype=torch.float64, device=device)
        for start in starts:
            part = mine[start : start + self.micro_batch] or [Drawn(0, [])]
            rows = fill_rows([drawn.segments for drawn in part], context, self.eos)
            inputs = self.model.prepare(rows.tokens, rows.offsets)
            wanted = torch.as_tensor(rows.targets, device=device)
            hold_back = self.parallel and start != starts[-1]
            with self.parallel.no_sync() if self.parallel and hold_back else nullcontext():
                with torch.autocast(device.type, torch.bfloat16, enabled=self.bf16):
                    total, each = (self.parallel or self.model)(inputs, wanted)
                # Workers' gradients are averaged, which the factor turns back into a sum.
                (total * (self.group.size / targets)).backward()
            per_row = torch.stack([each.double().sum(dim=1), (wanted >= 0).sum(dim=1)])
            totals.index_add_(1, torch.tensor([drawn.source for drawn in part]).to(device), per_row)
        return self.group.sum(totals)
