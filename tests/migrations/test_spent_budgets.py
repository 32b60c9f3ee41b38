"""A study that a release paid for can never be paid for again."""

import json

import pytest
import yaml

from sottovoce.client.decisions import Decisions, offered_study
from sottovoce.client.folder import SiteFolder
from sottovoce.privacy.ledger import OverBudgetError
from sottovoce.protocol.sites import StudyOffer
from sottovoce.resolver import load_study, parse_file, parse_offered
from sottovoce.server import submission
from sottovoce.server.folder import create_coordinator
from sottovoce.server.study_queue import QuorumRules, StudyQueue
from sottovoce.strategies.plan import charges_of, plan_of
from sottovoce.study.load import read_study_file
from tests.support.released import rig

DECLARED = """
tasks:
  disorder: {kind: binary, target: Sensitivity 0.8}
  vhi: {kind: score, range: [0, 120], column: VHI total}
  emotion: {kind: classes, classes: [ANG, NEU, SAD]}
attributes: {smoker: {classes: [no, casual smoker, yes]}}
front_end: {gate: voice}
privacy: {epsilon: 1, aggregation: secure}
"""
PRETRAINED = "name: pretrained\nmodel: {backbone: pretrained, weights: synthetic/tiny-whisper, layer: 2}\n"


def site_folder(root, name):
    return SiteFolder(root / name, root / "state/marks")


def finished_study(root):
    studies = [offered_study(decision.offer) for decision in Decisions(root / "north").all()]
    return next(study for study in studies if study.name == "finished")


def parts_paid_again(root, name, study):
    """Ask a ledger for one more release of each part of a finished study, and count those allowed."""
    site = site_folder(root, name)
    paid = 0
    for part in plan_of(study):
        try:
            site.ledger.charge(
                f"new {paid}", *part.charges, planned=part.release.steps, cap=site.policy().cap
            )
        except OverBudgetError:
            continue
        paid += 1
    return paid


def test_todays_plan_of_a_stored_study_has_the_very_charges_that_its_ledgers_hold(root, facts):
    for name in facts["groups"]:
        planned = {}
        for decision in Decisions(root / name).all():
            planned |= charges_of(offered_study(decision.offer))
        spent = site_folder(root, name).ledger.state().charges
        assert len(spent) >= 3
        assert [charge for charge, count in spent.items() if count > planned.get(charge, 0)] == []


def test_no_ledger_pays_for_any_part_of_a_finished_study_again(root, facts):
    assert {parts_paid_again(root, name, finished_study(root)) for name in facts["groups"]} == {0}


def test_a_migration_that_gave_it_a_new_digest_would_let_it_be_paid_for_again(root, monkeypatch):
    study = finished_study(root)
    monkeypatch.setattr("sottovoce.study.schema.version_1_digest", lambda settings: "0" * 64)
    assert parts_paid_again(root, "north", study) >= 2


@pytest.fixture
def recognises(today, root):
    """Queue a study as the release resolved it, and say whether a hand-written one is taken for it."""

    def recognises(stored, source, **changes):
        settings = yaml.safe_load((root / f"studies/{stored}.yaml").read_text()) | changes
        if settings["model"]["backbone"] == "pretrained":  # an offer names its projection by hash
            settings["model"] |= {"pretrained": settings["model"]["weights"], "weights": "a" * 64}
        offer = StudyOffer(
            study=parse_offered(settings).digest(), settings=json.dumps(settings), public_weights=""
        )
        folder = create_coordinator(root / "new coordinator", ["127.0.0.1"], 1)
        StudyQueue(folder).submit(stored, offer, QuorumRules(quorum=1, deadline_seconds=1, wait_seconds=1))
        if ":" in source:
            (root / "s.yaml").write_text(source)
            source = "s.yaml"
        with today.entered():
            written = parse_file(read_study_file(source))
            return submission.submitted_before(folder, load_study(source), written) is not None

    return recognises


@pytest.mark.parametrize("preset", ["default", "infoshield", "mp-ib", "ussd"])
def test_a_preset_that_a_release_ran_is_not_a_new_study(recognises, preset):
    assert recognises(preset, preset)


@pytest.mark.parametrize("release", [rig.SECOND])
@pytest.mark.parametrize(
    ("stored", "source", "changes"),
    [
        ("vowels", "vowels", {}),
        ("default", "version: 1\nmodel: {trait_noise: 0}", {}),
        ("default", "methods: {task: {depression: 5.50e-2, agitation_loss: Cross-Entropy}}", {}),
        ("fresh", "name: fresh\nstages: [{rounds: 2}]\nprivacy: {epsilon: 1}\nmethods: {opl: {rank: 2}}", {}),
        ("fresh", "extends: studies/fresh.yaml", {}),
        ("tasks", f"name: tasks{DECLARED}", {}),
        ("tasks", DECLARED, {"name": "vowels"}),
        pytest.param("pretrained", PRETRAINED, {}, marks=pytest.mark.slow),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_hand_written_study_that_a_release_ran_is_not_a_new_study(recognises, stored, source, changes):
    if stored == "pretrained":
        pytest.importorskip("transformers", reason="it needs the pretrained extra")
    assert recognises(stored, source, **changes)


@pytest.mark.parametrize("release", [rig.SECOND])
@pytest.mark.parametrize(
    ("stored", "source"),
    [
        ("default", "name: another"),
        ("default", "tasks: {case: {kind: binary}}"),
        ("default", "methods: {task: {depression: 0.5}}"),
        ("fresh", "name: fresh\nstages: [{rounds: 3}]\nprivacy: {epsilon: 1}"),
        ("fresh", "name: fresh\nstages: [{rounds: 2}]"),
        ("tasks", "name: tasks\nprivacy: {epsilon: 1}"),
    ],
)
def test_a_study_that_differs_is_new(recognises, stored, source):
    assert not recognises(stored, source)
