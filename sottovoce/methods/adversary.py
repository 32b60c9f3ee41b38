"""USSD's baseline: adversarial speaker classification."""

import hashlib

import numpy as np
from torch import Tensor, nn
from torch.nn import functional

from sottovoce.methods.objective import Objective, ParticipantAudio, Person, Setup, decayed
from sottovoce.methods.ussd import task_embedding
from sottovoce.models.encoders.base import WIDTH
from sottovoce.models.voice import VoiceModel
from sottovoce.protocol.messages import Arrays
from sottovoce.runtime.codes import STATE_VALUES
from sottovoce.study.objectives import AdversarySettings


class Adversary(Objective):
    """A head learns to name the speaker, and the model learns to make it fail.

    A class for each person would depend on who else is in the cohort, so a hash of the id picks the class.
    """

    name = "adversary"
    uses_encoder = False
    uses_steps = False
    settings_type = AdversarySettings

    def __init__(self, settings: AdversarySettings, setup: Setup) -> None:
        super().__init__(settings, setup)
        self.head = nn.Linear(STATE_VALUES if setup.model.code == "shared" else WIDTH, settings.classes)

    def describe(self, heard: ParticipantAudio) -> np.ndarray:
        """Return the person's class, for each recording."""
        digest = hashlib.sha256(heard.participant.id.encode(errors="surrogatepass")).digest()
        return np.full((len(heard.participant.recordings), 1), int.from_bytes(digest) % self.settings.classes)

    def loss(self, person: Person) -> Tensor:
        """Return minus the head's cross-entropy."""
        return -_cross_entropy(person, self.head.weight.detach(), self.head.bias.detach())

    def helper_loss(self, person: Person) -> Tensor:
        """Return the head's cross-entropy."""
        return _cross_entropy(person, self.head.weight, self.head.bias)

    def proximal_step(self, model: VoiceModel, weights: Arrays, weight: float) -> Arrays:
        """Decay the head."""
        return decayed(weights, "objectives.adversary.head.weight", self.settings.decay)


def _cross_entropy(person: Person, weight: Tensor, bias: Tensor) -> Tensor:
    log_odds = functional.linear(task_embedding(person), weight, bias).log_softmax(dim=-1)
    return -log_odds.gather(1, person.facts.long()).mean()
