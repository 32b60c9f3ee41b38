"""A site's scores for its own people. Nothing here is noised, so nothing here may leave."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sottovoce.audio.cache import CacheEntry, FeatureCache
from sottovoce.audio.frontend import Floats
from sottovoce.corpora.speech import Speaker
from sottovoce.evaluation.calibration import calibration_arrays, with_calibration
from sottovoce.evaluation.histograms import histogram_shape, person_histogram
from sottovoce.evaluation.metrics import Numbers, cases_of, figures, scores_of
from sottovoce.methods.build import build_learner
from sottovoce.models.inputs import study_input
from sottovoce.models.inputs.mel import EncodedMel
from sottovoce.models.shipping import device_scorer
from sottovoce.protocol.messages import Arrays, Purpose, Shapes, ensemble_weights, under
from sottovoce.runtime.scorer import Scorer
from sottovoce.study.schema import Study
from sottovoce.tasks import Task


class Scoring:
    """Scores people with the speech members of a study, rebuilt here from their weights."""

    def __init__(self, study: Study, tasks: Sequence[str], cache: FeatureCache) -> None:
        self._study, self._cache = study, cache
        self._learners = [build_learner(study, tasks, member) for member in range(study.voting.seeds)]
        self._model_input = study_input(study)

    def received(self, purpose: Purpose) -> Shapes:
        """Return the names and shapes of the weights that a request must hold."""
        weights = ensemble_weights([learner.arrays(self._study.stages) for learner in self._learners])
        if purpose is Purpose.EVALUATION and self._study.privacy.calibration:
            weights |= calibration_arrays(self._learners[0].model.task_list)
        return {name: value.shape for name, value in weights.items()}

    def scorer(self, weights: Arrays) -> Scorer:
        """Return the scorer that these weights make. No participant is involved."""
        for member, learner in enumerate(self._learners):
            learner.load(under(member, weights))
            learner.model.task_list = tuple(
                with_calibration(task, weights) for task in learner.model.task_list
            )
        return device_scorer(self._study, [learner.model for learner in self._learners])

    @np.errstate(all="ignore")  # a score that is not finite is left out later
    def scores(self, scorer: Scorer, speaker: Speaker) -> list[dict[str, float]]:
        """Return each task's score for each of one person's recordings."""
        return [
            scorer.score(
                self._model_input.frames(recording.source, entry, self._cache),
                entry.load().voiced,
                self._embeddings(entry),
            ).scores
            for recording, entry in zip(speaker.participant.recordings, speaker.entries, strict=True)
        ]

    def _embeddings(self, entry: CacheEntry) -> Floats | None:
        if not isinstance(self._model_input, EncodedMel):
            return None
        return np.stack([self._model_input.embeddings(entry, self._cache)] * len(self._learners))


Scored = Sequence[tuple[Speaker, list[dict[str, float]]]]


def summed_histograms(tasks: Sequence[Task], purpose: Purpose, scored: Scored) -> dict[str, Numbers]:
    """Return, for each task, the sum of one histogram a person."""
    totals = {task.name: np.zeros(histogram_shape(task, purpose)) for task in tasks}
    for speaker, scores in scored:
        for task in tasks:
            totals[task.name] += person_histogram(task, purpose, _labels(speaker, task.name), scores)
    return dict(totals)


def exact_results(tasks: Sequence[Task], scored: Scored) -> dict[str, Any]:
    """Return the figures for the site's own report."""
    results = {}
    for task in tasks:
        rows = [
            (speaker.participant.id, label, scores_of(task, found))
            for speaker, scores in scored
            for label, found in zip(_labels(speaker, task.name), scores, strict=True)
            if label is not None and np.isfinite([label, *(found.get(n, np.nan) for n in task.outputs)]).all()
        ]
        if rows:
            people, labels, values = zip(*rows, strict=True)
            cases = cases_of(task, people, labels)
            results[task.name] = {
                "people": cases.people,
                "figures": figures(task, cases.truth, cases.pooled(values)),
            }
    return results


def _labels(speaker: Speaker, task: str) -> list[float | None]:
    return [recording.label(task) for recording in speaker.participant.recordings]
