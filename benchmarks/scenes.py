"""CREMA-D actors as a device would hear them: five-second ticks, cut from clips with pauses between them.

The rooms, the television's loudspeaker, the whispers and the laughter are synthetic.
"""

import csv
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path

import numpy as np
import soxr
from scipy.ndimage import gaussian_filter1d
from scipy.signal import butter, fftconvolve, istft, sosfilt, stft

from sottovoce.audio.decode import audio_files, decode
from sottovoce.audio.frontend import SAMPLE_RATE, Floats
from sottovoce.corpora.cohort import Participant
from sottovoce.corpora.read import read_corpus
from sottovoce.edge.inference import TICK_SAMPLES

FOLDS, TRAINING_FOLDS = 5, (0, 1)
CALM, ANGRY, HAPPY = ("NEU",), ("ANG",), ("HAP",)
NOISE_DB, HISS_DB, GAIN_DB = 10, 25, 15  # the first two under the voice; the gain is within this of 0
PAUSE_SECONDS = (0.1, 1.5)

Change = Callable[[Floats, np.random.Generator], Floats]


def folds_of(corpus: Path) -> list[list[Participant]]:
    """Deal the actors into the folds of the results page."""
    people = {person.id: person for person in read_corpus(corpus).participants}
    order = np.random.default_rng(0).permutation(sorted(people))
    return [[people[name] for name in order[fold::FOLDS]] for fold in range(FOLDS)]


def model_on(chosen: Sequence[int], folds: list[list[Participant]], work: Path, draw: int = 0) -> Path:
    """Return the default study's model, trained at epsilon 8 on some folds unless it is there.

    Each ``draw`` is a model of its own, with fresh noise.
    """
    name = "folds" + "".join(map(str, chosen))
    out = work / f"{name}-{draw}"
    manifest = work / f"{name}.csv"
    if not (out / "model.sottovoce").exists():
        with manifest.open("w", newline="") as file:
            rows = csv.writer(file)
            rows.writerow(["path", "participant", "agitation", "sex", "age", "transcript"])
            for p in (p for fold in chosen for p in folds[fold]):
                rows.writerows(
                    [r.source.path.resolve(), p.id, r.agitation, p.sex, p.age, r.transcript]
                    for r in p.recordings
                )
        options = ["--corpus", manifest, "--sites", "5", "--holdout", "0", "--epsilon", "8", "--out", out]
        subprocess.run([sys.executable, "-m", "sottovoce", "simulate", *options], check=True, stdout=2)
    return out / "model.sottovoce"


def clips_of(person: Participant, emotions: tuple[str, ...]) -> list[Path]:
    """Return an actor's clips of some emotions, less the corpus's one silent file."""
    paths = sorted(recording.source.path for recording in person.recordings)
    return [path for path in paths if path.stem.split("_")[2] in emotions and path.stem != "1076_MTI_SAD_XX"]


@dataclass(frozen=True, eq=False)
class Actor:
    """One speaker's neutral, angry and happy clips."""

    id: str
    sex: str
    calm: list[Path]
    angry: list[Path]
    happy: list[Path]

    @property
    def seed(self) -> int:
        """The number in their id."""
        return int(self.id.rpartition("-")[2])


def actors_in(people: Sequence[Participant]) -> list[Actor]:
    """Return some of CREMA-D's people as actors."""
    return [
        Actor(one.id, str(one.sex), clips_of(one, CALM), clips_of(one, ANGRY), clips_of(one, HAPPY))
        for one in people
    ]


def actors_of(manifest: Path) -> list[Actor]:
    """Return the actors of a manifest with an ``emotion`` column who have enough clips of each kind."""
    actors: dict[str, Actor] = {}
    for row in csv.DictReader(manifest.read_text().splitlines()):
        actor = actors.setdefault(row["participant"], Actor(row["participant"], row["sex"], [], [], []))
        kinds = {"neutral": actor.calm, "anger": actor.angry, "happiness": actor.happy}
        kinds.get(row["emotion"], []).append(manifest.parent / row["path"])
    return [one for one in actors.values() if len(one.calm) > 4 and one.angry and one.happy]


@lru_cache(maxsize=256)
def samples_of(path: Path) -> Floats:
    """Decode a short file."""
    return np.concatenate(list(decode(path)))


@cache
def sounds_of(folder: Path) -> list[Floats]:
    """Return a folder's sounds, each filled or cut to one tick."""
    return [np.resize(samples_of(path), TICK_SAMPLES) for path in audio_files(folder)]


def talking(
    clips: Sequence[Path], rng: np.random.Generator, change: Change | None = None
) -> Iterator[Floats]:
    """Yield ticks for ever, from the clips in shuffled order. A tick may hold parts of three."""
    if not clips:
        raise ValueError("There are no clips to talk with.")
    pending = np.empty(0, np.float32)
    while True:
        for index in rng.permutation(len(clips)):
            clip, pause = samples_of(clips[index]), round(rng.uniform(*PAUSE_SECONDS) * SAMPLE_RATE)
            pending = np.concatenate(
                [pending, change(clip, rng) if change else clip, np.zeros(pause)], dtype="f"
            )
            while len(pending) >= TICK_SAMPLES:
                yield pending[:TICK_SAMPLES]
                pending = pending[TICK_SAMPLES:]


@dataclass(frozen=True)
class Room:
    """A direct path, then a diffuse echo whose strength follows from Sabine's critical distance."""

    cubic_metres: float
    decay_seconds: float

    @classmethod
    def drawn(cls, rng: np.random.Generator) -> "Room":
        """Return a living room."""
        return cls(rng.uniform(35, 100), rng.uniform(0.3, 0.7))

    def heard(self, sound: Floats, metres: float, rng: np.random.Generator) -> Floats:
        """Return a voice at some distance, with the room's hiss."""
        critical = 0.057 * np.sqrt(2 * self.cubic_metres / self.decay_seconds)  # a mouth's directivity is 2
        length = round(SAMPLE_RATE * self.decay_seconds)
        echo = rng.normal(size=length) * 1000 ** -np.linspace(0, 1, length)
        response = np.r_[1, np.zeros(SAMPLE_RATE // 200), echo / np.linalg.norm(echo) * metres / critical]
        far = fftconvolve(sound, response.astype(np.float32) / metres)[: len(sound)]
        return far + rng.standard_normal(len(far), np.float32) * far.std() * 10 ** (-HISS_DB / 20)


def in_noise(tick: Floats, sounds: list[Floats], rng: np.random.Generator) -> Floats:
    """Add an everyday sound, and record it in 16 bits at a random gain, which may clip."""
    sound = sounds[rng.integers(len(sounds))]
    mixed = tick + sound * (tick.std() / sound.std() * 10 ** (-NOISE_DB / 20))
    gained = mixed * 10 ** (rng.uniform(-GAIN_DB, GAIN_DB) / 20)
    return (np.clip(np.round(gained * 32768), -32768, 32767) / 32768).astype(np.float32)


def by_microphone(sound: Floats, rng: np.random.Generator) -> Floats:
    """Give a sound a random microphone's response: a tilt of up to 3 dB an octave, bumps and a low cut."""
    hertz = np.fft.rfftfreq(len(sound), 1 / SAMPLE_RATE).clip(min=30)
    octaves = np.log2(hertz / 1000)
    decibels = np.interp(octaves, np.linspace(-4, 3, 8), rng.normal(0, 2, 8)) + rng.uniform(-3, 3) * octaves
    response = 10 ** (decibels / 20) / np.sqrt(1 + (rng.uniform(30, 250) / hertz) ** 4)
    return np.fft.irfft(np.fft.rfft(sound) * response, len(sound)).astype(np.float32)


def whispered(clip: Floats, rng: np.random.Generator) -> Floats:
    """Send noise through the clip's formants, without the lows that only a voice has."""
    power = gaussian_filter1d(np.abs(stft(clip, nperseg=256)[2]) ** 2, 2, axis=0)
    noise = stft(rng.normal(size=len(clip)), nperseg=256)[2]
    sound = sosfilt(
        butter(3, 500, "highpass", fs=SAMPLE_RATE, output="sos"), istft(noise * np.sqrt(power))[1]
    )
    return (sound * (0.2 * clip.std() / sound.std())).astype(np.float32)


def laughed(clip: Floats, rng: np.random.Generator) -> Floats:
    """Repeat the clip's loudest vowel about five times a second, after a breath and at a falling pitch."""
    peak = int(np.convolve(clip**2, np.ones(1600), "same").argmax())
    vowel, calls = clip[max(peak - 1000, 0) : peak + 1000], []
    breath = whispered(vowel, rng)[:1200] * np.hanning(1200)
    for speed in np.linspace(rng.uniform(1.05, 1.2), 0.95, rng.integers(6, 12)):
        call = soxr.resample(vowel, SAMPLE_RATE * speed, SAMPLE_RATE)
        calls += [breath, call * np.hanning(len(call)) ** 0.5 * speed**3, np.zeros(rng.integers(400))]
    return np.concatenate(calls, dtype="f")
