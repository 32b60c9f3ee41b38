from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit, ndtr
from sklearn.metrics import f1_score, roc_auc_score

from sottovoce.evaluation import histograms
from sottovoce.evaluation.histograms import EDGES, person_histogram
from sottovoce.protocol.messages import Purpose
from sottovoce.tasks import AGITATION, DEPRESSION, Classes

SHAPE, MOOD = (2, 10), Classes(name="mood", column="mood", classes=("low", "even", "high"))
private_figures = partial(histograms.private_figures, DEPRESSION)


def histogram_of(task, labels, scores, purpose=Purpose.EVALUATION):
    return person_histogram(task, purpose, labels, [dict.fromkeys(task.outputs, score) for score in scores])


@settings(deadline=None, database=None, derandomize=True)
@given(
    st.sampled_from([AGITATION, DEPRESSION, MOOD]),
    st.sampled_from(Purpose),
    st.lists(st.tuples(st.none() | st.floats(), st.floats())),
)
def test_whatever_a_person_holds_their_histogram_has_a_norm_of_at_most_one(task, purpose, recordings):
    with np.errstate(all="ignore"):
        histogram = histogram_of(
            task, [label for label, _ in recordings], [s for _, s in recordings], purpose
        )
    assert histogram.min() >= 0 and histogram.sum() <= 1 + 1e-12


def test_a_persons_recordings_share_one_count():
    histogram = histogram_of(AGITATION, [0, 2, 4, None], [0.1, 2.0, 3.9, 1.0])
    assert {tuple(cell): histogram[tuple(cell)] for cell in np.argwhere(histogram).tolist()} == {
        (0, 0): 1 / 3,
        (1, 4): 1 / 3,
        (1, 9): 1 / 3,
    }


def held_out(rng, people):
    truth = rng.random(people) < 0.4
    scores = expit(rng.normal(1.4 * truth - 0.7))
    counts = np.zeros(SHAPE)
    np.add.at(counts, (truth.astype(int), np.searchsorted(EDGES, scores)), 1)
    return truth, scores, counts


def test_without_noise_the_figures_are_the_usual_ones_on_banded_scores():
    truth, scores, _ = held_out(np.random.default_rng(0), 300)
    counts = sum(histogram_of(DEPRESSION, [int(t)], [s]) for t, s in zip(truth, scores, strict=True))
    figures = private_figures(counts, 0.0)["figures"]
    assert figures["auc"]["value"] == pytest.approx(roc_auc_score(truth, np.searchsorted(EDGES, scores)))
    assert figures["auc"]["value"] == pytest.approx(roc_auc_score(truth, scores), abs=0.01)
    assert figures["macro_f1"]["value"] == pytest.approx(f1_score(truth, scores > 0.5, average="macro"))


@pytest.mark.parametrize(("admitted", "covers"), [(5.0, True), (0.0, False)])
def test_the_intervals_cover_the_truth_only_because_they_hold_the_noise(admitted, covers):
    rng, covered = np.random.default_rng(0), []
    truths = {
        "auc": ndtr(1.4 / 2**0.5),
        "macro_f1": private_figures(held_out(rng, 10**6)[2], 0)["figures"]["macro_f1"]["value"],
    }
    for _ in range(200):
        figures = private_figures(held_out(rng, 230)[2] + rng.normal(0, 5, SHAPE), admitted)["figures"]
        covered.append(
            [figures[name]["low"] <= truth <= figures[name]["high"] for name, truth in truths.items()]
        )
    assert (np.mean(covered, axis=0) > 0.92).tolist() == [covers] * 2


def test_too_few_people_for_the_noise_give_no_figure():
    figures = private_figures(held_out(np.random.default_rng(0), 20)[2], 4.0)["figures"]
    assert list(figures.values()) == [{"value": None, "low": 0, "high": 1}] * 4
