"""The audit passes the product, and fails each planted bug. The bugs exist only here."""

import json
import math

import numpy as np
import pytest
import safetensors.numpy
import torch
from flwr.app import ConfigRecord
from scipy import stats
from scipy.special import logit

from sottovoce.audit import run
from sottovoce.audit.canaries import epsilon_lower_bound
from sottovoce.audit.rig import open_rig
from sottovoce.client import app, site
from sottovoce.methods import batches, site_gradients
from sottovoce.methods.objective import OBJECTIVES
from sottovoce.methods.opl import Opl
from sottovoce.methods.site_gradients import SiteGradients
from sottovoce.privacy import step
from sottovoce.privacy.ledger import Ledger, Receipt
from sottovoce.privacy.randomness import Randomness, SeededRandomness
from sottovoce.protocol.messages import unflattened
from sottovoce.strategies.local_noise import LocalNoise
from sottovoce.strategies.releases.base import PrivateRelease
from sottovoce.tasks import TASKS
from tests.support.cli import sottovoce
from tests.support.rounding import rounding_by, shape_and_slot
from tests.support.studies import compact_study

BUILT_IN = sorted(name for name, kind in OBJECTIVES.items() if kind.__module__.startswith("sottovoce."))
STUDY = compact_study(
    privacy={"calibration": 0.1, "cohort_table": 0.1},
    stage={"rounds": 24, "sample_rate": 0.5, "objectives": {"task": 1, "opl": 1, "mine": 1}},
)


def check(rig, start, study=STUDY):
    name, test = next(planned for planned in run.planned_checks(study) if planned[0].startswith(start))
    return run.made(test, rig, name)


@pytest.mark.parametrize("objective", BUILT_IN)
def test_any_one_participant_moves_the_sum_by_at_most_the_clip_norm(rig, objective):
    train = {"centre": 1} if objective == "cohort_mean" else {"adapter": 1, "state": 1, "heads": 1}
    study = compact_study(stage={"objectives": {objective: 1}, "train": train})
    found = check(rig, f"sensitivity: {objective}", study)
    assert found.passed, found.detail
    assert "at most 1.0000 of the bound" in found.detail  # it was reached, so the clip was at work


@pytest.mark.soak
def test_the_bound_holds_for_a_participant_with_a_thousand_clips():
    with open_rig(STUDY) as whole:
        found = check(whole, "sensitivity: task")
    assert found.passed and "1,000 clips" in found.detail, found.detail


def test_the_bound_holds_when_the_encoder_is_trained(rig):
    found = check(
        rig, "sensitivity: task", compact_study(stage={"train": {"encoder": 1, "state": 1, "heads": 1}})
    )
    assert found.passed and "at most 1.0000" in found.detail, found.detail


@pytest.mark.parametrize(
    "start",
    [
        "accounting",
        "sensitivity: crafted",
        "sensitivity: evaluation",
        "noise: stage",
        "noise: evaluation",
        "sensitivity: calibration",
        "noise: calibration",
        "sensitivity: cohort",
        "noise: cohort",
        "reply",
        "retries",
        "sampling",
        "canaries: epsilon 3",
    ],
)
def test_the_product_passes(rig, start):
    found = check(rig, start)
    assert found.passed, found.detail


def noise_times(factor):
    def plant(patch):
        real = Randomness.normal
        patch.setattr(Randomness, "normal", lambda self, count: real(self, count) * factor)

    return plant


def noise_from(make):
    return lambda patch: patch.setattr(Randomness, "normal", lambda self, count: make(count))


def reused_noise(patch):
    """Each site starts from the same seed, though its rounds differ."""
    patch.setattr(site.Site, "_randomness", lambda self, part, number: SeededRandomness(0, str(number)))


def clipping_per_clip(patch):
    def clipped_sum(loss, weights, batches, **rest):
        def one_row_a_clip():
            for batch in batches:
                for person, recordings in enumerate(batch["recording"]):
                    for clip in recordings.unique():
                        own = {name: values[person : person + 1] for name, values in batch.items()}
                        labels = {"agitation": torch.where(recordings == clip, own["agitation"], torch.nan)}
                        yield own | labels

        return step.clipped_sum(loss, weights, one_row_a_clip(), **rest)

    patch.setattr(site_gradients, "clipped_sum", clipped_sum)


def batch_opl(patch):
    """As published: the cross-covariance of the whole batch. Each person's row is still clipped."""
    shared = {}

    def bound(self, person, estimate):
        cross = person.trait.T @ person.code / len(person.code)
        if "seen" in shared:
            shared["seen"].append(cross.detach())
        return (shared.get("batch", estimate) * cross).sum()

    def clipped_sum(loss, weights, batches, **rest):
        batches = list(batches)
        shared["seen"] = []
        for batch in batches:
            for person in range(len(batch["recording"])):
                loss(weights, {name: values[person] for name, values in batch.items()})
        shared["batch"] = torch.stack(shared.pop("seen")).nan_to_num().mean(dim=0)
        return step.clipped_sum(loss, weights, batches, **rest)

    patch.setattr(Opl, "_bound", bound)
    patch.setattr(site_gradients, "clipped_sum", clipped_sum)


def local_critic(patch):
    """The site trains the critic on its own people between rounds. The first round is innocent."""
    real = SiteGradients.clipped_sum

    def clipped_sum(self, stage_run, number, weights, people, key):
        critic = {name: weight for name, weight in weights.items() if name.endswith("critic.last")}
        own = self.__dict__.setdefault("critic", critic)
        total = real(self, stage_run, number, weights | own, people, key)
        parts = unflattened(total, self._learners[0].shapes(stage_run.stage, TASKS))
        for name in own:
            own[name] = own[name] - np.float32(0.05 * np.sign(parts[name]))
        return total

    patch.setattr(SiteGradients, "clipped_sum", clipped_sum)


def realised_denominator(patch):
    real = PrivateRelease.site_sum
    patch.setattr(LocalNoise, "_divisor", lambda *_: 1.0)
    patch.setattr(
        PrivateRelease, "site_sum", lambda self, step, people: real(self, step, people) / (len(people) or 1)
    )


def uncharged_retry(patch):
    """A request that was seen before is computed afresh, for nothing."""
    real, seen = Ledger.charge, set()

    def charge(self, request, *rest, **limits):
        if request in seen:
            return Receipt(number=0, request=request, study="", withdrawn=frozenset())
        seen.add(request)
        return real(self, request, *rest, **limits)

    patch.setattr(Ledger, "charge", charge)
    patch.setattr(Ledger, "store", lambda *_: None)


def nan_let_through(patch):
    patch.setattr(
        step,
        "add_clipped",
        lambda total, rows, norm: total.add_(norm / rows.norm(dim=1).clamp(min=norm) @ rows),
    )


def histogram_per_recording(patch):
    """Each recording counts 1, and nothing clips a person's histogram."""

    def unclipped_sum(self, step, people):
        contribution_of = self.contributions(step)
        total = 0
        for person in people:
            tensors = list(contribution_of(person).values())
            total += np.concatenate(tensors, axis=None) * len(person.participant.recordings)
        return total

    patch.setattr(PrivateRelease, "clipped_sum", unclipped_sum)


def count_in_the_reply(patch):
    answer, record, counts = site.Site.answer, app._record, [0]
    patch.setattr(
        site.Site, "answer", lambda self, ask: counts.append(len(self._data._people)) or answer(self, ask)
    )

    def with_count(*given):
        content = record(*given)
        content["metrics"] = ConfigRecord({"num-examples": counts[-1]})
        return content

    patch.setattr(app, "_record", with_count)


def note_in_the_block(patch):
    patch.setattr(app, "packed", lambda arrays: safetensors.numpy.save(arrays, {"host": "ward-3"}))


def every_round_refused(patch):
    patch.setattr(site.Site, "answer", lambda *_: 1 / 0)


def refusal_when_empty(patch):
    real = PrivateRelease.site_sum
    patch.setattr(
        PrivateRelease, "site_sum", lambda self, step, people: real(self, step, people) / (1 / len(people))
    )


def everyone_sampled(patch):
    patch.setattr(Randomness, "sample", lambda self, count, rate: np.arange(count))


def same_sample_each_round(patch):
    real = Randomness.sample
    patch.setattr(Randomness, "sample", lambda self, count, rate: real(SeededRandomness(0, ""), count, rate))


def undercounted(patch):
    real = run.charges_of
    patch.setattr(run, "charges_of", lambda study: {c: 2 * steps for c, steps in real(study).items()})


def echoed(count):
    return np.resize(np.random.default_rng().standard_normal(count // 2 + 1), count)


def coin_flips(count):
    return np.random.default_rng().choice([-1.0, 1.0], count)


BUGS = [
    ("no noise", noise_times(0), "noise: stage", "has 0.000 of the size"),
    ("no noise", noise_times(0), "canaries: epsilon 1", "100 of 100 guesses"),
    ("half noise", noise_times(0.5), "noise: stage", "of the size that the ledger records, and"),
    ("half noise", noise_times(0.5), "noise: evaluation", "of the size that the ledger records, and"),
    ("a third of the noise", noise_times(1 / 3), "canaries: epsilon 3", "guesses"),
    (
        "nine tenths of the noise",
        noise_times(0.9),
        "noise: stage",
        "of the size that the ledger records, and",
    ),
    ("reused noise", reused_noise, "noise: stage", "repeats across"),
    ("noise shared by tensors", noise_from(echoed), "noise: stage", "repeats within a reply"),
    ("noise that is not Gaussian", noise_from(coin_flips), "noise: stage", "not Gaussian"),
    ("clipping per clip", clipping_per_clip, "sensitivity: task", "moved the sum"),
    ("batch OPL", batch_opl, "sensitivity: opl", "moved the sum"),
    ("a locally trained critic", local_critic, "sensitivity: mine", "moved the sum"),
    ("a realised denominator", realised_denominator, "sensitivity: task", "moved the sum"),
    ("NaN let through", nan_let_through, "sensitivity: task", "at most nan"),
    ("a histogram entry a recording", histogram_per_recording, "sensitivity: evaluation", "moved the sum"),
    ("a histogram entry a recording", histogram_per_recording, "sensitivity: calibration", "moved the sum"),
    ("half noise", noise_times(0.5), "noise: calibration", "of the size that the ledger records, and"),
    ("an uncharged retry", uncharged_retry, "retries", "distinct replies 3, charges 1"),
    ("a count in the reply", count_in_the_reply, "reply", "differs between cohorts"),
    ("an error at an empty site", refusal_when_empty, "reply", "differs between cohorts"),
    ("a note beside the arrays", note_in_the_block, "reply", "more than arrays"),
    ("nothing but refusals", every_round_refused, "reply", "answered 1 requests"),
    ("no sampling", everyone_sampled, "sampling", "100.0% of rounds"),
    ("one sample for all rounds", same_sample_each_round, "sampling", "of pairs"),
    ("more rounds than were paid for", undercounted, "accounting", "the study states 3"),
]


@pytest.mark.parametrize(
    ("plant", "start", "said"), [pytest.param(*bug[1:], id=f"{bug[0]}, {bug[2]}") for bug in BUGS]
)
def test_a_planted_bug_fails_the_audit(rig, monkeypatch, plant, start, said):
    plant(monkeypatch)
    found = check(rig, start)
    assert not found.passed and said in found.detail, found.detail


@pytest.mark.parametrize("settings", [{"seed": 1}, {"privacy": {"epsilon": math.inf}}])
def test_a_study_with_no_guarantee_fails(rig, settings):
    assert not any(
        check(rig, start, compact_study(**settings)).passed for start in ("accounting", "noise: evaluation")
    )


def test_at_a_delta_of_zero_the_lower_bound_is_the_log_odds_of_the_exact_binomial_one():
    assert epsilon_lower_bound(75, 0) == pytest.approx(logit(stats.beta.ppf(0.05, 75, 26)))
    assert epsilon_lower_bound(50, 1e-5) == 0
    assert epsilon_lower_bound(100, 1e-5) < epsilon_lower_bound(100, 0) < 3.5


def test_the_command_prints_its_checks_and_fails_if_one_does(monkeypatch, tmp_path):
    planned = run.planned_checks
    monkeypatch.setattr(run, "planned_checks", lambda study: planned(study)[:1])
    status, out, _ = sottovoce("audit", "--json")
    assert (status, [set(found) for found in json.loads(out)["checks"]]) == (
        0,
        [{"name", "passed", "detail"}],
    )
    (tmp_path / "seeded.yaml").write_text("seed: 1")
    status, out, _ = sottovoce("audit", tmp_path / "seeded.yaml")
    assert status == 1 and "FAIL  accounting" in out


@pytest.mark.soak
def test_the_whole_default_audit_passes():
    status, out, _ = sottovoce("audit", "--json")
    assert (status, [found for found in json.loads(out)["checks"] if not found["passed"]]) == (0, [])


def shrinking_batches(monkeypatch):
    real = batches.stacked
    monkeypatch.setattr(batches, "stacked", lambda rows: real(list(filter(None, rows))))
    monkeypatch.setattr(batches, "slot_of", lambda person, key, slots: int(person[-1]) % slots)


def slots_by_position(monkeypatch):
    real = batches.stacked
    monkeypatch.setattr(batches, "stacked", lambda rows: real(sorted(rows, key=lambda row: row is None)))
    monkeypatch.setattr(batches, "slot_of", lambda person, key, slots: int(person[-1]) % slots)


@pytest.mark.parametrize("plant", [None, shrinking_batches, slots_by_position])
def test_the_audit_catches_a_batch_whose_shape_or_order_depends_on_others(rig, monkeypatch, plant):
    rounding_by(
        shape_and_slot, monkeypatch, "embedding", 0.01
    )  # as large as a deep net would make a last bit
    if plant:
        plant(monkeypatch)
    name, test = next(
        one
        for one in run.planned_checks(compact_study(stage={"objectives": {"task": 1}, "clip_norm": 1e-4}))
        if "crafted" in one[0]
    )
    found = run.made(test, rig, name)
    assert found.passed == (plant is None) and "moved the sum" in found.detail, found.detail
