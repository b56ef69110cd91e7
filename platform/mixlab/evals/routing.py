"""Which experts a model's routers send a text to."""

from collections.abc import Iterable, Sequence
from itertools import islice

import numpy as np
import torch

from mixlab.kernels.pointwise import widen
from mixlab.model.decoder import Decoder
from mixlab.model.experts import expert_load

PASSAGES = 16


@torch.no_grad()
def routing_shares(model: Decoder, passages: Iterable[Sequence[int]]) -> dict[str, list[float]]:
    """By router: each FFN expert's share of the choices, and each attention expert's mean gate."""
    if (experts := model.architecture.experts) is None:
        return {}
    seen = []
    for ids in (ids[: model.architecture.context] for ids in islice(passages, PASSAGES)):
        routed: list[torch.Tensor] = []
        model.hidden_states(model.prepare(np.array([ids]), np.arange(len(ids))[None]), routed)
        seen.append(torch.cat(routed))
    parts = ["attention", "FFN"] if experts.attention else ["FFN"]
    names = [f"layer {layer} {part}" for layer in range(len(model.blocks)) for part in parts]
    return {
        name: (expert_load(logits, experts.top) if "FFN" in name else logits.softmax(-1))
        .mean(0)
        .tolist()
        for name, logits in zip(names, widen(torch.cat(seen, dim=1)).cpu(), strict=True)
    }
