"""The queue, while a Prefect or Ray that the user named is away."""

import socket
import time
import uuid
from contextlib import ExitStack

import pytest
from prefect.settings import PREFECT_API_URL, temporary_settings

import mixlab
from mixlab.errors import UnavailableError
from mixlab.flows.flow_runs import FlowRunMonitor
from mixlab.flows.launch import run_plan
from mixlab.lineage import queue
from mixlab.services.servers import BindSettings, local_services
from mixlab.storage import artifact_storage
from tests.api.server import Server
from tests.cluster.nodes import Cluster
from tests.commands import checkpoints_in, wait_until
from tests.examples import write_study


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as held:
        return held.getsockname()[1]


def test_a_refused_connection_to_prefect_is_an_outage():
    address = f"http://127.0.0.1:{free_port()}/api"
    with (
        temporary_settings({PREFECT_API_URL: address}),
        pytest.raises(UnavailableError, match=f"{address} does not answer"),
    ):
        FlowRunMonitor().status(str(uuid.uuid4()))


def test_a_job_whose_ray_goes_away_as_it_starts_is_queued_again(tmp_path, monkeypatch):
    queue.submit(plan := mixlab.plan(write_study(tmp_path)))
    monkeypatch.setenv("RAY_ADDRESS", f"127.0.0.1:{free_port()}")
    monkeypatch.setenv("PREFECT_API_URL", f"http://127.0.0.1:{free_port()}/api")
    results = run_plan(plan, job=queue.jobs()[0])
    assert (results.status, len(queue.jobs())) == ("queued", 1)
    assert "Ray at RAY_ADDRESS" in results.error


@pytest.mark.long
def test_the_queue_waits_for_prefect_and_ray_and_outlasts_rays_head(tmp_path, monkeypatch):
    def wait_for(cause):
        def is_said():
            time.sleep(0.5)
            found = [server.results(study) for study in studies]
            assert {each["status"] for each in found} <= {"queued", "running"}, found
            return found[0]["status"] == "queued" and cause in (found[0]["error"] or "")

        wait_until(is_said, server.process)

    ui = BindSettings(prefect_port=free_port())
    with Cluster(tmp_path) as cluster, ExitStack() as prefect:
        for name, value in cluster.settings.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{free_port()}")
        named = prefect.enter_context(local_services(ui)).environment
        server = Server(tmp_path, named)
        cluster.callback(server.stop)
        mixture = {"shares": {"code": 1}, "tokens": 1000 * 256, "max_epochs": 100}
        changes = {"mixture": mixture, "compute": {"checkpoint_every": 20}}
        studies = [server.submit(write_study(server.data, name=name, **changes)) for name in "ab"]
        wait_for("Ray at RAY_ADDRESS")
        prefect.close()
        cluster.start("head", cpus=2)
        wait_for("Prefect at PREFECT_API_URL")
        assert [job.tries for job in queue.jobs()] == [0, 0]

        prefect.enter_context(local_services(ui))
        wait_until(lambda: checkpoints_in(artifact_storage()), server.process)
        cluster.kill("head")
        wait_for("Ray at RAY_ADDRESS")
        cluster.start("head", cpus=2)
        ended = [server.ended(study) for study in studies]

    assert [(each["status"], each["error"]) for each in ended] == [("finished", None)] * 2
    assert ended[0]["runs"][0]["resumed_from"] >= 20
