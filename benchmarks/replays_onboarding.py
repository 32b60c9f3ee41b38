"""How many speakers onboarding refuses, calm and shouting, through a synthetic room and microphone each.

    python benchmarks/replays_onboarding.py MODEL CREMA-D EMODB LIBRISPEECH

Each gives three recordings, and is refused if any is. CREMA-D's actors are those of folds 2 to 4.
"""

import argparse
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from scenes import ANGRY, CALM, Room, by_microphone, clips_of, folds_of, samples_of

from sottovoce.audio.decode import audio_files
from sottovoce.audio.frontend import SAMPLE_RATE, Floats
from sottovoce.edge.model_selector import load_model
from sottovoce.edge.onboarding import CALM_LIMIT, RECORDINGS, agitated, encode_recording
from sottovoce.errors import UnusableAudioError
from sottovoce.runtime.bundle import Bundle


def refusals(recordings: Sequence[Floats], model: Bundle, seed: int) -> tuple[bool, bool]:
    """Say whether onboarding calls any of them agitated, and whether the score alone would."""
    rng, takes = np.random.default_rng(seed), []
    room, metres = Room.drawn(rng), rng.uniform(0.2, 1)
    for sound in recordings:
        with suppress(UnusableAudioError):
            heard = by_microphone(room.heard(sound, metres, rng), np.random.default_rng([seed, 1]))
            takes.append(encode_recording([heard], [model]))
    return any(agitated(one, takes, model) for one in takes), any(one.agitation > CALM_LIMIT for one in takes)


def main() -> None:
    """Measure, and print a line for each group."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("model", "cremad", "emodb", "librispeech"):
        parser.add_argument(name, type=Path)
    options = parser.parse_args()
    model, emodb = load_model(options.model), audio_files(options.emodb)
    actors = [person for fold in folds_of(options.cremad)[2:] for person in fold]
    german = [
        [path for path in emodb if path.name[:2] == name] for name in sorted({p.name[:2] for p in emodb})
    ]
    files = {
        "CREMA-D, neutral": [clips_of(person, CALM) for person in actors],
        "CREMA-D, angry": [clips_of(person, ANGRY) for person in actors],
        "EmoDB, neutral": [[path for path in paths if path.name[5] == "N"] for paths in german],
        "EmoDB, angry": [[path for path in paths if path.name[5] == "W"] for paths in german],
    }
    groups = {name: [list(map(samples_of, one[:RECORDINGS])) for one in each] for name, each in files.items()}
    read = (samples_of(path)[: 9 * SAMPLE_RATE] for path in audio_files(options.librispeech)[3::8])
    groups["LibriSpeech"] = [np.split(sound, RECORDINGS) for sound in read if len(sound) == 9 * SAMPLE_RATE]
    for name, speakers in groups.items():
        now, by_score = np.sum([refusals(one, model, seed) for seed, one in enumerate(speakers)], axis=0)
        print(f"{name}: {now} of {len(speakers)} refused; {by_score} by the score alone", flush=True)


if __name__ == "__main__":
    main()
