"""The base class of KV cache policies: a budget, and the methods that choose which entries stay."""

from abc import abstractmethod
from typing import TYPE_CHECKING, Annotated, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, ValidationInfo, field_validator, model_validator

from mixlab.model.layouts.layout import Ints
from mixlab.settings import Count, FirstFormat, Method, Real, Text, error_at

if TYPE_CHECKING:
    from torch import Generator, Tensor

DEFAULT_ENTRIES = 2048


class LayerKV(NamedTuple):
    """What `Policy.keep` is given: one layer of one prompt."""

    keys: "Tensor"
    """[kv_heads, tokens, dim], after RoPE, in fp32 and on the model's device."""
    queries: "Tensor"
    """[heads, the policy's `observes` last tokens, dim], likewise."""
    earlier: "list[Tensor]"
    """The indices that the layers below this one keep."""
    draw: "Generator"
    """A seeded generator on the CPU."""


class CachedKV(NamedTuple):
    """What `Policy.evict` is given: all layers of a batch. The tensors must not be changed."""

    keys: "Tensor"
    """[layers, batch, kv_heads, slots, dim], after RoPE, in the model's dtype and device."""
    values: "Tensor"
    """The same shape as `keys`."""
    queries: "Tensor"
    """[layers, batch, heads, the `observes` last tokens, dim]. A shorter row has filler first."""
    positions: Ints
    """[layers or 1, batch, kv_heads or 1, slots]: each entry's token, or -1 in an empty slot."""
    lengths: Ints
    """[batch, 1, 1]: the tokens that each row has read."""


class Policy(Method):
    """Give one budget: `ratio`, `entries`, `bytes` or `match`. The default is 2,048 entries."""

    ratio: Real | None = Field(default=None, ge=0)
    """The share of the entries to evict, so 0.75 keeps a quarter. At least one entry stays."""
    entries: Count | None = None
    """The number of entries to keep in each layer and key head."""
    bytes: Count | None = None
    """The size of the cache at the end of the prompt, with scales, offsets and the question."""
    match: Text | None = None
    """The name of an arm. Each item gets the bytes that its cache took in that arm, with the same
    seed and evaluation."""
    bits: Literal[16, 8, 4, 2] | None = None
    """Quantize the entries that are kept to this many bits. Later tokens stay in the model's
    precision."""
    question: Annotated[Literal["auto", "seen", "hidden"], FirstFormat("seen")] = Field(
        default="auto", validate_default=True
    )
    """Whether the cache is compressed with the question in view (`seen`) or before the question is
    read (`hidden`). `auto` means `hidden` with `match`, since the matched arm's layout never sees
    the question, and otherwise `seen`."""

    @field_validator("question")
    @classmethod
    def _hidden_if_matched(cls, question: str, info: ValidationInfo) -> str:
        return question if question != "auto" else "hidden" if info.data.get("match") else "seen"

    @field_validator("ratio")
    @classmethod
    def _a_share(cls, ratio: float | None) -> float | None:
        if ratio is not None and ratio >= 1:
            raise ValueError(
                "this is the share to evict, so it must be under 1. To keep a quarter, write 0.75."
            )
        return ratio

    @model_validator(mode="after")
    def _one_budget(self) -> Self:
        if len(given := self.budgets) > 1:
            raise error_at((given[1],), f"`{given[0]}` is a budget too. Keep one.")
        return self

    @property
    def budgets(self) -> list[str]:
        """The names of the budget settings that were given."""
        return [n for n in ("ratio", "entries", "bytes", "match") if getattr(self, n) is not None]

    @property
    def observes(self) -> int:
        """How many of the latest queries `keep` and `evict` need."""
        return 0

    @property
    def is_random(self) -> bool:
        """Whether `keep` draws random numbers, so that each seed must be scored."""
        return False

    @property
    def evicts(self) -> bool:
        """Whether `evict` is called. It is not with `bits`, since quantized entries are fixed."""
        return self.bits is None and type(self).evict is not Policy.evict

    def moving_sinks(self, entries: Ints) -> Ints:
        """Return how many of the first tokens take the positions just before the other entries."""
        return np.zeros_like(entries)

    def entries_for(self, tokens: int) -> int:
        """Return the budget in entries per layer and head for a prompt of this length."""
        if self.ratio is None:
            return self.entries or DEFAULT_ENTRIES
        return max(1, int(tokens * (1 - self.ratio)))

    def layer_budgets(self, entries: int, layers: int) -> list[int]:
        """Return each layer's entries per head, lowest first. Their mean is at most `entries`."""
        return [entries] * layers

    @abstractmethod
    def keep(self, layer: LayerKV, entries: int) -> "Tensor":
        """Return the indices of the distinct tokens that stay after the prompt: [kv_heads or 1, n].

        Heads may keep unequal numbers, padded with -1: each at least one, and `entries` at most on
        average. With `bits`, all layers and heads must keep the same number.
        """

    def evict(self, cache: CachedKV, entries: Ints) -> "Tensor | NDArray[np.bool_] | None":
        """Return the slots to empty, or None. This is called after each token that follows `keep`.

        `entries` has the layers' budgets: [layers or 1, batch, 1, 1]. The result is booleans,
        [layers or 1, batch, kv_heads or 1, slots]. A NumPy array avoids a wait for the GPU.
        """
        return None
