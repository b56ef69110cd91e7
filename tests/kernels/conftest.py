import pytest
import torch
from torch.nn.attention import flex_attention

from mixlab.kernels import choice, flex
from tests.kernels import varlen


@pytest.fixture
def fresh_choices(monkeypatch):
    """No kernel is chosen yet, and what the test chooses is forgotten."""
    monkeypatch.setattr(choice, "_choices", {})
    choice._own_trial.cache_clear()
    yield choice._choices
    choice._own_trial.cache_clear()


@pytest.fixture
def flash_on_cpu():
    """Only a GPU has the flash operator, so dense attention takes its place on the CPU."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", varlen.forward, "CPU")
        library.impl("_flash_attention_backward", varlen.backward, "CPU")
        yield


@pytest.fixture
def flex_on_cpu(monkeypatch):
    """FlexAttention has a backward pass on the CPU only as traced operators, without Inductor."""
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *tensors: None)
    traced = torch.compile(flex_attention.flex_attention, fullgraph=True, backend="aot_eager")
    monkeypatch.setattr(flex, "_compiled", lambda: traced)
