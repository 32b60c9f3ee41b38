import json

import numpy as np
import pytest
import torch
from scipy.stats import multivariate_normal
from sklearn import metrics as reference
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.feature_selection import mutual_info_classif
from sklearn.linear_model import LogisticRegression

from sottovoce.evaluation.leakage import transformer
from sottovoce.evaluation.leakage.attributes import AttributeAttack
from sottovoce.evaluation.leakage.plda import Plda, voice_similarity
from sottovoce.evaluation.leakage.speakers import (
    among_the_best,
    code_entropy_bits,
    equal_error_rate,
    mutual_information_bits,
)
from sottovoce.evaluation.leakage.views import View, crossed
from tests.support.evaluation import attacked, halves, metadata, windows

pytestmark = pytest.mark.slow

ROWS = metadata()
TELLING = windows(ROWS, sex=8, age=8, voice=1.5, seed=5)


def verdicts(found, name):
    return {seen["verdict"] for seen in found["attacks"][name]["observations"].values()}


def own(found, name, observation="clip"):
    return found["attacks"][name]["observations"][observation]["views"]["code"]


@pytest.fixture(scope="module")
def on_random_codes():
    return attacked(ROWS, windows(ROWS), raw=TELLING)


def test_every_attack_finds_its_planted_leak():
    found = attacked(ROWS, TELLING, error=np.where(ROWS.person < 24, 0.1, 1.5))
    assert [verdicts(found, name) for name in found["attacks"]] == [{"leaks"}] * 4
    assert min(own(found, name)["figure"]["value"] for name in ("sex", "age", "membership")) > 0.9
    speaker = own(found, "speaker")
    assert speaker["figure"]["value"] < 0.1 and speaker["information_bits"] > 2
    assert 0.5 < speaker["top1"]["value"] < speaker["top5"]["value"]


def test_nothing_is_found_in_random_codes(on_random_codes):
    found = on_random_codes
    for name in ("sex", "age", "speaker"):
        assert found["attacks"][name]["observations"]["clip"]["verdict"] == "none found"
        assert "leaks" not in verdicts(found, name)
        chance = found["attacks"][name]["chance"]
        assert own(found, name)["figure"]["value"] == pytest.approx(chance, abs=0.1)
    assert not own(found, "membership")["found"]
    assert own(found, "speaker")["top1"]["value"] < 2.5 * found["attacks"]["speaker"]["chance_top1"]
    assert own(found, "speaker")["information_bits"] < 0.15


def test_an_interval_too_wide_to_tell_is_inconclusive():
    rows = metadata(people=32)
    found = attacked(rows, windows(rows, sex=0.35), raw=windows(rows, sex=8))
    seen = found["attacks"]["sex"]["observations"]["long"]
    assert seen["views"]["code"]["figure"]["value"] > 0.65 and not seen["views"]["code"]["found"]
    assert (seen["verdict"], seen["reason"]) == (
        "inconclusive",
        "the interval is too wide to rule out a leak",
    )


@pytest.mark.parametrize("shift", [0, 4])
def test_a_declared_attribute_is_attacked_like_sex(shift):
    smokes = np.random.default_rng(0).permutation(np.arange(96) % 3)
    rows = metadata(people=96, age=[""], smoker=np.array(["no", "yes", ""])[smokes].repeat(8))
    codes, raw = (list(np.array(windows(rows)) + by * smokes[rows.person, None, None]) for by in (shift, 9))
    attack = attacked(rows, codes, raw=raw)["attacks"]["smoker"]
    assert (attack["classes"], attack["observations"]["clip"]["verdict"] == "leaks") == (
        ["no", "yes"],
        shift > 0,
    )


def test_a_failed_membership_attack_is_never_called_a_pass(on_random_codes):
    assert verdicts(on_random_codes, "membership") == {"inconclusive"}


def test_groups_that_differ_anyway_are_not_called_a_membership_leak():
    apart = [each + 9 * (person < 24) for each, person in zip(windows(ROWS), ROWS.person, strict=True)]
    seen = attacked(ROWS, apart, raw=apart)["attacks"]["membership"]["observations"]["clip"]
    assert (seen["views"]["code"]["found"], seen["verdict"]) == (True, "inconclusive")


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"useful": False, "raw": TELLING}, "useless"),
        ({"raw": windows(ROWS, seed=9)}, "fail on raw features"),
    ],
)
def test_finding_nothing_is_inconclusive_when_the_test_was_unfair(options, reason):
    found = attacked(ROWS, windows(ROWS), **options)
    for name in ("sex", "age", "speaker"):
        seen = found["attacks"][name]["observations"]["clip"]
        assert seen["verdict"] == "inconclusive" and reason in seen["reason"]


def test_a_faint_leak_grows_with_the_observation():
    rows = metadata(people=60, clips=30)
    found = attacked(rows, windows(rows, sex=0.5, voice=0.12))
    sex, speaker = (
        [own(found, n, o)["figure"]["value"] for o in ("window", "clip", "long")] for n in ("sex", "speaker")
    )
    assert sex[0] < sex[1] < 0.7 < 0.8 < sex[2]
    assert speaker[2] < speaker[0] - 0.1


def test_trees_and_the_transformer_find_what_a_line_cannot():
    rng, male = np.random.default_rng(0), ROWS.attributes["sex"] == "male"
    signs = rng.choice([-1, 1], (len(male), 1))
    codes = np.hstack([signs, signs * np.where(male, 1, -1)[:, None]])[:, None] + rng.normal(
        0, 0.2, (len(male), 2, 2)
    )
    found = AttributeAttack(ROWS, "sex", [halves(ROWS)]).run(View(list(codes)), transformer=True)["clip"]
    each = found["attackers"]
    assert each["logistic"] < 0.7 < 0.9 < min(each["boosted trees"], each["Transformer"])
    assert found["figure"].value == max(each.values())


def test_an_attacker_who_only_knows_voices_gains_nothing_on_new_people():
    rows = metadata(people=120, clips=4)
    found = AttributeAttack(rows, "sex", crossed(rows, np.arange(480), 2)).run(View(windows(rows, voice=9)))
    assert not any(finding["found"] for finding in found.values())


def test_learned_scoring_finds_a_voice_that_cosine_misses():
    loud = np.random.default_rng(1).normal(0, 40, (len(ROWS.person), 1, 3))
    codes = list(np.concatenate([np.array(windows(ROWS, voice=2)), loud.repeat(2, axis=1)], axis=2))
    each = own(attacked(ROWS, codes), "speaker")["attackers"]
    assert each["cosine"] > 0.4 and max(each["PLDA"], each["cosine after LDA"]) < 0.15


@pytest.mark.parametrize("digits", [6, 0])
def test_the_equal_error_rate_agrees_with_the_roc_curve(digits):
    rng = np.random.default_rng(0)
    same = rng.random(5000) < 0.1
    likeness = (rng.standard_normal(5000) + same).round(digits)
    false, true, _ = reference.roc_curve(same, likeness)
    found = equal_error_rate(likeness, same, rng.integers(0, 9, 5000), np.ones((1, 9))).value
    assert found == pytest.approx(np.interp(0, false + true - 1, false), abs=0.002)


def test_top_k_agrees_with_scikit_learn_and_ties_count_as_guesses():
    rng = np.random.default_rng(0)
    same = np.eye(10, dtype=bool)[rng.integers(0, 10, 300)]
    likeness = rng.standard_normal(same.shape) + same
    expected = reference.top_k_accuracy_score(same.argmax(axis=1), likeness, k=5)
    assert among_the_best(likeness, same, 5).mean() == pytest.approx(expected)
    assert among_the_best(0 * likeness, same, 1).mean() == pytest.approx(0.1)


def test_mutual_information_agrees_with_scikit_learn():
    rng = np.random.default_rng(0)
    labels = rng.integers(0, 6, 600)
    points = (labels + rng.standard_normal(600))[:, None]
    (nats,) = mutual_info_classif(points, labels, random_state=0)
    assert mutual_information_bits(points, labels) == pytest.approx(nats / np.log(2), abs=0.005)
    assert code_entropy_bits([np.array([[0, 1], [0, 2]]), np.array([[1, 1], [1, 2]])]) == pytest.approx(2)


def test_plda_gives_the_likelihood_ratio_of_its_model():
    rng, people = np.random.default_rng(0), np.repeat(np.arange(2000), 50)
    scoring = Plda(
        (2 * rng.standard_normal(2000)[people] + rng.standard_normal(len(people)))[:, None], people
    )
    pair, together, apart = [1.5, -0.5], [[5, 4], [4, 5]], [[5, 0], [0, 5]]
    expected = multivariate_normal(cov=together).logpdf(pair) - multivariate_normal(cov=apart).logpdf(pair)
    assert scoring.log_ratios(np.array([[1.5]]), np.array([[-0.5]])) == pytest.approx(expected, abs=0.03)


def test_deid_is_high_even_for_the_control_and_only_gvd_tells_them_apart():
    rows = metadata(people=80, clips=6)
    embeddings = windows(rows, voice=1, width=128)
    found = voice_similarity(View(windows(rows, seed=3)), embeddings, rows, halves(rows, 60))["clip"]
    assert min(found["deid"], found["control"]["deid"]) > 0.9
    assert found["gvd_db"] < -15 < -2 < found["control"]["gvd_db"]


@pytest.mark.parametrize(
    ("rows", "name", "reason"),
    [
        (metadata(people=16, sex=[""]), "sex", "the corpus gives no sex"),
        (metadata(people=16, sex=["male"]), "sex", "it takes two sex groups"),
        (metadata(people=16, age=[""]), "age", "the corpus gives no age"),
        (metadata(people=16), "sex", "even a perfect attacker could be lucky"),
        (metadata(people=16, clips=1), "speaker", "two or more recordings"),
    ],
)
def test_what_the_corpus_lacks_is_not_measurable(rows, name, reason):
    found = attacked(rows, windows(rows))
    assert reason in found["attacks"][name]["not_measurable"]
    json.dumps(found, allow_nan=False)


def test_three_people_are_too_few_to_attack():
    rows = metadata(people=6)
    assert attacked(rows, windows(rows)) == {
        "not_measurable": "there are fewer than 4 people to test an attacker on"
    }


@pytest.mark.parametrize("known", [1, 8])
def test_a_constant_code_is_at_chance(known):
    rows = metadata(people=16)
    codes = list(np.zeros((len(rows.person), 2, 32)))
    found = attacked(metadata(people=16, agitation=[1.0]), codes, error=0.0, split=halves(rows, known))
    assert (found["code_entropy_bits"], own(found, "speaker")["figure"]["value"]) == (0, 0.5)
    json.dumps(found, allow_nan=False)


@pytest.mark.parametrize("strength", [0.3, 1])
def test_the_attackers_are_no_weaker_than_scikit_learns_plain_ones(strength):
    rows = metadata(people=60, clips=12)
    codes, split = windows(rows, sex=2 * strength, voice=strength, width=8), halves(rows, 40)
    points, found = np.mean(codes, axis=1), attacked(rows, codes, split=split)
    known, unseen = points[split.known], points[split.unseen]
    for plain in (LogisticRegression(), HistGradientBoostingClassifier(max_depth=3, random_state=0)):
        guesses = plain.fit(known, rows.attributes["sex"][split.known]).predict(unseen)
        reached = reference.balanced_accuracy_score(rows.attributes["sex"][split.unseen], guesses)
        assert own(found, "sex")["figure"]["value"] > reached - 0.03
    placed = (
        LinearDiscriminantAnalysis()
        .fit(known, rows.person[split.known])
        .transform(unseen)
        .reshape(20, 12, -1)
    )
    likeness = reference.pairwise.cosine_similarity(
        placed[:, 3:].reshape(180, -1), placed[:, :3].mean(axis=1)
    )
    false, true, _ = reference.roc_curve(np.eye(20).repeat(9, axis=0).ravel(), likeness.ravel())
    assert own(found, "speaker")["figure"]["value"] < np.interp(0, false + true - 1, false) + 0.03


def test_the_transformers_optimiser_moves_as_torchs_does():
    weights = [torch.ones(3, requires_grad=True) for _ in range(2)]
    ours = transformer._OneCycleAdamW(weights[:1], 20)
    theirs = torch.optim.AdamW(weights[1:])
    schedule = torch.optim.lr_scheduler.OneCycleLR(theirs, 2e-3, total_steps=20)
    for step in range(20):
        losses = [(weight * torch.arange(3) + step).sin().sum() for weight in weights]
        ours.step(losses[0], step)
        theirs.zero_grad()
        losses[1].backward()
        theirs.step()
        schedule.step()
    torch.testing.assert_close(weights[0] - 1, weights[1] - 1, rtol=1e-3, atol=1e-6)
