import pytest
import torch

from mixlab.train.optimizers.muon_update import MuonOptimizer


@pytest.mark.parametrize("shape", [(24, 64), (64, 24)])
def test_muon_follows_pytorchs_to_within_its_bf16(shape):
    torch.manual_seed(0)
    start = torch.randn(shape)
    ours, theirs = start.clone().requires_grad_(), start.clone().requires_grad_()
    optimizers = [
        MuonOptimizer([ours], 0.95, 0.1),
        torch.optim.Muon([theirs], weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
    ]
    for _ in range(5):
        ours.grad = torch.randn(shape)
        theirs.grad = ours.grad.clone()
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = 0.1
            optimizer.step()
    assert (ours - theirs).norm() < 0.02 * (theirs - start).norm()
