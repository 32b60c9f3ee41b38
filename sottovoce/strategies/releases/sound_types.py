"""Counts of the training people by type of sound, so that a model can flag input of any other type.

The speech gate needs no such release, since it passes only running speech. The cohort's mean embedding cannot
stand in for it: a microphone moves that mean about as far as a share of sentences among the vowels does.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from sottovoce.protocol.messages import Shapes, SiteCard
from sottovoce.strategies.releases.base import Phase, PrivateRelease, RunState, SiteStep
from sottovoce.study.schema import Study

if TYPE_CHECKING:
    from sottovoce.methods.ensemble import Ensemble
    from sottovoce.methods.site_data import PreparedPerson

# In deviations of the noise: the commonest type must reach the first, and any other the second.
_CLEAR_DEVIATIONS = 3.5
_PRESENT_DEVIATIONS = 2.5
_LEAST_SHARE = 0.15  # of the commonest type's count


@dataclass(frozen=True, kw_only=True, eq=False)
class SoundTypes(PrivateRelease):
    """A person adds, for each type, the square root of its share of their recordings."""

    phase = Phase.BEFORE_TRAINING

    @classmethod
    def of_study(cls, study: Study) -> Sequence[Self]:
        """Return the release, if the study gives it a share."""
        share = study.privacy.sound_types
        return (
            [cls(study=study, name="sound types", label="the types of sound", share=share)] if share else []
        )

    def described(self) -> str:
        """Name the types, and say why they are counted."""
        return "counts of training people who gave speech, held vowels or other sounds, to flag unlike input"

    def bound(self, tasks: Sequence[str]) -> float:
        """The shares add up to 1, so their square roots have unit length."""
        return 1.0

    def shapes(self, model: "Ensemble", tasks: Sequence[str] | None) -> Shapes:
        """Every site adds to the counts, whatever labels it has."""
        from sottovoce.audio.sound_types import SoundType

        return {"counts": (len(SoundType),)}

    def contributions(self, step: SiteStep) -> Callable[["PreparedPerson"], Mapping[str, np.ndarray]]:
        """Classify each recording as ``sottovoce score`` will."""
        from sottovoce.audio.sound_types import SoundType, sound_type_of

        front_end = self.study.front_end.frames

        def contribution(person: "PreparedPerson") -> dict[str, np.ndarray]:
            found = Counter(sound_type_of(entry.load(), front_end) for entry in person.speaker.entries)
            return {"counts": np.sqrt([found[one] / found.total() for one in SoundType])}

        return contribution

    def results(self, model: "Ensemble", state: RunState, sites: Sequence[SiteCard]) -> dict[str, Any]:
        """Name the types that the cohort has, unless the round was lost or the noise swamps the counts."""
        from sottovoce.audio.sound_types import SoundType

        sums = self.kept_sums(state)
        if not sums:
            return {}
        counts, noise = sums["counts"]
        if counts.max() <= _CLEAR_DEVIATIONS * noise:
            return {}
        least = max(_LEAST_SHARE * counts.max(), _PRESENT_DEVIATIONS * noise)
        present = [one.value for one, count in zip(SoundType, counts, strict=True) if count >= least]
        return {"sound_types": present}
