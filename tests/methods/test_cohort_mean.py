import numpy as np
import pytest

from sottovoce.audio.cache import FeatureCache
from sottovoce.corpora.read import read_corpus
from sottovoce.methods.build import build_learner
from sottovoce.models.inputs import study_input
from sottovoce.progress import SILENT
from sottovoce.resolver import load_study
from sottovoce.simulations.partition import enrol
from sottovoce.simulations.training import train

# The first stage of the preset `vowels` in 0.2.0, which stored studies still have.
CENTRING = {
    "rounds": 2,
    "clip_norm": 25,
    "learning_rate": 25,
    "noise_drift": 2,
    "momentum": 0,
    "tail": 0,
    "train": {"centre": 1},
    "objectives": {"cohort_mean": 1},
}


@pytest.mark.slow
def test_a_stored_study_of_vowels_centres_the_embeddings_on_its_cohorts_mean(small_manifest):
    study = load_study(
        {
            "tasks": {"case": {"kind": "binary", "column": "depression"}},
            "front_end": {"gate": "voice"},
            "sites": 2,
            "holdout": 0,
            "privacy": {"epsilon": "inf", "centring": 0, "calibration": 0, "cohort_table": 0},
            "stages": [CENTRING],
        }
    )
    cache, cohort = FeatureCache(), read_corpus(small_manifest, spec=study.data_spec())
    sites, _ = enrol([cohort], study, build_learner(study, ["case"]), cache, SILENT)
    people = [
        np.concatenate([study_input(study).embeddings(entry, cache) for entry in speaker.entries]).mean(
            axis=0
        )
        for site in sites
        for speaker in site.training
    ]
    mean, centre = (
        np.mean(people, axis=0),
        train(study, sites, cache, SILENT)[0].speech[0].centre.mean.numpy(),
    )
    assert np.linalg.norm(mean) > 5
    assert np.linalg.norm(centre - mean) == pytest.approx(0, abs=0.5)
