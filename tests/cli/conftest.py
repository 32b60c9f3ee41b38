import pytest

from tests.support.cli import sottovoce


@pytest.fixture(scope="session")
def brief_study(tmp_path_factory):
    """Two rounds on the smallest encoder."""
    path = tmp_path_factory.mktemp("study") / "brief.yaml"
    path.write_text("model: {backbone: compact}\nprivacy: {calibration: 0}\nstages: [{rounds: 2}]")
    return path


@pytest.fixture(scope="session")
def run(tmp_path_factory, small_manifest):
    """The default study on the small synthetic cohort. Its noise is real, so its accuracy varies."""
    out = tmp_path_factory.mktemp("main") / "run"
    done = sottovoce(
        "simulate", "--corpus", small_manifest, "--sites", 2, "--epsilon", 8, "--holdout", 0.34, "--out", out
    )
    assert done.status == 0, done.err
    return out
