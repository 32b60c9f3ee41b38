"""Recordings that are left out are counted by label wherever a corpus is used."""

import io
import json
import zipfile
from dataclasses import replace

import numpy as np
import pytest

from sottovoce.audio.cache import FeatureCache
from sottovoce.audio.sources import AudioFile
from sottovoce.client.people import Placement
from sottovoce.client.prepare import prepare_people
from sottovoce.corpora.exclusions import exclusion_warnings
from sottovoce.corpora.summary import summary
from sottovoce.corpora.survey import survey
from sottovoce.evaluation.conditions import Conditions
from sottovoce.evaluation.evaluate import evaluate
from sottovoce.evaluation.report import report_html
from sottovoce.evaluation.summary import printed
from sottovoce.methods.site_data import Preparer
from sottovoce.progress import Progress
from sottovoce.resolver import load_study
from sottovoce.runtime.bundle import read_bundle
from sottovoce.simulations.simulate import simulate
from sottovoce.tasks import TASKS
from tests.support.audio import write

pytestmark = pytest.mark.usefixtures("brief_attackers")

STUDY = load_study({"sites": 2, "holdout": 0, "stages": [{"rounds": 2}]})
UNEVEN = "of the recordings with depression 1 were left out, and 0% of the others"


class Log(Progress):
    def __init__(self):
        self.lines = []
        self.note = self.warn = self.lines.append


@pytest.fixture(scope="module")
def cohort(small_cohort, tmp_path_factory):
    """One depressed person's recordings are all hiss, and another's first is missing."""
    folder = tmp_path_factory.mktemp("excluded")
    people = list(small_cohort.participants)
    first, second, *_ = [at for at, person in enumerate(people) if all(person.labels("depression"))]
    hiss = [
        AudioFile(write(folder / f"{seed}.wav", np.random.default_rng(seed).normal(0, 0.01, 16_000)))
        for seed in range(4)
    ]
    for at, sources in ((first, hiss), (second, [AudioFile(folder / "gone.wav")])):
        recordings = people[at].recordings
        changed = [replace(r, source=source) for r, source in zip(recordings, sources, strict=False)]
        people[at] = replace(people[at], recordings=(*changed, *recordings[len(changed) :]))
    return replace(small_cohort, participants=tuple(people))


@pytest.fixture(scope="module")
def expected(cohort):
    cases = sum(all(person.labels("depression")) for person in cohort.participants)
    controls = len(cohort.participants) - cases
    return {
        "0": {"recordings": 4 * controls, "excluded_recordings": 0, "people": controls, "excluded_people": 0},
        "1": {"recordings": 4 * cases, "excluded_recordings": 5, "people": cases, "excluded_people": 1},
    }


@pytest.fixture(scope="module")
def outcome(cohort):
    return simulate(STUDY, [cohort])


def test_check_counts_what_a_study_would_lose(cohort, expected):
    found = survey([cohort])
    assert found["excluded"]["depression"] == expected
    assert UNEVEN in " ".join(found["warnings"])
    assert "Excluded with depression 1: 5 of" in summary(found)


def test_a_whole_corpus_has_nothing_to_report(small_cohort):
    assert survey([replace(small_cohort, participants=small_cohort.participants[:2])])["excluded"] == {}


@pytest.mark.slow
def test_a_simulation_tells_the_terminal_and_the_report_but_not_the_bundle(outcome, expected):
    report = outcome.report
    assert report["data"]["excluded"]["depression"] == expected
    assert UNEVEN in " ".join(report["warnings"])
    assert "Excluded with depression 1: 5 of" in " ".join(printed(report))
    page = report_html(report, "").decode()
    assert UNEVEN in page and "Excluded: the VAD found no speech" in page
    listed, *lost, analysed = [step for step in report["data"]["flow"] if "Of those" not in step["step"]]
    assert sum(step["labels"]["depression"].get("1", {}).get("recordings", 0) for step in lost) == 5
    for unit in ("people", "recordings"):
        assert listed[unit] - sum(step[unit] for step in lost) == analysed[unit] == report["data"][unit]
    with zipfile.ZipFile(io.BytesIO(outcome.bundle)) as bundle:
        stored = bundle.read("manifest.json") + bundle.read("MODEL_CARD.md")
    assert b"xclu" not in stored


@pytest.mark.slow
def test_an_evaluation_counts_them_and_names_nobody(outcome, cohort, expected):
    bundle = read_bundle(io.BytesIO(outcome.bundle), "model")
    report, _ = evaluate(bundle, [cohort], conditions=Conditions(snrs_db=[-5]))
    assert report["data"]["excluded"]["depression"] == expected
    assert UNEVEN in " ".join(report["warnings"])
    assert not any(person.id in json.dumps(report) for person in cohort.participants)
    noisy = report["conditions"]["each"][1]
    shares = noisy["tasks"]["depression"]["coverage_by_label"]
    kept = [counts["recordings"] - counts["excluded_recordings"] for counts in expected.values()]
    assert np.average([shares["0"], shares["1"]], weights=kept) == pytest.approx(noisy["coverage"])
    assert noisy["coverage"] < 1


@pytest.mark.slow
def test_a_site_tells_its_own_log(cohort):
    log = Log()
    placement = Placement(training=list(cohort.participants), aliases={p.id: [] for p in cohort.participants})
    prepare_people(STUDY, Preparer(STUDY, TASKS, FeatureCache()), placement, log)
    assert UNEVEN in " ".join(log.lines) and "Excluded with depression 1: 5 of" in " ".join(log.lines)


@pytest.mark.parametrize(
    ("cases", "controls", "uneven"),
    [
        ((30, 369), (1, 260), True),
        ((1, 260), (30, 369), True),
        ((2, 6), (0, 500), True),
        ((80, 100), (60, 100), True),
        ((30, 369), (20, 260), False),
        ((1, 151), (0, 57), False),
        ((5, 4000), (0, 4000), False),
    ],
)
def test_only_a_clear_difference_is_called_uneven(cases, controls, uneven):
    counts = {
        label: {"excluded_recordings": lost, "recordings": total}
        for label, (lost, total) in {"1": cases, "0": controls}.items()
    }
    assert len(list(exclusion_warnings({"ill": counts}))) == uneven
