import pytest
import torch

from mixlab.model.precision import cast_for_inference
from tests.examples import lively_model
from tests.model.test_extensions import ADAPTERS, MERGES, TOKENS, adapted, merged, stirred


@pytest.mark.parametrize("extension", [*MERGES[1:], *ADAPTERS], ids=str)
@torch.no_grad()
def test_only_routers_and_ia3_scales_stay_in_fp32(extension):
    dense = lively_model()
    model = adapted(dense, extension) if extension in ADAPTERS else merged([dense] * 3, extension)
    expected = stirred(model, "adapter").logits(TOKENS)
    found = cast_for_inference(model, "bf16").logits(TOKENS)
    kept = {n.split(".")[-1] for n, w in model.named_parameters() if w.dtype == torch.float32}
    assert kept == (
        {"shift"} if extension == "ia3" else set() if extension in ADAPTERS else {"router"}
    )
    assert (found - expected).abs().mean() < 0.03
