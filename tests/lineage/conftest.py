import pytest

from tests.release.conftest import lab, pins  # noqa: F401 - fixtures
from tests.replay import Replay


@pytest.fixture(scope="session")
def _outputs(tmp_path_factory):
    return Replay(tmp_path_factory.mktemp("replay"))


@pytest.fixture
def replay(_outputs):
    """Steps copy outputs that were made once, for the small study with seeds 0 to 3."""
    with _outputs.in_place_of_steps():
        yield _outputs
