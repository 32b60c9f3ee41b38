"""Public voices encoded by the whisper-tiny backbone: each crop once clean, and once degraded."""

import hashlib
import itertools
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import soxr
import torch

from sottovoce.audio.cache import FeatureCache
from sottovoce.audio.frontend import SAMPLE_RATE, Floats, FrontEnd, log_mel
from sottovoce.audio.windows import levelled
from sottovoce.corpora.synthetic.augment import SPEEDS, degraded
from sottovoce.models.encoders.whisper import WhisperTiny
from sottovoce.models.public import public_weights
from sottovoce.models.speakers import Distilled
from sottovoce.pretraining.crops import Clip
from sottovoce.pretraining.whisper import converted, round_weights
from sottovoce.privacy.threads import thread_pool
from sottovoce.progress import Progress
from sottovoce.storage.formats import DamagedError, Format

_FORMAT = Format(version=1, cure="It will be computed again.")
_FRONT_END = FrontEnd()
_HOP, _WINDOW = _FRONT_END.hop_samples, _FRONT_END.window_frames * _FRONT_END.hop_samples
_ACTED_SHARE = 1 / 3  # of the crops, for speakers with emotion labels, however few they are
_SPEEDS_OF_OTHERS = 2
_TELEPHONE_SHARE = 0.3
_ROUNDING_VOICES = 100


@dataclass(frozen=True, kw_only=True, eq=False)
class EncodedVoice:
    """One speaker at one speed."""

    clips: Sequence[Clip]  # for each crop
    activations: np.ndarray  # (crops, 2, values): the weighted means, clean and degraded
    by_telephone: np.ndarray  # (crops,)
    speaker_embeddings: np.ndarray  # (crops, 128), for USSD
    end_windows: np.ndarray  # (2, frames, mels): the first crop clean, and the last degraded


def encoded_voices(
    clips: Sequence[Clip],
    noises: Sequence[Floats],
    *,
    teacher: str,
    crops: int,
    seed: int,
    progress: Progress,
) -> tuple[WhisperTiny, list[EncodedVoice]]:
    """Return the rounded encoder and the voices. Each is kept in the cache, so that a run can resume."""
    encoder, speakers = converted(teacher, _FRONT_END), Distilled(public_weights("public"))
    plan = _planned(clips, crops, np.random.default_rng(seed))
    rng = np.random.default_rng(seed)
    sampled = [plan[index] for index in rng.permutation(len(plan))[:_ROUNDING_VOICES]]
    windows = [
        crop_views(some[0], speed, rng.random() < _TELEPHONE_SHARE, noises, rng) for some, speed in sampled
    ]
    round_weights(encoder, torch.from_numpy(np.concatenate(windows)))
    key = hashlib.sha256(
        f"{crops} {seed} {[(c.speaker.id, c.emotion) for c in clips]}".encode(errors="replace")
    )
    fixed = [weight.numpy() for name, weight in encoder.named_parameters() if "readout" not in name]
    for array in itertools.chain(fixed, (clip.samples for clip in clips), noises):
        key.update(array.tobytes())
    folder = FeatureCache().root / "pretraining" / key.hexdigest()[:32]
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)

    @torch.no_grad()
    def voice(index: int) -> EncodedVoice:
        (some, speed), path = plan[index], folder / f"{index}.safetensors"
        with suppress(FileNotFoundError, DamagedError), _FORMAT.read_arrays(path) as (_, arrays):
            return EncodedVoice(clips=some, **arrays)
        rng = np.random.default_rng([seed, index])
        by_telephone = rng.random(len(some)) < _TELEPHONE_SHARE
        views = np.array(
            [crop_views(c, speed, t, noises, rng) for c, t in zip(some, by_telephone, strict=True)]
        )
        each = map(encoder.activations, torch.from_numpy(views).flatten(0, 1).split(8))
        means = torch.cat([(values * weights).mean(dim=1) for values, weights in each])
        arrays = {
            "activations": means.unflatten(0, (-1, 2)).half().numpy(),
            "by_telephone": by_telephone,
            "speaker_embeddings": speakers.of_windows(views[:, 0]).numpy(),
            "end_windows": views[[0, -1], [0, 1]],
        }
        _FORMAT.write_arrays(path, {}, arrays)
        return EncodedVoice(clips=some, **arrays)

    with thread_pool(len(plan) + 1024) as spread:  # one torch thread each, so that rounding is repeatable
        return encoder, list(progress.track(spread(voice, range(len(plan))), "Encoding voices", len(plan)))


def _planned(clips: Sequence[Clip], crops: int, rng: np.random.Generator) -> list[tuple[list[Clip], float]]:
    """Return each voice's clips, one a crop, and its speed."""
    by_speaker = defaultdict(list)
    for clip in clips:
        by_speaker[clip.speaker.id].append(clip)
    acted, others = [], []
    for own in by_speaker.values():
        if any(clip.shares for clip in own):
            acted += [(own, speed) for speed in SPEEDS]
        else:
            others += [(own, speed) for speed in rng.choice(SPEEDS, _SPEEDS_OF_OTHERS, replace=False)]
    share = _ACTED_SHARE if acted and others else float(bool(acted))
    return [
        ([own[n] for n in np.resize(rng.permutation(len(own)), max(2, round(total / len(kind))))], speed)
        for kind, total in ((acted, crops * share), (others, crops * (1 - share)))
        for own, speed in kind
    ]


def crop_views(
    clip: Clip, speed: float, by_telephone: bool, noises: Sequence[Floats], rng: np.random.Generator
) -> Floats:
    """Return two levelled windows of one crop. A short crop is padded in any of the ways that a file's is."""
    crop = _crop(soxr.resample(clip.samples, SAMPLE_RATE * speed, SAMPLE_RATE, quality="MQ"), rng)

    def padded(sound: Floats) -> Floats:
        lead = int((_WINDOW - len(sound)) * rng.uniform(0.2, 0.8))
        return np.pad(sound, (lead, _WINDOW - len(sound) - lead))

    hiss = rng.standard_normal(_WINDOW, np.float32) * np.float32(
        crop.std() * 10 ** (rng.uniform(-60, -35) / 20)
    )
    padding = rng.choice(("room", "zeros", "repeats"))
    other = degraded(
        padded(crop) if padding == "room" else crop, by_telephone=by_telephone, noises=noises, rng=rng
    )
    sounds = padded(crop) + hiss, np.resize(other, _WINDOW) if padding == "repeats" else padded(other)
    frames = np.array([log_mel(sound, _FRONT_END)[: _FRONT_END.window_frames] for sound in sounds])
    return levelled(frames, _FRONT_END)


def _crop(samples: Floats, rng: np.random.Generator) -> Floats:
    """Return up to a window of a clip's speech, found by its level."""
    power = np.square(samples[: len(samples) // _HOP * _HOP]).reshape(-1, _HOP).mean(axis=1)
    (loud,) = (power >= power.max() * 10**-2.5).nonzero()
    speech = samples[max(0, loud[0] - 3) * _HOP : (loud[-1] + 4) * _HOP]
    length = min(len(speech), _WINDOW if rng.random() < 0.65 else int(rng.uniform(0.45, 1) * _WINDOW))
    tries = [speech[start : start + length] for start in rng.integers(len(speech) - length + 1, size=5)]
    return next((crop for crop in tries if crop.std() > speech.std() / 2), tries[0])
