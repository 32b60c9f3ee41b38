"""Whole replays through ``sottovoce edge onboard`` and ``edge run``, with no tick heard twice.

    python benchmarks/whole_replays.py CREMA-D SOUNDS WORK [--actors 6] [--calm-minutes 120]

Each actor talks calmly, and then angrily for eight minutes. Every second one is across a noisy room, at a
distance and gain that change with each tick. Calm talk is their neutral and sad clips, each time at another
speed. They come from folds 2 to 4 in turn.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from itertools import chain, islice, pairwise
from pathlib import Path

import numpy as np
import soundfile
import soxr
from scenes import (
    ANGRY,
    CALM,
    TRAINING_FOLDS,
    Room,
    clips_of,
    folds_of,
    in_noise,
    model_on,
    sounds_of,
    talking,
)
from scipy.stats import chi2

from sottovoce.audio.frontend import SAMPLE_RATE, Floats
from sottovoce.edge.inference import TICK_SECONDS

EDGE = [sys.executable, "-m", "sottovoce", "edge"]
TICKS_A_MINUTE = 60 // TICK_SECONDS
ANGRY_MINUTES = 8
TALK_MINUTES_A_WEEK = 28 * 60


def replayed(ticks: Iterable[Floats], model: Path, state: Path) -> list[dict]:
    """Write the audio to a file, and return the lines that the loop prints for it."""
    with soundfile.SoundFile(state / "replay.wav", "w", SAMPLE_RATE, 1, "PCM_16") as file:
        for tick in ticks:
            file.write(np.clip(tick, -1, 1))
    command = [*EDGE, "run", "--model", model, "--state", state, "--input", state / "replay.wav", "--json"]
    done = subprocess.run(command, check=True, stdout=subprocess.PIPE)
    return [json.loads(line) for line in done.stdout.splitlines()]


def at_another_speed(clip: Floats, rng: np.random.Generator) -> Floats:
    """Return a clip up to 4% faster or slower, and so higher or lower."""
    return soxr.resample(clip, SAMPLE_RATE * rng.uniform(0.96, 1.04), SAMPLE_RATE, quality="MQ")


def main() -> None:
    """Replay, and print a line for each."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("corpus", "sounds", "work"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--actors", type=int, default=6)
    parser.add_argument("--calm-minutes", type=int, default=120)
    options = parser.parse_args()
    options.work.mkdir(exist_ok=True)
    folds, sounds, rng = folds_of(options.corpus), sounds_of(options.sounds), np.random.default_rng(0)
    model = model_on(TRAINING_FOLDS, folds, options.work)
    calm_ticks = options.calm_minutes * TICKS_A_MINUTE
    false_flags = 0
    for number in range(options.actors):
        person = folds[2 + number % 3][number // 3]
        neutral = clips_of(person, CALM)
        calm = talking(neutral[3:] + clips_of(person, ("SAD",)), rng, at_another_speed)
        angry = talking(clips_of(person, ANGRY), rng, at_another_speed)
        ticks: Iterable[Floats] = chain(
            islice(calm, calm_ticks), islice(angry, ANGRY_MINUTES * TICKS_A_MINUTE)
        )
        if number % 2:
            room = Room.drawn(rng)
            ticks = (in_noise(room.heard(tick, rng.uniform(1, 3), rng), sounds, rng) for tick in ticks)
        with tempfile.TemporaryDirectory() as state:
            subprocess.run(
                [*EDGE, "onboard", "--model", model, "--state", state, *neutral[:3]], check=True, stdout=2
            )
            flags = [False, *(line["flag"] for line in replayed(ticks, model, Path(state)))]
        rises = [tick for tick, (was_up, up) in enumerate(pairwise(flags), 1) if up and not was_up]
        false = sum(tick <= calm_ticks for tick in rises)
        false_flags += false
        delays = [(tick - calm_ticks) / TICKS_A_MINUTE for tick in rises if tick > calm_ticks]
        found = f"flagged after {delays[0]:.1f} min" if delays else "not flagged"
        print(f"Actor {person.id}, {'far' if number % 2 else 'near'}: {false} false; {found}", flush=True)
    weeks = options.actors * options.calm_minutes / TALK_MINUTES_A_WEEK
    bound = chi2.ppf(0.95, 2 * false_flags + 2) / 2 / weeks
    print(
        f"False flags a wearer-week of 28 hours of talk: {false_flags / weeks:.1f}; at most {bound:.1f} (95%)"
    )


if __name__ == "__main__":
    main()
