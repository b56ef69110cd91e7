"""Compiles the kernels for cards that are not here. The interpreter must be off for that."""

import itertools
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from mixlab.kernels.backends import TRITON_DTYPES, triton_kernels
from mixlab.kernels.backends.triton_configs import DIMS, KERNELS, RANGES, launch_config

SHARED_BYTES = {80: 163 * 1024, 90: 227 * 1024}
TYPES = {torch.bfloat16: "*bf16", torch.float16: "*fp16", torch.float32: "*fp32"}
OTHERS = {"Lse": "*fp32", "Delta": "*fp32", "scale": "fp32"}
OTHERS |= dict.fromkeys(["Ranges", "Bounds", "Blocks"], "*i32")


def configurations(which):
    """`every` one that can be launched, or `one` of each kernel for each card."""
    shapes = itertools.product(TRITON_DTYPES, DIMS, RANGES)
    if which == "one":
        shapes = [(torch.bfloat16, 128, 3)]
    for (dtype, dim, ranges), kernel, card in itertools.product(shapes, KERNELS, SHARED_BYTES):
        config = launch_config(kernel, dtype, dim, hopper=card == 90)
        fixed = {"RANGES": ranges, "DIM": dim, "BLOCK_Q": config.block_q, "BLOCK_K": config.block_k}
        for options in config.options()[-1 if which == "one" else 0 :]:
            yield kernel, card, dtype, fixed, options


def compiled(kernel, card, dtype, fixed, tuning):
    function = getattr(triton_kernels, kernel)
    signature = {
        name: "constexpr"
        if name in fixed
        else OTHERS.get(name, TYPES[dtype] if name[0].isupper() else "i32")
        for name in function.arg_names
    }
    # As at a real launch: aligned loads are pipelined, and that is what takes shared memory.
    aligned = {
        (index,): [["tt.divisibility", 16]]
        for index, (name, kind) in enumerate(signature.items())
        if kind not in ("constexpr", "fp32") and name not in triton_kernels.ANY_VALUE
    }
    source = ASTSource(function, signature, fixed, aligned)
    return triton.compile(source, GPUTarget("cuda", card, 32), tuning)


def resources(binary):
    """A thread's registers, and the bytes of stack into which it spills."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return tuple(map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()))


if __name__ == "__main__":
    for configuration in configurations(sys.argv[1]):
        binary = compiled(*configuration)
        (registers, stack), shared = resources(binary), binary.metadata.shared
        print(*configuration, f"{registers=} {stack=} {shared=}", end=" ", flush=True)
        assert stack == 0
        assert shared <= SHARED_BYTES[configuration[1]]
        assert not re.search(r"\s(atom|red)\.", binary.asm["ptx"])
        print("fits")
