"""A model evaluated on a corpus: whether it works, and what it leaks."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from sottovoce import __version__
from sottovoce.audio.cache import FeatureCache
from sottovoce.corpora.cohort import Cohort, Skipped
from sottovoce.corpora.confounds import confound_warnings
from sottovoce.corpora.exclusions import excluded_from
from sottovoce.corpora.flow import before_the_flow, participant_flow
from sottovoce.corpora.read import read_corpora
from sottovoce.corpora.speech import Speaker, pass_on_warnings, with_speech
from sottovoce.corpora.text import counted
from sottovoce.errors import SottovoceError
from sottovoce.evaluation.baselines import attribute_scores, baseline_scores
from sottovoce.evaluation.cohort_table import exact_table
from sottovoce.evaluation.conditions import Conditions, under_conditions
from sottovoce.evaluation.dataset import Dataset, Outputs
from sottovoce.evaluation.estimates import FEWEST_PEOPLE, as_json
from sottovoce.evaluation.exports import Prediction
from sottovoce.evaluation.leakage.attacks import Target, attack, comparison_views
from sottovoce.evaluation.leakage.views import GRID_CELLS, View, pca_grid
from sottovoce.evaluation.metadata import Rows, Split, uncalibrated
from sottovoce.evaluation.metrics import Numbers, class_names, shares_of
from sottovoce.evaluation.task_scores import ByName, TaskScores
from sottovoce.models.loading import bundle_input
from sottovoce.progress import SILENT, Progress, Recorder
from sottovoce.runtime.bundle import Bundle
from sottovoce.runtime.scorer import Scorer
from sottovoce.tasks import BUILT_IN, Attribute, DataSpec


@dataclass(frozen=True, kw_only=True)
class References:
    """Other models' outputs for every recording. None of them is private, and none is kept."""

    start: Outputs | None = None  # before any round
    pooled: Outputs | None = None  # all sites' people together, without DP
    alone: Mapping[str, ByName] = field(default_factory=dict)  # by site and task, without DP
    adapted: Mapping[str, ByName] = field(default_factory=dict)  # likewise: the model, fitted again there
    with_text: ByName = field(default_factory=dict)  # by task


@dataclass(frozen=True, eq=False)
class Evaluation:
    """Without a split everyone is tested, and the baselines are fitted on them."""

    dataset: Dataset
    scorer: Scorer
    split: Split | None

    @property
    def tested(self) -> Rows:
        """The recordings that the figures are for."""
        return self.split.unseen if self.split else self.dataset.everyone

    @property
    def has_enough_people(self) -> bool:
        """Whether anything more than plain figures can be measured."""
        return self.dataset.metadata.people(self.tested) >= FEWEST_PEOPLE

    @cached_property
    def outputs(self) -> Outputs:
        """What the model gives for every recording."""
        return self.dataset.outputs(self.scorer, self.dataset.everyone)

    def report(self, references: References, progress: Progress, *, attacks: bool = True) -> dict[str, Any]:
        """Return the report's ``results``, ``leakage`` and ``maps``."""
        return self.report_of(
            self.task_scores(references, self.tested), references, progress, attacks=attacks
        )

    def report_of(
        self,
        scores: Mapping[str, TaskScores],
        references: References,
        progress: Progress,
        *,
        attacks: bool = True,
    ) -> dict[str, Any]:
        """Do the same, where the results are of these scores, which may come from several folds."""
        dataset = self.dataset
        results = {
            task: found.results(task, dataset.metadata, self.outputs.thresholds[task])
            for task, found in scores.items()
            if len(dataset.metadata.labelled(found.rows, [task]))
        }
        for task in filter(self._is_pooled_by_label, results):
            progress.warn(
                f"{task} is measured a person at a time, but some people's labels differ within one visit. "
                "Averaging the recordings that share a label flatters the model. If each recording has its "
                "own label, give the task per: recording."
            )
        embeddings = dataset.embeddings(self.scorer.members[0].encode, dataset.everyone)
        views = comparison_views(dataset, embeddings) if self.has_enough_people else {}
        target = Target(
            metadata=dataset.metadata,
            outputs=self.outputs,
            split=self.split,
            embeddings=embeddings,
            start=references.start,
            noiseless=references.pooled,
        )
        useful = any(result["beats_chance"] for result in results.values())
        leakage = {"not_measurable": "the attacks were turned off"}
        if attacks:
            leakage = as_json(attack(target, useful=useful, beside=views, progress=progress))
        return {
            "results": results,
            "leakage": leakage,
            "maps": self._projections(views["unprotected"], next(iter(results)))
            if views and results
            else None,
        }

    def predictions(self, fold: str | None = None) -> list[Prediction]:
        """Return the model's scores for the tested recordings, with their labels. These name people."""
        dataset, metadata = self.dataset, self.dataset.metadata
        columns: list[tuple[str, Numbers, Numbers]] = []
        for name, scores in self.outputs.scores.items():
            if (task := metadata.tasks[name]).kind == "classes":
                columns += zip(task.outputs, shares_of(task, metadata.labels[name]).T, scores.T, strict=True)
            else:
                columns.append((name, metadata.labels[name], scores))
        return [
            Prediction(
                participant=dataset.ids[row],
                path=dataset.recordings[row].name,
                site=str(metadata.site[row]),
                task=name,
                label=_plain(labels[row]),
                score=float(scores[row]),
                fold=fold,
            )
            for name, labels, scores in columns
            for row in self.tested.tolist()
        ]

    def _is_pooled_by_label(self, task: str) -> bool:
        dataset, metadata = self.dataset, self.dataset.metadata
        rows = metadata.labelled(self.tested, [task])
        visits = [(metadata.person[row], dataset.recordings[row].session) for row in rows]
        differ = len(set(visits)) < len(set(zip(visits, metadata.labels[task][rows], strict=True)))
        return differ and metadata.tasks[task].per == "person"

    def task_scores(self, references: References, tested: Rows) -> dict[str, TaskScores]:
        """Return every predictor's scores of some tested recordings, for each task that has any label."""
        metadata = self.dataset.metadata
        labelled = [task for task in self.outputs.scores if np.isfinite(metadata.labels[task]).any()]
        return {task: self._task_scores(task, references, tested) for task in labelled}

    def _task_scores(self, task: str, references: References, tested: Rows) -> TaskScores:
        metadata = self.dataset.metadata
        can_learn = self.split and len(metadata.labelled(self.split.known, [task]))
        fitted = self.split.known if self.split and can_learn else self.dataset.everyone
        scores = {"model": self.outputs.scores[task], "with_text": references.with_text.get(task)}
        scores |= baseline_scores(metadata, task, self.dataset.loudness_db, fitted)
        for name, outputs in (("public_start", references.start), ("pooled_no_dp", references.pooled)):
            scores[name] = outputs.scores.get(task) if outputs else None

        def of_tested(each: Mapping[str, Numbers | None]) -> ByName:
            return {name: values[tested] for name, values in each.items() if values is not None}

        return TaskScores(
            rows=tested,
            predictors=of_tested(scores),
            sites_alone=of_tested({site: own.get(task) for site, own in references.alone.items()}),
            attributes_alone=of_tested(attribute_scores(metadata, task, fitted)),
            adapted=of_tested({site: own.get(task) for site, own in references.adapted.items()}),
            thresholds=np.full(len(tested), self.outputs.thresholds[task]),
        )

    def _projections(self, unprotected: View, name: str) -> dict[str, Any]:
        metadata, views = (
            self.dataset.metadata,
            {"unprotected": unprotected, "code": View(self.outputs.shown())},
        )
        task, labels, shading = metadata.tasks[name], metadata.labels[name], name
        if task.kind == "classes":  # classes have no order, so the commonest is set against the rest
            shares = shares_of(task, labels)
            index = int(np.nansum(shares[self.tested], axis=0).argmax())
            labels, shading = shares[:, index], f"share of {class_names(task)[index]}"
        about = {"task": name, "shading": shading, "range": list(task.bounds), "side": GRID_CELLS}
        return about | {key: pca_grid(view, metadata, self.tested, labels) for key, view in views.items()}


def _plain(label: float) -> float | None:
    return None if np.isnan(label) else int(label) if label == int(label) else float(label)


_BySite = dict[str, list[Speaker]]


def evaluate_corpora(
    bundle: Bundle,
    corpora: Sequence[Path],
    *,
    trained_on: Sequence[Path],
    labels: Path | None,
    dictionary: Path | None,
    time_corrections: bool,
    use_official_split: bool,
    conditions: Conditions | None,
    attacks: bool,
    progress: Progress,
) -> tuple[dict[str, Any], list[Prediction]]:
    """Read the corpora as the bundle's study would, and ``evaluate`` it on them."""
    read = partial(
        read_corpora,
        spec=data_spec(bundle, labels),
        needed=(),
        dictionary=dictionary,
        time_corrections=time_corrections,
    )
    tested = read(corpora)
    known = read(trained_on)
    if use_official_split:
        tested, others = official_split(tested)
        known += others
    return evaluate(
        bundle, tested, trained_on=known, conditions=conditions, attacks=attacks, progress=progress
    )


def evaluate(
    bundle: Bundle,
    cohorts: Sequence[Cohort],
    *,
    trained_on: Sequence[Cohort] = (),
    conditions: Conditions | None = None,
    attacks: bool = True,
    progress: Progress = SILENT,
) -> tuple[dict[str, Any], list[Prediction]]:
    """Return a report on everyone in ``cohorts``, and the predictions behind it.

    Attackers and baselines learn from the people whom the model was ``trained_on``, where those are given.
    """
    log, cache, scorer = Recorder(progress), FeatureCache(), bundle.scorer
    pass_on_warnings(cohorts, log)
    tested, skipped = _speakers_by_site(cohorts, bundle, cache, log)
    known, _ = _speakers_by_site(trained_on, bundle, cache, log)
    apart = _are_apart(tested, known, log)
    sites = {name: [*tested.get(name, ()), *known.get(name, ())] for name in tested | known}
    model_input = bundle_input(bundle)
    model_input.prepare([speaker for group in sites.values() for speaker in group], cache, log)
    dataset = Dataset(sites, cohorts[0].spec, scorer.front_end, model_input, cache, log)
    split = dataset.split(speaker for group in tested.values() for speaker in group) if known else None
    evaluation = Evaluation(dataset, scorer, split)
    found = evaluation.report(References(), log, attacks=attacks)
    if not found["results"]:
        log.warn(
            f"The corpus has no label for {' or '.join(evaluation.outputs.scores)}, which the model scores, "
            "so only leakage is measured."
        )
    people = [speaker.participant for group in tested.values() for speaker in group]
    report = {
        "written_by": __version__,
        "study": str(bundle.about.get("study", "unnamed")),
        "evaluation": {
            "knows_training_people": bool(known),
            "held_out": bool(known) and apart,
            "trained_on_synthetic": bool(bundle.about.get("synthetic")),
        },
        "data": {
            "corpora": [cohort.name for cohort in cohorts],
            "people": dataset.metadata.people(evaluation.tested),
            "recordings": len(evaluation.tested),
            "synthetic": any(cohort.synthetic for cohort in cohorts),
            "skipped": len(skipped),
            "flow": participant_flow(cohorts, cohorts, skipped, {"Tested": people}),
            "before_the_flow": before_the_flow(cohorts),
            "excluded": excluded_from(cohorts, people),
        },
        "cohort_table": exact_table(tested, cohorts[0].spec),
        **found,
        "conditions": conditions and under_conditions(dataset, scorer, evaluation.tested, conditions, log),
        "privacy": bundle.privacy,
        "model": bundle.about.get("model"),
        "bundle": {"sha256": bundle.digest},
        "confounds": confound_warnings(cohorts),
        "warnings": log.warnings,
    }
    return report, evaluation.predictions()


def data_spec(bundle: Bundle, labels: Path | None) -> DataSpec:
    """Return what to read from a corpus in order to evaluate a bundle on it."""
    tasks = {task.name: uncalibrated(task) for task in bundle.scorer.settings.task_list}
    if tasks.keys() <= BUILT_IN.keys():  # the attacker who is told the labels gets both
        tasks = BUILT_IN | tasks
    attributes = [
        Attribute(**a | {"classes": tuple(a["classes"])}) for a in bundle.about.get("attributes", ())
    ]
    recorded = tuple(bundle.about.get("recorded_tasks") or ()) or None
    return DataSpec(
        tasks=tuple(tasks.values()), attributes=tuple(attributes), labels=labels, recorded_tasks=recorded
    )


def official_split(cohorts: Sequence[Cohort]) -> tuple[list[Cohort], list[Cohort]]:
    """Return the corpora's official test people, and the others."""
    tested, others = [], []
    for cohort in cohorts:
        marked = tuple(person for person in cohort.participants if person.split == "test")
        if not marked:
            raise SottovoceError(
                f"The {cohort.name} corpus has no official test split. Leave out --official-split."
            )
        tested.append(replace(cohort, participants=marked))
        if rest := tuple(person for person in cohort.participants if person.split != "test"):
            others.append(replace(cohort, participants=rest))
    return tested, others


def _speakers_by_site(
    cohorts: Sequence[Cohort], bundle: Bundle, cache: FeatureCache, progress: Progress
) -> tuple[_BySite, list[Skipped]]:
    usable, speakers, skipped = with_speech(cohorts, bundle.scorer.front_end, cache, progress)
    sites = defaultdict(list)
    for cohort in usable:
        for person in cohort.participants:
            sites[person.site or (cohort.name if len(cohorts) > 1 else "")].append(speakers[person])
    return dict(sites), skipped


def _are_apart(tested: _BySite, known: _BySite, progress: Progress) -> bool:
    """Refuse a shared recording. A shared id may be another person's, so it only gets a warning."""
    unseen, trained = (
        [speaker for group in sites.values() for speaker in group] for sites in (tested, known)
    )
    recordings = {entry.key for speaker in trained for entry in speaker.entries}
    if shared := sum(any(entry.key in recordings for entry in speaker.entries) for speaker in unseen):
        raise SottovoceError(
            f"{counted(shared, 'person', 'people')} in --corpus and in --trained-on share a recording, "
            "so the figures would not be for unseen people. Take them out of one of the two."
        )
    if shared := len({s.participant.id for s in unseen} & {s.participant.id for s in trained}):
        progress.warn(
            f"--corpus and --trained-on share {counted(shared, 'participant id')}. If those are the same "
            "people, these figures are not for unseen people."
        )
    return not shared
