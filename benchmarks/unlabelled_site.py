"""What T-MAE gains from a site with a new microphone: python benchmarks/unlabelled_site.py CREMA-D WORK

One site has the actors of folds 0 and 1, with labels. Another has folds 2 and 3 without labels, through a
synthetic microphone and room. Fold 4 is scored through the same. Runs with and without T-MAE share their
seeds, and so their noise.
"""

import sys
from pathlib import Path

import numpy as np
import soundfile
from scenes import ANGRY, TRAINING_FOLDS, Room, by_microphone, folds_of, samples_of
from scipy.stats import sem, t
from sklearn.metrics import roc_auc_score

from sottovoce import api
from sottovoce.audio.frontend import SAMPLE_RATE
from sottovoce.corpora.synthetic.folders import write_table

EVERY, SEEDS, TESTED_FOLD = 5, range(3), 4  # every fifth clip is used
WEIGHTS = (0, 0.1, 10)  # none, the default, and enough to outweigh every other term


def rerecorded(clip: Path, work: Path) -> Path:
    """Return a clip as the new microphone hears it."""
    if not (path := work / f"{clip.stem}.wav").exists():
        heard = Room(60, 0.4).heard(samples_of(clip), 1, np.random.default_rng(0))
        soundfile.write(path, by_microphone(heard, np.random.default_rng(1)), SAMPLE_RATE, "FLOAT")
    return path


def main(corpus: Path, work: Path) -> None:
    """Print the AUC for anger at each weight of T-MAE, and its gain with a 95% interval over the noise."""
    work.mkdir(exist_ok=True)
    folds, rows = folds_of(corpus), [["path", "participant", "site", "agitation"]]
    for fold, people in enumerate(folds[:TESTED_FOLD]):
        for person, recording in ((p, r) for p in people for r in p.recordings[::EVERY]):
            clip = recording.source.path
            if fold in TRAINING_FOLDS:
                rows.append([clip, person.id, "labelled", recording.agitation])
            else:
                rows.append([rerecorded(clip, work), person.id, "unlabelled", ""])
    write_table(work / "manifest.csv", rows)
    tested = [rerecorded(r.source.path, work) for p in folds[TESTED_FOLD] for r in p.recordings[::EVERY]]
    angry = [clip.stem.split("_")[2] in ANGRY for clip in tested]
    (stage,) = api.load_study().stages

    def auc(weight: float, seed: int) -> float:
        # The objective stays in at a weight of next to nothing, so that the same tensors draw the same noise.
        stages = [stage.model_dump() | {"objectives": stage.objectives | {"tmae": weight or 1e-9}}]
        study = api.load_study({"holdout": 0, "seed": seed, "privacy": {"epsilon": 8}, "stages": stages})
        run = api.simulate(study, work / "manifest.csv").save(work / "run", overwrite=True)
        scorer = api.Scorer(run / "model.sottovoce")
        return roc_auc_score(angry, [scorer.score(clip).agitation or 0 for clip in tested])

    found = np.array([[auc(weight, seed) for seed in SEEDS] for weight in WEIGHTS])
    for weight, aucs, gains in zip(WEIGHTS, found, found - found[0], strict=True):
        reach = t.ppf(0.975, len(SEEDS) - 1) * sem(gains)
        print(f"T-MAE at {weight:g}: AUC {aucs.mean():.3f}, gain {gains.mean():+.4f} +- {reach:.4f}")


if __name__ == "__main__":
    main(*(Path(argument).resolve() for argument in sys.argv[1:]))
