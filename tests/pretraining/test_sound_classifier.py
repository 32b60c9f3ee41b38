import numpy as np
import pytest
import soundfile

from sottovoce.audio.frontend import FrontEnd, log_mel
from sottovoce.audio.sound_types import SoundClassifier, SoundType, smoothed_bands
from sottovoce.pretraining.sound_types import build_classifier
from tests.support import vowels


@pytest.mark.slow
def test_a_small_rebuild_tells_a_vowel_from_a_tone(small_manifest, tmp_path):
    soundfile.write(tmp_path / "fan.wav", vowels.backgrounds()["fan"], vowels.RATE)
    classifier = SoundClassifier(build_classifier([small_manifest], tmp_path, examples=200, steps=200))
    front_end = FrontEnd()
    tone = np.sin(2 * np.pi * 900 * np.arange(vowels.RATE) / vowels.RATE).astype(np.float32)
    segments = [
        smoothed_bands(log_mel(one, front_end), front_end) for one in (vowels.held(vowels.Voice()), tone)
    ]
    assert [classifier.classify(one, front_end) for one in segments] == [SoundType.VOWEL, SoundType.OTHER]
