import pytest

pytest.register_assert_rewrite("tests.released.rig")

from tests.released import rig  # noqa: E402


@pytest.fixture(scope="session")
def release_source(tmp_path_factory):
    if (source := rig.unpack_release(tmp_path_factory.mktemp("release"))) is None:
        pytest.skip(f"this clone lacks the commit {rig.RELEASE}; fetch the whole history to run the release")
    found = rig.Installation(source, source / "deploy").python(
        "-c", "import sottovoce; print(sottovoce.__file__)"
    )
    assert found.stdout.startswith(str(source))
    return source


@pytest.fixture
def root(tmp_path):
    """A copy of all that the release stored."""
    return rig.unpack_stored(tmp_path)


@pytest.fixture
def facts(root):
    return rig.read_json(root / "facts.json")


@pytest.fixture
def today(root):
    return rig.Installation(rig.CHECKOUT, root)


@pytest.fixture
def release(release_source, root):
    return rig.Installation(release_source, root)
