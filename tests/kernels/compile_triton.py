"""Compiles the kernels for cards that are not here. The interpreter must be off for that."""

import itertools
import re
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from mixlab.kernels import triton_kernels
from mixlab.kernels.triton_launch import DTYPES, constants, tunings

SHARED_BYTES = {80: 163 * 1024, 90: 227 * 1024}
TYPES = {torch.bfloat16: "*bf16", torch.float16: "*fp16", torch.float32: "*fp32"}
OTHERS = {"Lse": "*fp32", "Delta": "*fp32", "scale": "fp32"}
OTHERS |= dict.fromkeys(["Ranges", "Bounds", "Blocks"], "*i32")


def compiled(kernel, card, dtype, dim, tuning):
    function = getattr(triton_kernels, kernel)
    q = torch.empty(1, 32, 0, dim, dtype=dtype)
    fixed = constants(kernel, q, q[:, :8], ranges=3)
    signature = {
        name: "constexpr"
        if name in fixed
        else OTHERS.get(name, TYPES[dtype] if name[0].isupper() else "i32")
        for name in function.arg_names
    }
    # As at a real launch: aligned loads are pipelined, and that is what takes shared memory.
    aligned = {
        (index,): [["tt.divisibility", 16]]
        for index, kind in enumerate(signature.values())
        if kind not in ("constexpr", "fp32")
    }
    source = ASTSource(function, signature, fixed, aligned)
    return triton.compile(source, GPUTarget("cuda", card, 32), tuning)


if __name__ == "__main__":
    choices = [(d, dim, tuning) for d in DTYPES for dim in (128, 48) for tuning in tunings(d)]
    if sys.argv[1] == "one":
        choices = [(torch.bfloat16, 128, tunings(torch.bfloat16)[-1])]
    kernels = ["forward", "backward_queries", "backward_keys"]
    for kernel, card, choice in itertools.product(kernels, SHARED_BYTES, choices):
        binary = compiled(kernel, card, *choice)
        print(kernel, card, *choice, binary.metadata.shared, end=" ", flush=True)
        assert binary.metadata.shared <= SHARED_BYTES[card]
        assert not re.search(r"\s(atom|red)\.", binary.asm["ptx"])
        print("fits")
