"""A model evaluated on a corpus: whether it works, and what it leaks."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from sottovoce import __version__
from sottovoce.audio.cache import FeatureCache
from sottovoce.corpora.cohort import Cohort
from sottovoce.corpora.labels import counted
from sottovoce.corpora.speech import Speaker, pass_on_warnings, with_speech
from sottovoce.errors import SottovoceError
from sottovoce.evaluation.baselines import baseline_scores
from sottovoce.evaluation.conditions import Conditions, under_conditions
from sottovoce.evaluation.dataset import Dataset, Outputs
from sottovoce.evaluation.estimates import FEWEST_PEOPLE, as_json
from sottovoce.evaluation.heldout import task_results
from sottovoce.evaluation.leakage.attacks import Target, attack, comparison_views
from sottovoce.evaluation.leakage.views import GRID_CELLS, View, pca_grid
from sottovoce.evaluation.metadata import Rows, Split
from sottovoce.evaluation.metrics import Numbers
from sottovoce.models.inputs.mel import Mel
from sottovoce.progress import SILENT, Progress, Recorder
from sottovoce.runtime.bundle import Bundle
from sottovoce.runtime.scorer import Scorer


@dataclass(frozen=True, kw_only=True)
class References:
    """Other models' outputs for every recording. None of them is private, and none is kept."""

    start: Outputs | None = None  # before any round
    pooled: Outputs | None = None  # all sites' people together, without DP
    alone: Mapping[str, Outputs] = field(default_factory=dict)  # by site, without DP
    with_text: Mapping[str, Numbers] = field(default_factory=dict)  # by task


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

    def report(self, references: References, progress: Progress) -> dict[str, Any]:
        """Return the report's ``results``, ``leakage`` and ``maps``."""
        dataset, found = self.dataset, {task: self._results(task, references) for task in self.outputs.scores}
        results = {task: result for task, result in found.items() if result}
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
        return {
            "results": results,
            "leakage": as_json(attack(target, useful=useful, beside=views, progress=progress)),
            "maps": self._projections(views["unprotected"], next(iter(results)))
            if views and results
            else None,
        }

    def _results(self, task: str, references: References) -> dict[str, Any] | None:
        metadata, loudness, tested = self.dataset.metadata, self.dataset.loudness_db, self.tested
        if np.isnan(metadata.labels(task)[tested]).all():
            return None
        fitted = self.split.known if self.split else tested
        if np.isnan(metadata.labels(task)[fitted]).all():
            fitted = tested
        scores = {"model": self.outputs.scores[task], "with_text": references.with_text.get(task)}
        scores |= baseline_scores(metadata.take(fitted).cases(task), loudness[fitted], loudness)
        for name, outputs in (("public_start", references.start), ("pooled_no_dp", references.pooled)):
            scores[name] = outputs.scores.get(task) if outputs else None
        return task_results(
            task,
            metadata.take(tested),
            {name: values[tested] for name, values in scores.items() if values is not None},
            {
                site: outputs.scores[task][tested]
                for site, outputs in references.alone.items()
                if task in outputs.scores
            },
        )

    def _projections(self, unprotected: View, task: str) -> dict[str, Any]:
        views = {"unprotected": unprotected, "code": View(self.outputs.shown())}
        metadata = self.dataset.metadata
        return {"task": task, "side": GRID_CELLS} | {
            name: pca_grid(v, metadata, self.tested, task) for name, v in views.items()
        }


_BySite = dict[str, list[Speaker]]


def evaluate(
    bundle: Bundle,
    cohorts: Sequence[Cohort],
    *,
    trained_on: Sequence[Cohort] = (),
    conditions: Conditions | None = None,
    progress: Progress = SILENT,
) -> dict[str, Any]:
    """Return a report on everyone in ``cohorts``.

    Attackers and baselines learn from the people whom the model was ``trained_on``, where those are given.
    """
    log, cache, scorer = Recorder(progress), FeatureCache(), bundle.scorer
    pass_on_warnings(cohorts, log)
    tested, skipped = _speakers_by_site(cohorts, bundle, cache, log)
    known, _ = _speakers_by_site(trained_on, bundle, cache, log)
    _check_apart(tested, known, log)
    sites = {name: [*tested.get(name, ()), *known.get(name, ())] for name in tested | known}
    dataset = Dataset(sites, scorer.front_end, Mel(scorer.front_end), cache, log)
    split = dataset.split(speaker for group in tested.values() for speaker in group) if known else None
    evaluation = Evaluation(dataset, scorer, split)
    found = evaluation.report(References(), log)
    if not found["results"]:
        log.warn(
            f"The corpus has no label for {' or '.join(scorer.settings.tasks)}, which the model scores, "
            "so only leakage is measured."
        )
    return {
        "written_by": __version__,
        "study": str(bundle.about.get("study", "unnamed")),
        "evaluation": {
            "knows_training_people": bool(known),
            "trained_on_synthetic": bool(bundle.about.get("synthetic")),
        },
        "data": {
            "corpora": [cohort.name for cohort in cohorts],
            "people": dataset.metadata.people(evaluation.tested),
            "recordings": len(evaluation.tested),
            "synthetic": any(cohort.synthetic for cohort in cohorts),
            "skipped": skipped,
        },
        **found,
        "conditions": conditions and under_conditions(dataset, scorer, evaluation.tested, conditions, log),
        "privacy": bundle.privacy,
        "model": bundle.about.get("model"),
        "bundle": {"sha256": bundle.digest},
        "warnings": log.warnings,
    }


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
) -> tuple[_BySite, int]:
    usable, speakers, skipped = with_speech(cohorts, bundle.scorer.front_end, cache, progress)
    sites = defaultdict(list)
    for cohort in usable:
        for person in cohort.participants:
            sites[person.site or (cohort.name if len(cohorts) > 1 else "")].append(speakers[person])
    return dict(sites), skipped


def _check_apart(tested: _BySite, known: _BySite, progress: Progress) -> None:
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
