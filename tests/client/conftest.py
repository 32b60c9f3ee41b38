import pytest

from tests.support.cli import sottovoce
from tests.support.clinic import Clinic, write_recordings


@pytest.fixture(autouse=True)
def own_marks(tmp_path, monkeypatch):
    """Each test has high-water marks of its own, so that all can use one cohort's name."""
    monkeypatch.setenv("SOTTOVOCE_STATE", str(tmp_path / "state"))
    monkeypatch.delenv("SOTTOVOCE_SITE", raising=False)


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Run the command line in an empty folder, and return its status, output and errors."""
    monkeypatch.chdir(tmp_path)
    return sottovoce


@pytest.fixture(scope="session")
def clinic_rows(tmp_path_factory):
    return write_recordings(tmp_path_factory.mktemp("recordings"))


@pytest.fixture
def clinic(clinic_rows, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SOTTOVOCE_CACHE", str(tmp_path / "cache"))
    return Clinic(clinic_rows)
