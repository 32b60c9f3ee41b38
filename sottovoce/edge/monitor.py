"""One tick, from samples to the review flag. There is no I/O here, and the time is passed in."""

from dataclasses import dataclass

from sottovoce.audio.frontend import Floats
from sottovoce.audio.vad import voiced_chunks
from sottovoce.edge.choice import Fitted
from sottovoce.edge.hearing import Heard, hear, joined, worth_hearing
from sottovoce.edge.review import Review
from sottovoce.edge.wearer import Drift


@dataclass(frozen=True, kw_only=True)
class Rules:
    """The operator's choices about flags."""

    fixed_threshold: float | None = None  # in place of the one from the wearer's baseline
    wearer_check: bool = False


@dataclass(frozen=True, kw_only=True)
class Tick:
    """What the loop makes of five seconds. ``edge run --json`` prints these."""

    time: float  # of its start, in seconds since the loop's
    speech: bool
    agitation: float | None  # ``None`` without speech, or for speech that is not the wearer's
    flag: bool
    median: float | None  # of the last 30 minutes, where they hold enough speech
    threshold: float | None


class Monitor:
    """Follows one wearer through changes of model."""

    def __init__(self, rules: Rules, review: Review, drift: Drift) -> None:
        self.review, self.drift = review, drift
        self.fitted: Fitted | None = None
        self._rules = rules
        self._earlier: Floats | None = None

    @property
    def threshold(self) -> float | None:
        """The score that the median must pass, where there is a model."""
        if self.fitted is None:
            return None
        fixed = self._rules.fixed_threshold
        return self.fitted.wearer.threshold if fixed is None else fixed

    def use(self, fitted: Fitted | None, *, onboarded_anew: bool = False) -> None:
        """Go on with another model, or with none. The flag and its window carry over."""
        self.fitted, self._earlier = fitted, None
        self.drift = Drift(() if onboarded_anew else self.drift.measurements)

    def tick(self, time: float, samples: Floats | None) -> Tick:
        """Hear one tick's samples. With ``None``, only time passes."""
        heard = None
        if self.fitted and samples is not None and worth_hearing(chunks := voiced_chunks(samples)):
            heard = hear(self.fitted.model.scorer, samples, chunks, self._earlier)
        return self.judge(time, heard)

    def judge(self, time: float, heard: Heard | None) -> Tick:
        """Do the part of a tick that comes after hearing."""
        score, threshold = self._wearers_score(heard), self.threshold
        self._earlier = joined(self._earlier, heard.embeddings) if heard and score is not None else None
        self.review.add(time, None if score is None or threshold is None else score - threshold)
        excess = self.review.excess
        return Tick(
            time=round(time, 1),
            speech=heard is not None,
            agitation=_rounded(score),
            flag=self.review.raised,
            median=None if excess is None or threshold is None else _rounded(threshold + excess),
            threshold=_rounded(threshold),
        )

    def _wearers_score(self, heard: Heard | None) -> float | None:
        if heard is None or self.fitted is None:
            return None
        wearer = self.fitted.wearer
        self.drift.add(wearer, heard)  # before the check, which would hide a wearer who has drifted
        return heard.agitation if not self._rules.wearer_check or wearer.sounds_like(heard) else None


def _rounded(value: float | None) -> float | None:
    return None if value is None else round(value, 4)
