"""A cache policy plug-in with a pyramid of layer budgets, unequal heads and ongoing eviction."""

from typing import Literal

from mixlab.plugins import Policy


def ranks(scores):
    """Rank the scores [..., kv_heads, tokens] of all heads together, the lowest first."""
    return scores.flatten(-2).argsort().argsort().view(scores.shape)


class Pyramid(Policy):
    """Keeps the smallest keys. Lower layers keep more, and a layer's heads share their budget."""

    kind: Literal["pyramid"] = "pyramid"

    def layer_budgets(self, entries, layers):
        return [1 + 2 * (entries - 1) * (layers - n) // (layers + 1) for n in range(layers)]

    def keep(self, layer, entries):
        import torch

        sizes = layer.keys.abs().sum(dim=-1)
        sizes[:, -1:].zero_()  # Every head keeps the last token.
        tokens = torch.arange(sizes.shape[1], device=sizes.device)
        return torch.where(ranks(sizes) < entries * len(sizes), tokens, -1)

    def evict(self, cache, entries):
        import torch

        empty, budgets = (
            torch.from_numpy(array).to(cache.keys.device, non_blocking=True)
            for array in (cache.positions < 0, entries)
        )
        sizes = cache.keys.float().abs().sum(dim=-1).masked_fill(empty, torch.inf)
        return ranks(sizes) >= budgets * sizes.shape[2]
