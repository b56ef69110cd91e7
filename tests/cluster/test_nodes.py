"""A cluster of two Ray nodes with a core each, and nothing in common but S3."""

import sys
from contextlib import contextmanager

import pytest

from mixlab.cluster.guard import guarded_process, scratch_folder
from mixlab.environment import service_environment
from mixlab.storage import artifact_storage
from mixlab.storage.folder import FolderStorage
from tests.commands import as_json
from tests.examples import scores_of, undisturbed, write_study
from tests.startup.sitecustomize import SERVERS

NODES = """
import os, sys
from pathlib import Path
from ray.cluster_utils import Cluster

scratch, homes = Path(sys.argv[1]), sys.argv[2:]
(scratch / "ray_bootstrap_config.yaml").write_text("{}")
(scratch / "ray").mkdir()
os.environ["HOME"] = os.environ["RAY_TMPDIR"] = str(scratch)
cluster, answer = Cluster(), os.fdopen(os.dup(1), "w")
os.dup2(2, 1)
for home in homes:
    os.environ["MIXLAB_HOME"] = home
    head = {} if cluster.head_node else {"temp_dir": str(scratch), "include_dashboard": False}
    cluster.add_node(num_cpus=1, node_ip_address="127.0.0.1", object_store_memory=80 << 20, **head)
print(cluster.address, file=answer, flush=True)
os.read(0, 1)
os._exit(0)
"""


@contextmanager
def two_nodes(homes, log, services):
    """The token is that of the shared cluster, so that its fork servers serve this one too."""
    shared = {name: services[name] for name in ("RAY_AUTH_TOKEN", SERVERS)}
    scratch, environment = scratch_folder(), service_environment() | shared
    command = [sys.executable, "-c", NODES, str(scratch), *map(str, homes)]
    with (
        log.open("wb") as file,
        guarded_process(command, environment=environment, scratch=scratch, log=file) as guard,
    ):
        address = guard.stdout.readline().decode().strip()
        assert address, log.read_text()
        yield environment | {"RAY_ADDRESS": address}


def test_two_nodes_finish_a_sharded_run_through_s3_alone(tmp_path, team, services):
    storage, homes = artifact_storage(), [tmp_path / "first", tmp_path / "second"]
    write_study(tmp_path)
    storage.write("corpora/text.jsonl", (tmp_path / "text.jsonl").read_text())
    sources = {"text": storage.address("corpora/text.jsonl"), "code": "code.jsonl"}
    compute = {"workers": 2, "sharding": "fsdp", "checkpoint_every": 5}
    study = write_study(tmp_path, name="nodes", sources=sources, compute=compute)
    with two_nodes(homes, tmp_path / "nodes.log", services) as cluster:
        shared = {
            name: services[name] for name in services if name.startswith(("PREFECT", "MLFLOW"))
        }
        (run,) = as_json("run", study, services=cluster | shared)["runs"]

    assert run["metrics"] == pytest.approx(
        scores_of(undisturbed(study, tmp_path / "o"))[0], abs=1e-4
    )
    trained = as_json("lineage", run["id"])["steps"][2]["artifact"]
    assert trained["folder"].startswith("s3://")
    assert {f"checkpoints/step-000016/model-0000{rank}.safetensors" for rank in (0, 1)} < {
        *trained["files"]
    }
    for home in homes:  # each fetched the tokens for itself
        assert any("tokens-" in name for name in FolderStorage(home).list_files("cache/artifacts"))
