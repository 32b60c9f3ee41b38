"""USSD: unsupervised speaker disentanglement by a cosine loss."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from sottovoce.corpora.cohort import Participant
from sottovoce.methods.objective import Objective, ParticipantAudio, Person, Setup, unit_vectors
from sottovoce.models.speakers import speaker_model
from sottovoce.study.objectives import UssdSettings


class Ussd(Objective):
    """The task embedding should be at right angles to this person's voice, and to public voices.

    The public voices stand in for the rest of the paper's batch: their mean squared cosine with a unit
    vector u is u'Mu, where M is their second moment.
    """

    name = "ussd"
    uses_encoder = False
    uses_steps = False
    settings_type = UssdSettings

    def __init__(self, settings: UssdSettings, setup: Setup) -> None:
        super().__init__(settings, setup)
        self._speakers = speaker_model(settings.speaker_model, setup.public)

    def describe(self, heard: ParticipantAudio) -> np.ndarray:
        """Each recording's speaker embedding."""
        return self._speakers.embed([r.source for r in heard.participant.recordings], heard.cache)

    def loss(self, person: Person) -> Tensor:
        """The mean squared cosine, over the person's own recordings and over public voices."""
        embedding = task_embedding(person)
        width = embedding.shape[-1]
        unit = unit_vectors(embedding, shortest=1e-3)
        voices = unit_vectors(person.facts[:, :width])
        public = self._speakers.moment[:width, :width].to(unit.device)
        strangers = ((unit @ (public / public.trace().clamp(min=1e-6))) * unit).sum(dim=-1)
        return (unit @ voices.T).square().mean() + strangers.mean()

    def lacks(self, people: Sequence[Participant]) -> str | None:
        """A published speaker model cannot hear a spectrogram."""
        if self._speakers.needs_waveform and not all(
            r.source.has_waveform for p in people for r in p.recordings
        ):
            return (
                f"waveforms, which the speaker model {self._speakers.name} needs. "
                "Set methods.ussd.speaker_model to shipped, or use the corpus's raw audio."
            )
        return None

    def sources(self) -> dict[str, str]:
        """Name the speaker model."""
        return {"speaker model": self._speakers.name}


def task_embedding(person: Person) -> Tensor:
    """Return the shared state. A narrow one has no direction to turn, so the adapter's output stands in."""
    return person.state if person.model.settings.code == "shared" else person.embedding
