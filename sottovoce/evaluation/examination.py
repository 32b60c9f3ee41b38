"""One model examined on unseen people: whether it works, and what it leaks."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from sottovoce.evaluation.baselines import baseline_scores
from sottovoce.evaluation.estimates import FEWEST_PEOPLE, as_json
from sottovoce.evaluation.heldout import task_results
from sottovoce.evaluation.leakage.attacks import Target, attack, comparison_views
from sottovoce.evaluation.leakage.views import Split, View
from sottovoce.evaluation.listening import Listener, Outputs
from sottovoce.evaluation.maps import MAP_CELLS, embedding_map
from sottovoce.evaluation.metrics import Numbers
from sottovoce.evaluation.roster import Rows
from sottovoce.progress import Progress
from sottovoce.runtime.scorer import Scorer


@dataclass(frozen=True, kw_only=True)
class Rivals:
    """Other models' outputs for every recording. None of them is private, and none is kept."""

    start: Outputs | None = None  # before any round
    pooled: Outputs | None = None  # all sites' people together, without DP
    alone: Mapping[str, Outputs] = field(default_factory=dict)  # by site, without DP
    with_text: Mapping[str, Numbers] = field(default_factory=dict)  # by task


@dataclass(frozen=True, eq=False)
class Examination:
    """Without a split everyone is tested, and the baselines are fitted on them."""

    listener: Listener
    scorer: Scorer
    split: Split | None

    @property
    def tested(self) -> Rows:
        """The recordings that the figures are for."""
        return self.split.unseen if self.split else self.listener.everyone

    @property
    def has_enough_people(self) -> bool:
        """Whether anything more than plain figures can be measured."""
        return self.listener.roster.people(self.tested) >= FEWEST_PEOPLE

    @cached_property
    def outputs(self) -> Outputs:
        """What the model gives for every recording."""
        return self.listener.outputs(self.scorer, self.listener.everyone)

    def report(self, rivals: Rivals, progress: Progress) -> dict[str, Any]:
        """Return the report's ``results``, ``leakage`` and ``maps``."""
        listener, found = self.listener, {task: self._results(task, rivals) for task in self.outputs.scores}
        results = {task: result for task, result in found.items() if result}
        embeddings = listener.embeddings(self.scorer.members[0].encode, listener.everyone)
        views = comparison_views(listener, embeddings) if self.has_enough_people else {}
        target = Target(
            roster=listener.roster,
            outputs=self.outputs,
            split=self.split,
            embeddings=embeddings,
            start=rivals.start,
            noiseless=rivals.pooled,
        )
        useful = any(result["beats_chance"] for result in results.values())
        return {
            "results": results,
            "leakage": as_json(attack(target, useful=useful, beside=views, progress=progress)),
            "maps": self._maps(views["unprotected"], next(iter(results))) if views and results else None,
        }

    def _results(self, task: str, rivals: Rivals) -> dict[str, Any] | None:
        roster, loudness, tested = self.listener.roster, self.listener.loudness_db, self.tested
        if np.isnan(roster.labels(task)[tested]).all():
            return None
        fitted = self.split.known if self.split else tested
        if np.isnan(roster.labels(task)[fitted]).all():
            fitted = tested
        scores = {"model": self.outputs.scores[task], "with_text": rivals.with_text.get(task)}
        scores |= baseline_scores(roster.take(fitted).cases(task), loudness[fitted], loudness)
        for name, outputs in (("public_start", rivals.start), ("pooled_no_dp", rivals.pooled)):
            scores[name] = outputs.scores.get(task) if outputs else None
        return task_results(
            task,
            roster.take(tested),
            {name: own[tested] for name, own in scores.items() if own is not None},
            {site: own.scores[task][tested] for site, own in rivals.alone.items() if task in own.scores},
        )

    def _maps(self, unprotected: View, task: str) -> dict[str, Any]:
        views = {"unprotected": unprotected, "code": View(self.outputs.shown())}
        roster = self.listener.roster
        return {"task": task, "side": MAP_CELLS} | {
            name: embedding_map(v, roster, self.tested, task) for name, v in views.items()
        }
