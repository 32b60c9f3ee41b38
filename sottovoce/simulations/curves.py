"""Training curves. They come from the coordinator's own weights, never from anything a site sends."""

import itertools
from collections.abc import Iterator
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from sottovoce.evaluation.metrics import figures
from sottovoce.methods.build import build_learner
from sottovoce.models.export import head_tensors, torch_encoder
from sottovoce.models.inputs import study_input
from sottovoce.models.shipping import public_embeddings
from sottovoce.models.voice import VoiceModel
from sottovoce.protocol.messages import Arrays
from sottovoce.runtime.heads import Heads
from sottovoce.runtime.scorer import EnsembleMember, Scorer
from sottovoce.study.schema import Study

if TYPE_CHECKING:
    from sottovoce.evaluation.examination import Examination

_POINTS = 10
_MOST_RECORDINGS = 2000


class Snapshots:
    """Keeps the first member's weights at a few rounds, to score on held-out people afterwards."""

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
        """Yield the model at its start and at each round kept, quantized as ``final`` is."""
        study, model_input = self._study, study_input(self._study)
        public = cache(partial(public_embeddings, study, model))
        for done, weights in sorted(self._weights.items()):
            learner = build_learner(study, final.settings.tasks)
            learner.load_state_dict({name: torch.tensor(w) for name, w in weights.items()}, strict=False)
            encode = final.members[0].encode if study.has_frozen_encoder else torch_encoder(learner.model)
            member = EnsembleMember(encode, Heads(head_tensors(learner.model, public), final.settings))
            yield done, Scorer([member], final.front_end, final.settings, model_input.level)

    def curves(self, examination: "Examination", model: VoiceModel) -> dict[str, list[dict[str, Any]]]:
        """Return, for each task, the held-out figures after each of those rounds."""
        listener, curves = examination.listener, {}
        rows = np.sort(np.random.default_rng(0).permutation(examination.tested)[:_MOST_RECORDINGS])
        scored = [
            (done, listener.outputs(s, rows).scores) for done, s in self.scorers(examination.scorer, model)
        ]
        for task in examination.scorer.settings.tasks:
            if (cases := listener.roster.take(rows).cases(task)).rows:
                each = [(done, figures(task, cases.truth, cases.pooled(own[task]))) for done, own in scored]
                curves[task] = [{"round": done, "auc": f["auc"], "rmse": f["rmse"]} for done, f in each]
        return curves
