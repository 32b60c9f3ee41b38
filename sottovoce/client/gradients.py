"""A site's clipped gradient sums for one study. Nothing here is noised, so nothing here may leave."""

from collections.abc import Sequence
from contextlib import nullcontext

import torch
from torch import Tensor

from sottovoce.audio.cache import FeatureCache
from sottovoce.client.pools import speech_pool, text_pool
from sottovoce.client.speech import Speaker
from sottovoce.methods.build import build_learners, study_input
from sottovoce.methods.learner import Learner, block_of
from sottovoce.methods.pool import Pool, batches
from sottovoce.methods.spill import Spill
from sottovoce.privacy.step import Tensors, clipped_sum
from sottovoce.study.schema import Leg, Study
from sottovoce.wire.messages import Arrays, SiteCard


class Gradients:
    """Holds a site's people, ready for any round of a study whose model has heads for ``tasks``."""

    def __init__(
        self,
        study: Study,
        tasks: Sequence[str],
        card: SiteCard,
        speakers: Sequence[Speaker],
        cache: FeatureCache,
        device: str = "cpu",
        *,
        apart: bool = False,
    ) -> None:
        self.study = study
        self.card = card
        self.people = len(speakers)
        front_end = study.front_end
        self._learners = build_learners(study, tasks)
        first, last = self._learners[0], self._learners[-1]
        heard_as = study_input(study)
        self._speech = [speech_pool(s, first.terms, heard_as, front_end.frames, cache) for s in speakers]
        self._encoder: tuple[int, Tensors] | None = None  # the voter and weights last used frozen
        self._encoded: set[int] = set()  # the pools that hold that encoder's output
        model = study.voting.text_model
        self._text = [text_pool(s.participant, last.terms, model, cache) for s in speakers] if model else []
        self._cache, self._spill, self._device = cache, Spill(cache.root), device
        self._apart = apart
        for learner in self._learners:
            learner.to(device)

    def received(self, leg: Leg) -> dict[str, tuple[int, ...]]:
        """Return the names and shapes of the weights that a request for this leg must hold."""
        weights = self._learners[leg.voter].weights(self.study.stages_of(leg.voter))
        return {name: tuple(weight.shape) for name, weight in weights.items()}

    def sent(self, leg: Leg) -> dict[str, tuple[int, ...]]:
        """Return the names and shapes of the gradients that this site sends, in the order of the sum."""
        shapes = self.received(leg)
        return {name: shapes[name] for name in self._learners[leg.voter].scales(leg.stage, self.card.tasks)}

    def clipped_sum(
        self, leg: Leg, round_number: int, weights: Arrays, chosen: Sequence[int], key: bytes
    ) -> Tensor:
        """Return the sum of the chosen people's clipped gradients at these weights."""
        learner, stage = self._learners[leg.voter], leg.stage
        tensors = {name: torch.tensor(weight, device=self._device) for name, weight in weights.items()}
        learner.load_state_dict(tensors, strict=False)
        everyone: Sequence[Pool | None] = self._text if leg.text else self._speech
        pools = [pool for index in chosen if (pool := everyone[index])]
        if not stage.train.get("encoder"):
            self._encode(pools, leg.voter, learner, tensors)
        scales = learner.scales(stage, self.card.tasks)
        data = batches(pools, learner, stage, key, apart=self._apart)
        # Inside torch.device, whatever tensor an objective makes for itself is made there too.
        with nullcontext() if self._device == "cpu" else torch.device(self._device):
            return clipped_sum(
                learner.person_loss(stage, round_number / stage.rounds),
                {name: tensors[name] for name in scales},
                ({name: rows.to(self._device) for name, rows in batch.items()} for batch in data),
                clip_norm=stage.clip_norm,
                scales=scales,
                trunk=learner.trunk(stage),
                vetted=learner.is_built_in(stage),
            ).cpu()

    def _encode(self, pools: Sequence[Pool], voter: int, learner: Learner, weights: Tensors) -> None:
        """Run a frozen encoder over each pool that does not yet hold what it gives.

        Only the round's own pools are touched, so one person's unreadable file cannot cost another's part.
        """
        encoder = {name: weight for name, weight in weights.items() if block_of(name) == "encoder"}
        held = self._encoder
        if not (held and held[0] == voter and all(torch.equal(w, held[1][n]) for n, w in encoder.items())):
            self._encoder, self._encoded = (voter, encoder), set()
            self._spill = Spill(self._cache.root)
        for pool in pools:
            if id(pool) not in self._encoded:
                pool.encode(learner.model.encoder, self._spill, self._device)
                self._encoded.add(id(pool))
