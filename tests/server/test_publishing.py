"""The runner offers each finished model to a hub, whose refusal takes nothing from the study."""

import pytest

from sottovoce.server import runner
from sottovoce.server.results import result_files
from tests.support.cli import sottovoce

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("settings", "said"), [({}, "Published it to"), ({"seed": 0}, "The hub did not take it")]
)
def test_only_a_model_with_a_guarantee_is_published(federation, monkeypatch, tmp_path, settings, said):
    sites = federation(1, names="a", **settings)
    monkeypatch.setattr(runner, "result_files", result_files)
    sites.hub = tmp_path / "hub"
    sottovoce("hub", "init", "--host", "127.0.0.1", "--port", 0, "--hub", sites.hub)
    study = sites.run_study(quorum=1)
    assert study["state"] == "finished"
    assert said in study["message"]
