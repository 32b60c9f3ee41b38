"""From one tick's samples to a score. The VAD runs before this, and nothing here keeps audio."""

from collections.abc import Sequence
from dataclasses import dataclass, field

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
)
from sottovoce.audio.vad import CHUNK_SAMPLES, voiced_frames
from sottovoce.audio.windows import window_starts
from sottovoce.edge.speaker import SpeakerModel, Stretch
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
_REPEATED = 0.45  # a rise in autocorrelation; 99% of EmoDB's speech stays under 0.4


@dataclass(frozen=True, eq=False)
class Inference:
    """What a model makes of some speech. The arrays are biometric, and stay on the device."""

    embeddings: Floats  # (members, windows, 128)
    agitation: float  # 0 to 4
    trait: Floats  # (64,): the first member's mean over the windows
    tasks: dict[str, float] = field(default_factory=dict)  # every other score, by the scorer's name for it


@dataclass(frozen=True, eq=False)
class Speech:
    """A tick's speech, before anyone knows whose it is. It lasts only as long as the tick."""

    frames: Floats  # log-mels
    chunks: NDArray[np.bool_]
    stretches: Sequence[Stretch]

    @classmethod
    def of(
        cls, samples: Floats, chunks: NDArray[np.bool_], front_end: FrontEnd, model: SpeakerModel
    ) -> "Speech":
        """Describe the stretches that the VAD passed."""
        return cls(_log_mel(samples, front_end), chunks, model.stretches(samples, chunks))

    def laughter(self, stretch: Stretch, front_end: FrontEnd) -> bool:
        """Say whether a stretch repeats one sound three to seven times a second, which talk does not."""
        frames = self.frames[stretch.first // front_end.hop_samples : stretch.end // front_end.hop_samples]
        shortest, longest = (round(seconds / front_end.hop_seconds) for seconds in _CALL_SECONDS)
        if len(frames) < 2 * longest:
            return False
        frames = np.maximum(frames, frames.max() - _CALL_DB)
        frames -= frames.mean(axis=0)
        sums = np.array([np.vdot(frames[lag:], frames[: len(frames) - lag]) for lag in range(longest + 1)])
        return bool((sums - np.minimum.accumulate(sums))[shortest:].max() > _REPEATED * sums[0])

    def scored(self, scorer: Scorer, own: tuple[bool, ...], earlier: Floats | None) -> Inference | None:
        """Score a window on each of the wearer's stretches; ``None`` if they come to too little.

        The other stretches are first replaced by the tick's background, since a window may reach into them.
        """
        hop, width = scorer.front_end.hop_samples, scorer.front_end.window_frames
        frames, chunks, kept = self.frames.copy(), self.chunks.copy(), []
        for stretch, is_own in zip(self.stretches, own, strict=True):
            if is_own:
                kept.append(stretch)
            else:
                frames[stretch.first // hop : -(-stretch.end // hop)] = self._background()
                chunks[stretch.first // CHUNK_SAMPLES : -(-stretch.end // CHUNK_SAMPLES)] = False
        if not (kept and enough_speech(chunks)):
            return None
        longest = sorted(kept, key=lambda stretch: -stretch.seconds)[:_MOST_WINDOWS]
        centres = np.array([(stretch.first + stretch.end) // (2 * hop) for stretch in longest])
        starts = np.unique((centres - width // 2).clip(0, max(len(frames) - width, 0)))
        return run_heads(scorer, scorer.embed(frames, starts), earlier)

    def _background(self) -> Floats:
        quietest = np.argsort(self.frames.max(axis=1))[: int(_QUIET_SHARE * len(self.frames)) + 1]
        return self.frames[quietest].mean(axis=0)


def speech_seconds(chunks: NDArray[np.bool_]) -> float:
    """Return how much the VAD has passed."""
    return int(chunks.sum()) * CHUNK_SAMPLES / SAMPLE_RATE


def enough_speech(chunks: NDArray[np.bool_]) -> bool:
    """Say whether the VAD has passed enough of a tick for it to count as speech."""
    return speech_seconds(chunks) >= _LEAST_SPEECH_SECONDS


def infer(
    scorer: Scorer, samples: Floats, chunks: NDArray[np.bool_], earlier: Floats | None = None
) -> Inference | None:
    """Score the speech in some samples, given the VAD's decision on each chunk; ``None`` without any.

    ``earlier`` holds the encoder outputs of the speech just before, which fusion pools with these.
    """
    if not chunks.any():
        return None
    front_end = scorer.front_end
    frames = _log_mel(samples, front_end)
    starts = window_starts(voiced_frames(chunks, len(frames), front_end.hop_samples), front_end)
    return run_heads(scorer, scorer.embed(frames, starts), earlier) if len(starts) else None


def run_heads(scorer: Scorer, embeddings: Floats, earlier: Floats | None = None) -> Inference:
    """Run the heads on encoder outputs, with fusion and dynamic precision where the model has them."""
    count = embeddings.shape[1]
    readings = scorer.read(joined(earlier, embeddings) if scorer.settings.fusion else embeddings)
    windows = {name: np.array([one.scores[name][-count:] for one in readings]) for name in readings[0].scores}
    scores = scorer.verdict(scorer.votes(windows))
    trait = scorer.members[0].heads.exact_traits(embeddings[0]).mean(axis=0)
    return Inference(embeddings, scores.pop(TASK), trait, scores)


def joined(earlier: Floats | None, embeddings: Floats) -> Floats:
    """Put before some encoder outputs as many earlier ones as fusion can reach."""
    if earlier is None:
        return embeddings
    return np.concatenate([earlier[:, 1 - max(FUSION_SPANS) :], embeddings], axis=1)


def _log_mel(samples: Floats, front_end: FrontEnd) -> Floats:
    """A second at a time: the spectra of a whole tick would add 2 MB to the loop's peak memory."""
    if len(samples) <= SAMPLE_RATE:
        return log_mel(samples, front_end)
    framer = Framer(front_end)
    power = [framer.add(block) for block in fixed_blocks([samples], SAMPLE_RATE)]
    return mel_decibels(np.concatenate([*power, framer.finish()]), front_end)
