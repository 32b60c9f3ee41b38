"""Measuring a simulation's model on its held-out people, beside what could have been made otherwise."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from sottovoce.audio.cache import FeatureCache
from sottovoce.corpora.speech import Speaker
from sottovoce.evaluation.adaptation import adapted_scorer
from sottovoce.evaluation.baselines import linear_heads
from sottovoce.evaluation.bootstrap import Bootstrap
from sottovoce.evaluation.dataset import Dataset, Outputs
from sottovoce.evaluation.evaluate import Evaluation, References
from sottovoce.evaluation.exports import Prediction
from sottovoce.evaluation.heldout import description
from sottovoce.evaluation.metadata import Rows, Split, sampled, uncalibrated
from sottovoce.evaluation.metrics import Numbers, scores_of
from sottovoce.evaluation.task_scores import ByName, TaskScores, out_of_fold
from sottovoce.methods.build import build_learner
from sottovoce.models.export import device_scorer, public_embeddings
from sottovoce.models.head_tensors import head_tensors, torch_encoder
from sottovoce.models.inputs import study_input
from sottovoce.models.text import text_features
from sottovoce.models.voice import VoiceModel
from sottovoce.progress import Progress
from sottovoce.protocol.messages import Arrays
from sottovoce.runtime.heads import Heads
from sottovoce.runtime.scorer import EnsembleMember, Scorer
from sottovoce.server.run import Trained
from sottovoce.simulations.partition import Enrolled, as_one_site
from sottovoce.simulations.training import train
from sottovoce.study.schema import Study

_POINTS = 10
_MOST_RECORDINGS = 2000
_CURVES = {"binary": ("auc", "rmse"), "score": ("auc", "spearman", "rmse"), "classes": ("auc", "brier")}


class Snapshots:
    """Keeps the coordinator's weights for the first member at a few rounds, for the training curves."""

    def __init__(self, study: Study) -> None:
        self._study = study
        self._before = [0, *itertools.accumulate(stage.rounds for stage in study.stages)]
        self._wanted = set(np.linspace(0, self._before[-1] - 1, _POINTS).round().tolist())
        self._weights: dict[int, Arrays] = {0: {}}  # by the number of rounds done

    def on_round(self, stage_run: int, number: int, weights: Arrays) -> None:
        """Take the weights that a round starts from."""
        if stage_run < len(self._study.stages) and (done := self._before[stage_run] + number) in self._wanted:
            self._weights[done] = {name: weight.copy() for name, weight in weights.items()}

    def scorers(self, final: Scorer, model: VoiceModel) -> Iterator[tuple[int, Scorer]]:
        """Yield the model at its start and at each round kept: quantized like ``final``, uncalibrated."""
        study, model_input = self._study, study_input(self._study)
        public = cache(partial(public_embeddings, study, model))
        settings = replace(final.settings, task_list=tuple(map(uncalibrated, final.settings.task_list)))
        for done, weights in sorted(self._weights.items()):
            learner = build_learner(study, final.settings.tasks)
            learner.load_state_dict({name: torch.tensor(w) for name, w in weights.items()}, strict=False)
            encode = final.members[0].encode if study.has_frozen_encoder else torch_encoder(learner.model)
            member = EnsembleMember(encode, Heads(head_tensors(learner.model, public), settings))
            yield done, Scorer([member], final.front_end, settings, model_input.level)

    def curves(self, evaluation: Evaluation, model: VoiceModel) -> dict[str, list[dict[str, Any]]]:
        """Return, for each task, the held-out figures after each of those rounds."""
        dataset, curves = evaluation.dataset, {}
        rows = sampled(evaluation.tested, _MOST_RECORDINGS)
        scored = [
            (done, dataset.outputs(s, rows).scores) for done, s in self.scorers(evaluation.scorer, model)
        ]
        for task in evaluation.scorer.settings.tasks:
            if (bootstrap := Bootstrap(task, dataset.metadata.take(rows))).cases.rows:
                each = [(done, bootstrap.figures(scores[task])) for done, scores in scored]
                curves[task] = [
                    {"round": done} | {key: f[key] for key in _CURVES[bootstrap.task.kind]}
                    for done, f in each
                ]
        return curves


@dataclass(frozen=True, kw_only=True, eq=False)
class TestedRun:
    """One run of the study, and the people on whom it is tested.

    Args:
        parts: Those people. A site's own baselines score each part after learning from all its other people.
        fold: Its name, in a cross-validation.
    """

    trained: Trained
    scorer: Scorer
    parts: Sequence[Sequence[Speaker]]
    fold: str | None = None


class Assessor:
    """Measures runs of a study on a ``dataset`` of all the sites' people.

    Args:
        retrain: Make the baselines by running the study again without noise, and not with linear heads.
        attacks: Train the attackers.
    """

    def __init__(
        self,
        study: Study,
        enrolled: Sequence[Enrolled],
        dataset: Dataset,
        cache: FeatureCache,
        progress: Progress,
        *,
        retrain: bool,
        attacks: bool = True,
    ) -> None:
        self._study = study
        self._enrolled = enrolled
        self._dataset = dataset
        self._cache = cache
        self._progress = progress
        self._retrain = retrain
        self._attacks = attacks
        self._has_baselines = retrain or study.has_frozen_encoder
        self._alone: dict[bytes, ByName] = {}  # by the rows that a site learnt from

    def assess(
        self, runs: Sequence[TestedRun], snapshots: Snapshots, shipped: Scorer
    ) -> tuple[dict[str, Any], list[Prediction]]:
        """Return the report's figures and the predictions. They are exact: none may reach the bundle.

        The attackers and the training curves are of the first run, whose ``snapshots`` these are. Each task's
        stored threshold is that of the ``shipped`` model.
        """
        first, *others = runs
        model = first.trained.speech[0]
        evaluation = self._evaluation(first)
        has_enough_people = bool(others) or evaluation.has_enough_people
        references = References()
        if has_enough_people:
            start = next(snapshots.scorers(first.scorer, model))[1]
            references = References(start=self._dataset.outputs(start, self._dataset.everyone))
        first_references = self._with_pooled(references, evaluation) if has_enough_people else references
        each = self._scores(first, evaluation, first_references, with_sites=has_enough_people)
        predictions = evaluation.predictions(first.fold)
        for run in self._progress.track(others, "Measuring the other folds", len(others)):
            own = self._evaluation(run)
            each += self._scores(run, own, self._with_pooled(references, own), with_sites=True)
            predictions += own.predictions(run.fold)
        tasks = [task for task in each[0] if all(task in scores for scores in each)]
        scores = {task: out_of_fold([own[task] for own in each]) for task in tasks}
        figures = evaluation.report_of(scores, first_references, self._progress, attacks=self._attacks)
        for task in shipped.settings.task_list:
            if task.name in figures["results"]:
                figures["results"][task.name]["task"] = description(task, None)
        if has_enough_people:
            kind = "retrained" if self._retrain else "linear heads" if self._has_baselines else None
            figures["curves"] = snapshots.curves(evaluation, model)
            figures["comparisons"] = {"kind": kind, "public_weights": self._study.model.weights != "none"}
        return figures, predictions

    def _evaluation(self, run: TestedRun) -> Evaluation:
        split = self._dataset.split(itertools.chain.from_iterable(run.parts))
        return Evaluation(self._dataset, run.scorer, split)

    def _with_pooled(self, references: References, evaluation: Evaluation) -> References:
        if not self._has_baselines:
            return references
        training = np.setdiff1d(self._dataset.everyone, evaluation.tested)
        return replace(references, pooled=self._without_dp("the pooled sites", training, evaluation.scorer))

    def _scores(
        self, run: TestedRun, evaluation: Evaluation, references: References, *, with_sites: bool
    ) -> list[dict[str, TaskScores]]:
        """Return each task's scores, for each part of the people whom a run tests."""
        references = replace(references, with_text=self._with_text(run, evaluation))
        found = []
        for part in run.parts:
            split = self._dataset.split(part)
            own = self._with_sites(references, split, run.scorer) if with_sites else references
            found.append(evaluation.task_scores(own, split.unseen))
        return found

    def _with_sites(self, references: References, split: Split, scorer: Scorer) -> References:
        """Add what each site would make alone, and what ``sottovoce adapt`` would make there."""
        if not self._has_baselines or len(self._enrolled) < 2:
            return references
        dataset = self._dataset
        alone = {}
        adapted = {}
        for site in self._enrolled:
            is_here = dataset.metadata.site == site.name
            training = split.known[is_here[split.known]]
            tested = split.unseen[is_here[split.unseen]]
            if training.tobytes() not in self._alone:
                outputs = self._without_dp(site.name, training, scorer)
                self._alone[training.tobytes()] = outputs.scores if outputs else {}
            alone[site.name] = self._alone[training.tobytes()]
            adapted[site.name] = {task: np.full_like(own, np.nan) for task, own in alone[site.name].items()}
            if len(tested) and alone[site.name]:
                scores = dataset.outputs(adapted_scorer(scorer, dataset, training)[0], tested).scores
                for task, own in adapted[site.name].items():
                    own[tested] = scores[task]
        return replace(references, alone=alone, adapted=adapted)

    def _without_dp(self, name: str, training: Rows, scorer: Scorer) -> Outputs | None:
        """Return every recording's outputs from a model that learnt from these alone, with no noise."""
        dataset = self._dataset
        tasks = scorer.settings.tasks
        if not len(dataset.metadata.labelled(training, tasks)):
            return None
        if not self._retrain:
            embeddings = dataset.embeddings(scorer.members[0].encode, dataset.everyone)
            return linear_heads(dataset.metadata, embeddings, training, tasks)
        self._progress.note(f"Training {name} without DP, for comparison only.")
        study = self._study.with_privacy(epsilon=math.inf, private_evaluation=False, aggregation="local")
        site = as_one_site(name, tasks, dataset.speakers(training))
        trained, _ = train(study, [site], self._cache, self._progress)
        return dataset.outputs(device_scorer(study, trained.speech), dataset.everyone)

    def _with_text(self, run: TestedRun, evaluation: Evaluation) -> dict[str, Numbers]:
        """Pool the speech members' scores with the text members', with no learnt weight, as USSD does."""
        voting = self._study.voting
        if not voting.text_model:
            return {}
        scores = {task: values.copy() for task, values in evaluation.outputs.scores.items()}
        for row in evaluation.tested:
            if transcript := evaluation.dataset.recordings[row].transcript:
                features = torch.from_numpy(text_features(voting.text_model, [transcript]))[None]
                texts = [model(features) for model in run.trained.text]
                votes = evaluation.outputs.votes[row]
                everyone = {
                    name: np.append(cast, [float(text[name]) for text in texts])
                    for name, cast in votes.items()
                }
                verdict = run.scorer.verdict(everyone)
                for task in run.scorer.settings.task_list:
                    scores[task.name][row] = scores_of(task, verdict)
        return scores
