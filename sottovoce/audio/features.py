"""From a source to log-mel frames and the VAD's decision on each."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController

from sottovoce.audio import vad
from sottovoce.audio.frontend import SAMPLE_RATE, Floats, Framer, FrontEnd, mel_decibels
from sottovoce.audio.quality import Quality, QualityMeter
from sottovoce.audio.sources import Source
from sottovoce.audio.workers import parallel_map
from sottovoce.errors import SottovoceError, UnusableAudioError
from sottovoce.progress import SILENT, Progress


@dataclass(frozen=True, eq=False)
class Features:
    """One recording's input to the model, and how well it was made."""

    frames: Floats  # (T, columns): log-mel decibels with no floor
    voiced: NDArray[np.bool_]  # (T,)
    seconds: float
    speech_seconds: float
    quality: Quality

    @property
    def warnings(self) -> tuple[str, ...]:
        """A sentence for any damage and, if there is speech, for clipping, telephone bandwidth and noise."""
        faults = self.quality.faults.values() if self.voiced.any() else ()
        return (*self.quality.notes, *faults)


def extract(source: Source, front_end: FrontEnd) -> Features:
    """Return a source's features, holding only a few seconds of its audio at a time.

    A recording with no speech has nothing voiced. One that cannot be read raises ``UnusableAudioError``.
    """
    refuse_unsuited([source], front_end)
    meter = QualityMeter(source)
    with _thread_pools().limit(limits=1, user_api="blas"):  # on such small products, more threads only spin
        if source.has_waveform:
            frames, chunks, seconds = _from_waveform(meter.blocks(), source.power_floor(), front_end)
        else:
            [power] = meter.blocks()
            frames, chunks, seconds = _from_power(power, front_end)
    voiced = vad.voiced_frames(chunks, len(frames), front_end.hop_samples)
    speech_seconds = min(seconds, int(voiced.sum()) * front_end.hop_seconds)
    return Features(frames, voiced, seconds, speech_seconds, meter.quality())


def extract_many(
    sources: Iterable[Source], front_end: FrontEnd, progress: Progress = SILENT
) -> Iterator[Features | UnusableAudioError]:
    """Yield each source's features, or why it has none, in order. Much work is spread over all cores."""
    listed = list(sources)
    refuse_unsuited(listed, front_end)
    results = parallel_map(partial(_extract_or_reason, front_end=front_end), listed)
    return progress.track(results, "Reading audio", len(listed))


def refuse_unsuited(sources: Iterable[Source], front_end: FrontEnd) -> None:
    """Raise if any source cannot give this front end's frames: the fault is the study's, not a file's."""
    for source in sources:
        if reason := source.refusal(front_end):
            raise SottovoceError(reason)


@cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()


def _extract_or_reason(source: Source, front_end: FrontEnd) -> Features | UnusableAudioError:
    try:
        return extract(source, front_end)
    except UnusableAudioError as error:
        return UnusableAudioError(str(error))  # without the traceback, which holds the audio


def _from_waveform(
    blocks: Iterable[Floats], floor: float, front_end: FrontEnd
) -> tuple[Floats, NDArray[np.bool_], float]:
    """Return the frames, the VAD's decisions and the seconds, given blocks of the VAD's length."""
    framer = Framer(front_end)
    least = np.float32(floor)
    frames = []
    chunks = []
    count = 0
    for block in blocks:
        frames.append(mel_decibels(np.maximum(framer.add(block), least), front_end))
        chunks.append(vad.voiced_chunks(block, front_end.gate))
        count += len(block)
    frames.append(mel_decibels(np.maximum(framer.finish(), least), front_end))
    return np.concatenate(frames), np.concatenate(chunks), count / SAMPLE_RATE


def _from_power(power: Floats, front_end: FrontEnd) -> tuple[Floats, NDArray[np.bool_], float]:
    step = vad.BLOCK_FRAMES
    blocks = (power[at : at + step] for at in range(0, len(power), step))
    chunks = [vad.voiced_chunks_of_power(block, front_end.gate) for block in blocks]
    return mel_decibels(power, front_end), np.concatenate(chunks), (len(power) - 1) * front_end.hop_seconds
