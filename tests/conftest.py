import os
from pathlib import Path

import pytest

os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each process that a test starts compiles the package

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """No test touches the user's own feature cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SOTTOVOCE_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def small_manifest(tmp_path_factory):
    """Twelve synthetic people with both labels, sex, age, sessions and transcripts."""
    from sottovoce.corpora.synthetic.cohort import write_small_cohort

    return write_small_cohort(tmp_path_factory.mktemp("small") / "cohort", people=12)


@pytest.fixture(scope="session")
def small_cohort(small_manifest):
    from sottovoce.corpora.read import read_corpus

    return read_corpus(small_manifest)


@pytest.fixture
def four_threads():
    """``make test`` gives torch one thread, with which nothing runs side by side."""
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(4)
    yield
    torch.set_num_threads(threads)
