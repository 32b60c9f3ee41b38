"""One tick, from samples to the review flag. There is no I/O here, and the time is passed in."""

import bisect
from collections import deque
from dataclasses import dataclass, field
from itertools import compress

from sottovoce.audio.frontend import Floats, without_dc
from sottovoce.audio.vad import voiced_chunks
from sottovoce.edge.choice import Fitted
from sottovoce.edge.inference import Inference, Speech, enough_speech, infer, joined
from sottovoce.edge.recognition import Recogniser
from sottovoce.edge.speaker import speaker_model
from sottovoce.edge.wearer import Drift
from sottovoce.protocol.devices import MARGIN

WINDOW_SECONDS = 30 * 60
ENOUGH_TICKS = 60  # five minutes with speech
HYSTERESIS = 0.15
PAPER_THRESHOLD = 2.5


class Review:
    """Raises the flag when the window's median passes the threshold, and lowers it well under that.

    It is given each score less the threshold that held for it. So a new model, with its own scale and
    baseline, can take over in the middle of an episode and lose nothing. Too little speech is unknown,
    not calm: it neither raises the flag nor lowers it.
    """

    def __init__(self) -> None:
        self.raised = False
        self.excess: float | None = None  # the window's median, where there is enough speech
        self._window: deque[tuple[float, float]] = deque()
        self._ordered: list[float] = []

    def add(self, time: float, excess: float | None) -> None:
        """Move to a later time, in seconds, with that tick's score over the threshold if it had one."""
        if excess is not None:
            self._window.append((time, excess))
            bisect.insort(self._ordered, excess)
        while self._window and self._window[0][0] <= time - WINDOW_SECONDS:
            del self._ordered[bisect.bisect_left(self._ordered, self._window.popleft()[1])]
        values, middle = self._ordered, len(self._ordered) // 2
        self.excess = (values[middle] + values[~middle]) / 2 if len(values) >= ENOUGH_TICKS else None
        if self.excess is not None:
            self.raised = self.excess > (-HYSTERESIS if self.raised else 0)

    def shift(self, rise: float) -> None:
        """Count the whole window against a threshold that has risen by this much."""
        self._window = deque((time, excess - rise) for time, excess in self._window)
        self._ordered = [excess - rise for excess in self._ordered]


@dataclass(frozen=True, kw_only=True)
class Rules:
    """The operator's choices about flags."""

    fixed_threshold: float | None = None  # in place of the one from the wearer's baseline
    wearer_check: bool | None = None  # by default, as the model asks


@dataclass(frozen=True, kw_only=True)
class Tick:
    """What the loop makes of five seconds. ``edge run --json`` prints all but ``tasks``."""

    time: float  # of its start, in seconds since the loop's
    speech: bool
    wearer: bool | None  # whether enough of it was taken for the wearer's; ``None`` without speech
    agitation: float | None  # ``None`` without speech, or for speech that is not the wearer's
    flag: bool
    median: float | None  # of the last 30 minutes, where they hold enough speech
    threshold: float | None
    tasks: dict[str, float] = field(default_factory=dict)  # the other scores, where there is an agitation


class Monitor:
    """Follows one wearer through changes of model."""

    def __init__(self, rules: Rules, review: Review, drift: Drift, margin: float = MARGIN) -> None:
        self.review, self.drift = review, drift
        self.fitted: Fitted | None = None
        self._rules, self._margin = rules, margin
        self._earlier: Floats | None = None
        self._recogniser: Recogniser | None = None

    @property
    def threshold(self) -> float | None:
        """The score that the median must pass, where there is a model."""
        if self.fitted is None:
            return None
        fixed = self._rules.fixed_threshold
        return self.fitted.wearer.baseline + self._margin if fixed is None else fixed

    @property
    def margin(self) -> float | None:
        """How far the threshold lies above the baseline, unless it is fixed."""
        return self._margin if self._rules.fixed_threshold is None else None

    @property
    def recognising(self) -> bool:
        """Whether the speaker model picks out the wearer."""
        return self._rules.wearer_check is not False and bool(self.fitted and self.fitted.voice is not None)

    @property
    def lacks_voice(self) -> bool:
        """Whether it would, but for an onboarding that was made without it."""
        asked = self._rules.wearer_check is not False and bool(self.fitted and self.fitted.model.wearer_check)
        return asked and not self.recognising

    @property
    def lost_wearer(self) -> bool:
        """Whether it has not surely heard them in hours of speech."""
        return bool(self.recognising and self._recogniser and self._recogniser.lost)

    def set_margin(self, margin: float) -> None:
        """Change the sensitivity. It applies to the last 30 minutes too, so it holds from the next tick."""
        if self.margin is not None:
            self.review.shift(margin - self._margin)
        self._margin = margin

    def use(self, fitted: Fitted | None, *, onboarded_anew: bool = False) -> None:
        """Go on with another model, or with none. The flag and its window carry over."""
        self.fitted, self._earlier = fitted, None
        self.drift = Drift(() if onboarded_anew else self.drift.measurements)
        if fitted and fitted.voice is not None and (onboarded_anew or not self._recogniser):
            self._recogniser = Recogniser(speaker_model(), fitted.voice)

    def tick(self, time: float, samples: Floats | None) -> Tick:
        """Score one tick's samples. With ``None``, only time passes."""
        heard: Speech | Inference | None = None
        if self.fitted and samples is not None:
            scorer, samples = self.fitted.model.scorer, without_dc(samples)
            if enough_speech(chunks := voiced_chunks(samples, scorer.front_end.gate)):
                if self.recognising:
                    heard = Speech.of(samples, chunks, scorer.front_end, speaker_model())
                else:
                    heard = infer(scorer, samples, chunks, self._earlier)
        return self.judge(time, heard)

    def judge(self, time: float, heard: Speech | Inference | None) -> Tick:
        """Do the part of a tick that depends on earlier ones."""
        result, threshold = self._wearers(time, heard), self.threshold
        self._earlier = joined(self._earlier, result.embeddings) if result else None
        self.review.add(time, None if result is None or threshold is None else result.agitation - threshold)
        excess = self.review.excess
        return Tick(
            time=round(time, 1),
            speech=heard is not None,
            wearer=None if heard is None else result is not None,
            agitation=_rounded(result.agitation if result else None),
            flag=self.review.raised,
            median=None if excess is None or threshold is None else _rounded(threshold + excess),
            threshold=_rounded(threshold),
            tasks=result.tasks if result else {},
        )

    def _wearers(self, time: float, heard: Speech | Inference | None) -> Inference | None:
        if heard is None or self.fitted is None:
            return None
        if isinstance(heard, Speech):
            scorer = self.fitted.model.scorer
            talk = [one for one in heard.stretches if not heard.laughter(one, scorer.front_end)]
            own = list(compress(talk, self._recogniser.wearers(time, talk) if self._recogniser else ()))
            return heard.scored(scorer, tuple(one in own for one in heard.stretches), self._earlier)
        wearer = self.fitted.wearer
        self.drift.add(wearer, heard)  # before the check, which would hide a wearer who has drifted
        return heard if not self._rules.wearer_check or wearer.sounds_like(heard) else None


def _rounded(value: float | None) -> float | None:
    return None if value is None else round(value, 4)
