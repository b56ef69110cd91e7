"""Folders that the real tools wrote give exactly those tools' documents."""

import json
import subprocess
from pathlib import Path

import pytest

from benchmarks.harness import peer_environment
from tests.data.corpora import prose, texts_of

pytestmark = pytest.mark.long

PEERS = (
    "datasets==5.2.0",
    "datatrove==0.10.1",
    "deltalake==1.7.0",
    "orjson",
    "regex",
    "tokenizers<1",
)


def test_folders_from_datasets_pyarrow_delta_and_datatrove(tmp_path, vocabulary):
    (tmp_path / "texts.json").write_text(json.dumps([prose(n, 30) for n in range(60)]))
    described = json.loads((vocabulary[0] / "tokenizer.json").read_text())
    (tmp_path / "tokenizer.json").write_text(json.dumps(described | {"truncation": None}))
    script = Path(__file__).with_name("write_folders.py")
    command = [peer_environment("folders", PEERS), script, tmp_path / "tokenizer.json"]
    subprocess.run(command, cwd=tmp_path, check=True)
    expected = json.loads((tmp_path / "expected.json").read_text())
    assert len(expected) == 12
    for folder, texts in expected.items():
        settings = {"tokenizer": str(vocabulary[0])} if folder.startswith("tokens") else {}
        assert sorted(texts_of(tmp_path / folder, **settings)) == sorted(texts), folder
