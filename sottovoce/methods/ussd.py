"""USSD: unsupervised speaker disentanglement by a cosine loss."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from sottovoce.corpora.cohort import Participant
from sottovoce.methods.objective import Objective, ParticipantAudio, Person, Setup, unit_vectors
from sottovoce.models.speakers import speaker_model
from sottovoce.study.objectives import UssdSettings

_SHORTEST = 1e-3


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
        """Return each recording's speaker embedding."""
        return self._speakers.embed([r.source for r in heard.participant.recordings], heard.cache)

    def loss(self, person: Person) -> Tensor:
        """Return the mean squared cosine, over the person's own recordings and over public voices."""
        embedding = task_embedding(person)
        width = embedding.shape[-1]
        unit = unit_vectors(embedding, shortest=_SHORTEST)
        public = self._speakers.moment[:width, :width].to(unit.device)
        public = public / public.trace().clamp(min=1e-6)
        strangers = ((unit @ public) * unit).sum(dim=-1)
        own_voices = unit_vectors(person.facts[:, :width])
        if self.settings.centred and person.model.settings.code == "shared":
            # Otherwise the model cancels the bias's cosine with a voice by writing that voice into the code.
            _, bias = person.model.state.affine()
            lengths = embedding.square().sum(dim=-1, keepdim=True).clamp(min=_SHORTEST**2).sqrt()
            unit = (embedding - person.model.state.placed(bias)) / lengths
        return (unit @ own_voices.T).square().mean() + strangers.mean()

    def preparation(self) -> object:
        """Return what embeds a person's voice."""
        return self.sources()

    def lacks(self, people: Sequence[Participant]) -> str | None:
        """Say that waveforms are missing, if the speaker model cannot take a spectrogram."""
        sources = [recording.source for person in people for recording in person.recordings]
        if self._speakers.needs_waveform and not all(source.has_waveform for source in sources):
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
