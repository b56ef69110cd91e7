"""Each text's own gradient in the FFN's matrices, as its inputs and its outputs' gradients."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mixlab.data.rows import Segment, fill_rows
from mixlab.kernels.loss import chunked_loss
from mixlab.model.decoder import Decoder

TOKENS_PER_PASS = 2048
GRADIENT_ENTRIES = 2**26  # of one matrix, over the texts of a pass


class LayerGradients(NamedTuple):
    """Of one matrix: [texts, tokens, its inputs] and [texts, tokens, its outputs]."""

    inputs: Tensor
    slopes: Tensor

    @property
    def gradients(self) -> Tensor:
        return self.slopes.mT @ self.inputs


class PerSampleGradients(NamedTuple):
    places: list[int]
    """Of these texts among all."""
    matrices: dict[str, LayerGradients]
    nats: Tensor
    added: int
    """A layout's own tokens, which come first."""


def _passes(pieces: Sequence[Segment], most: int) -> Iterator[list[int]]:
    """Texts of like length together, the longest first."""
    order = sorted(range(len(pieces)), key=lambda n: pieces[n].start - pieces[n].end)
    while order:
        longest = pieces[order[0]].end - pieces[order[0]].start
        count = max(1, min(most, TOKENS_PER_PASS // longest))
        yield order[:count]
        order = order[count:]


def _sampled(model: Decoder, states: Tensor, targets: Tensor, draw: torch.Generator) -> Tensor:
    """The model's own tokens in the targets' places, which make the Fisher the true one."""
    drawn = []
    for part in states.detach().split(512):
        sums = (part @ model.output_weight.T).softmax(-1).cumsum(-1)
        chances = torch.rand(len(part), 1, generator=draw).to(sums) * sums[:, -1:]
        drawn.append(torch.searchsorted(sums, chances)[:, 0])
    return torch.cat(drawn).where(targets >= 0, -1)


def per_sample_gradients(
    model: Decoder, pieces: Sequence[Segment], eos: int, draw: torch.Generator | None = None
) -> Iterator[PerSampleGradients]:
    """Of each piece's summed loss. Each has a row of its own, and so owns its gists and sinks.

    With `draw`, the targets are sampled from the model. It freezes the model's weights.
    """
    matrices = {n: m for n, m in model.matrices().items() if n.endswith((".gate", ".up", ".down"))}
    model.requires_grad_(False)
    seen: dict[object, tuple[Tensor, Tensor]] = {}

    def watch(matrix: object, given: tuple[Tensor], output: Tensor) -> None:
        seen[matrix] = given[0].detach(), output.requires_grad_()

    shape = model.architecture
    for places in _passes(pieces, GRADIENT_ENTRIES // (shape.width * shape.ffn)):
        own = [[pieces[place]._replace(joined=False)] for place in places]
        rows = fill_rows(own, own[0][0].end - own[0][0].start, eos)
        inputs = model.prepare(rows.tokens, rows.offsets)
        hooks = [matrix.register_forward_hook(watch) for matrix in matrices.values()]
        with torch.enable_grad():
            states, targets = (
                model.hidden_states(inputs).flatten(0, 1),
                model.to_device(np.ravel(rows.targets)),
            )
            targets = _sampled(model, states, targets, draw) if draw else targets
            total, each = chunked_loss(states, model.output_weight, targets)
        for hook in hooks:
            hook.remove()
        given, outputs = zip(*(seen.pop(matrix) for matrix in matrices.values()), strict=True)
        signals = map(LayerGradients, given, torch.autograd.grad(total, outputs))
        nats = each.view(len(places), -1).sum(1)
        yield PerSampleGradients(
            places, dict(zip(matrices, signals, strict=True)), nats, len(inputs.added)
        )
