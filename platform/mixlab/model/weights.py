"""A decoder on disk: `architecture.json` beside `model.safetensors`."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from mixlab.errors import MixlabError
from mixlab.model.architecture import Architecture
from mixlab.model.decoder import Decoder

FORMAT = 1


def save_decoder(model: Decoder, folder: Path) -> None:
    description = {"format": FORMAT, "architecture": model.architecture.model_dump(mode="json")}
    (folder / "architecture.json").write_text(json.dumps(description, indent=2))
    save_file(model.state_dict(), folder / "model.safetensors")


def load_decoder(folder: Path, device: torch.device) -> Decoder:
    description = json.loads((folder / "architecture.json").read_text())
    if description["format"] > FORMAT:
        raise MixlabError(f"{folder} was written by a newer mixlab. Upgrade to read it.")
    with torch.device("meta"):
        model = Decoder(Architecture.model_validate(description["architecture"]))
    model.to_empty(device=device).load_state_dict(load_file(folder / "model.safetensors"))
    return model
