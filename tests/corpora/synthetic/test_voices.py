import numpy as np
import pytest

from sottovoce.audio import vad
from sottovoce.audio.frontend import FrontEnd, power_spectrogram
from sottovoce.corpora.synthetic.voices import State, random_voice, speak

CALM, AGITATED, LOW = State(), State(agitation=4), State(depression=1)


def clips(state, sex=None, count=6):
    rngs = map(np.random.default_rng, range(count))
    return [speak(random_voice(rng, sex), state, 3, rng) for rng in rngs]


def pitch(samples):
    frames = samples[: len(samples) // 800 * 800].reshape(-1, 800)
    loud = frames[frames.std(axis=1) > np.median(frames.std(axis=1))]
    likeness = np.fft.irfft(np.abs(np.fft.rfft(loud, 1600)))
    return np.median(16_000 / (40 + likeness[:, 40:230].argmax(axis=1)))


def brightness(samples):
    power = power_spectrogram(samples, FrontEnd()).sum(axis=0)
    return np.log(power[25:100].sum() / power[:25].sum())


def mean(measure, state, sex=None):
    return np.mean([measure(clip) for clip in clips(state, sex)])


@pytest.mark.parametrize("state", [CALM, AGITATED, LOW, State(agitation=4, depression=1)])
def test_the_gate_takes_every_state_for_speech(state):
    for clip in clips(state):
        assert (clip.dtype, len(clip)) == (np.float32, 48_000)
        assert np.abs(clip).max() < 1
        assert vad.voiced_chunks(clip).mean() > 0.45


def test_states_move_the_voice_as_they_move_real_speech():
    assert mean(pitch, AGITATED) > 1.2 * mean(pitch, CALM) > 1.2 * mean(pitch, LOW)
    assert mean(brightness, AGITATED) > mean(brightness, CALM) > mean(brightness, LOW)
    talking = [mean(lambda clip: vad.voiced_chunks(clip).mean(), state) for state in (CALM, LOW)]
    assert talking[0] > talking[1]


def test_traits_stay_with_the_speaker():
    assert mean(pitch, CALM, "female") > 1.4 * mean(pitch, CALM, "male")
    voice = random_voice(np.random.default_rng(1))
    for seed in range(3):
        assert pitch(speak(voice, CALM, 4, np.random.default_rng(seed))) == pytest.approx(
            voice.pitch_hz, rel=0.15
        )
