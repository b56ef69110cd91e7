"""What a checkpoint holds of a model and its optimizer, by parameter name and without pickles."""

from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from mixlab.model.decoder import Decoder
from mixlab.model.weights import save_decoder


def save_state(model: Decoder, optimizer: torch.optim.Optimizer, folder: Path) -> None:
    save_decoder(model, folder)
    moments = {
        f"{name}/{part}": value
        for name, parameter in model.named_parameters()
        for part, value in optimizer.state[parameter].items()
    }
    save_file(moments, folder / "optimizer.safetensors")


def load_state(model: Decoder, optimizer: torch.optim.Optimizer, folder: Path) -> None:
    model.load_state_dict(load_file(folder / "model.safetensors"))
    parameters = dict(model.named_parameters())
    for key, value in load_file(folder / "optimizer.safetensors").items():
        name, part = key.split("/")
        optimizer.state[parameters[name]][part] = value.to(parameters[name].device, copy=True)
