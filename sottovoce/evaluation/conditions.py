"""The same recordings with noise added, or through a telephone."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import soxr
from scipy.signal import butter, sosfilt

from sottovoce.audio.decode import audio_files
from sottovoce.audio.features import Features, extract_many
from sottovoce.audio.frontend import SAMPLE_RATE, Floats
from sottovoce.audio.sources import AudioFile, Source
from sottovoce.corpora.exclusions import label_name
from sottovoce.errors import SottovoceError, UnusableAudioError
from sottovoce.evaluation.bootstrap import Bootstrap
from sottovoce.evaluation.dataset import Dataset, Outputs
from sottovoce.evaluation.estimates import as_json
from sottovoce.evaluation.metadata import Metadata, Rows, sampled
from sottovoce.evaluation.metrics import HEADLINE, PRIMARY, Numbers, scores_of
from sottovoce.progress import Progress
from sottovoce.runtime.scorer import Scorer

_MOST_RECORDINGS = 600
_USUAL_SNRS_DB = (20.0, 5.0)
_SNR_LIMITS_DB = (-30, 80)
_TELEPHONE_RATE, _TELEPHONE_HERTZ, _MU = 8000, (300, 3400), 255
_LOWEST_NOISE_HERTZ = 50


@dataclass(frozen=True)
class Degraded(Source):
    """A waveform with noise at ``snr_db`` under its mean power or, where that is ``None``, on a telephone.

    The noise is one of ``noises``, looped, or else synthetic pink noise. It is the same in every run.
    """

    clean: Source
    snr_db: float | None
    noises: tuple[Source, ...] = ()

    has_waveform: ClassVar[bool] = True

    def digest(self) -> str:
        """Return a hash of the recording and of what is done to it."""
        parts = [self.clean.digest(), str(self.snr_db), *(noise.digest() for noise in self.noises)]
        return hashlib.sha256(" ".join(parts).encode()).hexdigest()

    def samples(self) -> Iterator[Floats]:
        """Yield the degraded recording."""
        speech = np.concatenate(list(self.clean.samples()))
        if self.snr_db is None:
            yield telephone(speech)
            return
        noise = self._noise(len(speech), np.random.default_rng(len(speech)))
        wanted = np.mean(speech**2) / 10 ** (self.snr_db / 10)
        yield (speech + noise * np.sqrt(wanted / (np.mean(noise**2) + 1e-20))).astype(np.float32)

    def _noise(self, length: int, rng: np.random.Generator) -> np.ndarray:
        if self.noises:
            noise = _decoded(self.noises[rng.integers(len(self.noises))])
            return np.resize(np.roll(noise, rng.integers(len(noise))), length)
        hertz = np.fft.rfftfreq(length, 1 / SAMPLE_RATE).clip(min=_LOWEST_NOISE_HERTZ)
        return np.fft.irfft(np.fft.rfft(rng.standard_normal(length)) / np.sqrt(hertz), length)


@lru_cache(maxsize=64)
def _decoded(noise: Source) -> Floats:
    return np.concatenate(list(noise.samples()))


def telephone(speech: Floats) -> Floats:
    """Keep 300 to 3,400 Hz, and pass it through 8 kHz and eight-bit mu-law."""
    band = sosfilt(butter(4, _TELEPHONE_HERTZ, "bandpass", fs=SAMPLE_RATE, output="sos"), speech)
    narrow = soxr.resample(band, SAMPLE_RATE, _TELEPHONE_RATE)
    peak = np.abs(narrow).max(initial=1e-12)
    levels = np.round(127 * np.log1p(_MU * np.abs(narrow) / peak) / np.log1p(_MU)) / 127
    decoded = np.sign(narrow) * peak * np.expm1(levels * np.log1p(_MU)) / _MU
    return soxr.resample(decoded, _TELEPHONE_RATE, SAMPLE_RATE).astype(np.float32)


@dataclass(frozen=True, kw_only=True)
class Conditions:
    """What to do to the recordings, beside the telephone."""

    snrs_db: Sequence[float]
    noises: tuple[Source, ...] = ()


def chosen_conditions(snrs_db: Sequence[float], noises: Sequence[Path]) -> Conditions:
    """Check the levels and the files or folders of noise that a user gave. Either may be empty."""
    low, high = _SNR_LIMITS_DB
    if not all(low <= level <= high for level in snrs_db):
        raise SottovoceError(f"--snr: must be from {low} to {high} dB.")
    return Conditions(snrs_db=tuple(snrs_db) or _USUAL_SNRS_DB, noises=_noises(noises))


def _noises(paths: Sequence[Path]) -> tuple[AudioFile, ...]:
    found = [file for path in paths for file in (audio_files(path) if path.is_dir() else [path])]
    if paths and not found:
        raise SottovoceError(f"{paths[0]}: holds no audio. Give --noise a sound file or a folder of them.")
    for path in found:
        try:
            list(AudioFile(path).samples())
        except UnusableAudioError as error:
            raise SottovoceError(f"{path}: cannot be used as noise: {error}") from error
    return tuple(AudioFile(path) for path in found)


def under_conditions(
    dataset: Dataset, scorer: Scorer, tested: Rows, conditions: Conditions, progress: Progress
) -> dict[str, Any]:
    """Return JSON data on a sample of the labelled recordings: clean, noisy and by telephone."""
    labelled = dataset.metadata.labelled(tested, scorer.settings.tasks)
    usable = [row for row in labelled if dataset.recordings[row].source.has_waveform]
    if not usable:
        return {"not_measurable": "no recording has both a waveform and a label for this model"}
    rows = sampled(usable, _MOST_RECORDINGS)
    metadata, clean = dataset.metadata.take(rows), dataset.outputs(scorer, rows)
    kind = "Recorded" if conditions.noises else "Synthetic pink"
    names = {snr: f"{kind} noise, SNR {snr:g} dB" for snr in conditions.snrs_db} | {None: "Telephone band"}
    results = [{"name": "Clean", **_compared(metadata, clean.scores, clean)}]
    for snr, name in names.items():
        sources = [Degraded(dataset.recordings[row].source, snr, conditions.noises) for row in rows]
        each = [
            scorer.score(scorer.frames(source, found), found.voiced).scores
            if isinstance(found, Features)
            else {}
            for source, found in zip(sources, extract_many(sources, scorer.front_end, progress), strict=True)
        ]
        tasks = scorer.settings.task_list
        silent = {name: np.nan for task in tasks for name in task.outputs}
        scores = {task.name: np.array([scores_of(task, found or silent) for found in each]) for task in tasks}
        results.append({"name": name, **_compared(metadata, scores, clean)})
    return {"recordings": len(rows), "each": results}


def _compared(metadata: Metadata, scores: Mapping[str, Numbers], clean: Outputs) -> dict[str, Any]:
    """Measure the recordings in which the VAD still finds speech, against the same ones clean."""
    scored, tasks = np.flatnonzero(np.isfinite(np.column_stack(list(scores.values()))).all(axis=1)), {}
    for task in scores:
        if (bootstrap := Bootstrap(task, metadata.take(scored))).cases.rows:
            kind, threshold = bootstrap.task.kind, clean.thresholds.get(task)
            now, before = (
                bootstrap.estimates(each[task][scored], threshold) for each in (scores, clean.scores)
            )
            tasks[task] = {
                "figures": as_json({key: now[key] for key in HEADLINE[kind]}),
                "auc_change": now["auc"].against(before["auc"]),
                "change": now[PRIMARY[kind]].against(before[PRIMARY[kind]]),
                "coverage_by_label": _coverage_by_label(metadata, task, scored),
            }
    return {"coverage": len(scored) / len(metadata.person), "tasks": tasks}


def _coverage_by_label(metadata: Metadata, task: str, scored: Rows) -> dict[str, float]:
    """Return the share of each label's recordings that were scored."""
    was_scored = defaultdict(list)
    for row in np.flatnonzero(np.isfinite(metadata.labels[task])):
        was_scored[label_name(metadata.tasks[task], metadata.labels[task][row])].append(row in scored)
    return {label: float(np.mean(was_scored[label])) for label in sorted(was_scored)}
