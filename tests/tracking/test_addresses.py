"""The addresses that MLflow is given, for data sets and for its own files."""

import json

import mlflow
import pytest
from mlflow.entities import Dataset

from mixlab.data.sources.hub import HubFile
from mixlab.data.sources.locations import SourceFile
from mixlab.steps.data.documents import ReadDocuments
from mixlab.steps.step import Node
from mixlab.tracking.datasets import dataset_source
from mixlab.tracking.locations import ArtifactLocations

HUB = {"path": "me/books", "revision": "c0ffee"}


@pytest.mark.parametrize(
    ("address", "expected"),
    [
        ("/data/books", {"uri": "/data/books"}),
        ("s3://mixlab/books", {"uri": "s3://mixlab/books"}),
        ("hf://datasets/me/books@main/en", HUB | {"data_dir": "en", "data_files": None}),
        ("hf://datasets/me/books/en/*.jsonl", HUB | {"data_files": "en/*.jsonl"}),
        ("hf://datasets/me/books/en/a.jsonl", HUB | {"data_files": "en/a.jsonl"}),
        ("builtin:prose", {"tags": {"mixlab.source": "builtin:prose"}}),
    ],
)
def test_mlflow_resolves_every_kind_of_source(address, expected):
    file = SourceFile(HubFile("dataset", "me/books", "c0ffee", "en/a.jsonl", 1, "", None), "")
    kind, source = dataset_source(address, Node(ReadDocuments(content="", files=[file]), {}, ""))
    resolved = mlflow.data.get_source(Dataset("books", "0", kind, json.dumps(source))).to_dict()
    assert {name: resolved[name] for name in expected} == expected


def test_only_the_homes_own_database_may_name_its_folder_by_an_old_path(home, monkeypatch):
    own, old = home / "mlflow" / "artifacts", "file:///old/mlflow/artifacts/7/artifacts"
    assert ArtifactLocations().served(old) == "mlflow-artifacts:/7/artifacts"
    assert ArtifactLocations().folder(old) == own / "7" / "artifacts"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "postgresql://127.0.0.1/mlflow")
    locations = ArtifactLocations()
    assert locations.served(own.as_uri()) == "mlflow-artifacts:/"
    for other in (old, f"{own.as_uri()}-2", "s3://mixlab/7", "mlflow-artifacts://host/7"):
        assert (locations.served(other), locations.folder(other)) == (other, None)
    assert locations.folder("mlflow-artifacts:/../7") is None
