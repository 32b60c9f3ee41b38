"""Files as phones, cameras and failing recorders leave them."""

import struct

import av
import numpy as np
import pytest
import soundfile

from sottovoce.audio import media
from sottovoce.audio.decode import scan, stated_seconds
from sottovoce.errors import UnusableAudioError
from tests.support.audio import RATE, ffmpeg, likeness, needs_ffmpeg, noted, python, speech, tone, write

VIDEO = "-f lavfi -i color=s=32x32:d=2 -c:v mpeg4"


def encoded(tmp_path, name, samples, options=""):
    ffmpeg(write(tmp_path / "source.wav", samples), *options.split(), "-y", f"file:{tmp_path / name}")
    return tmp_path / name


def loudness(samples):
    return samples[: len(samples) // 1600 * 1600].reshape(-1, 1600).std(axis=1)


@pytest.mark.slow
@needs_ffmpeg
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("-a:b,,%d é.m4a", "-ar 44100 -ac 2"),
        ("a.3gp", "-c:a aac"),
        ("a.wma", "-b:a 64k"),
        ("a.aac", ""),
        ("a.webm", ""),
        ("a.caf", "-c:a alac"),
        ("a.wav", "-c:a adpcm_ima_wav"),
        ("a.mp3", "-write_xing 0 -q:a 5 -write_id3v1 1 -metadata title=é"),
        ("a.mp4", VIDEO),
        ("a.mov", f"{VIDEO} -c:a pcm_s16be"),
        ("a.mkv", VIDEO),
    ],
)
def test_what_a_player_plays_is_found_and_read_without_a_note(tmp_path, capfd, name, options):
    path = encoded(tmp_path, name, speech(), options)
    samples, notes = noted(path)
    assert (len(samples) / RATE, notes) == (pytest.approx(2, abs=0.15), set())
    assert samples.std() == pytest.approx(speech().std(), rel=0.35)
    assert path in scan(tmp_path)[0]
    assert capfd.readouterr() == ("", "")


def test_amr_is_read(tmp_path):
    frames = (b"\x3c" + np.random.default_rng(n).bytes(31) for n in range(100))
    (tmp_path / "a.amr").write_bytes(b"#!AMR\n" + b"".join(frames))
    assert len(noted(tmp_path / "a.amr")[0]) == 2 * RATE


@needs_ffmpeg
def test_a_video_without_sound_and_a_cut_m4a_say_so(tmp_path):
    with pytest.raises(UnusableAudioError, match="no audio track"):
        noted(encoded(tmp_path, "a.mp4", speech(), f"{VIDEO} -an"))
    path = encoded(tmp_path, "a.m4a", speech())
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(UnusableAudioError, match="cut short"):
        noted(path)


@pytest.mark.parametrize(
    "playlist",
    [
        "ffconcat version 1.0\nfile b.wav\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\nb.wav\n#EXT-X-ENDLIST\n",
    ],
)
def test_a_playlist_does_not_open_other_files(tmp_path, playlist):
    write(tmp_path / "b.wav", speech())
    (tmp_path / "a.m3u8").write_text(playlist)
    with pytest.raises(UnusableAudioError, match="not audio"):
        noted(tmp_path / "a.m3u8")


@pytest.mark.parametrize(("subtype", "channels"), [("PCM_16", 1), ("PCM_24", 2), ("FLOAT", 1), ("ULAW", 1)])
def test_a_wav_whose_header_was_last_updated_early_is_read_to_its_end(tmp_path, subtype, channels):
    samples = np.tile(speech(10)[:, None], channels)
    path = write(tmp_path / "a.wav", samples[: 2 * RATE], subtype=subtype)
    header = path.read_bytes()[: path.read_bytes().index(b"data") + 8]
    expected = noted(write(path, samples, subtype=subtype))[0]
    path.write_bytes(header + path.read_bytes()[len(header) :])
    found, notes = noted(path)
    np.testing.assert_array_equal(found, expected)
    np.testing.assert_array_equal(noted(path, ((7, 8),))[0], expected[7 * RATE : 8 * RATE])
    assert (notes, stated_seconds(path)) == ({media.WRONG_LENGTH}, 10)


@pytest.mark.parametrize(
    "trailer", [b"LIST" + struct.pack("<I", 9000) + b"x" * 9000, bytes(9000), b"TAG" + b"x" * 125]
)
def test_tags_and_padding_after_a_wavs_samples_are_not_sound(tmp_path, trailer):
    path = write(tmp_path / "a.wav", speech())
    path.write_bytes(path.read_bytes() + trailer)
    samples, notes = noted(path)
    assert (len(samples), notes) == (2 * RATE, set())


@pytest.mark.parametrize("kind", ["wav", "rf64", "aiff", "flac", "mp3", "ogg", "ogg OPUS"])
def test_a_truncated_file_keeps_what_it_has_and_is_noted(tmp_path, capfd, kind):
    suffix, _, subtype = kind.partition(" ")
    path = write(tmp_path / f"a.{suffix}", speech(10), subtype=subtype or None)
    assert noted(path)[1] == set()
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    samples, notes = noted(path)
    assert 4 < len(samples) / RATE < 8 and notes & {media.WRONG_LENGTH, media.DAMAGED}
    assert likeness(samples, speech(10)) > 0.9
    assert capfd.readouterr().err == ""


@pytest.mark.slow
@needs_ffmpeg
@pytest.mark.parametrize("suffix", ["wav", "flac", "mp3", "ogg", "opus", "m4a", "aac", "webm"])
@pytest.mark.parametrize("second", ["", "-ar 48000 -ac 2"])
def test_joined_files_are_read_to_the_end(tmp_path, suffix, second):
    parts = [(speech(), ""), (speech(3, seed=1), second)]
    path = tmp_path / f"joined.{suffix}"
    path.write_bytes(b"".join([encoded(tmp_path, f"a.{suffix}", *part).read_bytes() for part in parts]))
    samples, notes = noted(path)
    assert len(samples) / RATE == pytest.approx(5, abs=0.3) == stated_seconds(path)
    assert likeness(loudness(samples[::-1][: 3 * RATE]), loudness(speech(3, seed=1)[::-1])) > 0.5
    assert notes or suffix == "aac"  # which has no header, so that joined files are one file


@pytest.mark.parametrize("kind", ["flac", "mp3", "ogg", "ogg OPUS"])
def test_one_bad_sector_costs_little_and_moves_no_time(tmp_path, kind):
    suffix, _, subtype = kind.partition(" ")
    path = write(tmp_path / f"a.{suffix}", speech(10), subtype=subtype or None)
    data = path.read_bytes()
    path.write_bytes(data[: len(data) // 2] + bytes(512) + data[len(data) // 2 + 512 :])
    samples, notes = noted(path)
    assert notes and len(samples) / RATE == pytest.approx(10, abs=0.2)
    assert np.abs(samples).max() < 2 * np.abs(speech(10)).max()
    if suffix != "mp3":  # which has no timestamps
        assert likeness(noted(path, ((8, 10),))[0], speech(10)[8 * RATE :]) > 0.9


@needs_ffmpeg
@pytest.mark.parametrize("name", ["a.webm", "a.mkv -c:a pcm_s16le"])
def test_times_hold_after_a_gap(tmp_path, name):
    name, _, codec = name.partition(" ")
    path = encoded(
        tmp_path, name, speech(10), f"-af asetnsamples=320,aselect='not(between(t,2,5.99))' {codec}"
    )
    samples, notes = noted(path, ((6.5, 9.5),))
    assert likeness(loudness(samples), loudness(speech(10)[round(6.5 * RATE) :])) > 0.95
    assert (notes, stated_seconds(path)) == ({media.GAP}, pytest.approx(10, abs=0.1))


@needs_ffmpeg
def test_sound_that_starts_after_the_picture_keeps_the_players_times(tmp_path):
    path = encoded(tmp_path, "a.mkv", speech(), f"{VIDEO} -af asetpts=PTS+1/TB -c:a flac")
    assert likeness(noted(path, ((1, 3),))[0], speech()) > 0.99


def test_a_tag_that_is_not_utf_8_does_not_matter(tmp_path):
    path = write(tmp_path / "a.wav", speech())
    title = b"INAM" + struct.pack("<I", 6) + "Zoë 1\0".encode("latin-1")
    data = path.read_bytes()
    at = data.index(b"data")
    path.write_bytes(data[:at] + b"LIST" + struct.pack("<I", 4 + len(title)) + b"INFO" + title + data[at:])
    assert len(noted(path)[0]) == 2 * RATE


@needs_ffmpeg
def test_the_same_samples_are_resampled_alike_in_any_container(tmp_path):
    wav = encoded(tmp_path, "a.wav", speech(), "-ar 44100")
    for name in ("a.mov", "a.mkv"):
        ffmpeg(wav, "-c:a", "pcm_s16le", tmp_path / name)
        np.testing.assert_allclose(noted(tmp_path / name)[0], noted(wav)[0], atol=1e-6)


def test_a_big_endian_wav_is_read(tmp_path):
    path = write(tmp_path / "a.wav", speech(10), subtype="PCM_24", endian="BIG")
    expected = soundfile.read(path, dtype="float32")[0]
    np.testing.assert_array_equal(noted(path)[0], expected)
    np.testing.assert_array_equal(noted(path, ((9, None),))[0], expected[9 * RATE :])


def test_a_scan_names_what_it_passed_over(tmp_path):
    for name in ("a.MOV", "b.ds2", *(f"{n}.txt" for n in range(9))):
        (tmp_path / name).touch()
    files, message = scan(tmp_path)
    assert files == [tmp_path / "a.MOV"]
    assert "0.txt, 1.txt, 2.txt and 6 more such; b.ds2." in message


def matroska(path, seconds_apart, count=3):
    with av.open(path, "w") as container:
        stream = container.add_stream("pcm_s16le", RATE, layout="mono")
        for number in range(count):
            frame = av.AudioFrame.from_ndarray((tone(440)[None] * 9000).astype("i2"), "s16", "mono")
            frame.sample_rate, frame.pts = RATE, number * seconds_apart * RATE
            container.mux(stream.encode(frame))


@pytest.mark.slow
@pytest.mark.parametrize("hours", [0, pytest.param(13, marks=pytest.mark.soak)])
def test_each_limit_is_met_within_a_cap_on_memory_and_time(tmp_path, hours):
    def patched(name, at, value):
        data = bytearray(write(tmp_path / name, tone(440)).read_bytes())
        data[at : at + len(value)] = value
        (tmp_path / name).write_bytes(data)

    patched("slow.wav", 24, struct.pack("<I", 1))
    patched("fast.wav", 24, struct.pack("<I", 2_000_000_000))
    patched("long.flac", 22, (13 * 3600 * RATE).to_bytes(4))
    write(tmp_path / "short.wav", tone(440, 0.09))
    write(tmp_path / "wide.wav", np.tile(tone(440, 0.2)[:, None], 65))
    write(tmp_path / "widest.wav", np.tile(tone(440, 1)[:, None], 64))
    (tmp_path / "many.wav").write_bytes(write(tmp_path / "many.wav", tone(440, 0.02)).read_bytes() * 20_000)
    matroska(tmp_path / "gaps.mkv", 3000)
    with soundfile.SoundFile(tmp_path / "unstated.flac", "w", 2000, 1, "PCM_16") as file:
        for _ in range(hours or 1):
            file.write(np.zeros(3600 * 2000, "i2"))
    data = bytearray((tmp_path / "unstated.flac").read_bytes())
    data[22:42] = bytes(20)
    (tmp_path / "unstated.flac").write_bytes(data)
    expected = {
        "slow.wav": "rate of 1 Hz",
        "fast.wav": "rate of 2000000000 Hz",
        "long.flac": "limit of 12 hours",
        "unstated.flac": "limit of 12 hours" if hours else "silent",
        "short.wav": "too short",
        "wide.wav": "limit of 64 channels",
        "widest.wav": "read 1 s",
        "many.wav": "limit of 1000 files",
        "gaps.mkv": "read 3002 s",  # the second gap would pass the limit, and is closed up
    }
    (tmp_path / "script.py").write_text("""
import os, pathlib, resource
os.environ["OPENBLAS_NUM_THREADS"] = "1"
resource.setrlimit(resource.RLIMIT_DATA, (400 << 20,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
from sottovoce.audio.decode import UnusableAudioError, decode
for name in sys.argv[1:]:
    try:
        print(f"read {sum(map(len, decode(pathlib.Path(name)))) / 16000:.0f} s")
    except UnusableAudioError as error:
        print(error)
""")
    out, errors = python(tmp_path / "script.py", *expected, cwd=tmp_path).communicate(timeout=300)
    assert errors == ""
    for line, reason in zip(out.splitlines(), expected.values(), strict=True):
        assert reason in line
