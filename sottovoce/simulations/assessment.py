"""Measuring a simulation's model on its held-out people, beside what could have been made otherwise."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from sottovoce.audio.cache import FeatureCache
from sottovoce.evaluation.examination import Examination, Rivals
from sottovoce.evaluation.leakage.views import Split
from sottovoce.evaluation.listening import Listener, Outputs
from sottovoce.evaluation.metrics import Numbers
from sottovoce.evaluation.probes import linear_heads
from sottovoce.models.shipping import device_scorer
from sottovoce.models.text import text_features
from sottovoce.progress import Progress
from sottovoce.runtime.scorer import Scorer, verdict
from sottovoce.server.app import Trained
from sottovoce.simulations.curves import Snapshots
from sottovoce.simulations.partition import Enrolled, pooled
from sottovoce.simulations.training import train
from sottovoce.study.schema import Study


@dataclass(frozen=True, kw_only=True)
class Assessor:
    """A trained study, its sites, and the scorer that stands for it."""

    study: Study
    trained: Trained
    scorer: Scorer
    enrolled: Sequence[Enrolled]
    listener: Listener  # to each site's training people, then its held-out ones
    cache: FeatureCache
    progress: Progress

    def assess(self, snapshots: Snapshots, *, retrain: bool) -> dict[str, Any]:
        """Return the report's figures. They are exact, and nothing here may reach the bundle."""
        listener = self.listener
        held = [
            group is site.held_out
            for site in self.enrolled
            for group in (site.training, site.held_out)
            for speaker in group
            for _ in speaker.entries
        ]
        split = Split(np.flatnonzero(np.logical_not(held)), np.flatnonzero(held))
        examination = Examination(listener, self.scorer, split)
        rivals, model = Rivals(with_text=self._with_text(examination)), self.trained.speech[0]
        if not examination.has_enough_people:
            return examination.report(rivals, self.progress)
        start = listener.outputs(next(snapshots.scorers(self.scorer, model))[1], listener.everyone)
        rivals, kind = replace(rivals, start=start), None
        if retrain or self.study.has_frozen_encoder:
            kind = "retrained" if retrain else "linear heads"
            together, *alone = self._retrained(listener) if retrain else self._linear_heads(listener, split)
            by_site = {site.card.name: own for site, own in zip(self.enrolled, alone, strict=False) if own}
            rivals = replace(rivals, pooled=together, alone=by_site)
        return examination.report(rivals, self.progress) | {
            "curves": snapshots.curves(examination, model),
            "comparisons": {"kind": kind, "public_weights": self.study.model.weights != "none"},
        }

    def _linear_heads(self, listener: Listener, split: Split) -> list[Outputs | None]:
        """Return the outputs of a pooled model, then of each site's own if there are several."""
        embeddings, at = (
            listener.embeddings(self.scorer.members[0].encode, listener.everyone),
            listener.roster.site,
        )
        groups = [split.known, *(split.known[at[split.known] == site.card.name] for site in self._apart())]
        return [
            linear_heads(listener.roster, embeddings, rows, self.scorer.settings.tasks) for rows in groups
        ]

    def _retrained(self, listener: Listener) -> list[Outputs | None]:
        """Do what ``_linear_heads`` does, by running the study itself again without noise."""
        open_to_all = self.study.privacy.model_copy(update={"epsilon": math.inf, "private_evaluation": False})
        study = self.study.model_copy(update={"privacy": open_to_all})

        def outputs(site: Enrolled) -> Outputs:
            self.progress.note(f"Training {site.card.name} without DP, for comparison only.")
            trained, _ = train(study, [site], self.cache, self.progress)
            return listener.outputs(device_scorer(study, trained.speech), listener.everyone)

        return [
            outputs(site) if site.card.tasks else None for site in (pooled(self.enrolled), *self._apart())
        ]

    def _apart(self) -> Sequence[Enrolled]:
        return self.enrolled if len(self.enrolled) > 1 else ()

    def _with_text(self, examination: Examination) -> dict[str, Numbers]:
        """Pool the speech members' scores with the text members', with no learnt weight, as USSD does."""
        voting = self.study.voting
        if not voting.text_model:
            return {}
        scores = {task: own.copy() for task, own in examination.outputs.scores.items()}
        for row in examination.tested:
            if transcript := examination.listener.recordings[row].transcript:
                features = torch.from_numpy(text_features(voting.text_model, [transcript]))[None]
                texts = [model(features) for model in self.trained.text]
                for task, votes in examination.outputs.votes.items():
                    everyone = np.append(votes[row], [float(text[task]) for text in texts])
                    scores[task][row] = verdict(everyone, task, voting.rule)
        return scores
