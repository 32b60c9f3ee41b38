"""``server finish`` makes the best model that a checkpoint allows."""

import json

import numpy as np
import pytest

from sottovoce.errors import SottovoceError
from sottovoce.protocol.messages import unpacked
from sottovoce.runtime.bundle import load_bundle
from sottovoce.server.status import rounds_text
from tests.support.cli import sottovoce
from tests.support.coordinator import STAGE

CALIBRATED = {"calibration": 0.1, "private_evaluation": True}


def paused_in(sites, part, fatal_round, quorum=3):
    """Run a study until site c dies in one round."""

    def before(site, round_):
        if site == "c" and (part, fatal_round) in sites.requests:
            sites.stop("c")

    sites.before = before
    assert sites.run_study(quorum=quorum, wait=0)["state"] == "paused"
    sites.before = lambda *_: None
    return sites


def test_with_no_quorum_it_ends_on_the_rounds_so_far_and_nobody_pays_more(federation):
    sites = paused_in(federation(8, names="abc", privacy=CALIBRATED), 0, 4)
    paid = sites.charges()
    study = sites.finish()
    assert (study["state"], rounds_text(study)) == ("finished", "3 of 8 rounds trained, 1 lost.")
    assert (sites.charges(), sites.now) == (paid, 0)
    ((_, asked),) = sites.requests[0, 4]
    for name, value in unpacked(asked).items():
        assert np.array_equal(sites.trained.checkpoint.state.weights[f"0/{name}"], value)
    warnings = " ".join(sites.report()["warnings"])
    for fact in ("4 of its 8 rounds not run", "without the calibration", "without the private evaluation"):
        assert fact in warnings
    with pytest.raises(SottovoceError, match="already finished"):
        sites.run_study()


@pytest.mark.slow
def test_with_a_quorum_the_model_is_calibrated_and_evaluated_and_trained_no_further(federation):
    sites = paused_in(federation(8, names="abc", privacy=CALIBRATED), 0, 3)
    sites.start("c")
    sites.queue.cancel("small")
    assert sites.finish()["rounds_trained"] == 2
    assert sites.charges() == {"a": 5, "b": 5, "c": 4}
    assert sites.report()["private_results"]["agitation"]["sites"] == ["a", "b", "c"]


def test_a_finish_that_is_cut_short_never_goes_back_to_training(federation):
    sites = paused_in(federation(8, names="abc", privacy={"calibration": 0.1}), 0, 3)
    sites.start("c")

    def before(site, round_):
        raise KeyboardInterrupt

    sites.before = before
    with pytest.raises(KeyboardInterrupt):
        sites.finish()
    sites.before = lambda *_: None
    assert rounds_text(sites.run_study()) == "2 of 8 rounds trained, 1 lost."
    assert max(round_ for _, round_ in sites.requests) == 3


def test_an_ensemble_keeps_the_members_that_are_trained(federation):
    sites = paused_in(federation(3, names="abc", voting={"seeds": 3}, privacy=CALIBRATED), 1, 2)
    sites.start("c")
    paid = sites.charges()
    sites.finish()
    assert len(sites.trained.speech) == 1
    assert "The model has 1 of its 3 members." in sites.report()["warnings"]
    assert sites.charges() == paid


def test_a_study_that_has_not_trained_its_tasks_is_left_as_it_was(federation):
    warm_up = {"rounds": 2, "objectives": {"smoothness": 1}, "train": {"state": 1}}
    sites = paused_in(federation(names="abc", stages=[warm_up, STAGE | {"rounds": 1}]), 0, 2)
    with pytest.raises(SottovoceError, match=r"No round has trained the tasks.*as it was"):
        sites.finish()
    sites.start("c")
    assert sites.run_study()["rounds_trained"] == 3


def test_a_study_that_has_not_begun_is_refused(idle):
    idle.run("server", "invite", "clinic")
    idle.submit(idle.write_study("one"))
    with pytest.raises(SottovoceError, match="one has not begun"):
        idle.run("server", "finish", "one")
    with pytest.raises(SottovoceError, match="no unfinished study's name"):
        idle.run("server", "finish", "two")


@pytest.mark.slow
def test_the_command_needs_no_running_coordinator(federation, monkeypatch):
    sites = paused_in(federation(names="abc", privacy=CALIBRATED), 0, 3)
    monkeypatch.undo()
    done = sottovoce("server", "finish", "small", "--server", sites.folder.path)
    assert (done.status, "Wrote model.sottovoce" in done.out) == (0, True), done.err
    folder = sites.queue.jobs()[0].folder
    rounds = {"planned": 4, "trained": 2, "lost": 1}
    assert json.loads((folder / "report.json").read_text())["rounds"] == rounds
    assert "finished early" in (folder / "report.html").read_text()
    bundle = load_bundle(folder / "model.sottovoce")
    assert bundle.about["rounds"] == rounds
    assert bundle.privacy["trusted_epsilon"] == pytest.approx(3, abs=1e-3)
    assert (
        "2 of 4 rounds trained, 1 lost." in sottovoce("server", "status", "--server", sites.folder.path).out
    )
