"""One tick: the VAD, the speaker filter, the scorer and the flag detector, in that order.

There is no I/O here, and the time is passed in.
"""

from dataclasses import dataclass, field

from sottovoce.audio.frontend import Floats
from sottovoce.edge.flags import FlagDetector
from sottovoce.edge.inference import Inference, TickSpeech, detect_speech, fusion_context
from sottovoce.edge.model_selector import ActiveModel
from sottovoce.edge.recognition import Recogniser
from sottovoce.edge.speaker import speaker_model
from sottovoce.edge.wearer import Drift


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


class Pipeline:
    """Follows one wearer through changes of model.

    Args:
        wearer_check: Whether to leave out other voices. With ``None``, the model's bundle decides.
    """

    def __init__(self, detector: FlagDetector, drift: Drift, wearer_check: bool | None = None) -> None:
        self.detector = detector
        self.drift = drift
        self.active: ActiveModel | None = None
        self._wearer_check = wearer_check
        self._recogniser: Recogniser | None = None
        self._context: Floats | None = None  # the last ticks' encoder outputs, for fusion

    @property
    def threshold(self) -> float | None:
        """The score above which a tick counts as agitated, where there is a model."""
        return self.detector.rules.threshold(self.active.wearer.baseline) if self.active else None

    @property
    def speaker_filter(self) -> Recogniser | None:
        """What picks out the wearer's speech, or ``None`` if every voice is scored."""
        if self._wearer_check is False or self.active is None or self.active.voice is None:
            return None
        return self._recogniser

    @property
    def lacks_voice(self) -> bool:
        """Whether the model asks for the speaker filter, and the onboarding has no speaker embedding."""
        if self._wearer_check is False or self.active is None:
            return False
        return self.active.model.wearer_check and self.active.voice is None

    def use(self, active: ActiveModel | None, *, onboarded_anew: bool = False) -> None:
        """Go on with another model, or with none. The flag and its window carry over."""
        self.active = active
        self._context = None
        self.drift = Drift(() if onboarded_anew else self.drift.measurements)
        if active and active.voice is not None and (onboarded_anew or not self._recogniser):
            self._recogniser = Recogniser(speaker_model(), active.voice)

    def tick(self, time: float, samples: Floats | None) -> Tick:
        """Run one tick's samples through every stage. With ``None``, only time passes."""
        speech = None
        if self.active and samples is not None:
            speech = detect_speech(samples, self.active.model.scorer.front_end)
        return self.process(time, speech)

    def process(self, time: float, speech: TickSpeech | None) -> Tick:
        """Run the stages after the VAD, which depend on earlier ticks."""
        own_speech = self._filter(time, speech)
        scores = self._score(own_speech)
        threshold = self.threshold
        excess = None if scores is None or threshold is None else scores.agitation - threshold
        self.detector.add(time, excess, own_speech.modulation_db if own_speech else None)
        median_excess = self.detector.median_excess
        return Tick(
            time=round(time, 1),
            speech=speech is not None,
            wearer=None if speech is None else scores is not None,
            agitation=rounded(scores.agitation if scores else None),
            flag=self.detector.raised,
            median=None if median_excess is None or threshold is None else rounded(threshold + median_excess),
            threshold=rounded(threshold),
            tasks=scores.tasks if scores else {},
        )

    def _filter(self, time: float, speech: TickSpeech | None) -> TickSpeech | None:
        """Return the wearer's part of the speech, or ``None`` if it is too little to score."""
        if speech is None or self.speaker_filter is None:
            return speech
        return speech.only(self.speaker_filter.own_segments(time, speech.talk, speech.modulation_db))

    def _score(self, speech: TickSpeech | None) -> Inference | None:
        """Score the speech. Without a speaker filter, the drift and any trait check then read the result."""
        scores = None
        if speech and self.active:
            scores = speech.scored(self.active.model.scorer, self._context)
        if scores and self.active and self.speaker_filter is None:
            # The drift comes first, because the check would hide a wearer who has drifted.
            self.drift.add(self.active.wearer, scores)
            if self._wearer_check and not self.active.wearer.sounds_like(scores):
                scores = None
        self._context = fusion_context(self._context, scores.embeddings) if scores else None
        return scores


def rounded(score: float | None) -> float | None:
    """Round a score as it is printed and stored."""
    return None if score is None else round(score, 4)
