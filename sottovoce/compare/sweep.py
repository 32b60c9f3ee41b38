"""Every variant on every fold, and what that would cost real patients, for whom every run adds up."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from sottovoce import __version__
from sottovoce.audio.cache import FeatureCache
from sottovoce.compare.file import Comparison, Variant
from sottovoce.compare.matching import encoder_of, front_end_of, require_same_people, require_same_settings
from sottovoce.compare.runs import Fold, Runner
from sottovoce.compare.store import RunStore
from sottovoce.compare.table import table_of
from sottovoce.corpora.cohort import Cohort, Participant
from sottovoce.corpora.confounds import confound_warnings
from sottovoce.corpora.exclusions import excluded_from
from sottovoce.corpora.speech import pass_on_warnings
from sottovoce.errors import SottovoceError
from sottovoce.evaluation.estimates import Estimate
from sottovoce.evaluation.metadata import visits_of
from sottovoce.evaluation.metrics import class_of
from sottovoce.methods.build import build_learner
from sottovoce.privacy.budget import Charge, Group, epsilon_spent, trusted_charges
from sottovoce.privacy.statement import assumption
from sottovoce.progress import Progress, Recorder
from sottovoce.simulations.partition import Enrolled, Silo, enrol, partition, refuse_unfit, shuffled
from sottovoce.strategies.federation import for_sites
from sottovoce.strategies.plan import charges_of
from sottovoce.study.schema import Study
from sottovoce.tasks import Task


def folds_of(comparison: Comparison, silos: Sequence[Silo]) -> list[Fold]:
    """Return the folds that the comparison asks for."""
    people, count = [person for silo in silos for person in silo.training], comparison.settings.folds
    if comparison.settings.split == "official":
        return _official(people)
    if comparison.settings.split == "visits":
        return [_later_visits(people)]
    if count > len(people):
        raise SottovoceError(
            f"There are more folds ({count}) than people ({len(people)}). Give fewer --folds, or more people."
        )
    stratum = partial(_stratum, comparison.base.task_list)
    ordered = [
        p for silo in silos for p in sorted(shuffled(silo.training, "fold", comparison.base), key=stratum)
    ]
    return [_whole(ordered[fold::count]) for fold in range(count)]


def _stratum(tasks: Sequence[Task], person: Participant) -> tuple[tuple[int, ...], str]:
    """Their sex, and their class in each task that is a person's, or in which they have only one."""
    classes = []
    for task in tasks:
        found = set(class_of(task, np.array(person.labels(task.name))).tolist())
        if task.per == "person" or (task.kind == "classes" and len(found) == 1):
            classes.append(max(found, default=0))
    return tuple(classes), person.sex or ""


def _whole(people: Iterable[Participant]) -> Fold:
    return frozenset((person.id, recording.source) for person in people for recording in person.recordings)


def _official(people: Sequence[Participant]) -> list[Fold]:
    numbers = sorted({person.fold for person in people if person.fold})
    if len(numbers) > 1:
        return [_whole(person for person in people if person.fold == number) for number in numbers]
    tested = [person for person in people if person.split == "test"]
    if not 0 < len(tested) < len(people):
        raise SottovoceError("This corpus has no official folds or test split. Give --split people.")
    return [_whole(tested)]


def _later_visits(people: Sequence[Participant]) -> Fold:
    later = frozenset(
        (person.id, recording.source)
        for person in people
        for recording, visit in zip(person.recordings, visits_of(person), strict=True)
        if visit == "later"
    )
    if not later:
        raise SottovoceError("Nobody has a second visit. Add a session column, or give --split people.")
    return later


def cost_of(variants: Sequence[Variant], runs_each: int, cohorts: Sequence[Cohort] = ()) -> dict[str, Any]:
    """Return the cost to someone who trains in ``runs_each`` runs of every variant.

    ``epsilon`` is for the variants with DP alone. Any other variant makes the whole cost unbounded.
    """
    studies = [_as_run(v.study, v.entry.pooled, cohorts) for v in variants if v.study and v.is_private]
    alone: Counter[Charge] = Counter()
    trusted: Counter[Charge] = Counter()
    for study in studies:
        sites = study.privacy.max_sites_per_participant
        runs = {replace(c, study="", name=""): steps * runs_each for c, steps in charges_of(study).items()}
        alone.update({charge: steps * sites for charge, steps in runs.items()})
        trusted.update(trusted_charges(runs, sites=sites))
    delta = min((study.privacy.delta for study in studies), default=None)
    cost: dict[str, Any] = {
        "epsilon": epsilon_spent(alone, Group.TRAINING, delta) if delta else None,
        "delta": delta,
        "private_runs": len(studies) * runs_each,
        "runs_without_dp": (len(variants) - len(studies)) * runs_each,
    }
    if delta and (colluders := [charge.colluders for charge in alone if charge.colluders]):
        cost["trusted_epsilon"] = epsilon_spent(trusted, Group.TRAINING, delta)
        cost["assumption"] = assumption(min(colluders))
    return cost | {"summary": _summary(cost)}


def _shared_cost(variant: Variant, cohorts: Sequence[Cohort]) -> dict[str, float]:
    """A secure study states its trusted epsilon, and a row's ``epsilon`` must need no trust."""
    if not (variant.study and variant.is_private):
        return {}
    study = _as_run(variant.study, variant.entry.pooled, cohorts)
    if not study.privacy.shares_noise:
        return {}
    alone = epsilon_spent(charges_of(study), Group.TRAINING, study.privacy.delta)
    return {"epsilon": math.ceil(alone * 100) / 100, "trusted_epsilon": study.privacy.epsilon}


def _as_run(study: Study, pooled: bool, cohorts: Sequence[Cohort]) -> Study:
    if pooled:
        return study.with_privacy(aggregation="local")
    return for_sites(study, len(partition(cohorts, study)))


def _summary(cost: dict[str, Any]) -> str:
    parts, assumed = [], f" {cost['assumption']}" if "assumption" in cost else ""
    if cost["private_runs"]:
        epsilon = f"epsilon {math.ceil(cost['epsilon'] * 10) / 10:g}"
        if assumed:
            epsilon = (
                f"trusted epsilon {math.ceil(cost['trusted_epsilon'] * 10) / 10:g} and no-trust {epsilon}"
            )
        parts.append(
            f"the runs with DP would cost {epsilon} together, "
            f"at delta {cost['delta']:g} (one person is in {cost['private_runs']} of them)"
        )
    if cost["runs_without_dp"]:
        parts.append("the runs without DP would make the cost unbounded")
    return (
        f"On real patients, {', and '.join(parts)}.{assumed} "
        "The exact figures of the table have no guarantee at all. Compare on public or synthetic data."
    )


class Sweep:
    """A comparison on some corpora. Making one checks all that can be checked without reading audio."""

    def __init__(self, comparison: Comparison, cohorts: Sequence[Cohort], progress: Progress) -> None:
        self._comparison, self._cohorts, self._log = comparison, cohorts, Recorder(progress)
        self._runners: dict[str, Runner] = {}
        require_same_settings(comparison)
        pass_on_warnings(cohorts, self._log)
        for variant in comparison.variants:
            if variant.study:
                refuse_unfit(
                    partition(cohorts, variant.study),
                    variant.study,
                    build_learner(variant.study, variant.study.task_names),
                )
        self._task = _task_of(comparison, cohorts)
        self.folds = folds_of(comparison, partition(cohorts, comparison.base))
        people = [(p.id, r.source) for cohort in cohorts for p in cohort.participants for r in p.recordings]
        trained_in = max(sum(recording not in fold for fold in self.folds) for recording in people)
        self.cost = cost_of(comparison.variants, trained_in, cohorts)

    def run(self, store: RunStore, plugins: str = "") -> dict[str, Any]:
        """Return the report. Runs that ``store`` holds, made with the same ``plugins``, are not repeated."""
        comparison = self._comparison
        sites = self._enrol()
        people = [speaker.participant for site in next(iter(sites.values())) for speaker in site.training]
        figures = []
        for variant in comparison.variants:
            runner = self._runner(variant, sites)
            figures.append(self._each_fold(runner, variant, store, plugins))
        everyone_tested = runner.sample(frozenset().union(*self.folds))
        table = table_of(comparison, figures, everyone_tested, [runner.sample(fold) for fold in self.folds])
        for row, variant in zip(table["variants"], comparison.variants, strict=True):
            row |= _shared_cost(variant, self._cohorts)
        return {
            "written_by": __version__,
            "comparison": comparison.settings.name,
            "note": comparison.settings.note,
            "task": self._task.name,
            "split": comparison.settings.split,
            "folds": len(self.folds),
            "labelled": comparison.settings.labelled,
            "transformer": comparison.settings.transformer,
            "data": {
                "corpora": [cohort.name for cohort in self._cohorts],
                "people": len(people),
                "recordings": sum(len(person.recordings) for person in people),
                "excluded": excluded_from(self._cohorts, people),
                "synthetic": any(cohort.synthetic for cohort in self._cohorts),
            },
            "cost": self.cost,
            **table,
            "confounds": confound_warnings(self._cohorts),
            "warnings": self._log.warnings,
        }

    def _enrol(self) -> dict[str, list[Enrolled]]:
        """Return the sites under each ``_setting``. Rows of different people are refused before any runs."""
        sites, used = {}, {}
        for variant in self._comparison.variants:
            study = variant.study or self._comparison.reference
            if _setting(study) not in sites:
                learner = build_learner(study, study.task_names)
                enrolled, _ = enrol(self._cohorts, study, learner, FeatureCache(), self._log)
                sites[_setting(study)] = enrolled
                used[variant.name] = _whole(one.participant for site in enrolled for one in site.training)
        require_same_people(used)
        return sites

    def _each_fold(
        self, runner: Runner, variant: Variant, store: RunStore, plugins: str
    ) -> list[dict[str, Estimate]]:
        each = []
        for number, fold in enumerate(self.folds, 1):
            own = variant.in_fold(number - 1)
            identity = plugins + runner.identity(own, fold)
            figures, place = store.load(identity), f"{variant.name}, fold {number} of {len(self.folds)}"
            self._log.note(place if figures is None else f"{place}: done before")
            if figures is None:
                store.save(identity, figures := runner.run(own, fold))
            each.append(figures)
        return each

    def _runner(self, variant: Variant, sites: Mapping[str, list[Enrolled]]) -> Runner:
        study = variant.study or self._comparison.reference
        setting = _setting(study)
        if setting not in self._runners:
            self._runners = dict(list(self._runners.items())[-1:])  # each holds a whole corpus's embeddings
            self._runners[setting] = Runner(
                study, sites[setting], self._comparison.settings, self._task.name, self._log
            )
        return self._runners[setting]


def _setting(study: Study) -> str:
    """Return a key that is the same for studies with the same sites, which give a model the same input."""
    return ascii((front_end_of(study), encoder_of(study), study.has_frozen_encoder, study.sites, study.seed))


def _task_of(comparison: Comparison, cohorts: Sequence[Cohort]) -> Task:
    people, tasks = (
        [person for cohort in cohorts for person in cohort.participants],
        comparison.base.task_list,
    )
    labelled = {task.name: task for task in tasks if any(person.labels(task.name) for person in people)}
    wanted, first = comparison.settings.task, next(iter(labelled), None)
    if first is None:
        raise SottovoceError(
            f"No recording has a label. Add a column named {' or '.join(t.column for t in tasks)}."
        )
    if wanted not in ("first", *labelled):
        raise SottovoceError(f"No recording has a {wanted} label. Give --task {first}.")
    return labelled.get(wanted, labelled[first])
