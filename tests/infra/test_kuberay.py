"""The head, a worker and the server of kuberay.yaml, started on loopback by their own commands."""

import os
import secrets
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from types import SimpleNamespace

import httpx
import psutil
import pytest

from infra.local import _free_ports
from mixlab.cluster.guard import scratch_folder
from mixlab.cluster.hardware import Hardware, find_hardware
from mixlab.environment import service_environment
from tests.commands import as_json, command, listening, start, wait_until
from tests.examples import write_study
from tests.infra.hub import ADDRESS, gated_hub
from tests.infra.kuberay import (
    environment_of,
    kubernetes_api,
    ray_cluster,
    ray_command,
    ray_container,
)

pytestmark = pytest.mark.long

RAY_TOKEN, WORKER_TOKEN, SERVER_TOKEN = (f"secret{secrets.token_hex(16)}" for _ in range(3))


def answer(port, path, method="GET", token=None, **options):
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    url = f"http://127.0.0.1:{port}{path}"
    options |= {"trust_env": False, "verify": False, "timeout": 60}  # no certificates to load
    return httpx.request(method, url, headers=headers, **options)


def is_healthy(port, path="/api/healthz"):
    """Probes as the kubelet does, without any token."""
    with suppress(httpx.TransportError):
        return answer(port, path).status_code == 200
    return False


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder, spec = tmp_path_factory.mktemp("kuberay"), ray_cluster()["spec"]
    head, worker = spec["headGroupSpec"], spec["workerGroupSpecs"][-1]
    gcs, dashboard, client, metrics, *agents = _free_ports(6)
    address = f"127.0.0.1:{gcs}"
    study = write_study(
        folder, sources={"text": ADDRESS, "code": "builtin:python"}, compute={"device": "cpu"}
    )
    with ExitStack() as stack:
        text = (folder / "text.jsonl").read_bytes()
        hub, readers = stack.enter_context(gated_hub(text, [WORKER_TOKEN, SERVER_TOKEN]))

        def environment(group, index, hub_token):
            stored = {"mixlab": {"auth_token": RAY_TOKEN}, "mixlab-hub": {"HF_TOKEN": hub_token}}
            given = environment_of(group["template"]["spec"]["containers"][index], stored)
            here = {"RAY_ADDRESS": address, "HF_ENDPOINT": hub, "MIXLAB_HOME": str(folder / "home")}
            return service_environment() | given | here | {"DASHBOARD_METRIC_PORT": str(metrics)}

        on_head = {"head": True, "no-monitor": True, "port": gcs, "ray-client-server-port": client}
        on_head |= {"dashboard-host": "127.0.0.1", "dashboard-port": dashboard}
        folders = []
        for group, options, agent in zip(
            (head, worker), (on_head, {"address": address, "num-cpus": 1}), agents, strict=True
        ):
            options |= {"node-ip-address": "127.0.0.1", "dashboard-agent-listen-port": agent}
            options |= {"min-worker-port": 0, "max-worker-port": 0}
            log, own = folder / f"{len(folders)}.log", environment(group, 0, WORKER_TOKEN)
            folders.append(stack.enter_context(ray_container(group, options, own, log)))
            wait_until(lambda agent=agent: is_healthy(agent), seconds=120)
        yield SimpleNamespace(
            server=environment(head, 1, SERVER_TOKEN),
            serve=head["template"]["spec"]["containers"][1],
            folders=[folder, *folders],
            dashboard=dashboard,
            agents=agents,
            readers=readers,
            study=study,
        )


def test_both_nodes_answer_the_probes_and_the_workers_init_container(cluster):
    assert all(map(is_healthy, cluster.agents))
    ray = Path(sys.executable).with_name("ray")
    check = [ray, "health-check", "--address", cluster.server["RAY_ADDRESS"]]
    subprocess.run(check, env=cluster.server, check=True)
    addresses = listening(psutil.Process().children(recursive=True))
    assert addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


def test_a_job_runs_only_with_the_token(cluster, tmp_path):
    def submit(name, token, port=cluster.dashboard, path="/api/jobs/"):
        job = {"entrypoint": f"touch {tmp_path / name}", "submission_id": name}
        return answer(port, path, "POST", token, json=job).status_code

    assert [submit("none", None), submit("wrong", "wrong")] == [401, 403]
    for port in cluster.agents:
        assert submit("agent", None, port, "/api/job_agent/jobs/") == 401
    assert submit("right", RAY_TOKEN) == 200
    wait_until((tmp_path / "right").exists, seconds=120)
    assert [path.name for path in tmp_path.iterdir()] == ["right"]


@pytest.mark.parametrize("token", [None, "another-clusters-token"])
def test_mixlab_names_the_token_when_it_is_missing_or_wrong(cluster, token, tmp_path):
    given = {name: value for name, value in cluster.server.items() if name != "RAY_AUTH_TOKEN"}
    given |= {"HOME": str(tmp_path)} | ({"RAY_AUTH_TOKEN": token} if token else {})
    said = "".join(command("run", write_study(tmp_path), services=given, status=1, fresh=True))
    assert "RAY_AUTH_TOKEN" in said
    assert "another-clusters-token" not in said


def test_the_server_gets_ready_and_workers_read_gated_data_with_their_own_token(cluster):
    (port,) = _free_ports(1)
    _, name, *arguments = cluster.serve["args"]
    options = dict(argument.split("=") for argument in arguments)
    options |= {"--host": "127.0.0.1", "--public-host": "127.0.0.1", "--port": str(port)}
    options |= {"--prefect-port": "0", "--mlflow-port": "0"}
    home = cluster.server["MIXLAB_HOME"]
    given = cluster.server | {"MIXLAB_DATA_ROOTS": "hf://datasets/lab"}
    server = start(name, *map("=".join, options.items()), home=home, services=given)
    try:
        probe = cluster.serve["readinessProbe"]["httpGet"]["path"]
        wait_until(lambda: is_healthy(port, probe), server)
        results = as_json("submit", cluster.study, "--wait", home=home)
    finally:
        server.terminate()
        said = "".join(server.communicate())
    assert results["status"] == "finished"
    # On a real cluster both tokens are the same secret. Here they differ, to show who used which.
    assert WORKER_TOKEN in cluster.readers

    jobs = answer(cluster.dashboard, "/api/jobs/", token=RAY_TOKEN).text
    kept = [
        Path(parent, name)
        for folder in cluster.folders
        for parent, _, names in os.walk(folder)
        for name in names
    ]
    assert {"lineage.db", "raylet.out", "services.log"} <= {path.name for path in kept}
    texts = {path: path.read_bytes() for path in kept if path.is_file()}
    texts |= {"jobs": jobs.encode(), "output": said.encode()}
    for token in (RAY_TOKEN, WORKER_TOKEN, SERVER_TOKEN):
        assert not [name for name, text in texts.items() if token.encode() in text]


def test_auto_means_a_gpu_while_none_is_up(cluster, monkeypatch):
    for name, value in cluster.server.items():
        monkeypatch.setenv(name, value)
    assert find_hardware() == Hardware(external=True, gpu=True, bf16=True)


def test_the_autoscaler_asks_for_the_nodes_of_the_largest_scale(cluster, tmp_path):
    autoscaler = ["kuberay-autoscaler", "--cluster-name=mixlab", "--cluster-namespace=default"]
    autoscaler.append(f"--gcs-address={cluster.server['RAY_ADDRESS']}")
    ask = "import ray; ray.init(); ray.util.placement_group([{'GPU': 1, 'CPU': 8}] * 64); input()"
    with kubernetes_api(tmp_path, ["headgroup", "cpu"]) as (api, (gpu, _)):
        given = cluster.server | api | {"AUTOSCALER_METRIC_PORT": str(_free_ports(1)[0])}
        with (
            ray_command(autoscaler, given, scratch_folder(), tmp_path / "autoscaler.log"),
            subprocess.Popen([sys.executable, "-c", ask], env=given, stdin=subprocess.PIPE) as job,
        ):
            wait_until(lambda: gpu["replicas"] == 8, job, seconds=120)
