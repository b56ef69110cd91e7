"""The Ray that mixlab starts on this machine, which has `ray[default]` installed."""

import json
import re
import stat
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from mixlab.cluster.guard import guarded_process, scratch_folder
from mixlab.environment import service_environment
from tests.commands import listening, wait_until

OTHERS_SECRETS = (
    *("MIXLAB_DATABASE_URL", "PGPASSWORD", "MIXLAB_UI_PASSWORD", "MIXLAB_API_TOKEN"),
    *("PREFECT_API_AUTH_STRING", "PREFECT_API_KEY", "MLFLOW_TRACKING_PASSWORD"),
)
# The second driver joins as the studies of `mixlab serve` do.
DRIVERS = """
import json, os, subprocess, sys
from pathlib import Path
from mixlab.cluster.connection import connect

os.environ["RAY_ADDRESS"] = connect(Path(sys.argv[1]))
second = '''
import os, ray
from mixlab.cluster.connection import connect
connect(None)
print(ray.get(ray.remote(lambda: os.environ["HOME"]).remote()))
'''
print(json.dumps(subprocess.check_output([sys.executable, "-c", second], text=True)), flush=True)
os.read(0, 1)
os._exit(0)
"""


@pytest.fixture(scope="module")
def local_ray(tmp_path_factory):
    """Yields Ray's processes but its workers, and the HOME of the second driver's worker."""
    scratch, log = scratch_folder(), tmp_path_factory.mktemp("ray") / "log"
    command = [sys.executable, "-c", DRIVERS, str(scratch)]
    # Another test's Ray may have the monitor's usual port.
    environment = service_environment() | {"AUTOSCALER_METRIC_PORT": "0"}
    environment |= dict.fromkeys(OTHERS_SECRETS, "not-for-ray") | {"HF_TOKEN": "for-workers"}
    with (
        log.open("wb") as file,
        guarded_process(command, environment=environment, scratch=scratch, log=file) as guard,
    ):
        answer = guard.stdout.readline()
        assert answer, log.read_text()
        agent = scratch / "ray" / "session_latest" / "logs" / "dashboard_agent.log"
        wait_until(lambda: "Loaded" in agent.read_text())
        wait_until(lambda: "metrics server" in agent.with_name("monitor.log").read_text())
        below = psutil.Process(guard.pid).children(recursive=True)
        lasting = [process for process in below if not is_worker(process)]
        assert listening(below) <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
        yield lasting, json.loads(answer)


def is_worker(process):
    with suppress(psutil.NoSuchProcess):
        return re.search(r"ray::IDLE|ray::<|_worker\.py|^$", " ".join(process.cmdline()[:3]))
    return True


def test_it_opens_only_the_ports_of_a_ray_without_the_extra(local_ray):
    """The extra would add three on the dashboard's agent and one on the dashboard."""
    ports = [
        re.search(r"gcs_server|raylet|monitor|RuntimeEnv|(?i:dashboard)| -c ", command)[0]
        for process in local_ray[0]
        for connection in process.net_connections()
        if connection.status == psutil.CONN_LISTEN and (command := " ".join(process.cmdline()))
    ]
    assert sorted(ports) == [" -c ", "RuntimeEnv", "gcs_server", "monitor", "raylet", "raylet"]


def test_it_gets_only_the_workers_secrets_and_its_folder_stays_private(local_ray):
    driver, *of_ray = local_ray[0]
    assert stat.S_IMODE(Path(driver.cmdline()[-1]).stat().st_mode) == 0o700
    assert not [process for process in of_ray if "not-for-ray" in process.environ().values()]
    (raylet,) = (process for process in of_ray if process.name() == "raylet")
    assert raylet.environ()["HF_TOKEN"] == "for-workers"


def test_the_head_has_a_private_home_and_every_drivers_workers_have_the_users(local_ray):
    processes, of_worker = local_ray
    assert of_worker.splitlines()[-1] == str(Path.home())
    (head,) = (p for p in processes if "--modules-to-load=UsageStatsHead" in p.cmdline())
    assert (Path(head.environ()["HOME"]) / "ray_bootstrap_config.yaml").read_text() == "{}"
