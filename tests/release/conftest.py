import json
import tarfile

import pytest

from tests.examples import TWO_PERCENT
from tests.release.surface import HERE


@pytest.fixture(scope="session")
def pins():
    return json.loads((HERE / "pins.json").read_text())


@pytest.fixture
def lab(tmp_path):
    """A folder with the release's study, its exported model, and its home as MIXLAB_HOME.

    Small sources now hold out more, so the studies take the changelog's step to keep their split.
    """
    with tarfile.open(HERE / "home.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    for path in (tmp_path / "study.json", tmp_path / "stopped.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"sources": TWO_PERCENT}))
    return tmp_path
