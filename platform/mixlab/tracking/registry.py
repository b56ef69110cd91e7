"""Claim the stored files of each registered model, so that `gc` and `delete` leave them.

The claims lie in the artifact store, where the commands of every machine and database see them.
"""

import os
import re
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from mixlab.environment import service_environment
from mixlab.errors import MixlabError
from mixlab.files import json_digest
from mixlab.redaction import describe
from mixlab.storage.artifacts import ArtifactStore
from mixlab.storage.claims import CLAIMS, REGISTRY, Claim, list_claims, write_claim
from mixlab.storage.disk_reserve import using_reserve
from mixlab.tracking.mlflow_client import open_client, uses_database
from mixlab.tracking.tracker import tracking_identity
from mixlab.usercode.contents import KIND as CODE
from mixlab.variables import variables

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities.model_registry import ModelVersion

LINKED_STEPS = "mixlab.linked_steps"
"""The tag, on a logged model and on its run, that lists the keys of the steps that it links to."""


def _versions(client: "MlflowClient") -> "Iterator[ModelVersion]":
    yield from (page := client.search_model_versions())
    while page.token:
        yield from (page := client.search_model_versions(page_token=page.token))


def _linked_steps(client: "MlflowClient", version: "ModelVersion") -> set[str]:
    """Return the steps that a version needs. It outlives its logged model, and also its run."""
    from mlflow.exceptions import MlflowException

    readers: list[Callable[[], dict[str, str]]] = []
    if model := re.search(r"/(m-[0-9a-f]{32})\b", version.source or ""):
        readers.append(lambda: client.get_logged_model(model[1]).tags)
    if run_id := version.run_id:
        readers.append(lambda: client.get_run(run_id).data.tags)
    for read in readers:
        try:
            return set(read().get(LINKED_STEPS, "").split())
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
    return set()


def claim_registered_models() -> None:
    """Write the claims that the registry's versions lack, and remove those of deleted versions."""
    client, storage = open_client(), (store := ArtifactStore()).storage
    registry = f"mlflow-{json_digest(tracking_identity())[:16]}"
    # A claim that is written after this listing is never taken for that of a deleted version.
    stored = {name: name.rpartition("/")[2].removesuffix(".json") for name in list_claims(storage)}
    versions = {
        json_digest([each.name, int(each.version), each.creation_timestamp])[:12]: each
        for each in _versions(client)
    }
    for claim_id in versions.keys() - stored.values():
        if keys := _linked_steps(client, version := versions[claim_id]):
            snapshots = [made for key in keys if (made := store.read_manifest(CODE, key))]
            claim = Claim(
                id=claim_id,
                name=version.name,
                revision=int(version.version),
                database=REGISTRY,
                keys=keys.union(*(made.facts["files"].values() for made in snapshots)),
            )
            write_claim(storage, registry, claim)
    for name, claim_id in stored.items():
        if name.startswith(f"{CLAIMS}/{registry}/") and claim_id not in versions:
            storage.remove(name)


@using_reserve()
def claim_before_removal() -> None:
    """Bring the claims up to date before files are removed, or say why that is not possible.

    An MLflow server is asked only if models are linked to it without a copy. That of `mixlab serve`
    writes the claims itself, and any other has its own copies.
    """
    if tracking_identity() is None or not (uses_database() or variables().mlflow_models == "link"):
        return
    os.environ |= service_environment()  # MLflow reads its settings, telemetry included, on import.
    try:
        claim_registered_models()
    except Exception as error:
        raise MixlabError(
            "Nothing was removed, since MLflow could not be asked which models are registered: "
            f"{describe(error)}"
        ) from error
