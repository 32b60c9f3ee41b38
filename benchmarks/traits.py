"""How well the trait head and the device's speaker model know a voice: python benchmarks/traits.py CREMA-D

Each actor is enrolled on six neutral clips. A trial is two other clips, neutral or angry, scored by cosine
against every actor. Both models are public, and have heard none of the actors.
"""

import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path

import numpy as np
from scenes import ANGRY, CALM, clips_of, samples_of

from sottovoce.api import load_study
from sottovoce.audio.frontend import Floats
from sottovoce.audio.vad import voiced_chunks
from sottovoce.corpora.read import read_corpus
from sottovoce.edge.inference import infer
from sottovoce.edge.speaker import speaker_model, unit
from sottovoce.evaluation.estimates import resamplings
from sottovoce.evaluation.leakage.speakers import equal_error_rate
from sottovoce.methods.build import build_learner
from sottovoce.models.export import device_scorer

ENROLLED, TRIED = 6, 2


def main(corpus: Path) -> None:
    """Print each model's equal error rate, with its 95% interval over people."""
    study, people = load_study(), read_corpus(corpus).participants
    scorer = device_scorer(study, [build_learner(study, ["agitation"]).model])
    chunks = cache(lambda clip: voiced_chunks(samples_of(clip)))

    def trait(clip: Path) -> list[Floats]:
        return [found.trait] if (found := infer(scorer, samples_of(clip), chunks(clip))) else []

    def voice(clip: Path) -> list[Floats]:
        return [segment.voice for segment in speaker_model().segments(samples_of(clip), chunks(clip))]

    def pooled(embed: Callable[[Path], list[Floats]], clips: list[Path]) -> Floats:
        return unit(np.mean([vector for clip in clips for vector in embed(clip)], axis=0))

    for name, embed in {"Trait head": trait, "Speaker model": voice}.items():
        profiles = np.array([pooled(embed, clips_of(person, CALM)[:ENROLLED]) for person in people])
        for kind, emotions, first in (("neutral", CALM, ENROLLED), ("angry", ANGRY, 0)):
            trials = [
                (number, pooled(embed, clips[start : start + TRIED]))
                for number, clips in enumerate(clips_of(person, emotions) for person in people)
                for start in range(first, len(clips) - TRIED + 1, TRIED)
            ]
            who, probes = map(np.array, zip(*trials, strict=True))
            same = who[:, None] == np.arange(len(people))
            pairs = (probes @ profiles.T).ravel(), same.ravel(), who.repeat(len(people))
            rate = equal_error_rate(*pairs, resamplings(len(people))).as_json()
            print(f"{name}, {kind}: EER {rate['value']:.3f} ({rate['low']:.3f} to {rate['high']:.3f})")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
