"""Whole replays through ``sottovoce edge onboard`` and ``edge run``, with no tick heard twice.

    python benchmarks/whole_replays.py CREMA-D SOUNDS WORK [--actors 3]

Each actor is calm for two hours and then angry for 45 minutes; every second one is in noise, at changing
gain. The first begins by hearing an hour of the sounds alone. They come from folds 2 to 4 in turn.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from itertools import chain, islice
from pathlib import Path

import numpy as np
import soundfile
from replays import ANGRY_TICKS, CALM_TICKS
from scenes import ANGRY, CALM, TRAINING_FOLDS, clips_of, folds_of, in_noise, model_on, sounds_of, talking

from sottovoce.audio.frontend import SAMPLE_RATE, Floats
from sottovoce.edge.inference import TICK_SECONDS

EDGE = [sys.executable, "-m", "sottovoce", "edge"]


def replayed(ticks: Iterable[Floats], model: Path, state: Path) -> list[dict]:
    """Write the audio to a file, and return the lines that the loop prints for it."""
    with soundfile.SoundFile(state / "replay.wav", "w", SAMPLE_RATE, 1, "PCM_16") as file:
        for tick in ticks:
            file.write(np.clip(tick, -1, 1))
    command = [*EDGE, "run", "--model", model, "--state", state, "--input", state / "replay.wav", "--json"]
    done = subprocess.run(command, check=True, stdout=subprocess.PIPE)
    return [json.loads(line) for line in done.stdout.splitlines()]


def main() -> None:
    """Replay, and print a line for each."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("corpus", "sounds", "work"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--actors", type=int, default=3)
    options = parser.parse_args()
    options.work.mkdir(exist_ok=True)
    folds, sounds, rng = folds_of(options.corpus), sounds_of(options.sounds), np.random.default_rng(0)
    for number in range(options.actors):
        fold = 2 + number % 3
        person, model = folds[fold][number // 3], model_on(TRAINING_FOLDS, folds, options.work)
        calm, angry = clips_of(person, CALM), clips_of(person, ANGRY)
        parts = chain(islice(talking(calm[3:], rng), CALM_TICKS), islice(talking(angry, rng), ANGRY_TICKS))
        ticks = (in_noise(tick, sounds, rng) if number % 2 else tick for tick in parts)
        with tempfile.TemporaryDirectory() as state:
            subprocess.run([*EDGE, "onboard", "--model", model, "--state", state, *calm[:3]], check=True)
            if number == 0:
                hour = (
                    np.roll(sounds[at], rng.integers(1 << 16)) for at in rng.integers(len(sounds), size=720)
                )
                lines = replayed(hour, model, Path(state))
                speech, flags = (sum(line[key] for line in lines) for key in ("speech", "flag"))
                print(f"An hour of sounds: speech in {speech} of {len(lines)} ticks, a flag in {flags}")
            flagged = [line["time"] for line in replayed(ticks, model, Path(state)) if line["flag"]]
            minutes = (flagged[0] - CALM_TICKS * TICK_SECONDS) / 60 if flagged else None
            found = "no flag" if minutes is None else f"first flag {minutes:.1f} min after the anger began"
            print(f"Actor {person.id}{' in noise' * (number % 2)}: {found}", flush=True)


if __name__ == "__main__":
    main()
