"""CREMA-D actors as a device would hear them: five-second ticks, cut from clips with pauses between them.

The VAD is the slow part of a replay. So each actor has a pool of distinct ticks, the gate hears each
once, and ``replays.py`` strings them together. Its decisions are kept in the work folder.
"""

import csv
import hashlib
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path

import numpy as np

from sottovoce.audio.decode import audio_files, decode
from sottovoce.audio.frontend import SAMPLE_RATE, Floats
from sottovoce.audio.vad import voiced_chunks
from sottovoce.corpora.cohort import Participant
from sottovoce.corpora.read import read_corpus
from sottovoce.edge.inference import TICK_SAMPLES, Inference, enough_speech, infer
from sottovoce.runtime.scorer import Scorer

FOLDS = 5
CALM, ANGRY, OTHERS = ("NEU",), ("ANG",), ("NEU", "SAD", "HAP", "DIS", "FEA")
NOISE_DB, GAIN_DB = 10, 15  # everyday sounds lie this far under the voice; the gain is within this of 0
PAUSE_SECONDS = (0.1, 1.5)
POOLS = {  # the emotions, whether it is noisy, and the number of ticks
    "calm": (CALM, False, 24),
    "angry": (ANGRY, False, 14),
    "noisy calm": (CALM, True, 20),
    "noisy angry": (ANGRY, True, 12),
    "others": (OTHERS, False, 14),
}


@dataclass(frozen=True)
class PooledTick:
    """What was heard in one tick, and the clips that it was cut from."""

    heard: Inference | None
    clips: frozenset[Path]


def folds_of(corpus: Path) -> list[list[Participant]]:
    """Deal the actors into the folds of the results page."""
    people = {person.id: person for person in read_corpus(corpus).participants}
    order = np.random.default_rng(0).permutation(sorted(people))
    return [[people[name] for name in order[fold::FOLDS]] for fold in range(FOLDS)]


def model_without(fold: int, folds: list[list[Participant]], work: Path) -> Path:
    """Return the default study's model, trained at epsilon 8 on the other folds unless it is there."""
    out, manifest = work / f"fold{fold}", work / f"train{fold}.csv"
    if not (out / "model.sottovoce").exists():
        with manifest.open("w", newline="") as file:
            rows = csv.writer(file)
            rows.writerow(["path", "participant", "agitation", "sex", "age", "transcript"])
            for p in (p for index, people in enumerate(folds) if index != fold for p in people):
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


@lru_cache(maxsize=256)
def samples_of(path: Path) -> Floats:
    """Decode a short file."""
    return np.concatenate(list(decode(path)))


@cache
def sounds_of(folder: Path) -> list[Floats]:
    """Return a folder's sounds, each filled or cut to one tick."""
    return [np.resize(samples_of(path), TICK_SAMPLES) for path in audio_files(folder)]


def talking(clips: list[Path], rng: np.random.Generator) -> Iterator[tuple[Floats, frozenset[Path]]]:
    """Yield ticks for ever, from the clips in shuffled order, with the clips that each tick holds."""
    pending, owners = np.empty(0, np.float32), np.empty(0, int)
    while True:
        for index in rng.permutation(len(clips)):
            clip, pause = samples_of(clips[index]), round(rng.uniform(*PAUSE_SECONDS) * SAMPLE_RATE)
            pending = np.concatenate([pending, clip, np.zeros(pause, np.float32)])
            owners = np.concatenate([owners, np.full(len(clip), index), np.full(pause, -1)])
            while len(pending) >= TICK_SAMPLES:
                inside = frozenset(clips[owner] for owner in np.unique(owners[:TICK_SAMPLES]) if owner >= 0)
                yield pending[:TICK_SAMPLES], inside
                pending, owners = pending[TICK_SAMPLES:], owners[TICK_SAMPLES:]


def in_noise(tick: Floats, sounds: list[Floats], rng: np.random.Generator) -> Floats:
    """Add an everyday sound, and record it in 16 bits at a random gain, which may clip."""
    sound = sounds[rng.integers(len(sounds))]
    mixed = tick + sound * (tick.std() / sound.std() * 10 ** (-NOISE_DB / 20))
    gained = mixed * 10 ** (rng.uniform(-GAIN_DB, GAIN_DB) / 20)
    return (np.clip(np.round(gained * 32768), -32768, 32767) / 32768).astype(np.float32)


def heard_in(samples: Floats, scorer: Scorer, work: Path, *, as_tick: bool = False) -> Inference | None:
    """Hear a recording or a tick, asking the gate only about audio that it has not met."""
    kept = work / "gate" / f"{hashlib.sha256(samples.tobytes()).hexdigest()[:32]}.npy"
    if not kept.exists():
        kept.parent.mkdir(exist_ok=True)
        np.save(kept, voiced_chunks(samples))
    chunks = np.load(kept)
    return infer(scorer, samples, chunks) if not as_tick or enough_speech(chunks) else None


def pools_of(person: Participant, scorer: Scorer, noise: Path, work: Path) -> dict[str, list[PooledTick]]:
    """Return an actor's pools of ticks."""
    pools = {}
    for number, (name, (emotions, noisy, count)) in enumerate(POOLS.items()):
        rng = np.random.default_rng([int(person.id), number])
        ticks, pools[name] = talking(clips_of(person, emotions), rng), []
        for _ in range(count):
            samples, clips = next(ticks)
            samples = in_noise(samples, sounds_of(noise), rng) if noisy else samples
            pools[name].append(PooledTick(heard_in(samples, scorer, work, as_tick=True), clips))
    return pools
