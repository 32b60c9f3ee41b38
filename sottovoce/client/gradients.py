"""A site's clipped gradient sums for one study. Nothing here is noised, so nothing here may leave."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sottovoce.audio.cache import FeatureCache
from sottovoce.audio.frontend import FrontEnd
from sottovoce.client.lanes import safe_lanes
from sottovoce.corpora.speech import Speaker, find_speech
from sottovoce.errors import SottovoceError
from sottovoce.methods.batches import batches
from sottovoce.methods.build import build_learners
from sottovoce.methods.disk_cache import DiskCache
from sottovoce.methods.learner import Learner, block_of
from sottovoce.methods.window_samples import PersonWindows, speech_windows, text_windows
from sottovoce.models.inputs import study_input
from sottovoce.privacy.step import Tensors, clipped_sum
from sottovoce.progress import SILENT
from sottovoce.protocol.messages import Arrays, Shapes, SiteCard
from sottovoce.study.schema import Stage, StageRun, Study

_LANES: dict[object, list[int]] = {}  # what this process has tried


@dataclass(frozen=True, kw_only=True)
class People:
    """Two groups with nobody in common, and the cache that holds their features."""

    training: Sequence[Speaker]
    held_out: Sequence[Speaker] = ()
    cache: FeatureCache

    def __post_init__(self) -> None:
        ids = [speaker.participant.id for speaker in (*self.training, *self.held_out)]
        if len(set(ids)) < len(ids):
            raise SottovoceError(
                "One participant is listed twice at a site, and would be protected less than is claimed. "
                "Put all of their recordings under one entry."
            )

    def read_again(self, front_end: FrontEnd) -> "People":
        """Refill the cache. A recording that can no longer be read drops out, and costs nobody else."""
        training, held_out = (
            find_speech([speaker.participant for speaker in group], front_end, self.cache, SILENT)[0]
            for group in (self.training, self.held_out)
        )
        return replace(self, training=training, held_out=held_out)

    def allowed(self, hidden: Sequence[str], has_left: Callable[[str], bool]) -> "People":
        """Return those who have not left, without the labels of the ``hidden`` tasks.

        Another site's task has a head in the same model, so its labels would otherwise reach the gradient.
        """
        blank = dict.fromkeys(hidden)

        def kept(speakers: Sequence[Speaker]) -> list[Speaker]:
            return [_with(speaker, blank) for speaker in speakers if not has_left(speaker.participant.id)]

        return replace(self, training=kept(self.training), held_out=kept(self.held_out))


def _with(speaker: Speaker, labels: dict[str, Any]) -> Speaker:
    person = speaker.participant
    recordings = tuple(recording.with_labels(labels) for recording in person.recordings)
    return replace(speaker, participant=replace(person, recordings=recordings))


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
        shared_batches: bool = False,
    ) -> None:
        self.study = study
        self.card = card
        self.people = len(speakers)
        front_end = study.front_end
        self._learners = build_learners(study, tasks)
        first, last = self._learners[0], self._learners[-1]
        model_input = study_input(study)
        self._speech = [speech_windows(s, first, model_input, front_end.frames, cache) for s in speakers]
        self._encoder: tuple[int, Tensors] | None = None  # the member and weights last used frozen
        self._encoded: set[int] = set()  # the pools that hold that encoder's output
        model = study.voting.text_model
        self._text = [text_windows(s.participant, last, model, cache) for s in speakers] if model else []
        self._cache, self._disk_cache, self._device = cache, DiskCache(cache.root), device
        self._lanes: list[int] | None = None
        if not shared_batches:
            if (key := (study.digest(), tuple(tasks), card, device, torch.get_num_threads())) not in _LANES:
                _LANES[key] = safe_lanes(study, first, card.size, partial(self._summed, first, 0.5))
            self._lanes = _LANES[key]
        for learner in self._learners:
            learner.to(device)

    def received(self, stage_run: StageRun) -> Shapes:
        """Return the names and shapes of the weights that a request for this stage run must hold."""
        weights = self._learners[stage_run.member].weights(self.study.stages_of(stage_run.member))
        return {name: tuple(weight.shape) for name, weight in weights.items()}

    def trains(self, stage_run: StageRun, tasks: Sequence[str] | None) -> Shapes:
        """Return the tensors that a site with these tasks trains, in the order of its sum."""
        return self._learners[stage_run.member].shapes(stage_run.stage, tasks)

    def sent(self, stage_run: StageRun) -> Shapes:
        """Return those of this site."""
        return self.trains(stage_run, self.card.tasks)

    def clipped_sum(
        self, stage_run: StageRun, round_number: int, weights: Arrays, chosen: Sequence[int], key: bytes
    ) -> Tensor:
        """Return the sum of the chosen people's clipped gradients at these weights."""
        learner, stage = self._learners[stage_run.member], stage_run.stage
        tensors = {name: torch.tensor(weight, device=self._device) for name, weight in weights.items()}
        learner.load_state_dict(tensors, strict=False)
        everyone: Sequence[PersonWindows | None] = self._text if stage_run.text else self._speech
        pools = [pool for index in chosen if (pool := everyone[index])]
        if not stage.train.get("encoder"):
            self._encode(pools, stage_run.member, learner, tensors)
        lanes = (
            None
            if self._lanes is None
            else 1
            if stage_run.text
            else self._lanes[self.study.stages.index(stage)]
        )
        data = batches(pools, learner, stage, key, lanes=lanes)
        return self._summed(learner, round_number / stage.rounds, stage, tensors, data)

    def _summed(
        self,
        learner: Learner,
        progress: float,
        stage: Stage,
        weights: Tensors,
        data: Iterable[Tensors],
    ) -> Tensor:
        scales = learner.scales(stage, self.card.tasks)
        # Inside torch.device, whatever tensor an objective makes for itself is made there too.
        with nullcontext() if self._device == "cpu" else torch.device(self._device):
            return clipped_sum(
                learner.person_loss(stage, progress),
                {name: weights[name] for name in scales},
                ({name: rows.to(self._device) for name, rows in batch.items()} for batch in data),
                clip_norm=stage.clip_norm,
                scales=scales,
                trunk=learner.trunk(stage),
                vetted=learner.is_built_in(stage),
            ).cpu()

    def _encode(
        self, pools: Sequence[PersonWindows], member: int, learner: Learner, weights: Tensors
    ) -> None:
        """Run a frozen encoder over each pool that does not yet hold what it gives.

        Only the round's own pools are touched, so one person's unreadable file cannot cost another's part.
        """
        encoder = {name: weight for name, weight in weights.items() if block_of(name) == "encoder"}
        held = self._encoder
        if not (held and held[0] == member and all(torch.equal(w, held[1][n]) for n, w in encoder.items())):
            self._encoder, self._encoded = (member, encoder), set()
            self._disk_cache = DiskCache(self._cache.root)
        for pool in pools:
            if id(pool) not in self._encoded:
                pool.encode(learner.model.encoder, self._disk_cache, self._device)
                self._encoded.add(id(pool))
