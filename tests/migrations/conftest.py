import pytest

pytest.register_assert_rewrite("tests.support.released.rig")

from tests.support.released import rig  # noqa: E402


@pytest.fixture(params=rig.RELEASES)
def release(request):
    return request.param


@pytest.fixture
def root(tmp_path, release):
    """A copy of all that the release stored."""
    return rig.unpack_stored(tmp_path, release)


@pytest.fixture
def facts(root):
    return rig.read_json(root / "facts.json")


@pytest.fixture
def today(root):
    return rig.Installation(root)
