import os
import shutil
import signal
import tempfile
import uuid
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from unittest import mock

import botocore.session
import pytest
import torch
from hypothesis import settings
from sqlalchemy import make_url

from infra.local import Stack
from mixlab.lineage.db.database import engine
from mixlab.services.servers import BindSettings, local_services
from tests.forks import fork_servers
from tests.startup import sitecustomize
from tests.views import Tracked

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)
# Each new S3 client would parse botocore's descriptions of the API again.
botocore.session.create_loader = cache(botocore.session.create_loader)
_SERVICES = ExitStack()
_MEMORY = Path("/dev/shm")

# Tests never reach the developer's own services.
for name in list(os.environ):
    if name.startswith(("RAY_", "PREFECT_", "MLFLOW_", "MIXLAB_", "AWS_", "PG")):
        del os.environ[name]
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
os.environ |= {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "PYTHONPATH": os.pathsep.join(
        filter(None, [str(Path(sitecustomize.__file__).parent), os.environ.get("PYTHONPATH")])
    ),
}


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    """Keep the tests' files in memory if it has room, since a disk makes every fsync wait.

    They are removed at the end. To look at them afterwards, name a folder with `--basetemp`.
    """
    if config.option.basetemp or not os.access(_MEMORY, os.W_OK):
        return
    may_execute = not os.statvfs(_MEMORY).f_flag & os.ST_NOEXEC
    if may_execute and shutil.disk_usage(_MEMORY).free > 10 << 30:
        config.option.basetemp = folder = tempfile.mkdtemp(prefix="pytest-", dir=_MEMORY)
        config.add_cleanup(partial(shutil.rmtree, folder, ignore_errors=True))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Under xdist, the tests of a file share a worker, and so do all that use a costly fixture.

    Those of `services` go first, since they are the longest group.
    """
    items.sort(key=lambda item: "services" not in item.fixturenames)
    for item in items:
        costly = (name for name in ("services", "with_pretend_card") if name in item.fixturenames)
        item.add_marker(pytest.mark.xdist_group(next(costly, item.module.__name__)))


@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown(nextitem):
    """Even when idle, the services take a tenth of a core."""
    if nextitem is None or "services" not in nextitem.fixturenames:
        _SERVICES.close()


def pytest_make_parametrize_id(val, argname):
    """Workers must agree on each test's name, and compressed bytes hold the time of day."""
    return argname if isinstance(val, bytes) else None


@pytest.fixture(autouse=True)
def _environment():
    """No test leaves an address behind for the next, in whatever order its patches are undone."""
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("MIXLAB_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture(scope="session")
def stack(tmp_path_factory):
    """One real Postgres and S3 for all tests."""
    started = Stack(tmp_path_factory.mktemp("infra"))
    try:
        started.up()
        yield started
    finally:
        started.stop("weed", signal.SIGKILL)  # in order, it takes a quarter of a minute
        started.down()


@pytest.fixture(scope="session")
def new_team(stack):
    """Gives the settings of an empty database and an empty prefix."""

    def settings():
        stack.create_database(name := f"test_{uuid.uuid4().hex[:12]}")
        return stack.aws_settings() | {
            "MIXLAB_DATABASE_URL": stack.database_url(name),
            "MIXLAB_ARTIFACTS": f"s3://mixlab/{name}",
        }

    return settings


@pytest.fixture
def team(new_team, monkeypatch):
    for name, value in (settings := new_team()).items():
        monkeypatch.setenv(name, value)
    yield settings
    engine(make_url(settings["MIXLAB_DATABASE_URL"]).set(drivername="postgresql+psycopg")).dispose()


@pytest.fixture(params=["laptop", "team"])
def backend(request):
    """SQLite with a folder, and then Postgres with S3."""
    if request.param == "team":
        request.getfixturevalue("team")
    return request.param


@pytest.fixture(scope="session")
def services(tmp_path_factory, stack):
    """The environment that names one real Prefect server, Ray cluster and MLflow for all tests."""
    folder = tmp_path_factory.mktemp("services")
    own = {"MLFLOW_TRACKING_URI": f"sqlite:///{folder}/mlflow.db", **stack.aws_settings()}
    # The path of a socket must be short, and those of pytest's folders are not.
    own[sitecustomize.SERVERS] = _SERVICES.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (own | {"MIXLAB_HOME": str(folder)}).items():
            patch.setenv(name, value)
        patch.setenv("MIXLAB_UI_PASSWORD", "the tests' password")
        started = _SERVICES.enter_context(
            local_services(BindSettings(prefect_port=0, mlflow_port=0))
        )
        _SERVICES.enter_context(
            fork_servers(os.environ | started.environment, folder / "forks.log")
        )
    return started.environment | own


@pytest.fixture(scope="session")
def tracked(services):
    return Tracked(services["MLFLOW_TRACKING_URI"])
