import pytest

from tests.support.deployment import Rig


@pytest.fixture
def idle(tmp_path):
    """A coordinator that is not running."""
    with Rig(tmp_path) as rig:
        yield rig
