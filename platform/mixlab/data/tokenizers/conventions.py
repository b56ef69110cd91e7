"""The special tokens that a model expects: its first token, control tokens and stop tokens."""

import json
from enum import IntEnum
from typing import Any, NamedTuple, Self

from pydantic import Field

from mixlab.settings import Settings

GENERATION_CONFIG = "generation_config.json"


class Control(IntEnum):
    """The control tokens that transforms add. Any that a tokenizer lacks follow its vocabulary."""

    PRE = 0
    SUF = 1
    MID = 2
    MARKERS = 3
    END_MARKERS = 4


FIM = (Control.PRE, Control.SUF, Control.MID)
MARKERS = (Control.MARKERS, Control.END_MARKERS)
CONTROL_NAMES = tuple(f"<{control.name}>" for control in Control)
"""The control tokens' names in an exported tokenizer."""
FIM_NAMES = (
    CONTROL_NAMES[: len(FIM)],
    ("\u2581<PRE>", "\u2581<SUF>", "\u2581<MID>"),  # Code Llama
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder and Granite
)


class Opening(NamedTuple):
    """The token with which a model expects a text to begin."""

    token: int
    always: bool
    """Whether every text begins with it. Otherwise only documents and empty prompts do."""


class Conventions(Settings):
    """A model's use of special tokens. The defaults describe a model trained from scratch."""

    opening: Opening | None = None
    controls: dict[str, int] | None = None
    """The ids of the control tokens that the model has learned, by name.

    None means that its embedding table has either all of them or none after the vocabulary.
    """
    files: dict[str, str] = Field(default_factory=dict, repr=False)
    """A pretrained model's settings for transformers, as JSON text by file name."""

    def file(self, name: str) -> dict[str, Any]:
        settings: dict[str, Any] = json.loads(self.files.get(name, "{}"))
        return settings

    @property
    def ends(self) -> list[int]:
        """The ids at which transformers stops generating."""
        ids = self.file(GENERATION_CONFIG).get("eos_token_id")
        return [ids] if isinstance(ids, int) else list(ids or ())

    def after_training(self, eos: int) -> Self:
        """Add `eos` to the stop tokens, since mixlab's training ends each document with it."""
        if not self.files or eos in self.ends:
            return self
        generation = self.file(GENERATION_CONFIG) | {"eos_token_id": [*self.ends, eos]}
        return self.model_copy(
            update={"files": self.files | {GENERATION_CONFIG: json.dumps(generation)}}
        )
