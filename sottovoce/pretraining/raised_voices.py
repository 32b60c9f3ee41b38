"""Adapts the device's speaker model to raised voices, with actors who are calm, angry and happy.

python -m sottovoce.pretraining.raised_voices SOUNDS EMODB BANGLASER

The adaptation applies after the embedding that an onboarding stores, so no wearer has to onboard again.
"""

import argparse
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from safetensors import numpy as safetensors

from sottovoce.audio.frontend import Floats
from sottovoce.edge.speaker import ADAPTATION, WEIGHTS, Limits, SpeakerEncoder, unit
from sottovoce.pretraining.speaker import PublicSegment, acted_segments, write

_RAISED = ("anger", "happiness")
_STRENGTH = 0.5  # of the moves' second moment, beside the identity
_CREDIT = "Fitted on EmoDB (CC0) and BanglaSER (CC BY 4.0), with sounds from ESC-10 (CC0 clips)."


def whitening(segments: Sequence[PublicSegment], model: SpeakerEncoder) -> Floats:
    """Return the matrix that shrinks the directions in which a speaker's own voice moves when raised."""
    sums: dict[tuple[int, str, str], Floats] = defaultdict(lambda: np.zeros(1, np.float32))
    for one in segments:
        key = (one.corpus, one.speaker, one.emotion)
        sums[key] = sums[key] + model.projected(one.ways)
    moves = defaultdict(list)
    for (corpus, speaker, emotion), raised in sums.items():
        calm = sums.get((corpus, speaker, "neutral"))
        if emotion in _RAISED and calm is not None:
            moves[corpus].append(unit(raised) - unit(calm))
    studios = [np.concatenate(rows) for rows in moves.values()]
    moment = np.sum([rows.T @ rows / len(rows) for rows in studios], axis=0)
    variances, axes = np.linalg.eigh(np.eye(len(moment)) + _STRENGTH * moment / moment.diagonal().mean())
    return np.ascontiguousarray(axes * variances**-0.5 @ axes.T, np.float32)


def trial_scores(segments: Sequence[PublicSegment], model: SpeakerEncoder) -> dict[str, list[float]]:
    """Onboard each actor from three neutral segments, and try all of their sex, calm and angry."""
    acted: dict[tuple[str, str, str], list[Floats]] = {}
    for one in (one for one in segments if one.emotion in ("neutral", "anger")):
        voices = model.adapted(model.projected(one.ways[:2]))
        acted.setdefault((one.speaker, one.sex, one.emotion), []).append(voices)
    found: dict[str, list[float]] = {"own": [], "other": [], "segment": [], "pool": []}
    for (wearer, sex, emotion), onboarding in acted.items():
        for first in range(0, len(onboarding) - 2, 3) if emotion == "neutral" else ():
            profiles = unit(np.sum(onboarding[first : first + 3], axis=0))
            for (speaker, their_sex, their_emotion), rows in acted.items():
                if their_sex == sex and (speaker, their_emotion) != (wearer, emotion):
                    voices = unit(np.sum(rows, axis=0))
                    kind = "own" if speaker == wearer else "other"
                    found[kind] += [(profiles @ voice).max() - model.cohort_score(voice) for voice in voices]
                    if speaker != wearer:
                        found["segment"] += (
                            np.sum(np.array(rows) * onboarding[first], axis=2).ravel().tolist()
                        )
                        found["pool"] += np.sum(np.array(rows) * profiles, axis=2).ravel().tolist()
    return found


def adaptation(segments: Sequence[PublicSegment], tensors: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return the whitening, and the thresholds that go with it.

    The thresholds are percentiles on the first corpus, but the most lenient must serve every corpus.
    """
    adapted = {"whitening": whitening(segments, SpeakerEncoder(tensors))}
    model = SpeakerEncoder(tensors, adapted)
    corpora = sorted({one.corpus for one in segments})
    trials = [trial_scores([one for one in segments if one.corpus == corpus], model) for corpus in corpora]
    limits = Limits(
        alike=np.percentile(trials[0]["segment"], 95),
        alike_pool=np.percentile(trials[0]["pool"], 98),
        sure=np.percentile(trials[0]["other"], 96),
        strict=np.percentile(trials[0]["other"], 95),
        moderate=np.percentile(trials[0]["own"], 5),
        lenient=min(np.percentile(found["own"], 1) for found in trials),
    )
    return adapted | {"limits": np.array(limits, np.float32)}


def main() -> None:
    """Fit the adaptation, and write it into the package."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sounds", type=Path, help="a folder of everyday sounds")
    parser.add_argument("manifests", type=Path, nargs="+", help="PUBLIC acted speech")
    parser.add_argument("--out", type=Path, default=ADAPTATION)
    arguments = parser.parse_args()
    tensors = safetensors.load_file(WEIGHTS)
    emotions = ("neutral", *_RAISED)
    segments = list(acted_segments(arguments.manifests, arguments.sounds, SpeakerEncoder(tensors), emotions))
    write(adaptation(segments, tensors), arguments.out, _CREDIT)


if __name__ == "__main__":
    main()
