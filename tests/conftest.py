import os
from functools import partial

import pytest

from sottovoce.evaluation.plots import Plot

os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each process that a test starts compiles the package

# Workers take whole files in turn. These come first, so that none is left running alone at the end.
LONGEST = (
    "e2e/",
    "docs/test_commands.py",
    "migrations/",
    "simulations/",
    "audit/",
    "hub/",
)
# The tests in these folders run whole commands or studies, so all of them count as slow.
WHOLE_RUNS = (
    "api",
    "audit",
    "bench",
    "cli",
    "compare",
    "docs",
    "e2e",
    "migrations",
    "pretraining",
    "simulations",
)


def pytest_configure(config):
    config.option.loadscopereorder = False  # or xdist would sort the files by their number of tests


@pytest.hookimpl(tryfirst=True)  # before tests are selected by their marks
def pytest_collection_modifyitems(items):
    for item in items:
        if item.nodeid.split("/")[1] in WHOLE_RUNS:
            item.add_marker(pytest.mark.slow)
    items.sort(key=lambda item: [not item.nodeid.startswith(f"tests/{start}") for start in LONGEST])


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """No test touches the user's own feature cache or high-water marks."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SOTTOVOCE_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("SOTTOVOCE_STATE", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(scope="module", autouse=True)
def blank_plots(request):
    """Drawing takes half the time of a small run, so only a module that sets ``DRAWS_PLOTS`` does it."""
    with pytest.MonkeyPatch.context() as patch:
        if not getattr(request.module, "DRAWS_PLOTS", False):
            patch.setattr(Plot, "files", lambda _, *kinds, heading="": dict.fromkeys(kinds, b""))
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


@pytest.fixture(scope="session")
def text_model(tmp_path_factory):
    from tests.support.tiny_models import save_tiny_text_model

    return save_tiny_text_model(tmp_path_factory.mktemp("text"))


@pytest.fixture(scope="module")
def brief_attackers():
    """Every attacker runs, but hardly learns. Not for a test that measures what leaks."""
    from sottovoce.evaluation.leakage import attributes, transformer

    trees = partial(attributes.HistGradientBoostingClassifier, max_iter=2, max_bins=4)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attributes, "HistGradientBoostingClassifier", trees)
        patch.setattr(attributes, "_WIDEST_CODE", float("inf"))
        patch.setattr(transformer, "_MOST_STEPS", 2)
        yield


@pytest.fixture
def four_threads():
    """``make test`` gives torch one thread, with which nothing runs side by side."""
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(4)
    yield
    torch.set_num_threads(threads)
