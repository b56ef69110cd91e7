import json
import tarfile

import pytest

from tests.release.surface import HERE


@pytest.fixture(scope="session")
def pins():
    return json.loads((HERE / "pins.json").read_text())


@pytest.fixture
def lab(tmp_path):
    """A folder with the release's study, its exported model, and its home as MIXLAB_HOME."""
    with tarfile.open(HERE / "home.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path
