import torch
from torch.nn import functional

from mixlab.kernels.pointwise import rms_norm, rotate


def leaves(*shapes):
    torch.manual_seed(0)
    return [(torch.randn(shape, dtype=torch.float64) + 1).requires_grad_() for shape in shapes]


def test_rms_norm_and_its_gradients():
    x, weight = leaves((2, 5, 8), (8,))
    torch.testing.assert_close(rms_norm(x, weight, 0.1), functional.rms_norm(x, [8], weight, 0.1))
    assert torch.autograd.gradcheck(lambda x, weight: rms_norm(x[:, 1:], weight, 0.1), (x, weight))


def test_rotation_and_its_gradient():
    x, angles = leaves((2, 5, 3, 8), (2, 5, 1, 4))
    cos, sin = angles.detach().cos(), angles.detach().sin()
    turned = torch.complex(*x.chunk(2, dim=-1)) * torch.complex(cos, sin)
    torch.testing.assert_close(rotate(x, cos, sin), torch.cat([turned.real, turned.imag], dim=-1))
    assert torch.autograd.gradcheck(lambda x: rotate(x, cos, sin), (x,))
