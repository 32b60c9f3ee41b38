"""Cross-validation: who is in which fold, and that every figure is out of fold and on the same people."""

import csv
import io
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from sottovoce.corpora.cohort import Participant, Recording
from sottovoce.errors import SottovoceError
from sottovoce.resolver import load_study
from sottovoce.simulations import simulate as simulation
from sottovoce.simulations.folds import checked_folds, folds_of
from sottovoce.simulations.partition import Enrolled

pytestmark = pytest.mark.usefixtures("brief_attackers")

STUDY = load_study({"tasks": {"depression": {"kind": "binary"}}})


def site(name, cases, controls):
    people = [
        Participant(id=f"{name}{number}", recordings=(Recording(source=None, name="", depression=label),))
        for number, label in enumerate([1] * cases + [0] * controls)
    ]
    training = [SimpleNamespace(participant=person) for person in people]
    return Enrolled(name=name, tasks=("depression",), training=training, held_out=[])


def ids(speakers):
    return [speaker.participant.id for speaker in speakers]


SITES = [site("a", 3, 22), site("b", 10, 10), site("c", 2, 8)]
EVERYONE = sorted(id_ for one in SITES for id_ in ids(one.training))


@pytest.mark.parametrize("folds", [5, "site"])
def test_everyone_is_tested_once_by_a_run_that_they_did_not_train(folds):
    tested = []
    for fold in folds_of(SITES, folds, STUDY):
        own = [id_ for part in fold.parts for id_ in ids(part)]
        assert sorted([*own, *(id_ for one in fold.sites for id_ in ids(one.training))]) == EVERYONE
        tested += own
    assert sorted(tested) == EVERYONE


def test_each_fold_has_its_share_of_each_label_at_each_site():
    parts = [fold.parts[0] for fold in folds_of(SITES, 5, STUDY)]
    assert [sum(one.participant.labels("depression")[0] for one in part) for part in parts] == [3] * 5
    counts = [
        Counter((one.participant.id[0], *one.participant.labels("depression")) for one in part)
        for part in parts
    ]
    for stratum in set().union(*counts):
        assert np.ptp([own[stratum] for own in counts]) <= 1


def test_folds_that_cannot_be_made_are_refused_with_the_cure():
    assert (checked_folds(" Site"), checked_folds("5"), checked_folds(2)) == ("site", 5, 2)
    for folds in (1, 21, "five", "2.5", "", True, "9" * 5000):
        with pytest.raises(SottovoceError, match="Give a number from 2 to 20"):
            checked_folds(folds)
    with pytest.raises(SottovoceError, match="needs 4 sites that share the noise"):
        folds_of(SITES, "site", STUDY.with_privacy(aggregation="secure"))
    with pytest.raises(SottovoceError, match="more folds"):
        folds_of([site("a", 1, 2)], 5, STUDY)


@pytest.mark.slow
@pytest.mark.parametrize("folds", [pytest.param(3, marks=pytest.mark.soak), "site"])
def test_the_report_covers_everyone_out_of_fold(folds, small_cohort, monkeypatch):
    trained_on = []
    train = simulation.train

    def watched(study, sites, *arguments, **options):
        trained_on.append({id_ for one in sites for id_ in ids(one.training)})
        return train(study, sites, *arguments, **options)

    monkeypatch.setattr(simulation, "train", watched)
    study = load_study({"sites": 2, "stages": [{"rounds": 2}], "privacy": {"epsilon": "inf"}})
    outcome = simulation.simulate(study, [small_cohort], folds=folds)
    files = outcome.files()
    rows = [
        row
        for row in csv.DictReader(io.StringIO(files["predictions.csv"].decode()))
        if row["task"] == "agitation"
    ]
    final, *others = trained_on
    names = list(dict.fromkeys(row["fold"] for row in rows))
    assert {row["participant"] for row in rows} == final and len(rows) == outcome.report["data"]["recordings"]
    assert not any(row["participant"] in others[names.index(row["fold"])] for row in rows)
    result = outcome.report["results"]["agitation"]
    labelled = [row for row in rows if row["label"]]
    exact = roc_auc_score(
        [float(row["label"]) >= 2 for row in labelled], [float(row["score"]) for row in labelled]
    )
    assert result["figures"]["model"]["auc"] == pytest.approx(exact) and result["people"] == len(final)
    assert result["figures"]["constant"]["auc"] == 0.5 and len(result["sites_alone"]) == 2
    assert {"tables/cohort.csv", "tables/agitation-alternatives.csv"} <= files.keys()
    assert (b"3-fold" if folds == 3 else b"leaving out one site") in files["methods.txt"]
