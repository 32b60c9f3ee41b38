"""What a model gives for each of many recordings. An encoder that models share runs only once."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from sottovoce.audio.cache import FeatureCache
from sottovoce.audio.features import Features
from sottovoce.audio.frontend import Floats, FrontEnd
from sottovoce.audio.windows import cut, levelled, window_starts
from sottovoce.corpora.speech import Speaker
from sottovoce.evaluation.metadata import BySite, Rows, Split, each_recording, metadata_of
from sottovoce.evaluation.metrics import Numbers, scores_of
from sottovoce.models.inputs.base import Input
from sottovoce.models.inputs.mel import EncodedMel
from sottovoce.progress import SILENT, Progress
from sottovoce.runtime.scorer import Scorer
from sottovoce.tasks import DataSpec

_WINDOWS_AT_ONCE = 64
_ENCODERS_KEPT = 10
_MOST_WIDE_WINDOWS = 200_000

_Encode = Callable[[Floats], Floats]


@dataclass(frozen=True, kw_only=True, eq=False)
class Outputs:
    """All that a model shows of some recordings: an item of each sequence for each."""

    codes: Sequence[np.ndarray]  # (windows, values)
    window_scores: Mapping[str, Sequence[np.ndarray]]  # by task: (windows,), or (windows, classes)
    scores: Mapping[str, Numbers]
    votes: Sequence[Mapping[str, np.ndarray]] = ()  # as ``Scorer.votes`` gives them
    thresholds: Mapping[str, float] = field(default_factory=dict)  # those that the model stores

    @classmethod
    def averaged(
        cls, codes: Sequence[np.ndarray], window_scores: Mapping[str, Sequence[np.ndarray]]
    ) -> "Outputs":
        """Return the outputs of one model that scores a recording by the mean of its windows."""
        scores = {
            task: np.array([w.mean(axis=0) for w in windows], np.float64)
            for task, windows in window_scores.items()
        }
        return cls(codes=codes, window_scores=window_scores, scores=scores)

    def shown(self) -> list[np.ndarray]:
        """Return what an eavesdropper on a device sees: each window's code, then its scores."""
        return [
            np.column_stack(parts) for parts in zip(self.codes, *self.window_scores.values(), strict=True)
        ]


class Dataset:
    """Recordings that have speech, in the order of ``metadata``, and inference on them."""

    def __init__(
        self,
        sites: BySite,
        spec: DataSpec,
        front_end: FrontEnd,
        model_input: Input,
        cache: FeatureCache,
        progress: Progress = SILENT,
    ) -> None:
        self.metadata = metadata_of(sites, spec)
        self.ids = [person.id for person, _, _ in each_recording(sites)]
        self.recordings = [recording for _, recording, _ in each_recording(sites)]
        self.everyone: Rows = np.arange(len(self.recordings))
        self.front_end = front_end
        self.entries = [entry for _, _, entry in each_recording(sites)]
        self._model_input, self._cache, self._progress = model_input, cache, progress
        self._speakers = [speaker for speakers in sites.values() for speaker in speakers]
        self._encoded: dict[bytes, dict[int, Floats]] = {}

    @cached_property
    def loudness_db(self) -> Numbers:
        """Each recording's level."""
        return np.array([loudness_db(entry.load()) for entry in self.entries])

    @cached_property
    def raw(self) -> list[Floats]:
        """The mean and deviation of each log-mel band, for each recording's windows."""
        found = []
        for features in (entry.load() for entry in self.entries):
            starts = self.thinned(window_starts(features.voiced, self.front_end))
            batches = (levelled(w, self.front_end) for w in self._cut(features.frames, starts))
            found.append(np.concatenate([np.hstack([w.mean(axis=1), w.std(axis=1)]) for w in batches]))
        return found

    def split(self, unseen: Iterable[Speaker]) -> Split:
        """Return these people's rows as the unseen ones, and all others as the known."""
        chosen = set(map(id, unseen))
        held = np.array([id(speaker) in chosen for speaker in self._speakers for _ in speaker.entries])
        return Split(np.flatnonzero(~held), np.flatnonzero(held))

    def speakers(self, rows: Rows) -> list[Speaker]:
        """Return the people who made these recordings."""
        return [self._speakers[person] for person in np.unique(self.metadata.person[rows]).tolist()]

    def thinned(self, windows: np.ndarray) -> np.ndarray:
        """Return a recording's share of windows, evenly spread, which bounds the memory of a wide view."""
        return windows[:: -(-len(windows) // max(2, _MOST_WIDE_WINDOWS // len(self.entries)))]

    def windows(self, row: int) -> Iterator[Floats]:
        """Yield one recording's windows as a model takes them, a few at a time."""
        entry = self.entries[row]
        frames = self._model_input.frames(self.recordings[row].source, entry, self._cache)
        return map(
            self._model_input.level, self._cut(frames, window_starts(entry.load().voiced, self.front_end))
        )

    def mels(self, row: int) -> Iterator[Floats]:
        """Yield the same windows as log-mels, whatever the model takes."""
        features = self.entries[row].load()
        starts = window_starts(features.voiced, self.front_end)
        return (levelled(windows, self.front_end) for windows in self._cut(features.frames, starts))

    def embeddings(self, encode: _Encode, rows: Rows) -> list[Floats]:
        """Return the encoder's output for each window of these recordings."""
        known = self._known_for(encode)
        missing = [row for row in rows.tolist() if row not in known]
        cached = self._model_input
        if missing and isinstance(cached, EncodedMel) and self._mark(cached.encode) == self._mark(encode):
            known |= {row: np.array(cached.embeddings(self.entries[row], self._cache)) for row in missing}
        elif missing:
            for row in self._progress.track(missing, "Scoring recordings", len(missing)):
                known[row] = np.concatenate([encode(windows) for windows in self.windows(row)])
        return [known[row] for row in rows.tolist()]

    def outputs(self, scorer: Scorer, rows: Rows) -> Outputs:
        """Return what ``scorer.score`` gives for each of these recordings."""
        by_member = [
            [m.heads.read(windows) for windows in self.embeddings(m.encode, rows)] for m in scorer.members
        ]
        each = [
            {name: np.array([reading.scores[name] for reading in readings]) for name in readings[0].scores}
            for readings in zip(*by_member, strict=True)
        ]
        votes, tasks = [scorer.votes(scores) for scores in each], scorer.settings.task_list
        verdicts = [scorer.verdict(cast) for cast in votes]
        return Outputs(
            codes=[reading.codes for reading in by_member[0]],
            window_scores={t.name: [t.calibrated(scores_of(t, s).mean(axis=0)) for s in each] for t in tasks},
            scores={t.name: np.array([scores_of(t, verdict) for verdict in verdicts]) for t in tasks},
            votes=votes,
            thresholds={task.name: task.threshold for task in tasks},
        )

    def _mark(self, encode: _Encode) -> bytes:
        """Two encoders that give the same 128 numbers for a window, to the last bit, are taken for one."""
        return encode(next(self.windows(0))[:1]).tobytes()

    def _known_for(self, encode: _Encode) -> dict[int, Floats]:
        mark = self._mark(encode)
        self._encoded[mark] = self._encoded.pop(mark, {})
        if len(self._encoded) > _ENCODERS_KEPT:
            del self._encoded[next(iter(self._encoded))]
        return self._encoded[mark]

    def _cut(self, frames: np.ndarray, starts: Rows) -> Iterator[Floats]:
        for first in range(0, len(starts), _WINDOWS_AT_ONCE):
            yield cut(frames, starts[first : first + _WINDOWS_AT_ONCE], self.front_end.window_frames)


def loudness_db(features: Features) -> float:
    """Return the mean power of a recording's speech, as the microphone gave it."""
    speech = features.frames[features.voiced].astype(np.float64)
    return float(10 * np.log10((10 ** (speech / 10)).sum(axis=1).mean()))
