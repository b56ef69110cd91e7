"""A linear layer that uses every CPU core even for a single token."""

import math

import torch
from torch import Tensor
from torch.nn import functional

MIN_SPLIT = 2**16  # entries; a smaller matrix is done before a second thread has started


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `functional.linear`, and split a single token's product among the CPU's cores.

    Decoding is bound by reading the weights, and BLAS may leave a matrix-vector product to one
    core. A batched product over blocks of the matrix's rows uses all of them.
    """
    lone = x.numel() == x.shape[-1] and x.is_cpu and not torch.is_grad_enabled()
    if not lone or weight.numel() < MIN_SPLIT:
        return functional.linear(x, weight, bias)
    parts = math.gcd(torch.get_num_threads(), len(weight))
    blocks = weight.view(parts, -1, weight.shape[1]).mT
    out = torch.bmm(x.reshape(1, 1, -1).expand(parts, 1, -1), blocks).view(*x.shape[:-1], -1)
    return out if bias is None else out + bias
