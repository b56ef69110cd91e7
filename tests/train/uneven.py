"""A batch of one target at loss 4 and nine at loss 1, which a mean of means gets wrong."""

import math

import numpy as np
import torch

from mixlab.data.batches import PackedSequence
from mixlab.data.rows import Segment
from mixlab.train.settings import TrainSettings
from mixlab.train.strategy import Strategy
from mixlab.train.trainer import Trainer
from tests.examples import lively_model

ONE_AND_NINE = [
    PackedSequence(0, [Segment(0, np.array(ids), 0, len(ids))]) for ids in ([0], [1] * 9)
]


def _model():
    model = lively_model(vocab_size=3)
    chances = torch.tensor([math.exp(-4), math.exp(-1), 1 - math.exp(-4) - math.exp(-1)])
    with torch.no_grad():  # every state is all ones, so the logits are the head's row sums
        for name, weight in model.named_parameters():
            weight.fill_(name in ("embedding", "norm.weight"))
        model.head += chances.log()[:, None] / 32
    return model


def gradients_of(batch, micro_batch):
    """The batch's loss and gradients, and the gradients of a plain mean over its targets."""
    model, plain = _model(), _model()
    trainer = Trainer(model, TrainSettings(), Strategy(micro_batch), bf16=False)
    prepared = trainer.prepare(batch, sources=1, eos=2)
    total, count, *_ = (each.item() for each in trainer.accumulate(prepared))
    targets = [torch.from_numpy(drawn.segments[0].ids) for drawn in batch]
    inputs = [torch.cat([torch.tensor([2]), ids[:-1]]) for ids in targets]
    logits = torch.cat([plain.logits(ids[None])[0] for ids in inputs])
    torch.nn.functional.cross_entropy(logits, torch.cat(targets)).backward()
    return total / count, *([weight.grad for weight in m.parameters()] for m in (model, plain))
