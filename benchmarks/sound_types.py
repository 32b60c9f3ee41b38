"""How often recordings are taken for each type of sound, as recorded and over a telephone.

python benchmarks/sound_types.py [--gate voice] [--most 300] PATH...

A PATH is a manifest or a folder of audio. No label is read. `score` flags a recording whose type is none
that the model was trained on, so each column but the cohort's own is a share that is flagged.
"""

import argparse
from collections import Counter

import numpy as np

from sottovoce.audio.features import extract
from sottovoce.audio.frontend import SAMPLE_RATE, FrontEnd
from sottovoce.audio.sound_types import SoundType, sound_type_of
from sottovoce.audio.sources import AudioArray
from sottovoce.corpora.synthetic.augment import degraded
from sottovoce.errors import UnusableAudioError
from sottovoce.progress import SILENT
from sottovoce.scoring import named_audio


def types_in(path: str, front_end: FrontEnd, most: int) -> dict[str, Counter]:
    """Count the types of some recordings. The telephone comes with a random room, noise and codec."""
    rng = np.random.default_rng(0)
    recordings = named_audio([path], None, None, SILENT)
    counts = {"as recorded": Counter(), "by telephone": Counter()}
    for index in rng.permutation(len(recordings))[:most]:
        try:
            samples = np.concatenate(list(recordings[index].source.samples()))
        except UnusableAudioError:
            continue
        telephoned = degraded(samples, by_telephone=True, noises=(), rng=rng)
        for counter, sound in zip(counts.values(), (samples, telephoned), strict=True):
            features = extract(AudioArray(sound, SAMPLE_RATE), front_end)
            counter[sound_type_of(features, front_end)] += 1
    return counts


def main() -> None:
    """Print a line for each path and channel."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("paths", nargs="+")
    parser.add_argument("--gate", choices=["speech", "voice", "none"], default="voice")
    parser.add_argument("--most", type=int, default=300, help="recordings of each path, drawn at random")
    arguments = parser.parse_args()
    for path in arguments.paths:
        for channel, counter in types_in(path, FrontEnd(gate=arguments.gate), arguments.most).items():
            typed = counter.total() - counter[None]
            found = ", ".join(f"{one} {counter[one]}" for one in SoundType)
            print(f"{path}, {channel}: {typed} of {counter.total()} have a type: {found}", flush=True)


if __name__ == "__main__":
    main()
