"""The whisper-tiny backbone's readout and heads, fitted to public voices.

The readout is in closed form. Its first 88 values describe the speech, on axes that hold the most variance
common to a crop's clean and degraded views, whitened by how voices differ. Its last 40 describe the speaker,
by LDA on the stem.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor
from torch.nn import functional

from sottovoce.audio.frontend import FrontEnd
from sottovoce.methods.build import build_learner
from sottovoce.methods.stability import PROTOTYPES
from sottovoce.methods.window_samples import PersonWindows, fixed_mask
from sottovoce.models.encoders.base import WIDTH
from sottovoce.models.encoders.whisper import HIDDEN, MODEL, WhisperTiny
from sottovoce.models.heads import BIAS_GAIN, TRAIT_VALUES
from sottovoce.models.public import PublicWeights, public_weights
from sottovoce.models.quantize import rounded_weight
from sottovoce.models.voice import VoiceModel
from sottovoce.pretraining.disentangle import TASK_SETTINGS, train_heads, voice_windows
from sottovoce.pretraining.voices import EncodedVoice
from sottovoce.privacy.step import Tensors
from sottovoce.progress import Progress
from sottovoce.resolver import load_study
from sottovoce.study.schema import Stage
from sottovoce.tasks import AGITATION, BUILT_IN, DEPRESSION

_SPEAKER_VALUES = 40
SPEECH_VALUES = WIDTH - _SPEAKER_VALUES
_SPEAKER_SCALE = 0.2  # small, since DP noise reaches a task's head in proportion to each value's size
_EARLY_SCALE = 0.75  # the first layer says more of the speaker than the second
_WHITENING = 0.15  # each axis is scaled by its variance to minus this power
_CHANNELS, _SHRINKAGE, _EMOTIONS = 0.15, 0.35, 0.07  # each beside the variance between voices
REFERENCE_EMBEDDINGS = 256
# On the probes, since a handful of actors must not settle them. Acted sadness says little of depression.
_RIDGE = {AGITATION.name: 0.07, DEPRESSION.name: 0.7}
_ANCHOR = 1.0  # on any move away from them
# OPL's estimate is left out of the narrow code's: it would push whichever task takes a place in that code.
_NARROW = (
    "model.state",
    "model.trait",
    *(f"objectives.{name}" for name in ("tmae", "vib", "mine", "stability")),
)
_SHARED = ("model.state", "model.heads", "objectives.mine", "objectives.vib", "objectives.opl")
# At least the papers' weights, but for OPL and smoothness: at theirs, a shared code tells more of sex.
_OBJECTIVES = {
    "task": 1.0,
    "tmae": 1.0,
    "vib": 0.001,
    "mine": 0.01,
    "ussd": 0.01,
    "opl": 0.01,
    "stability": 0.5,
    "smoothness": 0.01,
}


class Spread:
    """The second moments of (crops, 2, values), by what causes them."""

    def __init__(self, values: Tensor, voices: Sequence[EncodedVoice]) -> None:
        clean, degraded = values.unbind(dim=1)
        by_voice = clean.split([len(voice.clips) for voice in voices])
        self.means = torch.stack([some.mean(dim=0) for some in by_voice])
        self.deviations = torch.cat([some - some.mean(dim=0) for some in by_voice])
        self.changes = degraded - clean
        self._counts = torch.tensor([len(some) for some in by_voice])
        self._sexes = np.array([voice.clips[0].speaker.sex or "" for voice in voices])
        self._emotions = np.array([clip.emotion or "" for voice in voices for clip in voice.clips])

    def of_voices(self) -> Tensor:
        """Return that between voices, less what their means owe to having only a few crops."""
        errors = (
            self.deviations
            / (self._counts * (self._counts - 1)).sqrt().repeat_interleave(self._counts)[:, None]
        )
        return _power(self.means.T.cov().double() - moment(errors) * len(errors) / len(self.means), 1)

    def of_sexes(self) -> Tensor:
        """Return that of each sex's mean voice, from the mean of all."""
        means = [self.means[self._sexes == name].mean(dim=0) for name in sorted({*self._sexes})]
        return moment(torch.stack(means) - self.means.mean(dim=0))

    def of_emotions(self) -> Tensor:
        """Return that of each labelled emotion's mean move from a voice's own average."""
        moves = [
            self.deviations[self._emotions == name].mean(dim=0) for name in sorted({*self._emotions} - {""})
        ]
        return moment(torch.stack(moves) if moves else 0 * self.means)


def moment(rows: Tensor) -> Tensor:
    """Return the mean of x x'."""
    return (rows.T @ rows / len(rows)).double()


def discriminants(wanted: Tensor, unwanted: Tensor, count: int, *, shrinkage: float) -> Tensor:
    """Return (values, count): the axes with the most of one moment for a unit of the other."""
    ridge = shrinkage * unwanted.diag().mean() * torch.eye(len(unwanted))
    whitening = torch.linalg.cholesky(unwanted + ridge).inverse()
    return (whitening.T @ torch.linalg.eigh(whitening @ wanted @ whitening.T)[1].flip(1)[:, :count]).float()


def fit_readout(encoder: WhisperTiny, voices: Sequence[EncodedVoice]) -> tuple[Tensor, Tensor]:
    """Give the encoder its readout. Return (crops, 2, 128) embeddings, and their whitening's inverse."""
    activations = torch.from_numpy(np.concatenate([voice.activations for voice in voices])).float()
    mean, deviation = activations.mean(dim=(0, 1)), activations.std(dim=(0, 1)) + 1e-6
    deviation[MODEL : MODEL + HIDDEN] /= _EARLY_SCALE
    stem, layers = ((activations - mean) / deviation).split([MODEL, 2 * HIDDEN], dim=2)
    by_telephone = torch.from_numpy(np.concatenate([voice.by_telephone for voice in voices]))
    speech, speaker = _speech_axes(layers, by_telephone), _speaker_axes(Spread(stem, voices))
    plain = _at_unit_variance(speech, layers)
    unwhitened = layers @ plain
    whitening = _at_unit_variance(_whitening(Spread(unwhitened, voices)), unwhitened)
    speech = plain @ whitening
    speaker *= _SPEAKER_SCALE / (stem @ speaker).std()
    weight = rounded_weight((torch.block_diag(speech, speaker).roll(MODEL, dims=0) / deviation[:, None]).T, 8)
    encoder.readout.load_state_dict({"weight": weight[..., None], "bias": -weight @ mean})
    return (activations - mean) @ weight.T, torch.block_diag(whitening.inverse(), torch.eye(_SPEAKER_VALUES))


def _at_unit_variance(axes: Tensor, values: Tensor) -> Tensor:
    return axes * (WIDTH / (values @ axes).square().sum(dim=2).mean()).sqrt()


def _whitening(spread: Spread) -> Tensor:
    """Shrink the directions in which voices and channels differ, and stretch those in which emotions do.

    Under noise a head can afford little more than the difference of its classes' means. This makes that
    difference nearer to Fisher's discriminant, with public voices standing in for the cohort's covariance.
    """
    identity = torch.eye(SPEECH_VALUES).double()

    def per_axis(moments: Tensor) -> Tensor:
        return moments / moments.diag().mean().clamp(min=1e-12)

    unwanted = per_axis(spread.of_voices()) + _CHANNELS * per_axis(spread.changes.T.cov().double())
    whitening = _power(per_axis(unwanted) + _SHRINKAGE * identity, -0.5)
    emotions = per_axis(whitening @ spread.of_emotions() @ whitening)
    return (whitening @ _power(identity + _EMOTIONS * emotions, 0.5)).float()


def _power(moments: Tensor, exponent: float) -> Tensor:
    variances, axes = torch.linalg.eigh(moments)
    return axes * variances.clamp(min=0) ** exponent @ axes.T


def _speech_axes(values: Tensor, by_telephone: Tensor) -> Tensor:
    """Leave out the one direction in which a telephone moves everyone. Removing more costs accuracy."""
    changes = values[:, 1] - values[:, 0]
    telephone = changes[by_telephone].mean(dim=0) - changes[~by_telephone].mean(dim=0)
    telephone /= telephone.norm()
    clean, degraded = (
        view - view.mean(dim=0) for view in (values - (values @ telephone)[..., None] * telephone).unbind(1)
    )
    common = clean.T @ degraded / len(values)
    variances, axes = (part.flip(-1)[..., :SPEECH_VALUES] for part in torch.linalg.eigh(common + common.T))
    return axes / variances.clamp(min=variances[0] * 1e-6) ** _WHITENING


def _speaker_axes(spread: Spread) -> Tensor:
    unwanted = moment(spread.deviations) + moment(spread.changes) + 10 * spread.of_emotions()
    return discriminants(spread.means.T.cov().double(), unwanted, _SPEAKER_VALUES, shrinkage=0.03)


def _probe(embeddings: Tensor, unwhitening: Tensor, voices: Sequence[EncodedVoice], task: str) -> Tensor:
    """Return the 128 weights and the stored bias of a logistic regression, or zeros without labels.

    It is fitted before the whitening, where a handful of actors' probe carries better to other studios.
    """
    shares = np.repeat([clip.shares.get(task, np.nan) for voice in voices for clip in voice.clips], 2)
    known = np.isfinite(shares)
    points, shares = (embeddings @ unwhitening).flatten(0, 1).numpy()[known], shares[known]
    if not len(shares) or not np.ptp(shares):
        return torch.zeros(WIDTH + 1)
    fitted = LogisticRegression(C=1 / (2 * _RIDGE[task] * len(points)), max_iter=1000).fit(
        np.tile(points, (2, 1)), np.repeat([1, 0], len(points)), np.append(shares, 1 - shares)
    )
    return torch.tensor(
        np.append(unwhitening.numpy() @ fitted.coef_[0], fitted.intercept_ / BIAS_GAIN)
    ).float()


def _start(model: VoiceModel, probes: dict[str, Tensor], spread: Spread, embeddings: Tensor) -> None:
    """A shared code spans the probes, and the axes on which a voice moves most and sexes differ least."""
    if (mix := model.state.mix) is None:
        rows = {task: probe[None] for task, probe in probes.items()}
    else:
        wanted, total = (
            spread.of_emotions() + 0.3 * moment(spread.deviations),
            moment(embeddings.flatten(0, 1)),
        )
        others = discriminants(
            wanted, total + 100 * spread.of_sexes(), mix.shape[1] - len(probes), shrinkage=0.1
        ).T
        rows = {"shared": torch.cat([torch.stack([*probes.values()]), functional.pad(others, (0, 1))])}
        for task, reading in zip(probes, torch.linalg.pinv(mix), strict=False):
            model.get_parameter(f"heads.{task}.direct.weight").copy_(reading)
    for name, start in rows.items():
        model.state.rows[name].load_state_dict({"weight": start[:, :-1], "bias": start[:, -1]})


def whisper_weights(
    encoder: WhisperTiny,
    voices: Sequence[EncodedVoice],
    provenance: dict[str, Any],
    *,
    steps: int,
    rng: np.random.Generator,
    progress: Progress,
) -> PublicWeights:
    """Fit the readout. Then train a narrow code and a shared one."""
    torch.manual_seed(int(rng.integers(2**31)))
    embeddings, unwhitening = fit_readout(encoder, voices)
    spread = Spread(embeddings, voices)
    trait = torch.linalg.qr(torch.randn(TRAIT_VALUES, _SPEAKER_VALUES))[0] / _SPEAKER_SCALE
    tensors = encoder.state_dict(prefix="model.encoder.") | {
        "sentences": public_weights("public").tensors["sentences"],
        "embeddings": embeddings.flatten(0, 1)[rng.permutation(2 * len(embeddings))[:REFERENCE_EMBEDDINGS]],
        "objectives.stability.prototypes": spread.means[np.resize(rng.permutation(len(voices)), PROTOTYPES)],
        "model.trait.weight": torch.cat([torch.zeros(TRAIT_VALUES, SPEECH_VALUES), trait], dim=1),
        "model.trait.bias": torch.zeros(TRAIT_VALUES),
    }
    probes = {task: _probe(embeddings, unwhitening, voices, task) for task in BUILT_IN}
    public, people = PublicWeights(tensors, FrontEnd(), provenance), list[PersonWindows]()
    for code in ("narrow", "shared"):
        study = load_study(
            {
                "model": {"backbone": "whisper-tiny", "code": code},
                "methods": {"task": TASK_SETTINGS, "ussd": {"centred": False}},
                "stages": [{"objectives": _OBJECTIVES}],
            }
        )
        learner = build_learner(study, tuple(BUILT_IN), public=public)
        if not people:
            each = zip(voices, embeddings.split([len(voice.clips) for voice in voices]), strict=True)
            people = [_person_windows(str(number), voice, own) for number, (voice, own) in enumerate(each)]
            for person in progress.track(people, "Encoding masked windows", len(people)):
                person.mask = fixed_mask(learner, person.id)
                person.encode(encoder)
        _start(learner.model, probes, spread, embeddings)
        # T-MAE's decoder and the trait head serve both codes, so only the first trains them.
        idle = ("tmae", "stability") if code == "shared" else ()
        blocks = {"trait": 0.1, "tmae.core": 0.5} if code == "narrow" else {}
        stage = Stage(
            windows_per_person=32,
            train={"state": 0.3, "mine.core": 1.0, **blocks},
            objectives={name: weight for name, weight in _OBJECTIVES.items() if name not in idle},
        )
        rows = {
            name: w.clone()
            for name, w in learner.weights([stage]).items()
            if ".rows." in name and w.dim() > 1
        }

        def penalty(weights: Tensors, rows: Tensors = rows) -> Tensor:
            return _ANCHOR * torch.cat([weights[name] - start for name, start in rows.items()]).square().sum()

        acted = [any(clip.shares for clip in voice.clips) for voice in voices]
        kinds = [
            [person for person, is_acted in zip(people, acted, strict=True) if is_acted == kind]
            for kind in sorted({*acted})
        ]
        train_heads(learner, stage, kinds, penalty, steps=max(steps // 16, 2), rng=rng, progress=progress)
        prefix, kept = ("", _NARROW) if code == "narrow" else ("shared.", _SHARED)
        tensors |= {prefix + name: t for name, t in learner.state_dict().items() if name.startswith(kept)}
    return public


def _person_windows(name: str, voice: EncodedVoice, embeddings: Tensor) -> PersonWindows:
    """Only the first and the last window are ever read, for the objectives that need unpooled steps."""
    person = voice_windows(
        name, voice.clips, voice.speaker_embeddings, lambda rows: voice.end_windows[np.sign(rows)]
    )
    person.embeddings = embeddings.flatten(0, 1).numpy
    return person
