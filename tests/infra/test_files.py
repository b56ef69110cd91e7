"""The deployment files against their schemas. None of them can be run here."""

import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import kubernetes_validate
import pytest
import typer
import yaml

from infra import programs
from mixlab.cli.main import app

INFRA = Path(__file__).parents[2] / "infra"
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
