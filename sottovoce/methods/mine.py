"""InfoShield's TimeAwareMINE, and standard MINE as its baseline."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sottovoce.corpora.cohort import Participant
from sottovoce.methods.critic import (
    BilinearCritic,
    Critic,
    MlpCritic,
    class_coordinates,
    sentence_coordinates,
)
from sottovoce.methods.objective import Objective, ParticipantAudio, Person, Setup, decayed
from sottovoce.methods.sentences import (
    ATTRIBUTE_SENTENCES,
    TOPIC_SENTENCES,
    fitting_classes,
    fitting_sentences,
)
from sottovoce.models.text import embed_sentences
from sottovoce.models.voice import VoiceModel
from sottovoce.protocol.messages import Arrays
from sottovoce.runtime.codes import STATE_VALUES
from sottovoce.study.objectives import DEFAULT_TEXT_MODEL, MineSettings

_RAMP_START = 0.1


class Mine(Objective):
    """A critic raises an estimate of what the state says about a sentence, and the model lowers it.

    The estimate is a lower bound, so a weak critic reads as no leakage. It is a regulariser, and is never
    reported as a measure of privacy.
    """

    name = "mine"
    uses_encoder = False
    settings_type = MineSettings
    critic: Critic
    _bank: Tensor
    _classes: Tensor  # stands for a sentence about each class of each declared attribute

    def __init__(self, settings: MineSettings, setup: Setup) -> None:
        super().__init__(settings, setup)
        if settings.source == "attributes" and settings.text_model == DEFAULT_TEXT_MODEL:
            self._embeddings = setup.public.tensors["sentences"].numpy()
        else:
            sentences = ATTRIBUTE_SENTENCES if settings.source == "attributes" else TOPIC_SENTENCES
            self._embeddings = embed_sentences(settings.text_model, sentences)
        bank = sentence_coordinates(torch.from_numpy(self._embeddings), STATE_VALUES)
        self.register_buffer("_bank", bank, persistent=False)
        self._attributes = setup.attributes
        self.register_buffer("_classes", class_coordinates(setup.attributes, STATE_VALUES), persistent=False)
        if settings.critic:
            self.critic = MlpCritic(STATE_VALUES, settings.critic, time_aware=settings.time_aware)
        else:
            self.critic = BilinearCritic(STATE_VALUES, time_aware=settings.time_aware)

    def describe(self, heard: ParticipantAudio) -> np.ndarray:
        """Mark the sentences that may be each recording's. If nothing is known all are, which adds zero."""
        person = heard.participant
        if self.settings.source == "attributes":
            rows = [fitting_sentences(person)] * len(person.recordings)
        else:
            rows = [self._nearest(recording.transcript) for recording in person.recordings]
        return np.array([np.append(row, fitting_classes(person, self._attributes)) for row in rows])

    def loss(self, person: Person) -> Tensor:
        """Return the estimate, floored at zero, with the critic held still."""
        grown = min(1.0, person.progress / self.settings.ramp) if self.settings.ramp else 1.0
        ramp = _RAMP_START + (1 - _RAMP_START) * grown
        return ramp * self._estimate(person, frozen=True).clamp(min=0)

    def helper_loss(self, person: Person) -> Tensor:
        """Return minus the estimate."""
        return -self._estimate(person, frozen=False)

    def proximal_step(self, model: VoiceModel, weights: Arrays, weight: float) -> Arrays:
        """Decay the critic's last layer."""
        return decayed(weights, "objectives.mine.critic.last", self.settings.decay)

    def preparation(self) -> object:
        """Return what chooses a person's sentences."""
        return self.sources()

    def lacks(self, people: Sequence[Participant]) -> str | None:
        """Say that transcripts are missing, if the study asks for them."""
        if self.settings.source == "transcripts" and not has_transcripts(people):
            return "transcripts. Add a transcript column, or set methods.mine.source to attributes."
        return None

    def idle(self, people: Sequence[Participant]) -> str | None:
        """Say so if nothing is known that the state should hide."""
        knows_nothing = all(fitting_sentences(person).all() and not person.attributes for person in people)
        if self.settings.source == "attributes" and knows_nothing:
            return "nobody has a sex or an age"
        return None

    def sources(self) -> dict[str, str]:
        """Name the text model."""
        return {"text model": f"{self.settings.text_model}, on {self.settings.source}"}

    def _nearest(self, transcript: str | None) -> np.ndarray:
        if not transcript:
            return np.ones(len(self._bank), bool)
        likeness = self._embeddings @ embed_sentences(self.settings.text_model, [transcript])[0]
        return np.arange(len(likeness)) == likeness.argmax()

    def _estimate(self, person: Person, *, frozen: bool) -> Tensor:
        """Add up the estimates for the sentences and for each declared attribute."""
        steps = person.steps
        if self.settings.segments:
            steps = in_segments(steps, self.settings.segments)
        states = person.model.unfused_state(steps)
        if not frozen:
            states = states.detach()
        sizes = [len(attribute.classes) for attribute in self._attributes]
        marks = (person.facts[: len(states)] > 0).split([len(self._bank), *sizes], dim=-1)
        total = torch.zeros(())
        for bank, fitting in zip([self._bank, *self._classes.split(sizes)], marks, strict=True):
            total = total + self.critic.estimate(states, bank, fitting, frozen=frozen).mean()
        return total


def in_segments(steps: Tensor, segments: int) -> Tensor:
    """Return the mean of each of so many parts of (windows, time, width). Fewer steps stay as they are."""
    if steps.shape[1] <= segments:
        return steps
    return functional.adaptive_avg_pool1d(steps.mT, segments).mT


def has_transcripts(people: Sequence[Participant]) -> bool:
    """Say whether any recording has one."""
    return any(recording.transcript for person in people for recording in person.recordings)
