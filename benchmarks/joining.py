"""What a site gains by joining: python benchmarks/joining.py MANIFEST COLUMN [GATE [EPSILON...]]

COLUMN holds 0 or 1, one label a person. Seven sites train on four fifths of the people, and the rest are
scored, for each of five folds in two partitions. Alone and pooled are logistic regressions on the same
encoder.
"""

import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
from sklearn.metrics import roc_auc_score

from sottovoce.audio.cache import FeatureCache
from sottovoce.compare.runs import training_sites
from sottovoce.corpora.read import read_corpus
from sottovoce.evaluation.baselines import linear_heads
from sottovoce.evaluation.dataset import Dataset, Outputs
from sottovoce.methods.build import build_learner
from sottovoce.models.export import device_scorer
from sottovoce.models.inputs import study_input
from sottovoce.progress import SILENT
from sottovoce.resolver import load_study
from sottovoce.simulations.partition import enrol
from sottovoce.simulations.training import train
from sottovoce.strategies.plan import for_sites

SITES, FOLDS, PARTITIONS = 7, 5, 2
TASK = "case"  # the public model has no head of this name


def main(manifest: str, column: str, gate: str = "speech", *epsilons: str) -> None:
    """Print each way's mean AUC over people, and its gain over a site alone with a standard error."""
    settings = {"tasks": {TASK: {"kind": "binary", "column": column}}, "front_end": {"gate": gate}}
    study = load_study(settings | {"sites": SITES, "holdout": 0})
    cache, cohort = FeatureCache(), read_corpus(Path(manifest), spec=study.data_spec())
    sites, _ = enrol([cohort], study, build_learner(study, [TASK]), cache, SILENT)
    speakers = [speaker for site in sites for speaker in site.training]
    by_site = {site.card.name: site.training for site in sites}
    dataset = Dataset(by_site, study.data_spec(), study.front_end.frames, study_input(study), cache)
    metadata, start = dataset.metadata, device_scorer(study, [build_learner(study, [TASK]).model])
    embeddings = dataset.embeddings(start.members[0].encode, dataset.everyone)
    found = defaultdict(list)
    for seed in range(PARTITIONS):
        for held in np.array_split(np.random.default_rng(seed).permutation(len(speakers)), FOLDS):
            unseen = [speakers[index] for index in held]
            split = dataset.split(unseen)
            cases = metadata.take(split.unseen).cases(TASK)

            def auc(outputs: Outputs, split=split, cases=cases) -> float:
                scores = outputs.scores.get(TASK)  # a site whose labels are all alike has no model
                return (
                    0.5 if scores is None else roc_auc_score(cases.truth, cases.pooled(scores[split.unseen]))
                )

            own = [split.known[metadata.site[split.known] == name] for name in by_site]
            found["Alone, no DP"].append(
                np.mean([auc(linear_heads(metadata, embeddings, r, [TASK])) for r in own])
            )
            found["Pooled, no DP"].append(auc(linear_heads(metadata, embeddings, split.known, [TASK])))
            fold = frozenset((s.participant.id, r.source) for s in unseen for r in s.participant.recordings)
            for epsilon in epsilons or ["3"]:
                for aggregation in ("secure", "local"):
                    run = for_sites(
                        study.with_privacy(epsilon=float(epsilon), aggregation=aggregation), SITES
                    )
                    trained, _ = train(run, training_sites(run, sites, fold), cache, SILENT)
                    outputs = dataset.outputs(device_scorer(run, trained.speech), dataset.everyone)
                    found[f"Federated, {aggregation}, epsilon {epsilon}"].append(auc(outputs))
    for name, aucs in found.items():
        gains = np.subtract(aucs, found["Alone, no DP"])
        error = gains.std(ddof=1) / FOLDS**0.5  # every partition holds the same people
        print(f"{name:32} AUC {np.mean(aucs):.3f}  gain {gains.mean():+.3f} +- {error:.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
