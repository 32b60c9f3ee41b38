"""What a model knows of the wearer: a baseline score and a trait profile, and how far a voice is from it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from sottovoce.audio.frontend import Floats
from sottovoce.edge.flags import FlagRules
from sottovoce.edge.inference import Inference, run_heads
from sottovoce.runtime.scorer import Scorer

DRIFT_LIMIT = 0.3
DRIFT_TICKS = 120  # ten minutes of calm speech make one measurement,
DRIFT_RUN = 12  # and this many in a row over the limit ask for a new onboarding
_SAME_VOICE = 0.3
_ROOM_TO_SHOUT = 0.2  # for each point of agitation over the baseline


@dataclass(frozen=True, eq=False)
class WearerProfile:
    """The wearer in one model's outputs. The profile is a biometric: 64 FP16 values, 128 bytes."""

    baseline: float
    profile: NDArray[np.float16]

    @classmethod
    def of(cls, scorer: Scorer, recordings: Sequence[Floats]) -> "WearerProfile":
        """Work both out from the encoder outputs of calm recordings, so new heads need no new audio."""
        results = [run_heads(scorer, embeddings) for embeddings in recordings]
        profile = np.median([one.trait for one in results], axis=0).astype(np.float16)
        return cls(float(np.mean([one.agitation for one in results])), profile)

    def distance(self, trait: Floats) -> float:
        """Return the cosine distance from the profile, from 0 to 2."""
        profile = self.profile.astype(np.float32)
        return 1 - float(trait @ profile) / max(float(np.linalg.norm(trait) * np.linalg.norm(profile)), 1e-9)

    def sounds_like(self, result: Inference) -> bool:
        """Say whether this may be the wearer. Shouting moves a voice from its profile, so it gets room."""
        raised = max(result.agitation - self.baseline, 0)
        return self.distance(result.trait) <= _SAME_VOICE + _ROOM_TO_SHOUT * raised


class Drift:
    """Follows how far the wearer's calm voice has moved from the profile."""

    def __init__(self, measurements: Sequence[float] = ()) -> None:
        self.measurements = list(measurements)
        self._traits: list[Floats] = []

    def add(self, wearer: WearerProfile, result: Inference) -> None:
        """Count one tick, unless it is agitated at the standard sensitivity."""
        if result.agitation <= FlagRules().threshold(wearer.baseline):
            self._traits.append(result.trait)
        if len(self._traits) >= DRIFT_TICKS:
            distance = round(wearer.distance(np.mean(self._traits, axis=0)), 3)
            self.measurements, self._traits = [*self.measurements, distance][-DRIFT_RUN:], []

    @property
    def lasting(self) -> bool:
        """Whether it has stayed over the limit."""
        return len(self.measurements) >= DRIFT_RUN and min(self.measurements) > DRIFT_LIMIT
