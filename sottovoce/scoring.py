"""The rows of ``score`` and ``embed``. The commands print them as CSV, and the API returns DataFrames."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from sottovoce.audio.channels import SEVERAL_VOICES, Channel
from sottovoce.audio.decode import SILENT_AUDIO, scan
from sottovoce.audio.sound_types import SoundType, sound_type_of
from sottovoce.audio.sources import AudioFile
from sottovoce.corpora.manifest import manifest_items, manifest_people
from sottovoce.corpora.memory_tables import memory_table
from sottovoce.corpora.tables import OTHER_FORMATS, TABLE_SUFFIXES
from sottovoce.errors import SottovoceError, UnusableAudioError
from sottovoce.progress import Progress
from sottovoce.runtime.bundle import Bundle
from sottovoce.runtime.codes import STATE_VALUES, hex_code
from sottovoce.runtime.recordings import EncodedRecording, encode_recordings

Cell = str | int | float | None

UNLIKE_TRAINING = "unlike_training"
_RELEASED = ("agitation", "depression")  # always columns, whichever tasks a model has
_WIDTH = 128
_TOO_LITTLE = "the VAD passed too little of it to score."
_NOT_SPEECH = (
    "the VAD's gate leaves it out. Held vowels need a model trained with `front_end: {gate: voice}`."
)
_EMBEDDINGS_IDENTIFY = (
    "Embeddings identify people, as a voiceprint does, and no privacy guarantee covers them. "
    "Keep them as you keep the recordings."
)
_CODES_REVEAL = (
    "A code holds the scores, and may reveal more about the speaker. No privacy guarantee covers it. "
    "Before you share codes, read the leakage in the model's report."
)


class Rows(NamedTuple):
    """A table whose rows are computed as they are read. An empty cell is ``None``."""

    header: list[str]
    rows: Iterator[list[Cell]]


class NamedAudio(NamedTuple):
    """A recording, and its name as the user gave it."""

    name: str
    source: AudioFile


class _Result(NamedTuple):
    name: str
    seconds: float | None  # of speech; None if the recording could not be read
    encoded: EncodedRecording | None  # if it has speech


def named_audio(
    paths: Sequence[str], channel: Channel | None, dictionary: Path | None, progress: Progress
) -> list[NamedAudio]:
    """Return each recording that these files, folders and manifests stand for."""
    found = [recording for path in paths for recording in _recordings_in(path, dictionary, progress)]
    return [NamedAudio(name, replace(source, channel=source.channel or channel)) for name, source in found]


def _recordings_in(name: str, dictionary: Path | None, progress: Progress) -> list[tuple[str, AudioFile]]:
    path = Path(name)
    if not path.is_dir():
        if _is_manifest(path) or path.suffix.lower() in OTHER_FORMATS:
            return manifest_items(path, progress, dictionary)
        return [(name, AudioFile(path))]
    files, passed_over = scan(path)
    if passed_over:
        progress.note(passed_over)
    if not files:
        raise SottovoceError(
            f"{path}: holds no audio files. Give a folder of audio or video, or name the files themselves."
        )
    return [(str(file), AudioFile(file)) for file in files]


def participants_of(manifests: Sequence[str], dictionary: Path | None) -> list[str]:
    """Return whose each recording of ``named_audio`` is."""
    people = []
    for path in map(Path, manifests):
        if path.is_dir() or not _is_manifest(path):
            raise SottovoceError(
                f"{path}: does not say whose recordings it holds. "
                "For a row for each participant, give a manifest with path and participant columns."
            )
        people += manifest_people(path, dictionary)
    return people


def _is_manifest(path: Path) -> bool:
    return path.suffix.lower() in TABLE_SUFFIXES or memory_table(path) is not None


def unlike_training(bundle: Bundle, encoded: EncodedRecording) -> str | None:
    """Return a warning if a recording's type of sound is none that the model was trained on."""
    found = sound_type_of(encoded.features, bundle.scorer.front_end)
    if found is None or found in bundle.sound_types:
        return None
    expected = " or ".join(one.described for one in SoundType if one in bundle.sound_types)
    return f"it is mostly {found.described}, but the model is for {expected}. Its scores mean nothing."


@dataclass
class Scoring:
    """A model and some recordings. Faults and warnings go to ``progress``.

    Args:
        keep: Add the recordings' features to the feature cache. Otherwise it is only read.
    """

    bundle: Bundle
    recordings: Sequence[NamedAudio]
    progress: Progress
    keep: bool = False
    _flagged: int = field(default=0, init=False)

    def by_recording(self) -> Rows:
        """Return a row of scores for each recording."""
        header = ["path", "speech_seconds", *_RELEASED, *self._own_outputs, UNLIKE_TRAINING]
        return Rows(header, map(self._recording_row, self._results()))

    def by_window(self) -> Rows:
        """Return a row for each window of speech, with its state code and its recording's flag."""
        header = ["path", "start", *_RELEASED, "code", *self._own_outputs, UNLIKE_TRAINING]
        return Rows(header, (row for result in self._results() for row in self._window_rows(result)))

    def by_participant(self, people: Sequence[str]) -> Rows:
        """Return each person's mean scores, and how many of their recordings are flagged.

        Args:
            people: Whose each recording is. One that is listed twice for a person counts once.
        """
        counts = ["participant", "recordings", "speech_seconds"]
        return Rows([*counts, *_RELEASED, *self._own_outputs, UNLIKE_TRAINING], self._person_rows(people))

    def embeddings(self) -> Rows:
        """Return each recording's mean encoder output."""
        self.progress.warn(_EMBEDDINGS_IDENTIFY)
        header = ["path", *(f"e{index}" for index in range(_WIDTH))]
        return Rows(header, map(_embedding_row, self._results()))

    def codes(self) -> Rows:
        """Return each recording's mean state code."""
        self.progress.warn(_CODES_REVEAL)
        header = ["path", *(f"c{index}" for index in range(STATE_VALUES))]
        return Rows(header, map(self._code_row, self._results()))

    def _code_row(self, result: _Result) -> list[Cell]:
        if result.encoded is None:
            return [result.name, *[None] * STATE_VALUES]
        codes = result.encoded.scored_by(self.bundle.scorer).codes
        return [result.name, *codes.mean(axis=0).tolist()]

    @property
    def _own_outputs(self) -> list[str]:
        return [name for name in self.bundle.scorer.settings.outputs if name not in _RELEASED]

    def _recording_row(self, result: _Result) -> list[Cell]:
        name, seconds, encoded = result
        scores = encoded.scored_by(self.bundle.scorer).scores if encoded else {}
        flag = self._flag(name, encoded) if encoded else None
        return [name, seconds, *map(scores.get, (*_RELEASED, *self._own_outputs)), flag]

    def _window_rows(self, result: _Result) -> Iterator[list[Cell]]:
        name, _, encoded = result
        if not encoded:
            return
        scored = encoded.scored_by(self.bundle.scorer)
        flag = self._flag(name, encoded)
        for index, start in enumerate(scored.starts.tolist()):
            scores = {output: float(values[index]) for output, values in scored.window_scores.items()}
            code = hex_code(scored.codes[index])
            yield [name, start, *map(scores.get, _RELEASED), code, *map(scores.get, self._own_outputs), flag]

    def _person_rows(self, people: Sequence[str]) -> Iterator[list[Cell]]:
        rows_by_person: dict[str, dict[AudioFile, list[Cell]]] = {person: {} for person in people}
        for person, recording, result in zip(people, self.recordings, self._results(), strict=True):
            if result.encoded:
                rows_by_person[person][recording.source] = self._recording_row(result)
        for person, rows in rows_by_person.items():
            if not rows:
                yield [person, 0, 0.0, *[None] * len((*_RELEASED, *self._own_outputs)), None]
                continue
            _, seconds, *scores, flags = zip(*rows.values(), strict=True)
            yield [person, len(rows), sum(seconds), *map(_mean, scores), sum(flags)]

    def _flag(self, name: str, encoded: EncodedRecording) -> int:
        warning = unlike_training(self.bundle, encoded)
        if warning:
            self._flagged += 1
            self.progress.warn(f"{name}: {warning}")
        return int(warning is not None)

    def _results(self) -> Iterator[_Result]:
        """Yield each recording in order, and tell of its faults. Raise at the end if none could be read."""
        for warning in self.bundle.warnings():
            self.progress.warn(warning)
        sources = [recording.source for recording in self.recordings]
        encoded = encode_recordings(self.bundle.scorer, sources, self.progress, keep=self.keep)
        skipped = 0
        for recording, found in zip(self.recordings, encoded, strict=True):
            if isinstance(found, UnusableAudioError):
                result = self._unreadable(recording.name, str(found))
            else:
                result = self._read(recording.name, found)
            skipped += result.seconds is None
            yield result
        if skipped == len(sources):
            raise SottovoceError("No recording could be read. Cure the faults above, and run again.")
        if skipped:
            self.progress.warn(f"Skipped {skipped} of {len(sources)} recordings.")
        if self._flagged:
            self.progress.warn(
                f"Input unlike the training data: {self._flagged} of {len(sources)} recordings. "
                f"The column {UNLIKE_TRAINING} marks them."
            )

    def _unreadable(self, name: str, reason: str) -> _Result:
        if reason == SILENT_AUDIO:  # a true answer: there is no speech in it
            self.progress.note(f"No speech in {name}: {reason}")
            return _Result(name, 0.0, None)
        if reason.startswith(SEVERAL_VOICES):
            reason += " --channel names it too."
        self.progress.note(f"Skipped {name}: {reason}")
        return _Result(name, None, None)

    def _read(self, name: str, encoded: EncodedRecording) -> _Result:
        for warning in encoded.features.warnings:
            self.progress.warn(f"{name}: {warning}")
        if encoded.embeddings is None:
            reason = _NOT_SPEECH if self.bundle.scorer.front_end.gate == "speech" else _TOO_LITTLE
            self.progress.note(f"No speech in {name}: {reason}")
            return _Result(name, 0.0, None)
        return _Result(name, encoded.features.speech_seconds, encoded)


def _embedding_row(result: _Result) -> list[Cell]:
    if result.encoded is None or result.encoded.embeddings is None:
        return [result.name, *[None] * _WIDTH]
    first_member = result.encoded.embeddings[0]
    return [result.name, *first_member.mean(axis=0).tolist()]


def _mean(scores: Iterable[float | None]) -> float | None:
    known = [score for score in scores if score is not None]
    return fmean(known) if known else None
