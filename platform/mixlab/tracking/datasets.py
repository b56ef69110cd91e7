"""Describe a run's sources as MLflow data sets, of types that `mlflow.data.get_source` knows."""

import json
import re
from typing import TYPE_CHECKING, Any

from mixlab.data.sources import hub
from mixlab.data.sources.locations import full_address
from mixlab.planning.graph import Run
from mixlab.steps.data.documents import ReadDocuments
from mixlab.steps.step import Node
from mixlab.study.loading import Study

if TYPE_CHECKING:
    from mlflow.entities import DatasetInput

# An experiment keeps the first source that it saw with a digest, and earlier releases logged the
# whole key with a source that MLflow cannot resolve.
_DIGEST_LENGTH = 16


def dataset_inputs(run: Run, study: Study) -> "list[DatasetInput]":
    from mlflow.entities import Dataset, DatasetInput, InputTag

    inputs = []
    for name, node in run.documents.items():
        written = study.address_of(run.arm.settings.sources[name].path)
        kind, source = dataset_source(full_address(written, study.folder), node)
        dataset = Dataset(name, node.key[:_DIGEST_LENGTH], kind, json.dumps(source))
        context = InputTag("mlflow.data.context", "training" if run.tokens[name] else "eval")
        inputs.append(DatasetInput(dataset, [context]))
    return inputs


def dataset_source(address: str, node: Node) -> tuple[str, dict[str, Any]]:
    """Return MLflow's type and description of a source. No valid address holds credentials."""
    if address.startswith("/"):
        return "local", {"uri": address}
    if address.startswith("s3://"):
        return "s3", {"uri": address}
    if address.startswith("hf://datasets/"):
        _, repository, revision, key = hub.split_address(address)
        read = (
            [file.path for file in node.step.files] if isinstance(node.step, ReadDocuments) else []
        )
        files = [file for file in read if isinstance(file, hub.HubFile)]
        names_files = re.search(r"[*?[]", key) or any(file.key == key for file in files)
        return "hugging_face", {
            "path": repository,
            "revision": files[0].commit if files else revision,
            "data_files" if names_files else "data_dir": key or None,
        }
    return "code", {"tags": {"mixlab.source": address}}
