import numpy as np
import pytest
import soxr

from sottovoce.audio.features import extract
from sottovoce.audio.frontend import FrontEnd
from sottovoce.audio.sources import AudioFile
from tests.support.audio import RATE, Spectrogram, speech, vowel, write

CLEAN = speech(6) / np.abs(speech(6)).max() / 2
NOISE = np.random.default_rng(0).normal(0, CLEAN.std(), len(CLEAN))


def measure(source):
    return extract(source, FrontEnd()).quality


@pytest.mark.parametrize(
    ("samples", "rate", "faults"),
    [
        (CLEAN, RATE, []),
        (CLEAN / 500, RATE, []),
        (CLEAN + NOISE / 10, RATE, []),
        (np.r_[CLEAN, np.zeros(20 * RATE)], RATE, []),
        (vowel(120), RATE, []),
        (np.clip(10 * CLEAN, -1, 1), RATE, ["clipped"]),
        (np.clip(10 * CLEAN, -1, 1) / 20, RATE, ["clipped"]),
        (np.clip(20 * soxr.resample(CLEAN, RATE, 44_100), -1, 1), 44_100, ["clipped"]),
        (np.clip(10 * vowel(120), -1, 1), RATE, ["clipped"]),
        (soxr.resample(CLEAN, RATE, 8000), 8000, ["telephone"]),
        (soxr.resample(soxr.resample(CLEAN, RATE, 8000), 8000, 48_000), 48_000, ["telephone"]),
        ((CLEAN + NOISE) / 2, RATE, ["noisy"]),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_each_fault_is_named_and_no_other(tmp_path, samples, rate, faults):
    assert list(measure(AudioFile(write(tmp_path / "a.wav", samples, rate))).faults) == faults


def test_a_spectrogram_shows_all_but_clipping():
    quality = measure(Spectrogram((CLEAN + NOISE).astype("f")))
    assert (quality.clipped, list(quality.faults)) == (None, ["noisy"])


def test_a_fault_is_a_warning_only_where_there_is_speech(tmp_path):
    clipped = extract(AudioFile(write(tmp_path / "a.wav", np.clip(10 * CLEAN, -1, 1))), FrontEnd())
    assert "clipped" in clipped.warnings[-1]
    noise = extract(AudioFile(write(tmp_path / "b.wav", NOISE)), FrontEnd())
    assert noise.quality.faults and not noise.warnings
