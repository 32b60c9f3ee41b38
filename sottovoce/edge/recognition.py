"""The speaker filter, or wearer check: which segments of speech are the wearer's. Nothing is stored.

One segment says little about a speaker, and less about an angry one. So each is pooled with the recent
segments that sound like it, and that voice is compared with the profile. How close it must be depends
on what went before: a calm wearer is recognised almost surely, and anger moves a voice far.
"""

from collections.abc import Sequence

import numpy as np

from sottovoce.audio.frontend import Floats
from sottovoce.edge.speaker import WIDTH, Segment, SpeakerEncoder, unit

_MEMORY_SECONDS, _MEMORY_SEGMENTS = 30 * 60, 600
_POOL_SECONDS = 180  # a segment's weight in a pool falls by e in this time
_TURN_SECONDS = 30  # a voice heard this soon before the wearer's is talking in turn with them
_IN_TURN_SHARE = 0.45
_PRESENT_SECONDS = 30 * 60
_SURE_SECONDS = 4  # of pooled speech
_FOLLOW_SECONDS = 600  # of sure speech. The onboarding always keeps at least half of the profile.
_RECENT_SECONDS = 120  # of sure speech, which says how the wearer sounds where they now are
_NEAR_DB = 21  # its modulation depth, above which the wearer is near and the room quiet
_SAME_CHANNEL = 0.74  # the raw cosine above which a voice seems to come from where theirs did
_VOICED = 0.21  # the periodicity that 98% of synthetic whispers of EmoDB stay under
_LOST_SECONDS = 8 * 3600


class Recogniser:
    """Follows the voices of the last half hour."""

    def __init__(self, model: SpeakerEncoder, onboarded: Floats) -> None:
        """``onboarded`` is (profiles, values), and a voice is compared with the nearest."""
        self._model = model
        self._onboarded = model.adapted(onboarded)
        self._followed = np.zeros_like(onboarded[0])
        self._profile = self._onboarded
        self._recent_modulation = 0.0
        self._recent_raw = np.zeros(WIDTH, np.float32)
        self._recent_weight = 0.0
        self._raws = np.zeros((_MEMORY_SEGMENTS, WIDTH), np.float32)
        self._voices = np.zeros((_MEMORY_SEGMENTS, onboarded.shape[1]), np.float32)
        self._times = np.full(_MEMORY_SEGMENTS, -np.inf)
        self._seconds, self._periodicities = np.zeros((2, _MEMORY_SEGMENTS), np.float32)
        self._doubtful, self._in_turn = np.zeros((2, _MEMORY_SEGMENTS), bool)
        self._count = 0
        self._last_sure = -np.inf
        self._unsure_seconds = 0.0

    @property
    def lost(self) -> bool:
        """Whether hours of speech have passed in which the wearer was never surely heard."""
        return self._unsure_seconds >= _LOST_SECONDS

    def own_segments(
        self, time: float, segments: Sequence[Segment], modulation_db: float
    ) -> tuple[Segment, ...]:
        """Return those of a tick's segments that are the wearer's. A whisper has no voice to tell by."""
        judged = [one for one in segments if self._judged(time, one, modulation_db)]
        return tuple(one for one in judged if one.periodicity >= _VOICED)

    def _judged(self, time: float, segment: Segment, modulation_db: float) -> bool:
        limits = self._model.limits
        place = self._remember(time, segment)
        ages = (time - self._times).astype(np.float32)
        seconds = self._seconds * (ages < _MEMORY_SECONDS)
        weights = seconds * np.exp(ages / -_POOL_SECONDS)
        voice = self._voices[place]
        for least in (limits.alike, limits.alike_pool):
            alike = self._voices @ voice > least
            alike[place] = True
            voice = unit((weights * alike) @ self._voices)
        if weights @ (alike * (self._periodicities - _VOICED)) < 0:  # a whisper that seems voiced by chance
            return False
        cohort_score = self._model.cohort_score(voice)
        # Only the onboarding can make a voice sure, so following cannot lead step by step to someone else.
        if (self._onboarded @ voice).max() - cohort_score > limits.sure and weights @ alike >= _SURE_SECONDS:
            # An angry wearer is sure only now and then. That is not talking in turn with someone else.
            another_voice = self._doubtful & (self._voices @ voice < limits.alike)
            self._in_turn |= another_voice & (ages <= _TURN_SECONDS)
            self._last_sure = time
            self._unsure_seconds = 0
            self._follow(place, modulation_db)
            return True
        self._unsure_seconds += segment.seconds
        normalised_score = float((self._profile @ voice).max()) - cohort_score
        self._doubtful[place] = normalised_score <= limits.strict
        if normalised_score > limits.strict:
            return True
        in_turn = seconds @ (alike & self._in_turn) > _IN_TURN_SHARE * (seconds @ alike)
        if in_turn or time - self._last_sure >= _PRESENT_SECONDS:
            return False
        if normalised_score > limits.moderate:
            return True
        return normalised_score > limits.lenient and not self._is_from_elsewhere(weights * alike)

    def _is_from_elsewhere(self, weights: Floats) -> bool:
        """Say whether a pool has another channel than a nearby wearer has, as a television does."""
        is_near = self._recent_modulation > _NEAR_DB * self._recent_weight
        return bool(is_near and unit(weights @ self._raws) @ unit(self._recent_raw) < _SAME_CHANNEL)

    def _remember(self, time: float, segment: Segment) -> int:
        """Store a segment in place of the oldest, and return its index."""
        place = self._count % _MEMORY_SEGMENTS
        self._count += 1
        self._voices[place] = self._model.adapted(segment.voice)
        self._raws[place] = segment.raw
        self._times[place] = time
        self._seconds[place] = segment.seconds
        self._periodicities[place] = segment.periodicity
        self._doubtful[place] = self._in_turn[place] = False
        return place

    def _follow(self, place: int, modulation_db: float) -> None:
        """Move the profile, and the wearer's recent sound, towards a segment that is surely theirs."""
        voice = self._voices[place]
        seconds = float(self._seconds[place])
        self._followed += (voice - self._followed) * (seconds / _FOLLOW_SECONDS)
        self._profile = unit(self._onboarded + self._followed)
        share = seconds / _RECENT_SECONDS
        self._recent_modulation += (modulation_db - self._recent_modulation) * share
        self._recent_raw += (self._raws[place] - self._recent_raw) * share
        self._recent_weight += (1 - self._recent_weight) * share
