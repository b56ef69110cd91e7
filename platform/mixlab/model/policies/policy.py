"""What a cache policy is: a budget, and a function that picks each layer's entries."""

from abc import abstractmethod
from typing import TYPE_CHECKING, Annotated, Literal, NamedTuple, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from mixlab.settings import Count, FirstFormat, Method, Real, Text, error_at

if TYPE_CHECKING:
    from torch import Generator, Tensor

DEFAULT_ENTRIES = 2048


class LayerKV(NamedTuple):
    keys: "Tensor"
    """[kv_heads, tokens, dim], after RoPE, in fp32 and on the model's device."""
    queries: "Tensor"
    """[heads, the policy's `observes` last tokens, dim], likewise."""
    earlier: "list[Tensor]"
    """What the layers below it keep."""
    draw: "Generator"
    """Seeded, on the CPU."""


class Policy(Method):
    """Give one budget: `ratio`, `entries`, `bytes` or `match`. With none it is 2,048 entries."""

    ratio: Real | None = Field(default=None, ge=0)
    """The share of the entries to evict: 0.75 keeps a quarter. At least one stays."""
    entries: Count | None = None
    """The entries to keep in each layer and key head."""
    bytes: Count | None = None
    """The size of the cache at the end of the prompt, with scales, offsets and the question."""
    match: Text | None = None
    """As `bytes`, but item by item as measured in this arm, with the same seed and evaluation."""
    bits: Literal[16, 8, 4, 2] | None = None
    """Store what is kept in so many bits. Later tokens stay in the model's precision."""
    question: Annotated[Literal["auto", "seen", "hidden"], FirstFormat("seen")] = Field(
        default="auto", validate_default=True
    )
    """Whether the question is in view when the cache is compressed, or comes afterwards. `auto` is
    `hidden` with `match`, since the matched arm's layout never sees it, and otherwise `seen`."""

    @field_validator("question")
    @classmethod
    def _hidden_if_matched(cls, question: str, info: ValidationInfo) -> str:
        return question if question != "auto" else "hidden" if info.data.get("match") else "seen"

    @field_validator("ratio")
    @classmethod
    def _a_share(cls, ratio: float | None) -> float | None:
        if ratio is not None and ratio >= 1:
            raise ValueError(
                "this is the share to evict, so under 1. For 4 times less, write 0.75."
            )
        return ratio

    @model_validator(mode="after")
    def _one_budget(self) -> Self:
        if len(given := self.budgets) > 1:
            raise error_at((given[1],), f"`{given[0]}` is a budget too. Keep one.")
        return self

    @property
    def budgets(self) -> list[str]:
        return [n for n in ("ratio", "entries", "bytes", "match") if getattr(self, n) is not None]

    @property
    def observes(self) -> int:
        """How many of the last queries `keep` needs."""
        return 0

    @property
    def is_random(self) -> bool:
        """Whether `keep` draws, so that each seed must be scored."""
        return False

    @property
    def rolls(self) -> bool:
        """Whether each new token evicts the oldest one after the sinks."""
        return False

    def moving_sinks(self, entries: int) -> int:
        """How many of the first tokens take the positions just before the others that stay."""
        return 0

    def entries_for(self, tokens: int) -> int:
        if self.ratio is None:
            return self.entries or DEFAULT_ENTRIES
        return max(1, int(tokens * (1 - self.ratio)))

    @abstractmethod
    def keep(self, layer: LayerKV, entries: int) -> "Tensor":
        """Indices of distinct tokens: [kv_heads or 1, 1 to `entries`], as many in every layer."""
