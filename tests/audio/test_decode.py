import os
import struct

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

from sottovoce.audio import decode as decoding
from sottovoce.audio.decode import audio_files, decode
from sottovoce.errors import UnusableAudioError
from tests.support.audio import RATE, ffmpeg, needs_ffmpeg, quick, share_at, shared, speech, tone, write


def whole(path, spans=()):
    return np.concatenate(list(decode(path, spans)))


@pytest.mark.parametrize(
    ("name", "rate", "subtype", "channels"),
    [
        ("a.wav", 8_000, "PCM_U8", 1),
        ("a.wav", 8_000, "ULAW", 1),
        ("a.wav", 44_100, "PCM_16", 2),
        ("a.wav", 96_000, "PCM_24", 6),
        ("a.wav", 22_050, "DOUBLE", 1),
        ("a.rf64", 48_000, "PCM_32", 2),
        ("a.aiff", 11_025, "PCM_16", 1),
        ("a.flac", 48_000, "PCM_24", 2),
        ("a.mp3", 44_100, None, 2),
        ("a.ogg", 32_000, "VORBIS", 1),
        ("a.ogg", 48_000, "OPUS", 1),
    ],
)
def test_every_format_gives_the_same_tone(tmp_path, name, rate, subtype, channels):
    samples = whole(write(tmp_path / name, np.tile(tone(440, 1, rate)[:, None], channels), rate, subtype))
    lost = 64 if subtype == "VORBIS" else 0  # FFmpeg may trim 4 ms from a file that is one Ogg page long
    assert samples.dtype == np.float32 and RATE - lost <= len(samples) <= RATE
    assert share_at(samples, 440) > 0.99
    assert samples.std() == pytest.approx(0.4 / 2**0.5, rel=0.06)


def test_unusual_real_wavs_decode_or_are_only_too_short():
    paths = audio_files(shared("audio-formats"))
    assert len(paths) == 12
    for path in paths:
        if (seconds := soundfile.info(path).duration) >= decoding.SHORTEST_SECONDS:
            assert len(whole(path)) == round(seconds * RATE)
        else:
            with pytest.raises(UnusableAudioError, match="too short"):
                whole(path)


def test_the_format_is_told_by_content_not_by_name(tmp_path):
    assert len(whole(write(tmp_path / "a.mp3", tone(440), format="FLAC"))) == RATE


@pytest.mark.parametrize("size", [0, 0xFFFF_FFFF, 0x7FFF_F000, 0x7FFF_FFFF, 0x8000_0000])
def test_a_streamed_wav_is_read_to_its_end(tmp_path, size):
    path = write(tmp_path / "a.wav", speech())
    expected, data = whole(path), bytearray(path.read_bytes())
    data[4:8] = data[40:44] = struct.pack("<I", size)
    path.write_bytes(data)
    np.testing.assert_array_equal(whole(path), expected)


def test_a_streamed_flac_is_read_to_its_end(tmp_path):
    path = write(tmp_path / "a.flac", speech(10))
    expected, data = whole(path), bytearray(path.read_bytes())
    data[22:42] = bytes(20)  # the sample count and the checksum
    path.write_bytes(data)
    np.testing.assert_array_equal(whole(path), expected)
    np.testing.assert_array_equal(whole(path, ((9, None),)), expected[9 * RATE :])


@needs_ffmpeg
@pytest.mark.parametrize(
    ("options", "trailer"),
    [
        ("-rf64 always -f wav", b""),
        ("-c:a flac -f ogg", b""),
        ("-ar 44100 -q:a 6 -f mp3", b""),
        ("-ar 44100 -q:a 6 -f mp3", b"TAG" + bytes(125)),
    ],
)
def test_what_ffmpeg_pipes_is_read_to_its_end(tmp_path, options, trailer):
    loud_then_plain = np.concatenate([np.random.default_rng(0).uniform(-0.5, 0.5, RATE // 2), tone(440, 3.5)])
    path = tmp_path / "piped"
    path.write_bytes(ffmpeg(write(tmp_path / "a.wav", loud_then_plain), *options.split(), "-") + trailer)
    assert len(whole(path)) / RATE == pytest.approx(4, abs=0.1)


def test_float_samples_over_one_are_not_clipped(tmp_path):
    assert whole(write(tmp_path / "a.wav", 20 * tone(440, 1, 48_000), 48_000, "FLOAT")).max() > 7.9


def test_a_long_mp3_has_no_clicks_between_blocks(tmp_path):
    path = write(tmp_path / "a.mp3", tone(440, 20))
    np.testing.assert_allclose(whole(path), soundfile.read(path, dtype="float32")[0], atol=1e-5)


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "git lfs pull"),
        (b"<html>Not found</html>", "not audio"),
        (b"RIFF\x04\0\0\0WAVE", "not audio"),
        (b"\xff\xfb" + np.random.default_rng(0).bytes(9000), "damaged"),
        (np.zeros(0), "no samples"),
        (tone(440)[:100], "too short"),
        (np.zeros(RATE), "silent"),
        (np.full(RATE, 0.25), "silent"),
        (np.append(tone(440), np.nan), "NaN"),
        (np.append(tone(440), np.inf), "infinite"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_give_a_reason_and_print_nothing(tmp_path, capfd, content, reason):
    path = tmp_path / "private-name.wav"
    path.write_bytes(content) if isinstance(content, bytes) else write(path, content, subtype="FLOAT")
    with pytest.raises(UnusableAudioError, match=reason) as caught:
        whole(path)
    assert "private-name" not in str(caught.value)
    assert capfd.readouterr() == ("", "")


def test_what_is_not_a_file_is_refused_without_waiting(tmp_path):
    os.mkfifo(tmp_path / "pipe.wav")
    for name, reason in (
        ("pipe.wav", "not a regular file"),
        (".", "not a regular file"),
        ("no", "not exist"),
    ):
        with pytest.raises(UnusableAudioError, match=reason):
            whole(tmp_path / name)


def test_an_overlong_file_is_refused_before_any_of_it_is_decoded(tmp_path):
    path = write(tmp_path / "a.flac", tone(440))
    data = bytearray(path.read_bytes())
    data[22:26] = (13 * 3600 * RATE).to_bytes(4)
    path.write_bytes(data)
    with pytest.raises(UnusableAudioError, match="12 hours"):
        next(decode(path))


def test_spans_past_the_end_are_refused(tmp_path):
    with pytest.raises(UnusableAudioError, match="past its end"):
        whole(write(tmp_path / "a.wav", tone(440)), ((5, 6),))


@quick
@given(st.lists(st.tuples(st.integers(0, 95), st.integers(2, 40)), min_size=1, max_size=5), st.booleans())
def test_spans_give_each_covered_sample_once_and_in_order(tmp_path, tenths, flac):
    path = write(tmp_path / ("a.flac" if flac else "a.wav"), speech(10))
    covered = np.zeros(10 * RATE, bool)
    for start, length in tenths:
        covered[start * 1600 : (start + length) * 1600] = True
    spans = tuple((start / 10, (start + length) / 10) for start, length in tenths)
    np.testing.assert_array_equal(whole(path, spans), whole(path)[covered])


@quick
@given(
    st.sampled_from(["wav", "flac", "mp3", "ogg"]), st.dictionaries(st.integers(0, 90), st.integers(0, 255))
)
def test_a_damaged_header_gives_finite_samples_or_a_reason(tmp_path, capfd, suffix, damage):
    path = write(tmp_path / f"a.{suffix}", tone(440))
    data = bytearray(path.read_bytes())
    for position, byte in damage.items():
        data[position] = byte
    path.write_bytes(data)
    try:
        assert np.isfinite(whole(path)).all()
    except UnusableAudioError as error:
        assert str(error).endswith(".")
    assert capfd.readouterr().err == ""


def test_decoding_leaves_no_descriptor_open(tmp_path):
    good, bad = write(tmp_path / "a.mp3", tone(440)), tmp_path / "b.wav"
    bad.write_text("not audio")
    before = len(os.listdir("/dev/fd"))  # noqa: PTH208
    whole(good)
    with pytest.raises(UnusableAudioError):
        whole(bad)
    assert len(os.listdir("/dev/fd")) <= before  # noqa: PTH208


def test_audio_files_are_sorted_and_free_of_litter_and_loops(tmp_path):
    for name in ("b/2.WAV", "a.mp3", "b/._2.WAV", "__MACOSX/c.wav", ".git/d.wav", "notes.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "b/loop").symlink_to(tmp_path)
    assert audio_files(tmp_path) == [tmp_path / "a.mp3", tmp_path / "b/2.WAV"]
