import pytest
import torch

from mixlab.model.architecture import SIZES, ModelSettings
from mixlab.model.decoder import Decoder, Rotation
from mixlab.model.weights import load_decoder, save_decoder
from tests.examples import CPU, architecture, lively_model


@pytest.mark.parametrize("size", SIZES)
def test_presets_have_the_parameters_that_the_plan_counts(size):
    shape = ModelSettings(size=size, attention="gist").resolve(1000)
    with torch.device("meta"):
        assert sum(weight.numel() for weight in Decoder(shape).parameters()) == shape.parameters
    if size != "tiny":
        named = float(size[:-1]) * {"m": 1e6, "b": 1e9}[size[-1]]
        assert shape.block_weights == pytest.approx(named, rel=0.08)


def test_arms_with_one_seed_start_with_the_same_shared_weights():
    full, gist, other = (
        Decoder.new(architecture(layout), seed, CPU).state_dict()
        for layout, seed in (("full", 1), ("gist", 1), ("full", 2))
    )
    assert gist.keys() - full.keys() == {"added"}
    assert all(torch.equal(full[name], gist[name]) for name in full)
    assert not torch.equal(full["embedding"], other["embedding"])
    assert not torch.equal(full["embedding"], full["head"])


def test_fault_2_a_gist_is_no_entry_of_a_full_sixteen_bit_vocabulary():
    model = lively_model("gist", vocab_size=65536, layers=1)
    assert model.logits(torch.tensor([[65535, 0, 1, 2, 3]])).shape == (1, 5, 65536)


def test_fault_24_bf16_keeps_neighbouring_positions_apart():
    positions, x = torch.tensor([[256, 257, 4095]]), torch.ones(1, 3, 1, 64, dtype=torch.bfloat16)
    with torch.autocast("cpu", torch.bfloat16):
        turned = Rotation.at(positions, 64, 10_000.0).turn(x)
    angles = positions[0, :, None] * 10_000.0 ** (-torch.arange(32, dtype=torch.float64) / 32)
    exact = torch.cat([angles.cos() - angles.sin(), angles.sin() + angles.cos()], dim=-1)
    torch.testing.assert_close(turned[0, :, 0].double(), exact, rtol=2**-8, atol=1e-6)


@pytest.mark.parametrize("tied", [False, True])
def test_a_saved_model_loads_whole(tmp_path, tied):
    model, tokens = lively_model("gist", tie_embeddings=tied), torch.arange(12)[None]
    save_decoder(model, tmp_path)
    assert torch.equal(load_decoder(tmp_path, CPU).logits(tokens), model.logits(tokens))
