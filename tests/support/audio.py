"""Sounds, and settings, that the data tests share."""

import shutil
import subprocess
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import soundfile
from hypothesis import HealthCheck, settings

from sottovoce.audio.decode import decode
from sottovoce.audio.frontend import FrontEnd, power_spectrogram
from sottovoce.audio.sources import Source
from sottovoce.corpora.synthetic.voices import State, random_voice, speak

ROOT = Path(__file__).resolve().parents[2]
RATE = 16_000
quick = settings(
    max_examples=25, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
needs_ffmpeg = pytest.mark.skipif(not shutil.which("ffmpeg"), reason="needs ffmpeg to write the files")


def ffmpeg(source, *options) -> bytes:
    command = ["ffmpeg", "-nostdin", "-v", "error", "-i", source, *options]
    return subprocess.run(command, capture_output=True, check=True).stdout


def shared(name: str) -> Path:
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"needs the public data in ../shared/data/{name}")
    return path


@cache
def speech(seconds: float = 2.0, seed: int = 0) -> np.ndarray:
    rng = np.random.default_rng(seed)
    return speak(random_voice(rng), State(), seconds, rng)


def tone(hertz: float, seconds: float = 1.0, rate: int = RATE) -> np.ndarray:
    return (0.4 * np.sin(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate)).astype(np.float32)


def vowel(pitch: float, seconds: float = 3.0) -> np.ndarray:
    """A synthetic held "ah", with a little vibrato and jitter."""
    rng, time = np.random.default_rng(0), np.arange(round(seconds * RATE)) / RATE
    jitter = rng.normal(0, 0.005, len(time) // 160 + 1).repeat(160)[: len(time)]
    phase = 2 * np.pi * np.cumsum(pitch * (1 + 0.008 * np.sin(2 * np.pi * 5 * time) + jitter)) / RATE
    sound = np.zeros(len(time))
    for k in range(1, int(7000 / pitch)):
        tract = np.prod([1 / (1 - (k * pitch / f) ** 2 + 90j * k * pitch / f**2) for f in (730, 1090, 2440)])
        sound += np.real(tract * np.exp(1j * k * phase)) / k
    return (0.3 * sound / np.abs(sound).max() + rng.normal(0, 1e-3, len(time))).astype(np.float32)


def share_at(samples: np.ndarray, hertz: float) -> float:
    """The share of a signal's energy that lies near one frequency."""
    power = np.abs(np.fft.rfft(samples)) ** 2
    return power[np.abs(np.fft.rfftfreq(len(samples), 1 / RATE) - hertz) < 100].sum() / power.sum()


def write(path: Path, samples: np.ndarray, rate: int = RATE, subtype: str | None = None, **options) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, samples, rate, subtype, **options)
    return path


def heard(source) -> np.ndarray:
    return np.concatenate(list(source.samples()))


def noted(path, spans=(), channel=None) -> tuple[np.ndarray, set[str]]:
    """A file's samples, and the decoder's notes."""
    notes: set[str] = set()
    return np.concatenate(list(decode(path, spans, channel, notes=notes))), notes


def likeness(one: np.ndarray, other: np.ndarray) -> float:
    length = min(len(one), len(other))
    return abs(np.corrcoef(one[:length], other[:length])[0, 1])


def python(script: Path, *arguments: object, **options) -> subprocess.Popen:
    """Start a script that can import the package, with its output captured."""
    script.write_text(f"import sys; sys.path.insert(0, {str(ROOT)!r})\n{script.read_text()}")
    command = [sys.executable, str(script), *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


@dataclass(frozen=True, eq=False)
class Spectrogram(Source):
    waveform: np.ndarray
    has_waveform = False

    def digest(self):
        raise NotImplementedError

    def power(self):
        return power_spectrogram(self.waveform, FrontEnd())
