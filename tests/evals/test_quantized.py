from pathlib import Path

import pytest
import torch

import mixlab
from mixlab.evals.fake_quant import Quantization, fake_quantize
from mixlab.evals.probes import outlier_statistics
from mixlab.lineage.recorder import StudyRecorder
from mixlab.report.finalize import StudyEnding, finalize_study, write_report
from tests.commands import as_json
from tests.examples import lively_model, recorded, write_study


@pytest.mark.parametrize(("bits", "group"), [(8, None), (4, 16), (4, 7)])
def test_rounding_errs_by_half_a_step_and_uses_no_more_levels_than_its_bits(bits, group):
    x = torch.randn(5, 600, generator=torch.Generator().manual_seed(0))
    x[0], x[1, 0] = 0, 100
    parts = (each.split(group or 600, -1) for each in (x, fake_quantize(x, bits, group)))
    for before, after in zip(*parts, strict=True):
        steps = before.abs().amax(-1) / (2 ** (bits - 1) - 1)
        assert ((after - before).abs().amax(-1) <= steps * 0.5001).all()
        assert max(len(row.unique()) for row in after) < 2**bits


def test_simulated_arithmetic_equals_integer_arithmetic():
    matrix = (model := lively_model()).matrices()["blocks.0.up"]
    x, weight = (
        torch.randn(3, 32, generator=torch.Generator().manual_seed(0)),
        matrix.weight.detach(),
    )
    of_x, of_weight = (each.abs().amax(-1, keepdim=True) / 127 for each in (x, weight))
    exact = (x / of_x).round().int() @ (weight / of_weight).round().int().T * of_x * of_weight.T
    embedding = model.embedding.detach().clone()
    Quantization.model_validate("w8a8").apply(model)
    torch.testing.assert_close(matrix(x), exact)
    assert torch.equal(model.embedding, embedding)


def test_a_planted_outlier_is_found_in_its_layer_alone():
    model = lively_model()
    with torch.no_grad():
        for block in model.blocks:
            block.attention_norm.weight.fill_(1)
        model.blocks[1].attention_norm.weight[5] = 100
    found = {row["matrix"]: row for row in outlier_statistics(model, [list(range(30))])}
    plain, planted = found["blocks.0.query"], found["blocks.1.query"]
    assert (plain["outlier_channels"], planted["outlier_channels"]) == (0, 1)
    assert (plain["input_rms"], plain["input_kurtosis"]) == pytest.approx((1, 3), rel=0.2)
    assert planted["input_kurtosis"] > 30


def test_a_study_trains_once_and_pairs_its_quantized_arms(tmp_path):
    (tmp_path / "t.csv").write_text("question,answer\nthe people,will\nour,law\n")
    arms = [{"name": "fp32"}] + [
        {"name": how, "set": {"evals.bpb.quantize": how, "evals.t.quantize": how}}
        for how in ("w8a8", "w4")
    ]
    plan = recorded(write_study(tmp_path, evals=["bpb", "t.csv"], arms=arms))
    assert len({run.train.key for run in plan.runs}) == 1
    found = write_report(record := StudyRecorder(plan), finalize_study(record, StudyEnding()))
    for metric in ("bpb/text", "t/likelihood"):
        fine, coarse = (abs(e.difference) for e in found.effects if e.metric == metric)
        assert 0 < fine < coarse < 0.1
    assert any("simulated" in note for note in found.notes)
    assert Path(found.report).read_text().count("blocks.0.down") == 1
    alone = as_json("eval", found.runs[0].id, tmp_path / "t.csv", "--quantize", "w4")
    assert alone["tasks"]["t"]["metrics"]["likelihood"] == pytest.approx(
        found.runs[2].metrics["t/likelihood"]
    )
    assert (alone["arithmetic"], len(alone["outliers"])) == ("simulated", 7)
    with pytest.raises(mixlab.InputError, match="no quantization 'int3'"):
        mixlab.load(write_study(tmp_path, evals=[{"quantize": "int3"}]))
