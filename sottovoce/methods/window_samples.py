"""One person's windows, and the sample of them that a round trains on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray

from sottovoce.audio.cache import CacheEntry, FeatureCache
from sottovoce.audio.frontend import Floats, FrontEnd
from sottovoce.audio.rooms import across_a_room
from sottovoce.audio.windows import cut, window_starts
from sottovoce.corpora.cohort import Participant, Recording
from sottovoce.corpora.speech import Speaker
from sottovoce.errors import SottovoceError
from sottovoce.methods.disk_cache import DiskArray, DiskCache
from sottovoce.methods.learner import Learner, detail_count
from sottovoce.methods.mine import in_segments
from sottovoce.methods.objective import ParticipantAudio
from sottovoce.methods.tmae import Tmae
from sottovoce.models.encoders.base import WIDTH, Backbone
from sottovoce.models.inputs.base import Input
from sottovoce.models.inputs.mel import EncodedMel
from sottovoce.models.text import text_features
from sottovoce.privacy.randomness import generator_for
from sottovoce.study.schema import Stage
from sottovoce.tasks import AGITATION, Task

Rows = NDArray[np.int64]

# How many of a person's windows also keep their input and their steps before pooling.
_WINDOWS_WITH_STEPS = 8
_WINDOWS_WITH_STEPS_IF_COSTLY = 2
_ENCODED_AT_ONCE = 128
_FIRST = np.zeros(1, np.int64)
_NO_STEPS = {"windows": np.zeros((0, 1, 1), np.float32), "steps": np.zeros((0, 1, WIDTH), np.float32)}


@dataclass(kw_only=True, eq=False)
class PersonWindows:
    """The windows of one participant, in order. Nothing in it depends on anybody else.

    Args:
        read: Gives the model's input for some windows.
        recording: For each window, which recording it is from.
        follows: For each window, whether it carries on from the one before.
        rows: For each recording, its visit, its labels and the objectives' facts.
        embeddings: Gives every window's embedding, where the feature cache holds a costly encoder's.
        cached_steps: Likewise gives some windows' steps, from their rows, their input and the encoder.
        mask: T-MAE's mask, where it is fixed so that such an encoder runs on it only once.
        needs_steps: Some objective reads the input or the steps.
    """

    id: str
    read: Callable[[Rows], Floats]
    recording: Rows
    follows: NDArray[np.bool_]
    rows: dict[str, np.ndarray]
    embeddings: Callable[[], Floats] | None = None
    cached_steps: Callable[[Rows, Floats, Callable[[Floats], Floats]], Floats] | None = None
    mask: NDArray[np.uint8] | None = None
    needs_steps: bool = True
    encoded_by: object = None  # names the encoder whose output is held
    _encoded: dict[str, np.ndarray | DiskArray] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.recording)

    @torch.no_grad()
    def encode(
        self,
        encoder: Backbone,
        disk_cache: DiskCache | None = None,
        device: str = "cpu",
        *,
        key: object = None,
    ) -> None:
        """Run a frozen encoder once, so that rounds need not."""

        def encoded(windows: Floats) -> list[Floats]:
            return [values.cpu().numpy() for values in encoder(torch.from_numpy(windows).to(device))]

        if self.embeddings:
            arrays = {"embedding": self.embeddings()}
        else:
            batches = np.array_split(np.arange(len(self)), -(-len(self) // _ENCODED_AT_ONCE))
            arrays = {"embedding": np.concatenate([encoded(self.read(rows))[1] for rows in batches])}
        if self.needs_steps:
            arrays |= self._encoded_steps(lambda windows: encoded(windows)[0])
        self._encoded = {
            name: disk_cache.keep(array) if disk_cache else array for name, array in arrays.items()
        }
        self.encoded_by = key

    def has_label(self, tasks: Sequence[str]) -> bool:
        """Say whether any recording has a label for one of these tasks."""
        return any(np.isfinite(self.rows[task]).any() for task in tasks)

    def all_embeddings(self) -> Floats:
        """Return (windows, 128), once ``encode`` has run."""
        return self._encoded["embedding"][:]

    def sample(
        self, stage: Stage, run: int, rng: np.random.Generator, segments: int | None = None
    ) -> dict[str, np.ndarray]:
        """Draw a few single windows, then runs of consecutive ones. Everyone gives the same number.

        Args:
            segments: As ``Learner.segments`` gives it.
        """
        count = len(self)
        singles = _cycled(rng.permutation(len(self._windows_with_steps)), detail_count(stage))
        rest = stage.windows_per_person - len(singles)
        firsts = _cycled(rng.permutation(np.arange(0, count, run)), -(-rest // run)) + rng.integers(run)
        runs = (firsts[:, None] + np.arange(run)).ravel()[:rest] % count
        picked = np.concatenate([self._windows_with_steps[singles], runs])
        recording = self.recording[picked]
        data = {name: values[recording] for name, values in self.rows.items()}
        data["recording"] = recording
        data["follows"] = self.follows[picked]
        data["follows"][0] = False
        data["follows"][1:] &= picked[1:] == picked[:-1] + 1
        if stage.train.get("encoder"):
            return data | {"windows": self.read(picked)}
        return data | self._steps_of(singles, segments) | {"embedding": self._encoded["embedding"][picked]}

    def _encoded_steps(self, steps_of: Callable[[Floats], Floats]) -> dict[str, np.ndarray]:
        """Return a few windows, their steps before pooling, and those of the first under T-MAE's mask."""
        rows = self._windows_with_steps
        windows = self.read(rows)
        inputs = windows
        if self.mask is not None:
            rows = np.append(rows, rows[0])
            inputs = np.concatenate([windows, windows[:1] * (1 - self.mask)])
        steps = self.cached_steps(rows, inputs, steps_of) if self.cached_steps else steps_of(inputs)
        return {"windows": windows, "steps": steps[: len(windows)], "masked_steps": steps[len(windows) :]}

    def _steps_of(self, singles: Rows, segments: int | None = None) -> dict[str, np.ndarray]:
        if not self.needs_steps or segments == 0:
            return _NO_STEPS
        if self.embeddings:
            singles = singles[:_WINDOWS_WITH_STEPS_IF_COSTLY]  # the rest repeat these
        if segments:
            return _NO_STEPS | {"steps": self._in_segments(segments)[singles]}
        arrays = {name: self._encoded[name][singles] for name in ("windows", "steps")}
        if self.mask is not None:
            arrays["tmae/window"] = self._encoded["windows"][_FIRST]
            arrays["tmae/mask"] = self.mask
            arrays["tmae/steps"] = self._encoded["masked_steps"][_FIRST]
        return arrays

    def _in_segments(self, segments: int) -> np.ndarray | DiskArray:
        """Return the steps pooled into a few parts, which are kept for later rounds."""
        name = f"steps in {segments} segments"
        if name not in self._encoded:
            steps = torch.tensor(self._encoded["steps"][:])
            self._encoded[name] = in_segments(steps, segments).contiguous().numpy()
        return self._encoded[name]

    @cached_property
    def _windows_with_steps(self) -> Rows:
        most = _WINDOWS_WITH_STEPS_IF_COSTLY if self.embeddings else _WINDOWS_WITH_STEPS
        return np.linspace(0, len(self) - 1, min(len(self), most)).round().astype(np.int64)


def _cycled(values: Rows, count: int) -> Rows:
    """Return what ``np.resize`` would, in a fraction of its time."""
    return values[np.arange(count) % len(values)]


# Bounds a person's memory and time however long they spoke. Windows are kept in runs, evenly spread.
_MOST_RUNS = 32
_RUN = 16


def speech_windows(
    speaker: Speaker,
    learner: Learner,
    model_input: Input,
    front_end: FrontEnd,
    cache: FeatureCache,
    rooms: float = 0,
) -> PersonWindows:
    """Return a person's windows of speech. ``rooms`` is the study's setting of that name."""
    each = [window_starts(entry.load().voiced, front_end) for entry in speaker.entries]
    recording = np.repeat(np.arange(len(each)), [len(found) for found in each])
    starts = np.concatenate(each)
    kept = np.arange(len(starts))
    if len(kept) > _MOST_RUNS * _RUN:
        kept = (
            np.linspace(0, len(kept) - _RUN, _MOST_RUNS).astype(np.int64)[:, None] + np.arange(_RUN)
        ).ravel()
    used, recording = np.unique(recording[kept], return_inverse=True)
    places = np.concatenate([np.arange(len(found)) for found in each])[kept]  # within each recording
    starts = starts[kept]
    entries = [speaker.entries[index] for index in used]
    person = replace(speaker.participant, recordings=tuple(speaker.participant.recordings[i] for i in used))

    def read(rows: Rows) -> Floats:
        windows = np.empty((len(rows), front_end.window_frames, model_input.columns), np.float32)
        for index in np.unique(recording[rows]):
            inside = recording[rows] == index
            frames = model_input.frames(person.recordings[index].source, entries[index], cache)
            windows[inside] = cut(frames, starts[rows[inside]], front_end.window_frames)
        return model_input.level(windows)

    follows = (np.diff(recording, prepend=-1) == 0) & (np.diff(kept, prepend=0) == 1)
    windows = PersonWindows(
        id=person.id,
        read=read,
        recording=recording,
        follows=follows,
        rows=_rows(person, learner, cache),
        needs_steps=learner.uses_steps,
    )
    if rooms:
        windows = _with_rooms(windows, rooms, front_end)
    if not isinstance(model_input, EncodedMel):
        return windows
    every_recording = windows.recording
    read_any = windows.read

    def entries_of(rows: Rows) -> list[CacheEntry]:
        return [entries[index] for index in every_recording[rows]]

    def embeddings() -> Floats:
        near = [
            model_input.embeddings(entry, cache)[places[recording == n]] for n, entry in enumerate(entries)
        ]
        far = np.arange(len(recording), len(every_recording))
        return np.concatenate([*near, model_input.embeddings_of(entries_of(far), read_any(far), cache)])

    windows.mask = fixed_mask(learner, person.id)
    windows.cached_steps = lambda rows, inputs, steps_of: model_input.steps(
        entries_of(rows), inputs, steps_of, cache
    )
    windows.embeddings = embeddings
    return windows


def _with_rooms(person: PersonWindows, share: float, front_end: FrontEnd) -> PersonWindows:
    """Append a share of the windows that have an agitation label, each as heard across a room.

    The room is drawn from the window's own values, so it depends on nobody else and can be cached.
    """
    labels = person.rows.get(AGITATION.name)
    if labels is None:
        return person
    labelled = np.flatnonzero(np.isfinite(labels[person.recording]))
    count = round(share * len(labelled))
    chosen = labelled[np.linspace(0, len(labelled), count, endpoint=False).astype(np.int64)]
    origins = np.concatenate([np.arange(len(person)), chosen])

    def read(rows: Rows) -> Floats:
        windows = person.read(origins[rows])
        for at in np.flatnonzero(rows >= len(person)):
            windows[at] = across_a_room(windows[at], front_end, generator_for(windows[at].tobytes(), "room"))
        return windows

    follows = np.concatenate([person.follows, np.zeros(count, bool)])
    return replace(person, read=read, recording=person.recording[origins], follows=follows)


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
        needs_steps=False,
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
