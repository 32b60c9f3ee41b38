import pickle
import sys
import tracemalloc

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

from sottovoce.audio import vad
from sottovoce.audio.decode import audio_files
from sottovoce.audio.features import Features, extract, extract_many
from sottovoce.audio.frontend import Framer, FrontEnd, fixed_blocks, log_mel, power_spectrogram
from sottovoce.audio.sources import AudioFile
from sottovoce.errors import UnusableAudioError
from tests.support.audio import RATE, python, quick, shared, speech, tone, write

DEFAULT = FrontEnd()
PAPERS = FrontEnd(fft_samples=512, hop_samples=160, mels=80)


def features_of(tmp_path, samples, front_end=DEFAULT, rate=RATE) -> Features:
    return extract(AudioFile(write(tmp_path / "a.wav", samples, rate, "FLOAT")), front_end)


@pytest.mark.parametrize("front_end", [DEFAULT, PAPERS])
@pytest.mark.parametrize("count", [1600, vad.BLOCK_SAMPLES, vad.BLOCK_SAMPLES + 1, 100_001])
def test_streamed_frames_are_those_of_the_whole_signal(tmp_path, front_end, count):
    samples = speech(10)[:count]
    features = features_of(tmp_path, samples, front_end)
    np.testing.assert_allclose(features.frames, log_mel(samples, front_end), atol=1e-4)
    assert (features.voiced.shape, features.seconds) == (features.frames.shape[:1], count / RATE)


@quick
@given(st.integers(600, 5000), st.integers(300, 2000), st.sampled_from([400, 512]), st.integers(80, 900))
def test_framing_does_not_depend_on_the_block_size(count, block, fft, hop):
    front_end, samples = FrontEnd(fft_samples=fft, hop_samples=hop), speech()[:count]
    framer = Framer(front_end)
    pieces = [*map(framer.add, fixed_blocks([samples], block)), framer.finish()]
    np.testing.assert_allclose(np.concatenate(pieces), power_spectrogram(samples, front_end), rtol=1e-4)


def test_stereo_at_44_khz_has_the_shape_of_mono_at_16(tmp_path):
    stereo = features_of(tmp_path, np.tile(tone(440, 1, 44_100)[:, None], 2), rate=44_100)
    assert stereo.frames.shape == features_of(tmp_path, tone(440)).frames.shape == (51, 64)


def test_the_vad_finds_where_the_speech_is(tmp_path):
    features = features_of(tmp_path, np.concatenate([np.zeros(6 * RATE), speech(), np.zeros(2 * RATE)]))
    assert not features.voiced[:300].any()
    assert features.voiced[300:400].mean() > 0.7
    assert not features.voiced[415:].any()
    assert features.speech_seconds == pytest.approx(features.voiced.sum() * 0.02)


@pytest.mark.parametrize("decibels", [-60, -15, 15])
def test_gain_does_not_change_the_vad(decibels):
    plain = vad.voiced_chunks(speech())
    vad.voiced_chunks(speech(seed=1))
    np.testing.assert_array_equal(vad.voiced_chunks(speech() * np.float32(10 ** (decibels / 20))), plain)


@pytest.mark.parametrize("sound", [tone(440, 2), np.random.default_rng(0).normal(0, 0.1, 2 * RATE)])
def test_a_recording_with_no_speech_is_not_an_error(tmp_path, sound):
    assert features_of(tmp_path, sound).speech_seconds == 0


def test_the_vad_takes_real_speech_and_leaves_real_noise():
    def voiced(folder, step):
        found = extract_many(map(AudioFile, audio_files(shared(folder))[::step]), DEFAULT)
        return np.concatenate([features.voiced for features in found]).mean()

    assert voiced("emodb", 60) > 0.75
    assert voiced("noise", 8) < 0.05


@pytest.mark.slow
def test_a_long_recording_is_never_held_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(vad, "voiced_chunks", lambda block, _: np.ones(len(block) // 512 + 1, bool))
    with soundfile.SoundFile(tmp_path / "long.wav", "w", RATE, 1, "PCM_16") as file:
        for _ in range(60):
            file.write(speech(10))
    tracemalloc.start()
    features = extract(AudioFile(tmp_path / "long.wav"), DEFAULT)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert features.seconds == 600
    assert peak < 0.6 * (600 * RATE * 4)  # of its samples as floats


def test_bad_files_among_good_ones_cost_only_themselves(tmp_path):
    (tmp_path / "empty.wav").touch()
    good = write(tmp_path / "good.wav", speech())
    bad = [
        tmp_path / "empty.wav",
        write(tmp_path / "header.wav", np.zeros(0)),
        write(tmp_path / "100.wav", tone(440)[:100]),
    ]
    results = extract_many(map(AudioFile, [good, *bad, good]), DEFAULT)
    assert list(map(type, results)) == [Features, *[UnusableAudioError] * 3, Features]


def test_a_digest_follows_content_and_spans_but_not_names(tmp_path):
    first, copy = (AudioFile(write(tmp_path / name, np.tile(tone(440), 40))) for name in ("a.wav", "b.wav"))
    assert first.digest() == copy.digest() != AudioFile(first.path, ((0, 1),)).digest()
    write(copy.path, np.tile(tone(441), 40))
    assert first.digest() != copy.digest()
    assert {pickle.loads(pickle.dumps(first))} == {first}


def test_scoring_imports_nothing_heavy_and_leaves_the_environment_alone(tmp_path):
    (tmp_path / "m.csv").write_text(f"path\n{write(tmp_path / 'a.wav', speech())}\n")
    (tmp_path / "script.py").write_text("""
import os, pathlib
from sottovoce.audio.features import extract_many
from sottovoce.audio.frontend import FrontEnd
from sottovoce.corpora.manifest import manifest_items
before = dict(os.environ)
[features] = extract_many([source for _, source in manifest_items(pathlib.Path(sys.argv[1]))], FrontEnd())
heavy = {"torch", "scipy", "pyarrow", "openpyxl"} & set(sys.modules)
print(features.seconds, dict(os.environ) == before, heavy)
""")
    assert python(tmp_path / "script.py", tmp_path / "m.csv").communicate(timeout=60) == (
        "2.0 True set()\n",
        "",
    )


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_beside_torch_the_vad_starts_no_threads_and_limits_none(tmp_path):
    (tmp_path / "script.py").write_text("""
import os, numpy, torch
from sottovoce.audio import vad
threads = lambda: len(os.listdir("/proc/self/task"))
before = threads()
vad.voiced_chunks(numpy.ones(2048, "f"))
by_vad = threads() - before
torch.set_num_threads(3)
before = threads()
torch.ones(1 << 22).exp()
print(by_vad, threads() > before)
""")
    assert python(tmp_path / "script.py").communicate(timeout=120)[0] == "0 True\n"
