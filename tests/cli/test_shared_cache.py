"""The commands share one feature cache, and those that only score leave nobody in it unasked."""

import numpy as np
import pytest
import soundfile

from sottovoce import api
from sottovoce.audio import features
from sottovoce.audio.cache import FeatureCache
from sottovoce.audio.frontend import FrontEnd
from sottovoce.audio.sources import AudioFile
from sottovoce.audio.windows import window_starts
from sottovoce.client.folder import create_site_folder
from sottovoce.client.policy import Policy
from sottovoce.client.withdrawal import withdraw
from sottovoce.corpora.read import read_corpus
from sottovoce.corpora.speech import find_speech
from sottovoce.corpora.synthetic.cohort import write_small_cohort
from sottovoce.corpora.synthetic.voices import State, random_voice, speak
from sottovoce.methods.build import build_learner
from sottovoce.methods.window_samples import speech_windows
from sottovoce.models.export import exported
from sottovoce.models.inputs import study_input
from sottovoce.models.loading import bundle_input, open_model
from sottovoce.privacy.budget import PrivacyFilter
from sottovoce.progress import SILENT
from sottovoce.resolver import load_study
from sottovoce.runtime.recordings import encode_recordings
from sottovoce.runtime.scorer import Scorer
from tests.support.cli import sottovoce


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    study = load_study("default")
    path = tmp_path_factory.mktemp("model") / "model.sottovoce"
    path.write_bytes(exported([build_learner(study, study.task_names).model], study, privacy={}, about={}))
    return path


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    return write_small_cohort(tmp_path_factory.mktemp("two") / "cohort", people=2)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SOTTOVOCE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("SOTTOVOCE_STATE", str(tmp_path / "state"))
    return FeatureCache()


def speech(seconds):
    rng = np.random.default_rng(0)
    return speak(random_voice(rng), State(), seconds, rng)


def test_a_study_decodes_nothing_that_check_has_read(cache, manifest, monkeypatch):
    first = sottovoce("check", manifest, "--json")
    monkeypatch.setattr(features, "extract", None)
    assert sottovoce("check", manifest, "--json").out == first.out
    assert len(find_speech(read_corpus(manifest).participants, FrontEnd(), cache, SILENT)[0]) == 2


def test_check_works_where_the_cache_cannot_be_written(manifest, monkeypatch):
    monkeypatch.setenv("SOTTOVOCE_CACHE", str(manifest))
    assert sottovoce("check", manifest).status == 0


def test_check_does_not_put_back_someone_who_has_withdrawn(cache, manifest, tmp_path):
    policy = Policy(cohort="clinic", declared_size=2)
    folder = create_site_folder(tmp_path / "site", policy, holdout=0, privacy_filter=PrivacyFilter())
    leaver, other = read_corpus(manifest).participants
    withdraw(folder, leaver.id, manifest, cache, SILENT)
    assert sottovoce("check", manifest).status == 0
    assert cache.purge(recording.source for recording in leaver.recordings)[0] == 0
    assert cache.usage()[0] == len(other.recordings)


@pytest.mark.parametrize("command", ["score", "embed"])
def test_scoring_writes_only_when_asked_and_the_cache_changes_no_output(
    cache, model, tmp_path, monkeypatch, command
):
    clip = tmp_path / "clipped.wav"
    soundfile.write(clip, np.clip(20 * speech(3), -1, 1), 16_000)
    plain = sottovoce(command, model, clip)
    api.Scorer(model).score(clip)
    assert "it is clipped" in plain.err
    assert not cache.root.exists()
    sottovoce(command, model, clip, "--cache")
    monkeypatch.setattr(features, "extract", None)
    monkeypatch.setattr(Scorer, "embed", None)
    cached = sottovoce(command, model, clip)
    assert (cached.out, cached.err) == (plain.out, plain.err)


def test_scoring_and_evaluation_take_a_studys_embeddings(cache, model, manifest, monkeypatch):
    speakers = find_speech(read_corpus(manifest).participants, FrontEnd(), cache, SILENT)[0]
    study_input(load_study("default")).prepare(speakers, cache, SILENT)
    entries = cache.usage()
    bundle_input(open_model(model)).prepare(speakers, cache, SILENT)
    assert cache.usage() == entries
    monkeypatch.setattr(Scorer, "embed", None)
    assert sottovoce("score", model, manifest).status == 0


def test_a_second_study_takes_the_encoders_steps_from_the_cache_until_a_purge(cache, manifest):
    study = load_study("default")
    speaker = find_speech(read_corpus(manifest).participants, FrontEnd(), cache, SILENT)[0][0]
    learner = build_learner(study, study.task_names)

    def sample(encoder):
        windows = speech_windows(speaker, learner, study_input(study), FrontEnd(), cache)
        windows.encode(encoder)
        return windows.sample(study.stages[0], 2, np.random.default_rng(0))

    np.testing.assert_equal(sample(learner.model.encoder), sample(None))
    cache.purge(recording.source for recording in speaker.participant.recordings)
    assert cache.usage()[0] == len(read_corpus(manifest).participants[1].recordings)


@pytest.mark.slow
def test_threads_and_other_recordings_change_no_bit_of_an_embedding(cache, model, tmp_path, monkeypatch):
    monkeypatch.setenv("SOTTOVOCE_WORKERS", "3")
    sources = [AudioFile(tmp_path / f"{seconds}.wav") for seconds in (2, 20, 3)]
    for source in sources:
        soundfile.write(source.path, speech(int(source.path.stem)), 16_000)
    scorer = open_model(model).scorer
    for source, encoded in zip(sources, encode_recordings(scorer, sources), strict=True):
        alone = features.extract(source, scorer.front_end)
        expected = scorer.embed(alone.frames, window_starts(alone.voiced, scorer.front_end))
        np.testing.assert_array_equal(encoded.embeddings, expected)
