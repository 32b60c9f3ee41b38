import numpy as np
import pytest

from sottovoce.audio.decode import audio_files
from sottovoce.audio.frontend import FrontEnd
from sottovoce.audio.phonation import held_vowel, steady_pitch
from sottovoce.audio.sources import AudioFile
from sottovoce.audio.vad import voiced_frames
from sottovoce.audio.windows import window_starts
from tests.support.audio import heard, shared
from tests.support.vowels import RATE, VOICES, backgrounds, held, whispered


def gives_a_window(chunks):
    frames = voiced_frames(chunks, len(chunks) * 512 // 320, 320)
    return len(window_starts(frames, FrontEnd())) > 0


@pytest.mark.parametrize("name", VOICES)
def test_every_synthetic_voice_passes_whether_or_not_it_is_trimmed(name):
    for seed, pause in enumerate((0, 0.7)):
        assert gives_a_window(held_vowel(held(VOICES[name], "a", seed, pause)))


@pytest.mark.parametrize("vowel", "aiu")
@pytest.mark.parametrize("name", ["severely hoarse", "severely breathy", "diplophonic", "aphonic whisper"])
def test_a_voice_with_no_pitch_to_find_passes_whole_at_any_gain(name, vowel):
    sound = held(VOICES[name], vowel)
    assert not gives_a_window(steady_pitch(sound))
    assert held_vowel(sound).mean() > 0.9
    np.testing.assert_array_equal(held_vowel(sound * np.float32(1e-4)), held_vowel(sound))


@pytest.mark.parametrize(("seed", "seconds"), [(0, 5), (1, 1), (2, 0.4)])
def test_silence_hum_and_steady_noise_do_not_pass(seed, seconds):
    sounds = backgrounds(seed, seconds)
    assert [name for name, sound in sounds.items() if gives_a_window(held_vowel(sound))] == []


@pytest.mark.parametrize("name", ["hum", "buzz", "hiss"])
def test_hum_that_is_switched_on_and_off_does_not_pass(name):
    for seed in range(4):
        assert not gives_a_window(held_vowel(np.pad(backgrounds(seed, 2)[name], RATE + 100 * seed)))


def test_the_pauses_around_a_whisper_do_not_pass():
    passed = held_vowel(held(VOICES["aphonic whisper"], pause=1.5))
    assert passed[50:90].all() and not passed[:40].any() and not passed[100:].any()


def test_a_whisper_passes_over_mains_hum_that_is_as_loud():
    whisper = held(VOICES["aphonic whisper"])
    hum = backgrounds(seconds=1.5)["hum"]
    assert held_vowel(whisper + hum * (whisper.std() / hum.std())).mean() > 0.9


@pytest.mark.parametrize(("folder", "step"), [("voiced", 16), ("parkinsons", 8)])
def test_real_vocal_tracts_pass_with_breath_in_place_of_their_voices(folder, step):
    sounds = [heard(AudioFile(path))[: 2 * RATE] for path in audio_files(shared(folder))[::step]]
    assert all(gives_a_window(held_vowel(whispered(sound))) for sound in sounds)
