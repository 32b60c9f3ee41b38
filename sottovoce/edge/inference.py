"""The VAD and the scorer of a tick, and the speech that passes between them. Nothing here keeps audio."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from sottovoce.audio.frontend import (
    SAMPLE_RATE,
    Floats,
    Framer,
    FrontEnd,
    fixed_blocks,
    log_mel,
    mel_decibels,
    mel_edges,
    without_dc,
)
from sottovoce.audio.vad import CHUNK_SAMPLES, voiced_chunks, voiced_frames
from sottovoce.audio.windows import speech_stretches, window_starts
from sottovoce.edge.speaker import Segment, speaker_model
from sottovoce.runtime.heads import FUSION_SPANS
from sottovoce.runtime.scorer import Scorer

TICK_SECONDS = 5
TICK_SAMPLES = TICK_SECONDS * SAMPLE_RATE
TASK = "agitation"
# The VAD passes up to 0.8 s of a sneeze, a bark or a baby's cry, and those score as agitated.
_LEAST_SPEECH_SECONDS = 0.9
_MOST_WINDOWS = 3  # in a tick under the wearer check
_QUIET_SHARE = 0.1
_CALL_SECONDS, _CALL_DB = (0.14, 0.32), 40
_VOICE_HERTZ = (280, 3900)
_DIP_AND_PEAK = (20, 90)  # percentiles of a band's level
_REPEATED = 0.45  # a rise in autocorrelation; 99% of EmoDB's speech stays under 0.4


@dataclass(frozen=True, eq=False)
class Inference:
    """What a model makes of some speech. The arrays are biometric, and stay on the device."""

    embeddings: Floats  # (members, windows, 128)
    agitation: float  # 0 to 4
    trait: Floats  # (64,): the first member's mean over the windows
    tasks: dict[str, float] = field(default_factory=dict)  # every other score, by the scorer's name for it


@dataclass(frozen=True, eq=False)
class TickSpeech:
    """A tick in which the VAD found speech. It lasts only as long as the tick."""

    front_end: FrontEnd
    samples: Floats
    chunks: NDArray[np.bool_]  # the VAD's decision on each chunk of samples
    frames: Floats  # log-mels
    starts: NDArray[np.int64]  # the first frame of each window to score

    @classmethod
    def of(cls, samples: Floats, chunks: NDArray[np.bool_], front_end: FrontEnd) -> "TickSpeech":
        """Take the log-mels of some samples, and place windows on all that the VAD passed."""
        frames = _log_mel(samples, front_end)
        starts = window_starts(voiced_frames(chunks, len(frames), front_end.hop_samples), front_end)
        return cls(front_end, samples, chunks, frames, starts)

    @cached_property
    def segments(self) -> list[Segment]:
        """The speech cut into segments, each with its speaker embedding. Only a speaker filter needs them."""
        return speaker_model().segments(self.samples, self.chunks)

    @cached_property
    def talk(self) -> list[Segment]:
        """The segments that are not laughter."""
        return [segment for segment in self.segments if not self._is_laughter(segment)]

    @cached_property
    def modulation_db(self) -> float:
        """The modulation depth: how far each band's level swings within the speech.

        Echo and noise fill the dips between syllables, so it falls with distance from the microphone.
        """
        voiced = voiced_frames(self.chunks, len(self.frames), self.front_end.hop_samples)
        stretches = speech_stretches(voiced, self.front_end) or [(0, len(self.frames))]
        centres = mel_edges(self.front_end.mels)[1:-1]
        bands = (centres > _VOICE_HERTZ[0]) & (centres < _VOICE_HERTZ[1])
        levels = np.concatenate([self.frames[first:end, bands] for first, end in stretches])
        levels = np.maximum(levels, levels.max() - self.front_end.floor_db)
        dips, peaks = np.percentile(levels, _DIP_AND_PEAK, axis=0)
        return float((peaks - dips).mean())

    def only(self, own: tuple[Segment, ...]) -> "TickSpeech | None":
        """Return the speech with a window on each of these segments, or ``None`` if they come to too little.

        The other segments are replaced by the tick's background, since a window may reach into them.
        """
        hop = self.front_end.hop_samples
        width = self.front_end.window_frames
        frames = self.frames.copy()
        chunks = self.chunks.copy()
        for segment in self.segments:
            if segment not in own:
                frames[segment.first // hop : math.ceil(segment.end / hop)] = self._background()
                chunks[segment.first // CHUNK_SAMPLES : math.ceil(segment.end / CHUNK_SAMPLES)] = False
        if not (own and enough_speech(chunks)):
            return None
        longest = sorted(own, key=lambda segment: -segment.seconds)[:_MOST_WINDOWS]
        centres = np.array([(segment.first + segment.end) // (2 * hop) for segment in longest])
        starts = np.unique((centres - width // 2).clip(0, max(len(frames) - width, 0)))
        return replace(self, chunks=chunks, frames=frames, starts=starts)

    def scored(self, scorer: Scorer, context: Floats | None = None) -> Inference | None:
        """Score the windows, or return ``None`` if there is none.

        ``context`` holds the encoder outputs of the speech just before, which fusion pools with these.
        """
        if len(self.starts) == 0:
            return None
        return run_heads(scorer, scorer.embed(self.frames, self.starts), context)

    def _is_laughter(self, segment: Segment) -> bool:
        """Say whether a segment repeats one sound three to seven times a second, which talk does not."""
        hop = self.front_end.hop_samples
        frames = self.frames[segment.first // hop : segment.end // hop]
        shortest, longest = (round(seconds / self.front_end.hop_seconds) for seconds in _CALL_SECONDS)
        if len(frames) < 2 * longest:
            return False
        frames = np.maximum(frames, frames.max() - _CALL_DB)
        frames -= frames.mean(axis=0)
        sums = np.array([np.vdot(frames[lag:], frames[: len(frames) - lag]) for lag in range(longest + 1)])
        return bool((sums - np.minimum.accumulate(sums))[shortest:].max() > _REPEATED * sums[0])

    def _background(self) -> Floats:
        quietest = np.argsort(self.frames.max(axis=1))[: int(_QUIET_SHARE * len(self.frames)) + 1]
        return self.frames[quietest].mean(axis=0)


def detect_speech(samples: Floats, front_end: FrontEnd) -> TickSpeech | None:
    """Run the VAD on a tick, and return its speech if there is enough."""
    samples = without_dc(samples)
    chunks = voiced_chunks(samples, front_end.gate)
    return TickSpeech.of(samples, chunks, front_end) if enough_speech(chunks) else None


def speech_seconds(chunks: NDArray[np.bool_]) -> float:
    """Return how much the VAD has passed."""
    return int(chunks.sum()) * CHUNK_SAMPLES / SAMPLE_RATE


def enough_speech(chunks: NDArray[np.bool_]) -> bool:
    """Say whether the VAD has passed enough of a tick for it to count as speech."""
    return speech_seconds(chunks) >= _LEAST_SPEECH_SECONDS


def infer(scorer: Scorer, samples: Floats, chunks: NDArray[np.bool_]) -> Inference | None:
    """Score all the speech in some samples, given the VAD's decision on each chunk; ``None`` without any."""
    return TickSpeech.of(samples, chunks, scorer.front_end).scored(scorer) if chunks.any() else None


def run_heads(scorer: Scorer, embeddings: Floats, context: Floats | None = None) -> Inference:
    """Run the heads on encoder outputs, with fusion and dynamic precision where the model has them."""
    count = embeddings.shape[1]
    readings = scorer.read(fusion_context(context, embeddings) if scorer.settings.fusion else embeddings)
    windows = {name: np.array([one.scores[name][-count:] for one in readings]) for name in readings[0].scores}
    scores = scorer.verdict(scorer.votes(windows))
    trait = scorer.members[0].heads.traits(embeddings[0]).mean(axis=0)
    return Inference(embeddings, scores.pop(TASK), trait, scores)


def fusion_context(context: Floats | None, embeddings: Floats) -> Floats:
    """Put before some encoder outputs as many earlier ones as fusion can reach."""
    if context is None:
        return embeddings
    return np.concatenate([context[:, 1 - max(FUSION_SPANS) :], embeddings], axis=1)


def _log_mel(samples: Floats, front_end: FrontEnd) -> Floats:
    """A second at a time: the spectra of a whole tick would add 2 MB to the loop's peak memory."""
    if len(samples) <= SAMPLE_RATE:
        return log_mel(samples, front_end)
    framer = Framer(front_end)
    power = [framer.add(block) for block in fixed_blocks([samples], SAMPLE_RATE)]
    return mel_decibels(np.concatenate([*power, framer.finish()]), front_end)
