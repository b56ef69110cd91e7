import json
import os
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from mixlab.cluster.guard import guarded, scratch_folder
from mixlab.environment import service_environment

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)

# Tests never reach the developer's own services.
for name in list(os.environ):
    if name.startswith(("RAY_", "PREFECT_", "MLFLOW_", "MIXLAB_")):
        del os.environ[name]
os.environ |= {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "1"}


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("MIXLAB_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture(scope="session")
def services(tmp_path_factory):
    """The environment that names one real Prefect server, Ray cluster and MLflow for all tests."""
    folder, scratch = tmp_path_factory.mktemp("services"), scratch_folder()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MIXLAB_HOME", str(folder))
        environment = service_environment()
    command = [sys.executable, str(Path(__file__).parent / "services.py"), str(scratch)]
    with (
        (folder / "log").open("wb") as log,
        guarded(command, environment=environment, scratch=scratch, log=log) as guard,
    ):
        line = guard.stdout.readline()
        assert line, (folder / "log").read_text()
        named = json.loads(line)
        del named["MIXLAB_HOME"]
        yield named | {"MLFLOW_TRACKING_URI": f"sqlite:///{folder / 'mlflow.db'}"}
