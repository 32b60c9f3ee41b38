import pytest

from tests.support.coordinator import Federation, small_study
from tests.support.deployment import Rig


@pytest.fixture
def idle(tmp_path):
    """A coordinator that is not running."""
    with Rig(tmp_path) as rig:
        yield rig


@pytest.fixture
def federation(tmp_path, monkeypatch):
    """Make a coordinator and its sites in this process, for a study with these settings."""

    def make(rounds=4, names="abcd", **settings):
        return Federation(tmp_path, monkeypatch, small_study(rounds, **settings), names)

    return make
