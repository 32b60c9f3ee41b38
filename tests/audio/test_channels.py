import numpy as np
import pytest
import soxr

from sottovoce.audio import channels
from sottovoce.audio.decode import DC_OFFSET
from sottovoce.audio.frontend import without_dc
from sottovoce.audio.sources import AudioFile
from sottovoce.errors import SottovoceError, UnusableAudioError
from tests.support.audio import RATE, ffmpeg, likeness, needs_ffmpeg, noted, speech, tone, vowel, write

VOICE, OTHER, PAUSE = speech(4), speech(4, seed=1), np.zeros(4 * RATE, np.float32)
HISS = np.random.default_rng(0).normal(0, 1, (3, 8 * RATE)).astype(np.float32)
PATIENT, INTERVIEWER = np.r_[VOICE, PAUSE] + 1e-4 * HISS[0], np.r_[PAUSE, OTHER] + 1e-4 * HISS[1]


def saved(tmp_path, *columns, name="a.wav", rate=RATE):
    return write(tmp_path / name, np.stack(columns, axis=1), rate, "FLOAT")


@pytest.mark.parametrize(
    "right",
    [VOICE, 0.3 * np.roll(VOICE, 9) + 1e-3 * HISS[0, : len(VOICE)], PAUSE],
    ids=["same", "spaced", "empty"],
)
def test_ordinary_stereo_is_the_plain_mean(tmp_path, right):
    samples, notes = noted(saved(tmp_path, VOICE, right))
    np.testing.assert_array_equal(samples, (VOICE + right) / 2)
    assert notes == set()


@pytest.mark.parametrize("voice", [VOICE, vowel(140, 4)], ids=["speech", "vowel"])
def test_opposite_phase_does_not_cancel(tmp_path, voice):
    samples, notes = noted(saved(tmp_path, *(np.stack([voice, -voice]) + 3e-4 * HISS[:2, : len(voice)])))
    assert likeness(samples, voice) > 0.999 and notes == {channels.OPPOSITE_PHASE}


@pytest.mark.parametrize(
    ("dead", "voice"),
    [
        (1e-3 * HISS[0, : 4 * RATE], VOICE),
        (0.1 * HISS[0, : 4 * RATE], VOICE),
        (0.3 * HISS[0, : 4 * RATE], VOICE / 100),
        (tone(50, 4), VOICE),
        (tone(1000, 4) * (np.arange(4 * RATE) % RATE < 5000), VOICE),
        (1e-3 * HISS[0, : 4 * RATE], vowel(140, 4)),
        (0.05 * HISS[0, : 4 * RATE], vowel(140, 4)),
    ],
    ids=["hiss", "loud hiss", "faint voice", "hum", "beeps", "vowel", "vowel and loud hiss"],
)
def test_a_channel_without_a_voice_is_left_out(tmp_path, dead, voice):
    samples, notes = noted(saved(tmp_path, dead, voice))
    np.testing.assert_array_equal(samples, voice)
    assert notes == {channels.ONE_SIDED}


@pytest.mark.parametrize(("gain", "bleed"), [(1, 0), (0.03, 0), (1, 0.2)])
def test_a_speaker_a_channel_is_refused_until_one_is_named(tmp_path, gain, bleed):
    left = np.float32(gain) * PATIENT + np.float32(bleed) * INTERVIEWER
    path = saved(tmp_path, left, INTERVIEWER + bleed * PATIENT)
    with pytest.raises(UnusableAudioError, match=r"different voices.*channel column"):
        noted(path)
    np.testing.assert_array_equal(noted(path, channel=1)[0], left)
    assert likeness(noted(path, ((4, 8),))[0], OTHER) > 0.99  # here one alone speaks
    assert len(noted(path, channel="mix")[0]) == len(left)
    with pytest.raises(UnusableAudioError, match="no channel 3"):
        noted(path, channel=3)


def test_two_who_speak_at_once_are_refused(tmp_path):
    with pytest.raises(UnusableAudioError, match="different voices"):
        noted(saved(tmp_path, VOICE, OTHER))


@needs_ffmpeg
def test_a_second_track_is_found_and_numbered_after_the_first(tmp_path):
    def two_tracks(first):
        inputs = saved(tmp_path, first, first), "-i", saved(tmp_path, INTERVIEWER, name="b.wav")
        ffmpeg(*inputs, *["-map", "0", "-map", "1", "-c:a", "flac", "-y"], tmp_path / "a.mkv")
        return tmp_path / "a.mkv"

    for first in (0 * PATIENT, INTERVIEWER):
        assert likeness(noted(two_tracks(first))[0], INTERVIEWER) > 0.999
    with pytest.raises(UnusableAudioError, match="channels 1, 2, 3"):
        noted(two_tracks(PATIENT))
    assert likeness(noted(tmp_path / "a.mkv", channel=3)[0], INTERVIEWER) > 0.999


def test_a_channel_is_part_of_the_digest(tmp_path):
    path = saved(tmp_path, PATIENT, INTERVIEWER)
    assert len({AudioFile(path, channel=channel).digest() for channel in (None, 1, 2, "mix")}) == 4


def test_a_channel_is_read_as_people_write_it():
    texts = ["", " Left", "R", "3", "2.0", "mix"]
    assert list(map(channels.parse_channel, texts)) == [None, 1, 2, 3, 2, "mix"]
    for text in ("0", "-1", "1.5", "9" * 5000):
        with pytest.raises(SottovoceError, match=r"^.{,25} is not a channel"):
            channels.parse_channel(text)


@pytest.mark.parametrize("rate", [RATE, 48_000])
@pytest.mark.parametrize("offset", [-0.05, 0.002])
def test_a_dc_offset_is_removed_alike_from_a_file_and_a_stream(tmp_path, rate, offset):
    quiet = np.r_[speech(10), speech()[:300]] / 30
    quiet -= quiet.mean()
    samples, notes = noted(saved(tmp_path, soxr.resample(quiet, RATE, rate) + offset, rate=rate))
    clean, no_notes = noted(saved(tmp_path, soxr.resample(quiet, RATE, rate), rate=rate))
    assert (notes, no_notes) == ({DC_OFFSET}, set())
    np.testing.assert_allclose(samples, clean, atol=quiet.std() / 100)
    tick = slice(5 * RATE)
    np.testing.assert_allclose(without_dc(clean[tick] + np.float32(offset)), samples[tick], atol=2e-6)
    assert without_dc(clean) is clean
