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
from sottovoce.evaluation.adaptation import adapted_scorer
from sottovoce.evaluation.baselines import linear_heads
from sottovoce.evaluation.dataset import Dataset, Outputs
from sottovoce.evaluation.evaluate import Evaluation, References
from sottovoce.evaluation.exports import Prediction
from sottovoce.evaluation.heldout import Bootstrap
from sottovoce.evaluation.metadata import Split, sampled, uncalibrated
from sottovoce.evaluation.metrics import Numbers, scores_of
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
from sottovoce.simulations.declarations import exact_card
from sottovoce.simulations.partition import Enrolled, pooled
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


@dataclass(frozen=True, kw_only=True)
class Assessor:
    """A trained study, its sites, and the scorer that stands for it."""

    study: Study
    trained: Trained
    scorer: Scorer
    enrolled: Sequence[Enrolled]
    dataset: Dataset  # each site's training people, then its held-out ones
    cache: FeatureCache
    progress: Progress

    def assess(self, snapshots: Snapshots, *, retrain: bool) -> tuple[dict[str, Any], list[Prediction]]:
        """Return the report's figures and the predictions. They are exact: none may reach the bundle."""
        dataset = self.dataset
        split = dataset.split(speaker for site in self.enrolled for speaker in site.held_out)
        evaluation = Evaluation(dataset, self.scorer, split)
        references, model = References(with_text=self._with_text(evaluation)), self.trained.speech[0]
        if not evaluation.has_enough_people:
            return evaluation.report(references, self.progress), evaluation.predictions()
        start = dataset.outputs(next(snapshots.scorers(self.scorer, model))[1], dataset.everyone)
        references, kind = replace(references, start=start), None
        if retrain or self.study.has_frozen_encoder:
            kind = "retrained" if retrain else "linear heads"
            together, *alone = self._retrained() if retrain else self._linear_heads(split)
            by_site = {
                site.name: outputs for site, outputs in zip(self.enrolled, alone, strict=False) if outputs
            }
            references = replace(references, pooled=together, alone=by_site, adapted=self._adapted(split))
        return evaluation.report(references, self.progress) | {
            "curves": snapshots.curves(evaluation, model),
            "comparisons": {"kind": kind, "public_weights": self.study.model.weights != "none"},
        }, evaluation.predictions()

    def _linear_heads(self, split: Split) -> list[Outputs | None]:
        """Return the outputs of a pooled model, then of each site's own if there are several."""
        dataset, at = self.dataset, self.dataset.metadata.site
        embeddings = dataset.embeddings(self.scorer.members[0].encode, dataset.everyone)
        groups = [split.known, *(split.known[at[split.known] == site.name] for site in self._apart())]
        return [
            linear_heads(dataset.metadata, embeddings, rows, self.scorer.settings.tasks) for rows in groups
        ]

    def _adapted(self, split: Split) -> dict[str, Outputs]:
        """Return what ``sottovoce adapt`` would make at each site."""
        dataset, at = self.dataset, self.dataset.metadata.site
        scorers = {
            site.name: adapted_scorer(self.scorer, dataset, split.known[at[split.known] == site.name])[0]
            for site in self._apart()
        }
        return {site: dataset.outputs(scorer, dataset.everyone) for site, scorer in scorers.items()}

    def _retrained(self) -> list[Outputs | None]:
        """Do what ``_linear_heads`` does, by running the study itself again without noise."""
        study = self.study.with_privacy(epsilon=math.inf, private_evaluation=False, aggregation="local")

        def outputs(site: Enrolled) -> Outputs:
            self.progress.note(f"Training {site.name} without DP, for comparison only.")
            trained, _ = train(study, [site], self.cache, self.progress)
            return self.dataset.outputs(device_scorer(study, trained.speech), self.dataset.everyone)

        return [
            outputs(site) if exact_card(site).tasks else None
            for site in (pooled(self.study, self.enrolled), *self._apart())
        ]

    def _apart(self) -> Sequence[Enrolled]:
        return self.enrolled if len(self.enrolled) > 1 else ()

    def _with_text(self, evaluation: Evaluation) -> dict[str, Numbers]:
        """Pool the speech members' scores with the text members', with no learnt weight, as USSD does."""
        voting = self.study.voting
        if not voting.text_model:
            return {}
        scores = {task: values.copy() for task, values in evaluation.outputs.scores.items()}
        for row in evaluation.tested:
            if transcript := evaluation.dataset.recordings[row].transcript:
                features = torch.from_numpy(text_features(voting.text_model, [transcript]))[None]
                texts = [model(features) for model in self.trained.text]
                votes = evaluation.outputs.votes[row]
                everyone = {
                    name: np.append(cast, [float(text[name]) for text in texts])
                    for name, cast in votes.items()
                }
                verdict = self.scorer.verdict(everyone)
                for task in self.scorer.settings.task_list:
                    scores[task.name][row] = scores_of(task, verdict)
        return scores
