import numpy as np
import pytest
import torch

from mixlab.kernels.transfer import to_pinned


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_an_array_is_pinned_only_for_a_gpu_that_is_there(device):
    array = np.arange(12, dtype=np.int32).reshape(3, 4)[:, 1:]
    tensor = to_pinned(array, torch.device(device))
    assert (tensor.is_cpu, tensor.dtype, tensor.tolist()) == (True, torch.int32, array.tolist())
    assert tensor.is_pinned() == (device == "cuda" and torch.cuda.is_available())
