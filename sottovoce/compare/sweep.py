"""Every variant on every fold, and the report of them."""

from collections.abc import Sequence
from typing import Any

from sottovoce import __version__
from sottovoce.compare.cost import cost_of
from sottovoce.compare.file import Comparison, Variant
from sottovoce.compare.folds import folds_of
from sottovoce.compare.runs import Runner
from sottovoce.compare.store import RunStore
from sottovoce.compare.table import table_of
from sottovoce.corpora.cohort import Cohort
from sottovoce.corpora.speech import pass_on_warnings
from sottovoce.errors import SottovoceError
from sottovoce.evaluation.estimates import Estimate
from sottovoce.methods.build import build_learner
from sottovoce.methods.task import labelled_tasks
from sottovoce.progress import Progress, Recorder
from sottovoce.simulations.partition import partition, refuse_unfit
from sottovoce.study.schema import Study
from sottovoce.tasks import TASKS


class Sweep:
    """A comparison on some corpora. Making one checks all that can be checked without reading audio."""

    def __init__(self, comparison: Comparison, cohorts: Sequence[Cohort], progress: Progress) -> None:
        self._comparison, self._cohorts, self._log = comparison, cohorts, Recorder(progress)
        self._runners: dict[object, Runner] = {}
        pass_on_warnings(cohorts, self._log)
        for variant in comparison.variants:
            if variant.study:
                refuse_unfit(
                    partition(cohorts, variant.study), variant.study, build_learner(variant.study, TASKS)
                )
        self._task = _task_of(comparison, cohorts)
        self.folds = folds_of(comparison, partition(cohorts, comparison.base))
        people = [(p.id, r.source) for cohort in cohorts for p in cohort.participants for r in p.recordings]
        trained_in = max(sum(recording not in fold for fold in self.folds) for recording in people)
        self.cost = cost_of(comparison.variants, trained_in)

    def run(self, store: RunStore, plugins: str = "") -> dict[str, Any]:
        """Return the report. Runs that ``store`` holds, made with the same ``plugins``, are not repeated."""
        comparison = self._comparison
        figures = [self._each_fold(variant, store, plugins) for variant in comparison.variants]
        return {
            "written_by": __version__,
            "comparison": comparison.settings.name,
            "note": comparison.settings.note,
            "task": self._task,
            "split": comparison.settings.split,
            "folds": len(self.folds),
            "transformer": comparison.settings.transformer,
            "data": {
                "corpora": [cohort.name for cohort in self._cohorts],
                "people": sum(len(cohort.participants) for cohort in self._cohorts),
                "synthetic": any(cohort.synthetic for cohort in self._cohorts),
            },
            "cost": self.cost,
            **table_of(comparison, figures),
            "warnings": self._log.warnings,
        }

    def _each_fold(self, variant: Variant, store: RunStore, plugins: str) -> list[dict[str, Estimate]]:
        runner, each = self._runner(variant), []
        for number, fold in enumerate(self.folds, 1):
            identity = plugins + runner.identity(variant, fold)
            figures, place = store.load(identity), f"{variant.name}, fold {number} of {len(self.folds)}"
            self._log.note(place if figures is None else f"{place}: done before")
            if figures is None:
                store.save(identity, figures := runner.run(variant, fold))
            each.append(figures)
        return each

    def _runner(self, variant: Variant) -> Runner:
        base = self._comparison.base
        study = variant.study or Study(sites=base.sites, seed=base.seed, holdout=0)
        if (key := (study.front_end, study.sites, study.seed)) not in self._runners:
            self._runners = dict(list(self._runners.items())[-1:])  # each holds a whole corpus's embeddings
            self._runners[key] = Runner(
                study, self._cohorts, self._comparison.settings, self._task, self._log
            )
        return self._runners[key]


def _task_of(comparison: Comparison, cohorts: Sequence[Cohort]) -> str:
    labelled = labelled_tasks([person for cohort in cohorts for person in cohort.participants])
    wanted = comparison.settings.task
    if not labelled or wanted not in ("first", *labelled):
        cure = (
            f"Give --task {labelled[0]}." if labelled else "Add a column named agitation, depression or phq8."
        )
        raise SottovoceError(f"No recording has a{'' if wanted == 'first' else f' {wanted}'} label. {cure}")
    return labelled[0] if wanted == "first" else wanted
