from functools import partial

import pytest
import torch

from tests.rehearsal.pretend_card import build_library, run_with_library


@pytest.fixture(scope="session")
def with_pretend_card(tmp_path_factory):
    """`with_pretend_card(function, folder)` runs a function that may enter `pretend_card()`."""
    if torch.backends.cuda.is_built():
        pytest.skip("The pretend card needs a CPU build of PyTorch. Use `make check-gpu`.")
    return partial(run_with_library, build_library(tmp_path_factory.mktemp("card")))
