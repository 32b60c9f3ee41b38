"""Measure the reading of audio and corpora. Prints figures for docs/audio.md and docs/performance.md.

    python benchmarks/reading.py parquet | hour | federation | cache
    python benchmarks/reading.py gate FOLDER [--clips N]
    python benchmarks/reading.py vowels FOLDER

Memory is the peak resident size of a fresh process, and needs Linux.
"""

import argparse
import os
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import soundfile
import soxr

from sottovoce.audio.cache import CacheEntry, FeatureCache
from sottovoce.audio.decode import audio_files
from sottovoce.audio.features import extract
from sottovoce.audio.frontend import SAMPLE_RATE, Floats, FrontEnd
from sottovoce.audio.sources import AudioFile
from sottovoce.audio.windows import cut, levelled, window_starts
from sottovoce.corpora.synthetic.voices import State, random_voice, speak
from sottovoce.errors import UnusableAudioError

FRONT_END = FrontEnd()


def _speech(seconds: float, seed: int = 0) -> Floats:
    rng = np.random.default_rng(seed)
    return speak(random_voice(rng), State(), seconds, rng)


@contextmanager
def _timed(label: str) -> Iterator[None]:
    before, started = os.times(), time.perf_counter()
    yield
    cpu = sum(os.times()[:4]) - sum(before[:4])
    print(f"{label}: {time.perf_counter() - started:.1f} s, {cpu:.1f} s of CPU", flush=True)


def _measured(job: Callable[[Path], None], path: Path) -> tuple[float, float]:
    started = time.process_time()
    job(path)
    peak = re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]
    return time.process_time() - started, int(peak) * 1024 / 1e6


def _in_fresh_process(job: Callable[[Path], None], path: Path, label: str) -> tuple[float, float]:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        seconds, megabytes = pool.submit(_measured, job, path).result()
    size = path.stat().st_size / 1e6
    print(f"{label}, {size:.0f} MB file: {seconds:.2f} s of CPU, {megabytes:.0f} MB of memory", flush=True)
    return seconds, megabytes


def _cache_every_row(path: Path) -> None:
    from sottovoce.corpora.spectrograms import SpectrogramRow, read_keys

    os.environ["SOTTOVOCE_WORKERS"] = "1"
    rows = [SpectrogramRow(path, row) for row in range(len(read_keys(path)))]
    with tempfile.TemporaryDirectory() as cache:
        FeatureCache(Path(cache)).fill(rows, FRONT_END)


def _extract_file(path: Path) -> None:
    extract(AudioFile(path), FRONT_END)


def parquet(folder: Path) -> None:
    """Fill the cache from a file and from one ten times larger, in small row groups and in a single one."""
    from sottovoce.corpora.synthetic.bridge2ai import released_spectrogram, write_spectrograms

    sounds = [released_spectrogram(_speech(5, seed)) for seed in range(80)]  # too many to compress away
    for layout, rows_a_group in (("groups of 20", 20), ("one group", 800)):
        figures = []
        for rows in (80, 800):
            takes = ((f"{row:06}", "1", "rainbow-passage", sounds[row % 80]) for row in range(rows))
            write_spectrograms(folder / "rows.parquet", takes, rows_a_group)
            figures.append(
                _in_fresh_process(_cache_every_row, folder / "rows.parquet", f"{rows} rows, {layout}")
            )
        times, memory = np.divide(figures[1], figures[0])
        print(f"Ten times larger, {layout}: {times:.1f} times the CPU, {memory:.2f} times the memory")


def hour(folder: Path) -> None:
    """Extract features from a minute and from an hour of 44.1 kHz stereo."""
    minute = np.repeat(soxr.resample(_speech(60), SAMPLE_RATE, 44_100)[:, None], 2, axis=1)
    for minutes in (1, 60):
        with soundfile.SoundFile(folder / "long.wav", "w", 44_100, 2, "PCM_16") as file:
            for _ in range(minutes):
                file.write(minute)
        _in_fresh_process(_extract_file, folder / "long.wav", f"{minutes} min")


def federation(folder: Path) -> None:
    """Write the whole synthetic federation, read it, and fill a cold and then a warm cache."""
    from sottovoce.corpora.read import read_corpora
    from sottovoce.corpora.synthetic.federation import write_federation

    with _timed("Write"):
        roots = write_federation(folder / "federation")
    with _timed("Read the tables"):
        people = [person for cohort in read_corpora(roots) for person in cohort.participants]
    sources = [recording.source for person in people for recording in person.recordings]
    for state in ("cold", "warm"):
        with _timed(f"Fill a {state} cache"):
            entries = FeatureCache(folder / "cache").fill(sources, FRONT_END)
    hours = sum(entry.load().seconds for entry in entries if isinstance(entry, CacheEntry)) / 3600
    size = sum(path.stat().st_size for path in (folder / "federation").rglob("*")) / 1e6
    print(f"{len(people)} people, {len(sources)} recordings, {hours:.1f} hours, {size:.0f} MB")


def cache(folder: Path) -> None:
    """Find and map as many warm entries as CREMA-D has clips, at their length."""
    store, sources = FeatureCache(folder / "cache"), []
    soundfile.write(folder / "clip.mp3", _speech(2.5), SAMPLE_RATE)
    clip, features = (folder / "clip.mp3").read_bytes(), extract(AudioFile(folder / "clip.mp3"), FRONT_END)
    for number in range(7_442):  # one clip's features under many keys, to save computing them
        sources.append(AudioFile(folder / f"{number}.mp3"))
        sources[-1].path.write_bytes(clip + number.to_bytes(2))
        if isinstance(entry := store._entry_for(sources[-1], FRONT_END), CacheEntry):
            entry.store(features)
    with _timed("Fill and load 7,442 warm entries"):
        loaded = [
            entry.load().seconds for entry in store.fill(sources, FRONT_END) if isinstance(entry, CacheEntry)
        ]
    print(f"{len(loaded)} entries mapped")


def vowels(recordings: Path) -> None:
    """Count the recordings from which each gate of the VAD gives the model a window."""
    for front_end in (FrontEnd(gate="speech"), FrontEnd(gate="voice")):
        voiced = [extract(AudioFile(path), front_end).voiced for path in audio_files(recordings)]
        passed = sum(len(window_starts(frames, front_end)) > 0 for frames in voiced)
        print(f"{front_end.gate}: {passed} of {len(voiced)}; {np.concatenate(voiced).mean():.1%} of frames")


def gate(folder: Path, recordings: Path, clips: int) -> None:
    """Compare real recordings with their own spectrograms, stored as Bridge2AI-Voice stores them."""
    from sottovoce.corpora.spectrograms import SpectrogramRow
    from sottovoce.corpora.synthetic.bridge2ai import released_spectrogram, write_spectrograms

    paths, decisions, gaps = audio_files(recordings), [], [np.empty(0)]
    for number, path in enumerate(paths[:: max(1, len(paths) // clips)][:clips]):
        source, stored = AudioFile(path), folder / f"{number}.parquet"
        try:
            write_spectrograms(
                stored, [("1", "1", "", released_spectrogram(np.concatenate(list(source.samples()))))]
            )
        except UnusableAudioError:
            continue
        pair = extract(source, FRONT_END), extract(SpectrogramRow(stored, 0), FRONT_END)
        decisions.append([features.voiced for features in pair])
        starts = window_starts(pair[0].voiced, FRONT_END)
        windows = [
            levelled(cut(features.frames, starts, FRONT_END.window_frames), FRONT_END) for features in pair
        ]
        gaps.append(20 * np.abs(windows[0] - windows[1]).reshape(-1))
    audio, spectrogram = np.concatenate(decisions, axis=1)
    print(
        f"{len(decisions)} clips. Voiced: {audio.mean():.1%} from audio, "
        f"{spectrogram.mean():.1%} from spectrograms"
    )
    print(f"Same decision on {np.mean(audio == spectrogram):.1%} of frames")
    if len(gap := np.concatenate(gaps)):
        print(f"Model input: {np.mean(gap < 0.1):.1%} of cells within 0.1 dB, mean gap {gap.mean():.2f} dB")


def main() -> None:
    """Run one measurement in a scratch folder."""
    jobs = {job.__name__: job for job in (parquet, hour, federation, cache)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("job", choices=[*jobs, "gate", "vowels"])
    parser.add_argument("recordings", nargs="?", type=Path, help="for gate and vowels: a folder of audio")
    parser.add_argument("--clips", type=int, default=200, help="for gate: how many, evenly spaced")
    options = parser.parse_args()
    if options.job not in jobs and not options.recordings:
        parser.error(f"{options.job} needs a folder of recordings")
    with tempfile.TemporaryDirectory() as folder:
        if options.job == "gate":
            gate(Path(folder), options.recordings, options.clips)
        elif options.job == "vowels":
            vowels(options.recordings)
        else:
            jobs[options.job](Path(folder))


if __name__ == "__main__":
    main()
