"""One person's windows, and the sample of them that a round trains on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray

from sottovoce.audio.cache import FeatureCache
from sottovoce.audio.frontend import Floats, FrontEnd
from sottovoce.audio.windows import cut, window_starts
from sottovoce.corpora.cohort import Participant, Recording
from sottovoce.corpora.speech import Speaker
from sottovoce.errors import SottovoceError
from sottovoce.methods.disk_cache import DiskArray, DiskCache
from sottovoce.methods.learner import Learner, detail_count
from sottovoce.methods.objective import ParticipantAudio
from sottovoce.methods.tmae import Tmae
from sottovoce.models.backbones.base import Backbone
from sottovoce.models.inputs.base import Input
from sottovoce.models.inputs.mel import EncodedMel
from sottovoce.models.text import text_features
from sottovoce.privacy.randomness import generator_for
from sottovoce.study.schema import Stage
from sottovoce.tasks import Task

Rows = NDArray[np.int64]

_DETAILED = 8  # windows a person whose input and unpooled steps are kept
_DETAILED_IF_COSTLY = 2
_ENCODED_AT_ONCE = 128
_FIRST = np.zeros(1, np.int64)


@dataclass(kw_only=True)
class PersonWindows:
    """The windows of one participant, in order. Nothing in it depends on anybody else."""

    id: str
    read: Callable[[Rows], Floats]  # the model's input for these windows
    recording: Rows  # for each window
    follows: NDArray[np.bool_]  # for each window
    rows: dict[str, np.ndarray]  # for each recording: visit, labels and the objectives' facts
    embeddings: Callable[[], Floats] | None = None  # of every window, if a costly encoder's are cached
    mask: NDArray[np.uint8] | None = (
        None  # T-MAE's, if it is fixed so that such an encoder hears it only once
    )
    _encoded: dict[str, np.ndarray | DiskArray] = field(default_factory=dict)

    @torch.no_grad()
    def encode(self, encoder: Backbone, disk_cache: DiskCache | None = None, device: str = "cpu") -> None:
        """Run a frozen encoder once, so that rounds need not."""

        def encoded(windows: Floats) -> list[Floats]:
            return [values.cpu().numpy() for values in encoder(torch.from_numpy(windows).to(device))]

        if self.embeddings:
            windows = self.read(self._detailed)
            masked = windows[:0] if self.mask is None else windows[:1] * (1 - self.mask)
            steps, masked_steps = np.split(encoded(np.concatenate([windows, masked]))[0], [len(windows)])
            arrays = {
                "embedding": self.embeddings(),
                "windows": windows,
                "steps": steps,
                "masked_steps": masked_steps,
            }
        else:
            count = len(self.recording)
            parts: dict[str, list[Floats]] = {"embedding": [], "windows": [], "steps": []}
            for rows in np.array_split(np.arange(count), -(-count // _ENCODED_AT_ONCE)):
                windows, kept = self.read(rows), np.isin(rows, self._detailed)
                steps, embedding = encoded(windows)
                parts["embedding"].append(embedding)
                parts["windows"].append(windows[kept])
                parts["steps"].append(steps[kept])
            arrays = {name: np.concatenate(pieces) for name, pieces in parts.items()}
        self._encoded = {
            name: disk_cache.keep(array) if disk_cache else array for name, array in arrays.items()
        }

    def sample(self, stage: Stage, run: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
        """Draw a few single windows, then runs of consecutive ones. Everyone gives the same number."""
        count, detailed = len(self.recording), self._detailed
        singles = np.resize(rng.permutation(len(detailed)), detail_count(stage))
        rest = stage.windows_per_person - len(singles)
        firsts = np.resize(rng.permutation(np.arange(0, count, run)), -(-rest // run)) + rng.integers(run)
        picked = np.concatenate(
            [detailed[singles], (firsts[:, None] + np.arange(run)).ravel()[:rest] % count]
        )
        recording = self.recording[picked]
        data = {name: values[recording] for name, values in self.rows.items()} | {"recording": recording}
        data["follows"] = self.follows[picked] & (np.diff(picked, prepend=count) == 1)
        if stage.train.get("encoder"):
            return data | {"windows": self.read(picked)}
        singles = singles[:_DETAILED_IF_COSTLY] if self.embeddings else singles  # the rest repeat these
        detail = {name: self._encoded[name][singles] for name in ("windows", "steps")}
        if self.mask is not None:
            unmasked, steps = (self._encoded[name][_FIRST] for name in ("windows", "masked_steps"))
            detail |= {"unmasked": unmasked, "mask": self.mask, "masked_steps": steps}
        return data | detail | {"embedding": self._encoded["embedding"][picked]}

    @cached_property
    def _detailed(self) -> Rows:
        count, most = len(self.recording), _DETAILED_IF_COSTLY if self.embeddings else _DETAILED
        return np.linspace(0, count - 1, min(count, most)).round().astype(np.int64)


# Bounds a person's memory and time however long they spoke. Windows are kept in runs, evenly spread.
_MOST_RUNS, _RUN = 32, 16


def speech_windows(
    speaker: Speaker,
    learner: Learner,
    model_input: Input,
    front_end: FrontEnd,
    cache: FeatureCache,
) -> PersonWindows:
    """Return a person's windows of speech."""
    each = [window_starts(entry.load().voiced, front_end) for entry in speaker.entries]
    recording, starts = np.repeat(np.arange(len(each)), [len(found) for found in each]), np.concatenate(each)
    kept = np.arange(len(starts))
    if len(kept) > _MOST_RUNS * _RUN:
        kept = (
            np.linspace(0, len(kept) - _RUN, _MOST_RUNS).astype(np.int64)[:, None] + np.arange(_RUN)
        ).ravel()
    used, recording = np.unique(recording[kept], return_inverse=True)
    places = np.concatenate([np.arange(len(found)) for found in each])[kept]  # within each recording
    starts, entries = starts[kept], [speaker.entries[index] for index in used]
    person = replace(speaker.participant, recordings=tuple(speaker.participant.recordings[i] for i in used))

    def read(rows: Rows) -> Floats:
        windows = np.empty((len(rows), front_end.window_frames, model_input.columns), np.float32)
        for index in np.unique(recording[rows]):
            inside = recording[rows] == index
            frames = model_input.frames(person.recordings[index].source, entries[index], cache)
            windows[inside] = cut(frames, starts[rows[inside]], front_end.window_frames)
        return model_input.level(windows)

    follows = (np.diff(recording, prepend=-1) == 0) & (np.diff(kept, prepend=0) == 1)
    pool = PersonWindows(
        id=person.id, read=read, recording=recording, follows=follows, rows=_rows(person, learner, cache)
    )
    if isinstance(model_input, EncodedMel):
        pool.mask = fixed_mask(learner, person.id)
        pool.embeddings = lambda: np.concatenate(
            [model_input.embeddings(entry, cache)[places[recording == n]] for n, entry in enumerate(entries)]
        )
    return pool


def fixed_mask(learner: Learner, person: str) -> NDArray[np.uint8] | None:
    """Return one T-MAE mask for this person, as (1, frames, columns), if the study has T-MAE."""
    if not isinstance(tmae := learner.terms.get(Tmae.name), Tmae):
        return None
    noise = generator_for(b"mask", person).standard_normal((1, tmae.noise_size(1)), np.float32)
    return tmae.mask(torch.from_numpy(noise)).numpy().astype(np.uint8)


def text_windows(
    person: Participant, learner: Learner, model: str, cache: FeatureCache
) -> PersonWindows | None:
    """Return a person's transcripts as windows of one frame, or ``None`` if they have none."""
    recordings = tuple(recording for recording in person.recordings if recording.transcript)
    if not recordings:
        return None
    features = text_features(model, [recording.transcript or "" for recording in recordings])
    return PersonWindows(
        id=person.id,
        read=lambda rows: features[rows, None],
        recording=np.arange(len(recordings)),
        follows=np.zeros(len(recordings), bool),
        rows=_rows(replace(person, recordings=recordings), learner, cache),
    )


def _rows(person: Participant, learner: Learner, cache: FeatureCache) -> dict[str, np.ndarray]:
    rows = {task.name: _labels(person.recordings, task) for task in learner.model.task_list}
    rows["visit"] = np.unique(
        [recording.session or "" for recording in person.recordings], return_inverse=True
    )[1]
    for name, term in learner.terms.items():
        facts = rows[f"facts/{name}"] = np.asarray(term.describe(ParticipantAudio(person, cache)), np.float32)
        if facts.ndim != 2 or len(facts) != len(person.recordings):
            raise SottovoceError(
                f"The objective {name}: describe must return one row of numbers a recording."
            )
    return rows


def _labels(recordings: Sequence[Recording], task: Task) -> np.ndarray:
    """From 0 to 1 or a class's index, and NaN where there is none."""
    return task.share(np.array([recording.label(task.name) for recording in recordings], np.float32))
