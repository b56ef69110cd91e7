import socket
import subprocess
import sys

import pytest
from ray.core.generated.autoscaler_pb2 import ClusterConfig
from ray.core.generated.gcs_pb2 import GcsNodeInfo

from mixlab.cluster import hardware
from mixlab.cluster.hardware import (
    GPU_LABEL,
    OWN_RAY,
    Hardware,
    describe_gpus,
    find_hardware,
    possible_nodes,
    uses_external_cluster,
)
from mixlab.errors import InputError, UnavailableError

NO_GPU = Hardware(external=False, gpu=False, bf16=False)


@pytest.fixture
def closed_port(monkeypatch):
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        monkeypatch.setenv("RAY_ADDRESS", address := f"127.0.0.1:{held.getsockname()[1]}")
        yield address


def test_asking_imports_neither_ray_nor_torch():
    asks = (
        "import sys; from mixlab.cluster.hardware import find_hardware; find_hardware(); "
        "assert not {'ray', 'torch'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", asks], check=True)


def test_only_the_users_own_address_names_a_cluster(closed_port, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv(OWN_RAY, "127.0.0.1:1")
    assert uses_external_cluster()
    assert find_hardware(local=True) == NO_GPU
    monkeypatch.setenv(OWN_RAY, closed_port)
    assert not uses_external_cluster()
    assert find_hardware() == NO_GPU


def test_a_driver_without_a_card_that_torch_can_use_is_no_gpu(monkeypatch):
    monkeypatch.setattr(hardware, "_has_driver", lambda: True)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    assert find_hardware() == NO_GPU


def test_a_cluster_that_is_away_is_reported_with_the_cause(closed_port):
    with pytest.raises(UnavailableError, match=f"{closed_port} does not answer: Connection refus"):
        find_hardware()


@pytest.mark.parametrize("address", ["head", "head:port", "ray://head:10001", "local", "[:1"])
def test_an_address_that_is_no_host_and_port_is_refused(address, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", address)
    with pytest.raises(InputError, match="host and port"):
        find_hardware()


def gpus_of(*nodes, groups=()):
    head = GcsNodeInfo(resources_total={"CPU": 4})
    return describe_gpus(possible_nodes([head, *nodes], ClusterConfig(node_group_configs=groups)))


def test_a_gpu_counts_if_it_is_alive_or_an_autoscaler_can_add_it():
    def gone(reason):
        return GcsNodeInfo(resources_total={"GPU": 8}, state="DEAD", death_info={"reason": reason})

    assert gpus_of() == {"gpu": False, "bf16": True}
    assert gpus_of(GcsNodeInfo(resources_total={"GPU": 8}))["gpu"]
    assert gpus_of(gone("AUTOSCALER_DRAIN_IDLE"))["gpu"]
    assert not gpus_of(gone("EXPECTED_TERMINATION"))["gpu"]
    assert gpus_of(groups=[{"resources": {"GPU": 8}, "max_count": 2}])["gpu"]
    assert not gpus_of(groups=[{"resources": {"GPU": 8}, "max_count": 0}])["gpu"]
    assert gpus_of(GcsNodeInfo(labels={GPU_LABEL: "T4"})) == {"gpu": True, "bf16": False}


def test_only_known_older_cards_lack_bf16():
    older = {"V100", "V100S", "P100", "T4", "K80", "P40", "GeForce-RTX-2080-Ti", "TITAN-V"}
    newer = {"A10G", "A100", "L4", "H100", "B200", "RTX-A6000", "GeForce-RTX-4090", "unheard-of"}
    newer |= {"RTX-6000", "RTX-PRO-6000"}  # Ray gives Ada and Turing cards the first name
    for name in older | newer:
        found = describe_gpus([{"GPU": 1, f"accelerator_type:{name}": 1}, {"GPU": 1}])
        assert found["bf16"] == (name in newer), name
