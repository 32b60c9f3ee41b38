"""The second half of pretraining: the sites' own objectives, on public voices and without noise."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.func import vmap

from sottovoce.audio.frontend import Floats
from sottovoce.methods.batches import batches
from sottovoce.methods.learner import Learner, block_of
from sottovoce.methods.sentences import fitting_sentences
from sottovoce.methods.window_samples import PersonWindows, Rows
from sottovoce.pretraining.crops import Clip, Crops
from sottovoce.pretraining.distil import windows_at
from sottovoce.privacy.step import Tensors
from sottovoce.progress import Progress
from sottovoce.study.schema import Stage
from sottovoce.tasks import BUILT_IN

# The encoder and the adapter stay as they are, so that the sites' adapter starts as no change at all.
STAGE = Stage(
    windows_per_person=48,
    train={"state": 1.0, "trait": 1.0, "mine.core": 1.0, "tmae.core": 0.1},
    objectives={
        "task": 1.0,
        "tmae": 0.1,
        "vib": 0.001,
        "mine": 0.01,
        "ussd": 0.01,
        "opl": 0.005,
        "stability": 0.3,
        "smoothness": 0.003,
    },
)
# An acted emotion labels each clip, so the loss is taken a window at a time.
TASK_SETTINGS = {"depression": 1, "pooled": False}
_VOICES_A_STEP = 16
_RIDGE = 0.25  # on the state's weights, since a handful of actors must not settle them
_STEP_OFFSETS = (0, 4)  # the two windows of a crop


def voice_rows(data: Crops) -> dict[str, Rows]:
    """Return the crops of each voice: one speaker at one speed."""
    speakers = [data.clips[clip].speaker.id for clip in data.clip]
    names = np.array([f"{speaker} {speed}" for speaker, speed in zip(speakers, data.speed, strict=True)])
    return {str(name): np.flatnonzero(names == name) for name in np.unique(names)}


def disentangle(
    learner: Learner, data: Crops, voices: Tensor, *, steps: int, rng: np.random.Generator, progress: Progress
) -> None:
    """Train the heads and the objectives' helpers. ``voices`` are the crops' speaker embeddings."""
    people = [_person_windows(name, rows, data, voices) for name, rows in voice_rows(data).items()]
    for person in people:
        person.encode(learner.model.encoder)

    def penalty(weights: Tensors) -> Tensor:
        rows = [
            weight for name, weight in weights.items() if name.startswith("model.state") and weight.dim() > 1
        ]
        return _RIDGE * torch.cat(rows).square().sum()

    train_heads(learner, STAGE, [people], penalty, steps=steps, rng=rng, progress=progress)


def train_heads(
    learner: Learner,
    stage: Stage,
    kinds: Sequence[Sequence[PersonWindows]],
    penalty: Callable[[Tensors], Tensor],
    *,
    steps: int,
    rng: np.random.Generator,
    progress: Progress,
) -> None:
    """Run a stage with Adam, each voice standing for a person. Each kind of voice has an equal share."""
    weights = {name: weight.requires_grad_() for name, weight in learner.weights([stage]).items()}
    groups = [{"params": [weights[n]], "lr": 3e-3 * stage.train.get(block_of(n), 1.0)} for n in weights]
    optimizer = torch.optim.Adam(groups)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for step in progress.track(range(steps), "Training the heads", steps):
        share = _VOICES_A_STEP // len(kinds)
        chosen = [people[index] for people in kinds for index in rng.permutation(len(people))[:share]]
        batch = next(batches(chosen, learner, stage, rng.bytes(16), slots=None))
        loss = vmap(learner.person_loss(stage, step / steps), in_dims=(None, 0))(weights, batch).mean()
        optimizer.zero_grad()
        (loss + penalty(weights)).backward()
        optimizer.step()  # the weights share their memory with the learner's
        schedule.step()


def _person_windows(name: str, crops: Rows, data: Crops, voices: Tensor) -> PersonWindows:
    def read(rows: Rows) -> Floats:
        frames = data.frames[crops[rows // 2]]
        first, second = (windows_at(frames, step).numpy() for step in _STEP_OFFSETS)
        return np.where((rows % 2 == 0)[:, None, None], first, second)

    return voice_windows(name, [data.clips[index] for index in data.clip[crops]], voices[crops].numpy(), read)


def voice_windows(
    name: str, clips: Sequence[Clip], voices: Floats, read: Callable[[Rows], Floats]
) -> PersonWindows:
    """Return a voice as a person with two windows a crop, given each crop's clip and speaker embedding."""
    rows = {f"facts/{objective}": np.empty((len(clips), 0), np.float32) for objective in STAGE.active}
    rows["facts/mine"] = np.array([fitting_sentences(clip.speaker) for clip in clips], np.float32)
    rows["facts/ussd"] = voices
    rows |= {
        task: np.array([clip.shares.get(task, np.nan) for clip in clips], np.float32) for task in BUILT_IN
    }
    windows = np.arange(2 * len(clips))
    # Every crop has its own room and microphone, so each counts as a visit.
    visits = {"visit": np.arange(len(clips))}
    return PersonWindows(
        id=name, read=read, recording=windows // 2, follows=windows % 2 == 1, rows={**rows, **visits}
    )
