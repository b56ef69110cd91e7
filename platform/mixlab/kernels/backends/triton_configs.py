"""The block sizes, warps and pipeline depths with which the Triton kernels can be launched.

They are the largest found at which no register spills on sm_80 or sm_90. The tests compile every
one of them, so run the long ones after changing a number here or a line of a kernel.
"""

from typing import NamedTuple

import torch

KERNELS = ("forward", "backward_queries", "backward_keys")
DIMS = (32, 64, 128)
RANGES = (1, 3)
MAX_BLOCK = 128


class LaunchConfig(NamedTuple):
    block_q: int
    block_k: int
    warps: int
    stages: tuple[int, ...]
    """The pipeline depths. Triton times each on first use, and saves the fastest on disk."""
    registers: int | None = None
    """A thread's registers. If unset, the assembler may spill to fit more blocks on an SM."""

    def options(self) -> list[dict[str, int | None]]:
        """Return Triton's options for each pipeline depth."""
        fixed = {"num_warps": self.warps, "maxnreg": self.registers}
        return [{**fixed, "num_stages": stages} for stages in self.stages]


# Exact fp32 products use no tensor cores, and hold their operands in registers.
FP32_CONFIGS = {
    "forward": LaunchConfig(32, 16, 8, (2,)),
    "backward_queries": LaunchConfig(16, 16, 4, (2,), registers=255),
    "backward_keys": LaunchConfig(16, 32, 8, (2,), registers=255),
}


def launch_config(kernel: str, dtype: torch.dtype, dim: int, hopper: bool) -> LaunchConfig:
    """Hopper multiplies straight from shared memory, which leaves registers for larger blocks."""
    if dtype == torch.float32:
        return FP32_CONFIGS[kernel]
    if kernel == "backward_keys":
        if hopper:
            return LaunchConfig(32 if dim == 128 else 64, 128, 8, (2, 3))
        return LaunchConfig(64, 64, 8, (2, 3)) if dim == 128 else LaunchConfig(32, 128, 8, (2, 3))
    if kernel == "backward_queries" and dim == 128 and not hopper:
        return LaunchConfig(64, 32, 4, (2, 3))
    return LaunchConfig(128, 64, 8, (2, 3))


def is_hopper(device: torch.device) -> bool:
    is_gpu = device.type == "cuda" and torch.cuda.is_available()
    return is_gpu and torch.cuda.get_device_capability(device)[0] == 9
