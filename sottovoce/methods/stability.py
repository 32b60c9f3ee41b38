"""MP-IB's stability loss, with public voices in place of the other patients."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sottovoce.corpora.cohort import Participant
from sottovoce.methods.objective import Objective, Person, Setup, masked_mean, unit_vectors
from sottovoce.models.encoders.base import WIDTH
from sottovoce.study.objectives import StabilitySettings

PROTOTYPES = 64


class Stability(Objective):
    """A person's trait should be nearer to their own at another visit than to any public voice.

    With a single visit, another recording is the positive.
    """

    name = "stability"
    uses_encoder = False
    uses_steps = False
    settings_type = StabilitySettings
    prototypes: Tensor

    def __init__(self, settings: StabilitySettings, setup: Setup) -> None:
        super().__init__(settings, setup)
        # Public weights replace these with the embeddings of public voices.
        self.register_buffer("prototypes", torch.randn(PROTOTYPES, WIDTH))

    def loss(self, person: Person) -> Tensor:
        """Return the mean InfoNCE loss over each window that has a positive."""
        other_visit = person.visit[:, None] != person.visit
        other_recording = person.recording[:, None] != person.recording
        partners = torch.where(other_visit.any(), other_visit, other_recording)
        trait = unit_vectors(person.trait)
        positive = unit_vectors(partners.float() @ trait, shortest=1e-3)
        # The prototypes pass through the live heads, so giving everyone the same trait earns nothing.
        negatives = unit_vectors(person.model.trait(person.model.adapter(self.prototypes)))
        to_positive = (trait * positive).sum(dim=-1, keepdim=True)
        similarities = torch.cat([to_positive, trait @ negatives.T], dim=1)
        losses = -(similarities / self.settings.temperature).log_softmax(dim=1)[:, 0]
        return masked_mean(losses, partners.any(dim=1).float())

    def idle(self, people: Sequence[Participant]) -> str | None:
        """Say so if nobody has the two recordings that it needs."""
        if any(len(person.recordings) > 1 for person in people):
            return None
        return "nobody has a second recording"
