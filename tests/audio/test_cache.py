import stat
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from typer.testing import CliRunner

from sottovoce.audio import cache as caching
from sottovoce.audio.cache import FeatureCache
from sottovoce.audio.features import extract
from sottovoce.audio.frontend import FrontEnd
from sottovoce.audio.sources import AudioFile
from sottovoce.cli.data import cache_app
from sottovoce.errors import SottovoceError, UnusableAudioError
from tests.support.audio import quick, speech, write

DEFAULT = FrontEnd()


@pytest.fixture
def source(tmp_path):
    return AudioFile(write(tmp_path / "07_PF40_3.wav", speech()))


@pytest.fixture
def cache(tmp_path):
    return FeatureCache(tmp_path / "cache")


def test_an_entry_holds_the_features_and_is_computed_once(cache, source, monkeypatch):
    [entry], expected = cache.fill([source], DEFAULT), extract(source, DEFAULT)
    monkeypatch.setattr(caching, "extract_many", None)
    copy = AudioFile(write(source.path.with_name("copy.wav"), speech()))
    assert cache.fill([source, copy], replace(DEFAULT, floor_db=60, window_frames=32)) == [entry, entry]
    loaded = entry.load()
    np.testing.assert_array_equal(loaded.frames, expected.frames)
    np.testing.assert_array_equal(loaded.voiced, expected.voiced)
    assert (loaded.seconds, loaded.speech_seconds) == (expected.seconds, expected.speech_seconds)
    assert loaded.quality == expected.quality
    assert not loaded.frames.flags.writeable


def test_each_setting_that_matters_has_its_own_entry(cache, source):
    changes = [{}, {"mels": 40}, {"hop_samples": 160}, {"fft_samples": 512}, {"hann_samples": 320}]
    assert len({cache.fill([source], replace(DEFAULT, **change))[0].key for change in changes}) == 5


def test_unusable_sources_keep_their_places(cache, source, tmp_path):
    (tmp_path / "empty.wav").touch()
    missing, entry, empty = cache.fill(
        [AudioFile(tmp_path / "no"), source, AudioFile(tmp_path / "empty.wav")], DEFAULT
    )
    assert isinstance(missing, UnusableAudioError)
    assert ("not exist" in str(missing), entry.load().seconds, "empty" in str(empty)) == (True, 2, True)


def test_the_cache_is_private_and_names_no_file(cache, source):
    [entry] = cache.fill([source], DEFAULT)
    modes = {stat.S_IMODE(path.stat().st_mode) for path in (cache.root, *cache.root.rglob("*"))}
    assert modes == {0o700, 0o600}
    assert b"PF40" not in entry.path.read_bytes() + bytes(entry.path)


@pytest.mark.parametrize("position", [0, 7, 9, 12, 20, 5000, -1, None])
def test_a_damaged_entry_is_computed_again(cache, source, position):
    [entry] = cache.fill([source], DEFAULT)
    good = entry.path.read_bytes()
    bad = bytearray(good if position is not None else good[:1000])
    bad[position or 0] ^= 0x40 * (position is not None)
    entry.path.write_bytes(bad)
    cache.fill([source], DEFAULT)
    assert entry.path.read_bytes() == good


def test_an_interruption_leaves_no_half_entry(cache, source, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Path, "replace", interrupt)
    with pytest.raises(KeyboardInterrupt):
        cache.fill([source], DEFAULT)
    assert not any(path.is_file() for path in cache.root.rglob("*"))


def test_an_entry_is_a_safetensors_file(cache, source):
    [entry] = cache.fill([source], DEFAULT)
    np.testing.assert_array_equal(safetensors.numpy.load_file(entry.path)["0"], entry.load().frames)


def test_a_derived_array_is_computed_once_for_each_name(cache, source):
    [entry] = cache.fill([source], DEFAULT)
    cache.derived(entry, "ones", lambda: np.ones((2, 3), np.float16))
    np.testing.assert_array_equal(
        cache.derived(entry, "ones", pytest.fail), np.ones((2, 3), np.float16), strict=True
    )
    assert cache.derived(entry, "../other", lambda: np.arange(2)).tolist() == [0, 1]
    with pytest.raises(TypeError):
        cache.derived(entry, "objects", lambda: np.array([{}]))


@quick
@given(
    st.lists(
        arrays.arrays(st.sampled_from(["?", "i8", "f2", "f4"]), arrays.array_shapes(min_dims=0, min_side=0)),
        min_size=1,
        max_size=3,
    )
)
def test_any_arrays_of_numbers_survive_the_file(tmp_path, stored):
    caching._write(tmp_path / "a/b/c", [array.T for array in stored])
    assert caching._is_intact(tmp_path / "a/b/c")
    for read, array in zip(caching._read(tmp_path / "a/b/c"), stored, strict=True):
        np.testing.assert_array_equal(read, array.T, strict=True)


def test_purge_removes_only_its_own_entries(source):
    cache = FeatureCache()
    [entry] = cache.fill([source], DEFAULT)
    entry.path.with_name(f".{entry.path.name}.0a1b2c3d.partial").write_bytes(b"left by a power cut")
    others = [cache.root / "thesis.txt", entry.path.with_name("notes.arrays")]
    for path in others:
        path.touch()
    assert "2 entries" in CliRunner().invoke(cache_app, ["info"]).stdout
    assert "Removed 2 entries" in CliRunner().invoke(cache_app, ["purge"]).stdout
    assert {path for path in cache.root.rglob("*") if path.is_file()} == set(others)
    assert cache.purge() == (0, 0)


def test_an_entry_purged_while_in_use_is_computed_again_unless_its_recording_changed(cache, source):
    [entry] = cache.fill([source], DEFAULT)
    cache.purge()
    assert entry.load().seconds == 2
    cache.purge()
    write(source.path, speech(3))
    with pytest.raises(SottovoceError, match="Run the command again"):
        entry.load()


def test_the_default_place_follows_the_environment(monkeypatch, tmp_path):
    monkeypatch.delenv("SOTTOVOCE_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert FeatureCache().root == tmp_path / "xdg/sottovoce"
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert FeatureCache().root == tmp_path / ".cache/sottovoce"


def test_a_cache_that_cannot_be_written_names_the_cure(source):
    with pytest.raises(SottovoceError, match="SOTTOVOCE_CACHE"):
        FeatureCache(source.path).fill([source], DEFAULT)
