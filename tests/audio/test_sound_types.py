"""The sound classifier, on sounds that its training never made and on real recordings."""

import csv

import numpy as np
import pytest
from scipy import signal

from sottovoce.audio.features import extract
from sottovoce.audio.frontend import FrontEnd
from sottovoce.audio.sound_types import SoundType, sound_type_of
from sottovoce.audio.sources import AudioArray, AudioFile
from sottovoce.corpora.synthetic.voices import State, random_voice, speak
from tests.support import vowels
from tests.support.paths import SHARED_DATA

UNGATED = FrontEnd(gate="none")
PHASE = 2 * np.pi * np.arange(2 * vowels.RATE) / vowels.RATE
TONES = {
    "sawtooth": signal.sawtooth(130 * PHASE),
    "sawtooth with vibrato": signal.sawtooth(220 * PHASE + np.sin(5 * PHASE)),
    "square": signal.square(170 * PHASE),
    "sine": np.sin(440 * PHASE),
    "chord": sum(signal.sawtooth(hertz * PHASE) for hertz in (196, 247, 294)),
}


def type_of(samples, front_end=UNGATED):
    return sound_type_of(extract(AudioArray(samples, vowels.RATE), front_end), front_end)


def spoken(seconds=3):
    rng = np.random.default_rng(7)
    return speak(random_voice(rng), State(), seconds, rng)


@pytest.mark.parametrize("name", ["healthy", "severely hoarse", "diplophonic", "aphonic whisper"])
def test_a_disordered_vowel_is_still_a_vowel(name):
    assert type_of(vowels.held(vowels.VOICES[name])) is SoundType.VOWEL


def test_tones_hum_and_noise_are_no_voice():
    sounds = TONES | {name: vowels.backgrounds()[name] for name in ("hiss", "pink noise", "fan", "hum")}
    assert {name: type_of(sound) for name, sound in sounds.items()} == dict.fromkeys(sounds, SoundType.OTHER)


@pytest.mark.parametrize(
    "front_end",
    [UNGATED, FrontEnd(gate="none", fft_samples=1024, hann_samples=512, hop_samples=160, mels=128)],
)
@pytest.mark.parametrize("gain", [1, 1e-3])
def test_neither_gain_nor_the_front_end_changes_the_type(front_end, gain):
    sounds = [spoken(), vowels.held(vowels.Voice()), TONES["sawtooth"]]
    assert [type_of(gain * sound, front_end) for sound in sounds] == list(SoundType)


def test_a_mixed_recording_has_the_type_that_fills_most_of_it():
    short = vowels.held(vowels.Voice(seconds=2))
    long = vowels.held(vowels.Voice(seconds=8))
    assert type_of(np.concatenate([short, spoken(8)])) is SoundType.SPEECH
    assert type_of(np.concatenate([spoken(2), long])) is SoundType.VOWEL


@pytest.mark.parametrize("hop", [32, 320, 1024])
def test_the_shortest_stretch_can_be_classified_at_any_hop(hop):
    front_end = FrontEnd(gate="none", fft_samples=1024, hop_samples=hop)
    assert type_of(TONES["sawtooth"][:4200], front_end) is SoundType.OTHER


def test_there_is_no_type_without_speech_or_on_a_coarse_front_end():
    assert type_of(vowels.backgrounds()["hiss"], FrontEnd()) is None
    assert type_of(spoken(), FrontEnd(mels=16)) is None


@pytest.mark.slow
@pytest.mark.parametrize(("corpus", "expected"), [("saarbruecken", "speech"), ("parkinsons", "vowel")])
def test_real_patients_are_seldom_taken_for_anything_else(corpus, expected):
    manifest = SHARED_DATA / corpus / "manifest.csv"
    if not manifest.exists():
        pytest.skip(f"{corpus} is not here")
    front_end = FrontEnd(gate="voice")
    rows = list(csv.DictReader(manifest.read_text().splitlines()))
    sources = [AudioFile(manifest.parent / row["path"]) for row in rows[:: len(rows) // 20]]
    found = [sound_type_of(extract(source, front_end), front_end) for source in sources]
    assert found.count(expected) > len(found) / 2
    assert found.count(expected) + found.count(None) >= len(found) - 1
