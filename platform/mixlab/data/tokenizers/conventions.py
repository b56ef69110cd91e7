"""What a model expects of its tokens, beyond the ids that text has."""

import json
from enum import IntEnum
from typing import Any, NamedTuple, Self

from pydantic import Field

from mixlab.settings import Settings

GENERATION_CONFIG = "generation_config.json"


class Control(IntEnum):
    """Tokens that transforms add. Those that a tokenizer lacks follow its own entries."""

    PRE = 0
    SUF = 1
    MID = 2
    MARKERS = 3
    END_MARKERS = 4


FIM = (Control.PRE, Control.SUF, Control.MID)
MARKERS = (Control.MARKERS, Control.END_MARKERS)
CONTROL_NAMES = tuple(f"<{control.name}>" for control in Control)
"""What an export calls them."""
FIM_NAMES = (
    CONTROL_NAMES[: len(FIM)],
    ("\u2581<PRE>", "\u2581<SUF>", "\u2581<MID>"),  # Code Llama
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder and Granite
)


class Opening(NamedTuple):
    """How a model expects a text to begin."""

    token: int
    always: bool
    """Otherwise the token stands before a document or an empty prompt, and before no other."""


class Conventions(Settings):
    """The defaults describe a model that mixlab trained from scratch."""

    opening: Opening | None = None
    controls: dict[str, int] | None = None
    """The ids of the control tokens that it has learned, by name. None if its table has either
    all of them or nothing after the tokenizer's entries."""
    files: dict[str, str] = Field(default_factory=dict, repr=False)
    """A published model's settings for transformers, as JSON by the name of their file."""

    def file(self, name: str) -> dict[str, Any]:
        settings: dict[str, Any] = json.loads(self.files.get(name, "{}"))
        return settings

    @property
    def ends(self) -> list[int]:
        """The ids at which transformers stops writing."""
        ids = self.file(GENERATION_CONFIG).get("eos_token_id")
        return [ids] if isinstance(ids, int) else list(ids or ())

    def after_training(self, eos: int) -> Self:
        """Training here ends each document with `eos`, so writing must stop there too."""
        if not self.files or eos in self.ends:
            return self
        generation = self.file(GENERATION_CONFIG) | {"eos_token_id": [*self.ends, eos]}
        return self.model_copy(
            update={"files": self.files | {GENERATION_CONFIG: json.dumps(generation)}}
        )
