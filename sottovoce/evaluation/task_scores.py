"""Every predictor's scores for one task. Those of several folds can be joined, to be measured as one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from sottovoce.evaluation.heldout import joining_results, task_results
from sottovoce.evaluation.metadata import Metadata, Rows
from sottovoce.evaluation.metrics import Numbers

ByName = Mapping[str, Numbers]


@dataclass(frozen=True, kw_only=True, eq=False)
class TaskScores:
    """Each array has a score, or a row of class probabilities, for each of the tested ``rows``.

    Args:
        predictors: The model and the baselines.
        sites_alone: By site, a model that it trained by itself.
        attributes_alone: By attribute, a model that has no audio.
        adapted: By site, the model after that site has adapted it. Only its own rows have a score.
        thresholds: The threshold of the model that scored each row.
    """

    rows: Rows
    predictors: ByName
    sites_alone: ByName
    attributes_alone: ByName
    adapted: ByName
    thresholds: Numbers

    def results(self, task: str, metadata: Metadata, stored_threshold: float) -> dict[str, Any]:
        """Return the task's part of the report. ``stored_threshold`` is the one in the run's bundle."""
        tested = metadata.take(self.rows)
        results = task_results(
            task,
            tested,
            self.predictors,
            sites_alone=self.sites_alone,
            attributes_alone=self.attributes_alone,
            threshold=stored_threshold,
            own_thresholds=self.thresholds,
        )
        sites = {
            site: {"alone": self.sites_alone[site], "federated": self.predictors["model"], "adapted": adapted}
            for site, adapted in self.adapted.items()
            if site in self.sites_alone
        }
        return results | {"joining": joining_results(task, tested, sites)}


def out_of_fold(folds: Sequence[TaskScores]) -> TaskScores:
    """Join the folds' scores. A predictor that some fold lacks is left out, so all cover the same people."""
    rows = np.concatenate([fold.rows for fold in folds])
    order = np.argsort(rows)

    def joined(parts: Sequence[ByName]) -> ByName:
        names = [name for name in parts[0] if all(name in part for part in parts)]
        return {name: np.concatenate([part[name] for part in parts])[order] for name in names}

    predictors = dict(joined([fold.predictors for fold in folds]))
    # A constant that differed between folds would rank people, and slightly against their labels.
    predictors["constant"] = np.zeros_like(predictors["constant"]) + predictors["constant"].mean(axis=0)
    return TaskScores(
        rows=rows[order],
        predictors=predictors,
        sites_alone=joined([fold.sites_alone for fold in folds]),
        attributes_alone=joined([fold.attributes_alone for fold in folds]),
        adapted=joined([fold.adapted for fold in folds]),
        thresholds=np.concatenate([fold.thresholds for fold in folds])[order],
    )
