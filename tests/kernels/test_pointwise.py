import pytest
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


def assert_rounded_once(found, exact):
    torch.testing.assert_close(found.double(), exact, rtol=2**-8, atol=1e-5)


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("weights", [torch.bfloat16, torch.float32])
def test_rms_norm_of_a_bf16_residual_is_rounded_once(weights, traced):
    x, weight, grad = leaves((6, 512), (512,), (6, 512))
    given, grad = (x.bfloat16(), weight.to(weights)), grad.detach().bfloat16()
    norm = torch.compile(rms_norm, fullgraph=True, backend="eager") if traced else rms_norm
    found, wide = norm(*given, 1e-5), [each.double() for each in given]
    exact = functional.rms_norm(wide[0], [512], wide[1], 1e-5)
    assert found.dtype == torch.bfloat16
    assert_rounded_once(found, exact)
    gradients = torch.autograd.grad(found, given, grad), torch.autograd.grad(exact, wide, grad)
    for pair in zip(*gradients, strict=True):
        assert_rounded_once(*pair)


def test_bf16_is_rotated_by_fp32_tables_and_bf16_tables_are_refused():
    x, angles = leaves((2, 5, 3, 8), (2, 5, 1, 4))
    x, cos, sin = x.bfloat16(), angles.detach().cos(), angles.detach().sin()
    found = rotate(x, cos.float(), sin.float())
    assert found.dtype == torch.bfloat16
    assert_rounded_once(found, rotate(x.double(), cos, sin))
    with pytest.raises(ValueError, match="must stay in fp32"):
        rotate(x, cos.bfloat16(), sin.bfloat16())
