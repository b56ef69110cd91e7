import os
from contextlib import ExitStack

import pytest
import torch
from hypothesis import settings

from mixlab.flows.services import local_services

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)

# Tests never reach the developer's own services.
for name in list(os.environ):
    if name.startswith(("RAY_", "PREFECT_", "MLFLOW_", "MIXLAB_")):
        del os.environ[name]
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
os.environ |= {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "1"}


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("MIXLAB_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture(scope="session")
def services(tmp_path_factory):
    """The environment that names one real Prefect server, Ray cluster and MLflow for all tests."""
    with ExitStack() as stack:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("MIXLAB_HOME", str(tmp_path_factory.mktemp("services")))
            named = stack.enter_context(local_services())
        yield named
