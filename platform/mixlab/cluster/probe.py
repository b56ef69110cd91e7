"""A subprocess of `find_hardware` that prints what Ray or torch knows about the GPUs."""

import json
import os
import re
import signal
import sys
from collections.abc import Iterable, Mapping
from importlib import import_module
from typing import Any

from mixlab.cluster.hardware import ANSWER_SECONDS

GPU_LABEL = "mixlab/gpu"
"""A label on the head, whose value is the type of GPU that the autoscaler can add."""

# These are Ray's names for NVIDIA's GPUs before Ampere.
_WITHOUT_BF16 = re.compile(
    r"(?:Tesla-)?(?:[KM]\d\d|P\d{1,4}|G?[PV]100S?|T4G?|T\d{3,4})(?:-.*)?"
    r"|.*(?:GTX|TITAN|Quadro|GeForce-RTX-20).*"
)


def describe_gpus(groups: Iterable[Mapping[str, float]]) -> dict[str, bool]:
    """Return whether there are GPUs and bf16, given the Ray resources of each node or node type."""
    with_gpus = [group for group in groups if group.get("GPU")]
    types = [name.partition("accelerator_type:")[2] for group in with_gpus for name in group]
    return {"gpu": bool(with_gpus), "bf16": not any(map(_WITHOUT_BF16.fullmatch, types))}


def possible_nodes(nodes: Iterable[Any], config: Any) -> list[dict[str, float]]:
    """Return the resources of the live nodes, and of the nodes that an autoscaler can add.

    Ray has a place for the autoscaler's configuration, which its open-source autoscalers leave
    empty. So a node that an autoscaler took away also counts, as does the head's label.
    """
    found = [dict(group.resources) for group in config.node_group_configs if group.max_count]
    for node in nodes:
        death = node.death_info
        drained = death.reason in (death.AUTOSCALER_DRAIN_IDLE, death.AUTOSCALER_DRAIN_PREEMPTED)
        if node.state == node.ALIVE or drained:
            found.append(dict(node.resources_total))
        if node.state == node.ALIVE and GPU_LABEL in node.labels:
            found.append({"GPU": 1, f"accelerator_type:{node.labels[GPU_LABEL]}": 1})
    return found


def _ask_cluster(address: str) -> dict[str, bool] | None:
    """Describe the cluster's GPUs without starting a job. Return None if it refuses this client."""
    from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled
    from ray._private.services import canonicalize_bootstrap_address_or_die
    from ray.exceptions import AuthenticationError

    raylet = import_module("ray._raylet")  # These two modules have no type stubs.
    messages = import_module("ray.core.generated.autoscaler_pb2")
    signal.alarm(ANSWER_SECONDS)  # Ray's own retries take minutes.
    try:
        # Without this check, a missing token would abort the process.
        ensure_token_if_auth_enabled(create_token_if_missing=False)
        client = raylet.GcsClient(canonicalize_bootstrap_address_or_die(address))
        nodes = client.get_all_node_info().values()
    except AuthenticationError:
        return None
    stored = client.internal_kv_get(
        raylet.GCS_AUTOSCALER_CLUSTER_CONFIG_KEY.encode(),
        raylet.GCS_AUTOSCALER_STATE_NAMESPACE.encode(),
    )
    config = messages.ClusterConfig.FromString(stored or b"")
    return describe_gpus(possible_nodes(nodes, config))


def _ask_torch() -> dict[str, bool]:
    import torch

    cards = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    native = all(torch.cuda.get_device_capability(card) >= (8, 0) for card in cards)
    return {"gpu": bool(cards), "bf16": bool(cards) and native}


if __name__ == "__main__":
    print(json.dumps(_ask_cluster(sys.argv[1]) if sys.argv[1:] else _ask_torch()), flush=True)
    os._exit(0)
