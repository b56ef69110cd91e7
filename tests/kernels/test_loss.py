import pytest
import torch
from torch.nn import functional

from mixlab.kernels.loss import chunked_loss


@pytest.mark.parametrize("chunk", [1, 7, None])
def test_loss_and_gradients_equal_the_plain_ones(chunk):
    torch.manual_seed(0)
    hidden, weight = (
        torch.randn(45, 16, requires_grad=True),
        torch.randn(99, 16, requires_grad=True),
    )
    targets = torch.randint(0, 99, (45,))
    targets[::6] = -1
    total, each = chunked_loss(hidden, weight, targets, chunk)
    logits = hidden.double() @ weight.double().T
    plain = functional.cross_entropy(logits, targets, ignore_index=-1, reduction="none")
    torch.testing.assert_close(each, plain.float())
    torch.testing.assert_close(
        torch.autograd.grad(total * 0.3, (hidden, weight)),
        torch.autograd.grad(plain.sum() * 0.3, (hidden, weight)),
    )
