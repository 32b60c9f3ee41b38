import shutil
import sys
from dataclasses import dataclass

import numpy as np
import pytest
import soundfile
import torch
from safetensors.torch import load_file, save_file

from sottovoce.audio.cache import FeatureCache
from sottovoce.audio.frontend import SAMPLE_RATE, FrontEnd
from sottovoce.audio.sources import AudioFile
from sottovoce.audio.windows import cut
from sottovoce.errors import SottovoceError
from sottovoce.models.encoders.registry import build_backbone
from sottovoce.models.inputs import input_columns, open_input, waveform

DEFAULT = FrontEnd()
ENERGY = 8  # the column of ComParE's root-mean-square energy
every_kind = pytest.mark.parametrize("kind", ["mel", "raw", "wav2vec2", "compare16"])
every_hop = pytest.mark.parametrize("hop", [160, 320, 512])


@pytest.fixture(autouse=True)
def short_chunks(monkeypatch):
    monkeypatch.setattr(waveform, "_CHUNK_SAMPLES", SAMPLE_RATE)
    monkeypatch.setattr(waveform, "_CONTEXT_SAMPLES", 3200)


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    transformers = pytest.importorskip("transformers", reason="wav2vec2 needs the text extra")
    config = transformers.Wav2Vec2Config(
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=16,
        conv_dim=[8] * 7,
        num_conv_pos_embeddings=1,
        num_conv_pos_embedding_groups=2,
    )
    folder = tmp_path_factory.mktemp("wav2vec2")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        transformers.Wav2Vec2ForCTC(config).save_pretrained(folder)
    return folder


@pytest.fixture
def opened(request):
    def open_or_skip(kind, front_end=DEFAULT):
        if kind == "compare16":
            pytest.importorskip("opensmile", reason="ComParE needs the compare16 extra")
        model = str(request.getfixturevalue("tiny_model")) if kind == "wav2vec2" else "unused"
        ready = open_input(kind, front_end, wav2vec2_model=model)
        assert ready.columns == input_columns(kind, front_end, model)
        return ready

    return open_or_skip


@pytest.fixture
def stored(tmp_path):
    """Returns the arguments of ``Input.frames`` for some samples."""

    def store(samples, front_end=DEFAULT):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.wav"
        soundfile.write(path, samples, SAMPLE_RATE, subtype="FLOAT")
        source, cache = AudioFile(path), FeatureCache(tmp_path / "cache")
        return source, cache.fill([source], front_end)[0], cache

    return store


def vowel(count):
    time = np.arange(count) / SAMPLE_RATE
    harmonics = sum(np.sin(2 * np.pi * k * (140 * time + 9 * time**2)) / k for k in range(1, 12))
    breath = np.random.default_rng(0).standard_normal(count)
    return (0.1 * harmonics * (1.2 + np.sin(9 * time)) + 0.003 * breath).astype(np.float32)


def heard(ready, arguments):
    return ready.level(cut(ready.frames(*arguments), np.array([0, 10]), 64))


@every_kind
@pytest.mark.parametrize(("count", "hop"), [(16_000, 320), (16_001, 160), (36_345, 512), (1700, 441)])
def test_there_is_one_row_for_each_log_mel_frame(opened, stored, kind, count, hop):
    front_end = FrontEnd(hop_samples=hop)
    ready, (source, entry, cache) = opened(kind, front_end), stored(vowel(count), front_end)
    frames = ready.frames(source, entry, cache)
    assert frames.shape == (len(entry.load().frames), ready.columns)
    assert np.isfinite(frames).all()
    assert frames.any(axis=1).all()
    assert ready.needs_waveform == (kind != "mel")


@every_kind
@pytest.mark.parametrize("gain", [0.013, 7.0])
def test_microphone_gain_changes_nothing(opened, stored, kind, gain):
    ready, samples = opened(kind), vowel(24_000)
    plain, scaled = heard(ready, stored(samples)), heard(ready, stored(gain * samples))
    assert plain.dtype == np.float32
    assert 0.2 < plain.std() < 3
    np.testing.assert_allclose(scaled, plain, atol=0.01)


@every_kind
def test_a_window_is_levelled_by_itself(opened, stored, kind):
    ready = opened(kind)
    windows = cut(ready.frames(*stored(vowel(24_000))), np.array([0, 10]), 64)
    windows[1] *= 100
    np.testing.assert_array_equal(ready.level(windows)[:1], ready.level(windows[:1]))


@every_kind
def test_silence_reaches_a_backbone_as_finite_numbers(opened, stored, kind):
    ready = opened(kind)
    net = build_backbone("cnn-lstm", input=kind, frames=64, columns=ready.columns)
    windows = heard(ready, stored(np.concatenate([np.zeros(32_000), vowel(8000)])))
    assert net(torch.from_numpy(windows)).embedding.isfinite().all()


@every_hop
@pytest.mark.parametrize("kind", ["raw", "wav2vec2", "compare16"])
def test_a_sound_in_a_later_chunk_falls_on_the_same_frames_as_in_the_log_mel(opened, stored, kind, hop):
    front_end, samples = FrontEnd(hop_samples=hop), np.zeros(44_000, np.float32)
    samples[38_400 - 100 : 38_400 + 100] = np.hanning(200) * np.sin(np.arange(200))
    source, entry, cache = stored(samples, front_end)
    frames = opened(kind, front_end).frames(source, entry, cache).astype(np.float32)
    change = frames[:, ENERGY] if kind == "compare16" else np.linalg.norm(frames - frames[-8], axis=1)
    last_chunk = 33_000 // hop
    loudest = entry.load().frames.max(axis=1).argmax()
    assert loudest == 38_400 // hop
    sounding = np.flatnonzero(change[last_chunk:] > 0.6 * change[last_chunk:].max()) + last_chunk
    assert abs(sounding.mean() - loudest) <= 0.5


@every_hop
def test_raw_rows_join_into_the_waveform(opened, stored, hop):
    front_end, samples = FrontEnd(hop_samples=hop), vowel(40_960)
    joined = opened("raw", front_end).frames(*stored(samples, front_end)).ravel()
    np.testing.assert_array_equal(joined, np.pad(samples, hop // 2))


def test_compare16_is_what_opensmile_gives_for_the_whole_recording(opened, stored):
    opensmile = pytest.importorskip("opensmile", reason="ComParE needs the compare16 extra")
    front_end, samples = FrontEnd(hop_samples=160), vowel(40_000)
    ready, levels = opened("compare16", front_end), opensmile.FeatureLevel
    whole = np.pad(samples / np.abs(samples).max() * 0.9, (160, 0))
    parts = [
        opensmile.Smile(opensmile.FeatureSet.ComParE_2016, level)(whole, SAMPLE_RATE)[0, :, 5:240].T
        for level in (levels.LowLevelDescriptors, levels.LowLevelDescriptors_Deltas)
    ]
    ours = ready.frames(*stored(samples, front_end))[5:240]
    # Pitch, energy, the spectral shape and the cepstrum: those with no memory longer than the context.
    columns = [0, ENERGY, *range(36, 65), 65 + ENERGY, *range(65 + 36, 130)]
    np.testing.assert_allclose(
        ready.level(ours)[:, columns], ready.level(np.hstack(parts))[:, columns], atol=0.01
    )


@dataclass(frozen=True)
class Unreadable(AudioFile):
    def samples(self):
        raise AssertionError("the audio was read again")


@every_kind
def test_a_second_run_reads_the_cache(opened, stored, kind):
    source, entry, cache = stored(vowel(8000))
    first = opened(kind).frames(source, entry, cache)
    np.testing.assert_array_equal(opened(kind).frames(Unreadable(source.path), entry, cache), first)


def test_wav2vec2_leaves_the_random_stream_alone(opened, stored):
    before = torch.get_rng_state()
    opened("wav2vec2").frames(*stored(vowel(8000)))
    assert torch.equal(torch.get_rng_state(), before)


@pytest.fixture
def model_copy(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


def test_other_weights_in_the_same_folder_are_not_served_from_the_cache(model_copy, stored):
    arguments, file = stored(vowel(8000)), model_copy / "model.safetensors"
    first = open_input("wav2vec2", DEFAULT, wav2vec2_model=str(model_copy)).frames(*arguments)
    save_file({name: -weight for name, weight in load_file(file).items()}, file)
    second = open_input("wav2vec2", DEFAULT, wav2vec2_model=str(model_copy)).frames(*arguments)
    assert not np.allclose(first, second)


def test_a_model_with_weights_missing_is_refused(model_copy):
    file = model_copy / "model.safetensors"
    save_file(
        {name: weight.clone() for name, weight in load_file(file).items() if "q_proj" not in name}, file
    )
    with pytest.raises(SottovoceError, match="lacks 2 of its weights"):
        open_input("wav2vec2", DEFAULT, wav2vec2_model=str(model_copy))


def test_pickled_weights_are_refused_and_the_width_needs_none(model_copy):
    torch.save(load_file(model_copy / "model.safetensors"), model_copy / "pytorch_model.bin")
    (model_copy / "model.safetensors").unlink()
    assert input_columns("wav2vec2", DEFAULT, str(model_copy)) == 16
    with pytest.raises(SottovoceError, match=r"Only safetensors .* sottovoce convert-model"):
        open_input("wav2vec2", DEFAULT, wav2vec2_model=str(model_copy))


def test_another_kind_of_model_is_refused(model_copy):
    (model_copy / "config.json").write_text('{"model_type": "bert"}')
    with pytest.raises(SottovoceError, match="not a plain wav2vec2 model"):
        input_columns("wav2vec2", DEFAULT, str(model_copy))


def test_a_folder_with_no_model_is_refused(model_copy):
    (model_copy / "config.json").unlink()
    with pytest.raises(SottovoceError, match="give its folder in place of its name"):
        open_input("wav2vec2", DEFAULT, wav2vec2_model=str(model_copy))


@pytest.mark.parametrize(
    ("kind", "library", "extra"),
    [("wav2vec2", "transformers", "text"), ("compare16", "opensmile", "compare16")],
)
def test_a_missing_library_names_its_extra(monkeypatch, kind, library, extra):
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(SottovoceError, match=rf'pip install ".\[{extra}\]"'):
        open_input(kind, DEFAULT)


def test_an_unknown_input_lists_the_known_ones():
    with pytest.raises(SottovoceError, match="mel, raw, wav2vec2 or compare16"):
        input_columns("mfcc", DEFAULT)
