"""Join the Ray cluster at RAY_ADDRESS, or start one on this machine."""

import os
from pathlib import Path

import joblib
import ray
from ray.exceptions import GetTimeoutError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from mixlab.cluster.hardware import require_ray
from mixlab.cluster.node import node_environment
from mixlab.cluster.resources import Capacity, NodeSize, capacity_of
from mixlab.errors import MixlabError, UnavailableError


def connect(scratch: Path) -> str:
    """Connect to Ray, and return the cluster's address.

    The caller must run under a guard, which stops a local cluster. HOME changes for a moment, so no
    other thread may be working.
    """
    if address := os.environ.get("RAY_ADDRESS"):
        require_ray()
        try:
            ray.init(address)
        except Exception as error:
            away = isinstance(error, ConnectionError | GetTimeoutError)
            raise (UnavailableError if away else MixlabError)(
                f"Ray at RAY_ADDRESS={address} cannot be joined: {error} "
                "Unset it to run on this machine."
            ) from error
        return address

    with node_environment(scratch):
        ray.init(
            "local",
            include_dashboard=False,
            num_cpus=joblib.cpu_count(),  # Ray's own count ignores `taskset` and Slurm's limit.
            object_store_memory=128 << 20,  # Data moves through artifacts, never through Ray.
            _node_ip_address="127.0.0.1",
            _temp_dir=str(scratch / "ray"),  # Ray makes this folder readable by every user.
        )
    return str(ray.get_runtime_context().gcs_address)


def node_sizes() -> list[NodeSize]:
    return [
        NodeSize(
            node["Resources"].get("CPU", 0),
            node["Resources"].get("GPU", 0),
            managed="ray.io/node-group" in node["Labels"],
        )
        for node in ray.nodes()
        if node["Alive"]
    ]


def capacity() -> Capacity:
    return capacity_of(node_sizes())


def this_node() -> NodeAffinitySchedulingStrategy:
    return NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
