"""The wearer check: which stretches of speech are the wearer's. Nothing here is ever stored.

One stretch says little about a speaker, and less about an angry one. So each is pooled with the recent
stretches that sound like it, and that voice is compared with the profile. How close it must be depends
on what went before: a calm wearer is recognised almost surely, and anger moves a voice far.
"""

from collections.abc import Sequence

import numpy as np

from sottovoce.audio.frontend import Floats
from sottovoce.edge.speaker import SpeakerModel, Stretch, unit

_MEMORY_SECONDS, _MEMORY_STRETCHES = 30 * 60, 600
_POOL_SECONDS = 180  # a stretch's weight in a pool falls by e in this time
_TURN_SECONDS = 30  # a voice heard this soon before the wearer's is talking in turn with them
_IN_TURN_SHARE = 0.3
_PRESENT_SECONDS = 30 * 60
_SURE_SECONDS = 4  # of pooled speech
_FOLLOW_SECONDS = 600  # of sure speech. The onboarding always keeps at least half of the profile.
_VOICED = 0.21  # the periodicity that 98% of synthetic whispers of EmoDB stay under
_LOST_SECONDS = 8 * 3600


class Recogniser:
    """Follows the voices of the last half hour."""

    def __init__(self, model: SpeakerModel, onboarded: Floats) -> None:
        """``onboarded`` is (profiles, values), and a voice is compared with the nearest."""
        self._model, self._onboarded = model, onboarded
        self._followed = np.zeros_like(onboarded[0])
        self._profile = onboarded
        self._voices = np.zeros((_MEMORY_STRETCHES, onboarded.shape[1]), np.float32)
        self._times = np.full(_MEMORY_STRETCHES, -np.inf)
        self._seconds, self._periodicities = np.zeros((2, _MEMORY_STRETCHES), np.float32)
        self._doubtful, self._in_turn = np.zeros((2, _MEMORY_STRETCHES), bool)
        self._count, self._last_sure, self._unsure_seconds = 0, -np.inf, 0.0

    @property
    def lost(self) -> bool:
        """Whether hours of speech have passed in which the wearer was never surely heard."""
        return self._unsure_seconds >= _LOST_SECONDS

    def wearers(self, time: float, stretches: Sequence[Stretch]) -> tuple[bool, ...]:
        """Say of each of a tick's stretches whether it is the wearer's. A whisper has no voice to tell by."""
        return tuple(self._judged(time, stretch) and stretch.periodicity >= _VOICED for stretch in stretches)

    def _judged(self, time: float, stretch: Stretch) -> bool:
        limits, place = self._model.limits, self._count % _MEMORY_STRETCHES
        self._voices[place], self._times[place] = stretch.voice, time
        self._seconds[place], self._doubtful[place], self._in_turn[place] = stretch.seconds, False, False
        self._periodicities[place], self._count = stretch.periodicity, self._count + 1
        ages = (time - self._times).astype(np.float32)
        seconds = self._seconds * (ages < _MEMORY_SECONDS)
        weights, voice = seconds * np.exp(ages / -_POOL_SECONDS), stretch.voice
        for least in (limits.alike, limits.alike_pool):
            alike = self._voices @ voice > least
            alike[place] = True
            voice = unit((weights * alike) @ self._voices)
        if weights @ (alike * (self._periodicities - _VOICED)) < 0:  # a whisper that seems voiced by chance
            return False
        common = self._model.commonness(voice)
        # Only the onboarding can make a voice sure, so following cannot lead step by step to someone else.
        if (self._onboarded @ voice).max() - common > limits.sure and weights @ alike >= _SURE_SECONDS:
            self._in_turn |= self._doubtful & (ages <= _TURN_SECONDS)
            self._last_sure, self._unsure_seconds = time, 0
            self._follow(stretch)
            return True
        self._unsure_seconds += stretch.seconds
        likeness = float((self._profile @ voice).max()) - common
        self._doubtful[place] = likeness <= limits.strict
        in_turn = seconds @ (alike & self._in_turn) > _IN_TURN_SHARE * (seconds @ alike)
        alone = time - self._last_sure < _PRESENT_SECONDS and not in_turn
        return likeness > (limits.lenient if alone else limits.strict)

    def _follow(self, stretch: Stretch) -> None:
        self._followed += (stretch.voice - self._followed) * (stretch.seconds / _FOLLOW_SECONDS)
        self._profile = unit(self._onboarded + self._followed)
