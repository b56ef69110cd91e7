"""The deployment files against their schemas, the shipped studies and one another."""

import re
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import kubernetes_validate
import pytest
import typer
import yaml
from ray.autoscaler._private.kuberay.autoscaling_config import (
    _derive_autoscaling_config_from_ray_cr,
)

import mixlab
from infra import programs
from mixlab.cli.main import app
from tests.infra.kuberay import INFRA, ray_cluster

KUBERNETES = "1.33"


def serve_options(words):
    """Fails on any that `mixlab serve` does not take."""
    assert words[:2] == ["mixlab", "serve"]
    return typer.main.get_command(app).commands["serve"].make_context("serve", words[2:]).params


def test_the_compose_file_fits_its_schema_and_publishes_only_on_loopback():
    check = [sys.executable, "-m", "check_jsonschema", "--builtin-schema=vendor.compose-spec"]
    subprocess.run([*check, INFRA / "compose.yaml"], check=True)
    services = yaml.safe_load((INFRA / "compose.yaml").read_text())["services"]
    options = serve_options(services["mixlab"]["command"])
    ports = [options[name] for name in ("port", "prefect_port", "mlflow_port")]
    published = [port for service in services.values() for port in service.get("ports", [])]
    assert published == [f"${{BIND:-127.0.0.1}}:{port}:{port}" for port in ports]


def test_the_kubernetes_objects_and_the_ray_clusters_pods_fit_their_schemas():
    cluster, *others = yaml.safe_load_all((INFRA / "kuberay.yaml").read_text())
    groups = [cluster["spec"]["headGroupSpec"], *cluster["spec"]["workerGroupSpecs"]]
    pods = [{"apiVersion": "v1", "kind": "Pod", **group["template"]} for group in groups]
    for each in [*pods, *others]:
        kubernetes_validate.validate(each, KUBERNETES, strict=True)
    assert cluster["spec"]["rayVersion"] == version("ray")
    assert serve_options(pods[0]["spec"]["containers"][1]["args"])["host"] == "0.0.0.0"
    assert "nvidia.com/gpu" in pods[1]["spec"]["containers"][0]["resources"]["limits"]


def pod_specs():
    spec = ray_cluster()["spec"]
    return [each["template"]["spec"] for each in (spec["headGroupSpec"], *spec["workerGroupSpecs"])]


def variables(container):
    return {entry["name"]: entry.get("value", entry.get("valueFrom")) for entry in container["env"]}


def size(quantity):
    return int(quantity.removesuffix("Gi")) << 30


def test_both_clusters_have_the_gpus_for_every_shipped_scale():
    needed = [
        mixlab.load(path.stem, scale=scale).compute.workers
        for path in (Path(mixlab.__file__).parent / "studies").glob("*.yaml")
        for scale in yaml.safe_load(path.read_text()).get("scales", {})
    ]
    assert max(needed) >= 64
    cluster = ray_cluster()
    assert cluster["spec"]["enableInTreeAutoscaling"] is True
    cluster["metadata"]["namespace"] = "default"
    groups = _derive_autoscaling_config_from_ray_cr(cluster)["available_node_types"].values()
    gpus = sum(group["max_workers"] * group["resources"].get("GPU", 0) for group in groups)
    assert gpus >= max(needed)
    slurm = dict(re.findall(r"#SBATCH --([\w-]+)=(.*)", (INFRA / "slurm.sbatch").read_text()))
    assert int(slurm["nodes"]) * int(slurm["gpus-per-node"]) >= max(needed)


def test_every_container_takes_both_tokens_from_secrets():
    cluster = ray_cluster()
    assert cluster["spec"]["authOptions"] == {"mode": "token"}
    made_by_kuberay = {"name": cluster["metadata"]["name"], "key": "auth_token"}
    for container in (each for pod in pod_specs() for each in pod["containers"]):
        given = variables(container)
        assert given["RAY_AUTH_MODE"] == "token"
        assert given["RAY_AUTH_TOKEN"] == {"secretKeyRef": made_by_kuberay}
        assert given["HF_TOKEN"]["secretKeyRef"]["optional"]
    compose = yaml.safe_load((INFRA / "compose.yaml").read_text())["services"]["mixlab"]
    assert [compose["environment"][name] for name in ("RAY_AUTH_MODE", "RAY_AUTH_TOKEN")] == [
        "token",
        "${RAY_AUTH_TOKEN:?}",
    ]
    assert compose["environment"]["HF_TOKEN"] == "${HF_TOKEN:-}"


def test_gpu_workers_have_what_rdma_needs_and_can_do_without():
    (worker,) = pod_specs()[1]["containers"]
    assert any(name.startswith("rdma/") for name in worker["resources"]["limits"])
    assert worker["securityContext"]["capabilities"]["add"] == ["IPC_LOCK"]
    assert worker["securityContext"]["runAsUser"] == 0
    assert variables(worker)["NCCL_NET"] == "IB"
    assert {"libibverbs1", "ibverbs-providers"} <= {*(INFRA / "Dockerfile").read_text().split()}

    lines = (INFRA / "kuberay.yaml").read_text().splitlines()
    kept = [line for line in lines if not line.endswith("RDMA only")]
    plain = next(yaml.safe_load_all("\n".join(kept)))
    pod = plain["spec"]["workerGroupSpecs"][0]["template"]
    kubernetes_validate.validate({"apiVersion": "v1", "kind": "Pod", **pod}, KUBERNETES, True)
    assert not re.search("rdma/|IPC_LOCK|NCCL_NET|runAsUser", str(pod))


def test_each_nodes_cache_fits_its_volume_and_its_volume_fits_the_node():
    assert "MIXLAB_HOME=/var/lib/mixlab " in (INFRA / "Dockerfile").read_text()
    for pod in pod_specs():
        ray, volumes = pod["containers"][0], {each["name"]: each for each in pod["volumes"]}
        mounted = {m["mountPath"]: volumes[m["name"]]["emptyDir"] for m in ray["volumeMounts"]}
        disk = size(mounted["/var/lib/mixlab"]["sizeLimit"])
        assert 2 * int(variables(ray)["MIXLAB_CACHE_GB"]) * 10**9 <= disk
        assert disk <= size(ray["resources"]["requests"]["ephemeral-storage"])
        assert mounted["/dev/shm"]["medium"] == "Memory"
        assert size(mounted["/dev/shm"]["sizeLimit"]) < size(ray["resources"]["limits"]["memory"])


def test_the_image_is_given_all_that_the_package_is_built_from():
    kept = {
        line[1:]
        for line in (INFRA / "Dockerfile.dockerignore").read_text().split()
        if line[0] == "!"
    }
    links = (path for path in (INFRA.parent / "platform" / "mixlab").iterdir() if path.is_symlink())
    assert {path.resolve().name for path in links} | {
        "platform",
        "pyproject.toml",
        "README.md",
    } <= kept
    command = (INFRA / "Dockerfile").read_text().rpartition("CMD ")[2]
    assert serve_options(yaml.safe_load(command))["prefect_port"] == 4200


def test_a_program_that_cannot_be_installed_comes_with_the_command_for_it(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(programs, "TOOLS", tmp_path)
    with pytest.raises(SystemExit, match="-c conda-forge seaweedfs"):
        programs.program("weed")
