"""The short cuts that a run takes with a person's windows change no gradient."""

import numpy as np
import pytest

from sottovoce.audio.cache import FeatureCache
from sottovoce.audit.rig import nudged_weights
from sottovoce.corpora.speech import find_speech
from sottovoce.methods.learner import Learner
from sottovoce.methods.site_data import Preparer
from sottovoce.methods.site_gradients import SiteGradients
from sottovoce.privacy.budget import Group
from sottovoce.progress import SILENT
from sottovoce.protocol.messages import SiteCard
from sottovoce.resolver import load_study
from sottovoce.simulations import code_comparison

COMPACT = {"model": {"backbone": "compact"}}
PRIVATE = COMPACT | {"extends": "private-code"}


@pytest.fixture(scope="module")
def speaker(small_cohort):
    front_end = load_study(PRIVATE).front_end.frames
    return find_speech(small_cohort.participants[:1], front_end, FeatureCache(), SILENT)[0][0]


def prepared(settings, speaker, kept=None, tasks=("agitation", "depression")):
    return Preparer(load_study(settings), tasks, FeatureCache(), kept=kept).prepared(speaker, Group.TRAINING)


def gradient(person):
    study = load_study(PRIVATE)
    card = SiteCard(name="a", size=1, tasks=study.task_names)
    site = SiteGradients(study, study.task_names, card, FeatureCache(), shared_batches=True)
    return site.clipped_sum(study.stage_runs()[0], 30, nudged_weights(study), [person], b"")


def test_steps_that_were_pooled_beforehand_give_the_same_gradient(speaker, monkeypatch):
    person = prepared(PRIVATE, speaker)
    pooled = gradient(person)
    monkeypatch.setattr(Learner, "segments", lambda *_: None)
    assert np.linalg.norm(pooled - gradient(person)) < 1e-4 * np.linalg.norm(pooled)


def test_the_default_studys_windows_serve_the_private_code(speaker):
    kept = {}
    first = prepared(COMPACT, speaker, kept)
    reused = prepared(PRIVATE, speaker, kept)
    assert reused.speech is first.speech
    np.testing.assert_array_equal(gradient(reused), gradient(prepared(PRIVATE, speaker)))


@pytest.mark.parametrize("preset", code_comparison.PRESETS)
def test_the_demo_prepares_nobody_again_for_its_two_codes(preset):
    default = load_study(None)
    studies = (default, code_comparison._short_study(preset, default))
    first, later = (Preparer(study, study.task_names, FeatureCache(), kept={}) for study in studies)
    assert later._read_with == first._read_with and later._needs <= first._needs


def test_windows_are_made_again_for_other_objectives_or_other_labels(speaker):
    kept = {}
    plain = prepared(COMPACT | {"extends": "plain-code"}, speaker, kept)
    private = prepared(PRIVATE, speaker, kept)
    assert private.speech is not plain.speech
    assert np.isfinite(private.speech.rows["agitation"]).all()
    assert np.isnan(prepared(PRIVATE, speaker, kept, tasks=("depression",)).speech.rows["agitation"]).all()
