"""A site's sums of clipped gradients. Nothing here is noised, so nothing here may leave."""

import hashlib
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from sottovoce.audio.cache import FeatureCache
from sottovoce.methods.batch_slots import safe_batch_slots
from sottovoce.methods.batches import batches
from sottovoce.methods.build import build_learners
from sottovoce.methods.closed_form import closed_form_sum, has_closed_form
from sottovoce.methods.disk_cache import DiskCache
from sottovoce.methods.learner import Learner, block_of
from sottovoce.methods.task import TaskLoss
from sottovoce.methods.window_samples import PersonWindows
from sottovoce.models.warm_start import earlier_model
from sottovoce.privacy.step import Tensors, clipped_sum
from sottovoce.protocol.messages import Arrays, SiteCard
from sottovoce.study.schema import Stage, StageRun, Study

_TRIED_BATCH_SLOTS: dict[object, list[int]] = {}  # the trial takes seconds, so a process makes it once


class HasWindows(Protocol):
    """A person's windows of speech, and of their transcripts."""

    @property
    def speech(self) -> PersonWindows | None:
        """For the speech members."""

    @property
    def text(self) -> PersonWindows | None:
        """For the text members."""


def frozen_encoder_key(study: Study, member: int, weights: Arrays) -> object:
    """Return a value that changes whenever the encoder that these weights give does."""
    if study.has_frozen_encoder and member < study.voting.seeds and not earlier_model(study):
        return "public"  # every member has the same
    trained = [weights[name].tobytes() for name in sorted(weights) if block_of(name) == "encoder"]
    return member, hashlib.sha256(b"".join(trained)).digest()


class SiteGradients:
    """Computes any round of a study whose model has heads for ``tasks``."""

    def __init__(
        self,
        study: Study,
        tasks: Sequence[str],
        card: SiteCard,
        cache: FeatureCache,
        device: str = "cpu",
        *,
        shared_batches: bool = False,
    ) -> None:
        self._study = study
        self._card = card
        self._device = device
        self._cache = cache
        self._learners = build_learners(study, tasks)
        self._disk_caches: dict[object, DiskCache] = {}
        self._batch_slots = None if shared_batches else self._tried_batch_slots(tasks)
        for learner in self._learners:
            learner.to(device)

    def clipped_sum(
        self,
        stage_run: StageRun,
        round_number: int,
        weights: Arrays,
        people: Sequence[HasWindows],
        key: bytes,
    ) -> np.ndarray:
        """Return the flat sum of these people's clipped gradients at these weights.

        Args:
            key: The round's secret, from which each person draws their windows.
        """
        learner = self._learners[stage_run.member]
        stage = stage_run.stage
        tensors = {name: torch.tensor(weight, device=self._device) for name, weight in weights.items()}
        learner.load_state_dict(tensors, strict=False)
        everyone = (person.text if stage_run.text else person.speech for person in people)
        windows = [one for one in everyone if one is not None]
        if not stage.train.get("encoder"):
            self._encode(windows, learner, frozen_encoder_key(self._study, stage_run.member, weights))
        if has_closed_form(learner, stage):
            with self._on_device():
                alone = self._batch_slots is not None
                return closed_form_sum(learner, stage, self._card.tasks, windows, alone=alone).cpu().numpy()
        if self._batch_slots is None and stage.active.keys() == {TaskLoss.name}:
            # The others' gradients are zero. Only a simulation skips them, since it changes a round's time.
            windows = [one for one in windows if one.has_label(learner.model.tasks)]
        data = batches(windows, learner, stage, key, slots=self._slots_for(stage_run))
        return self._summed(learner, round_number / stage.rounds, stage, tensors, data).numpy()

    def _tried_batch_slots(self, tasks: Sequence[str]) -> list[int]:
        key = (self._study.digest(), tuple(tasks), self._card, self._device, torch.get_num_threads())
        if key not in _TRIED_BATCH_SLOTS:
            learner = self._learners[0]
            summed = partial(self._summed, learner, 0.5)
            _TRIED_BATCH_SLOTS[key] = safe_batch_slots(self._study, learner, self._card.size, summed)
        return _TRIED_BATCH_SLOTS[key]

    def _slots_for(self, stage_run: StageRun) -> int | None:
        if self._batch_slots is None:
            return None
        return 1 if stage_run.text else self._batch_slots[self._study.stages.index(stage_run.stage)]

    def _on_device(self) -> nullcontext[None] | torch.device:
        """Inside this, any tensor that an objective makes for itself is made on the site's device too."""
        return nullcontext() if self._device == "cpu" else torch.device(self._device)

    def _summed(
        self, learner: Learner, progress: float, stage: Stage, weights: Tensors, data: Iterable[Tensors]
    ) -> Tensor:
        scales = learner.scales(stage, self._card.tasks)
        with self._on_device():
            return clipped_sum(
                learner.person_loss(stage, progress),
                {name: weights[name] for name in scales},
                ({name: rows.to(self._device) for name, rows in batch.items()} for batch in data),
                clip_norm=stage.clip_norm,
                scales=scales,
                encoder=learner.batched_encoder(stage),
                stateless_loss=learner.is_built_in(stage),
            ).cpu()

    def _encode(self, people: Sequence[PersonWindows], learner: Learner, key: object) -> None:
        """Run an encoder that an earlier stage trained, for each person who does not yet hold its output.

        Only the round's own people are touched, so one person's unreadable file cannot cost another's part.
        """
        if key not in self._disk_caches:
            self._disk_caches = {key: DiskCache(self._cache.root)}
        for person in people:
            if person.encoded_by != key:
                person.encode(learner.model.encoder, self._disk_caches[key], self._device, key=key)
