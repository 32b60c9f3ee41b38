"""``sottovoce pretrain``: from public speech to a public weights file."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sottovoce.audio.frontend import SAMPLE_RATE, Floats, FrontEnd
from sottovoce.errors import SottovoceError
from sottovoce.methods.build import build_learner
from sottovoce.methods.objective import Setup
from sottovoce.methods.sentences import ATTRIBUTE_SENTENCES
from sottovoce.methods.stability import PROTOTYPES
from sottovoce.methods.tmae import Tmae, TmaeSettings
from sottovoce.models.encoders.base import WIDTH
from sottovoce.models.encoders.compact import Compact
from sottovoce.models.public import PublicWeights, write_public_weights
from sottovoce.models.speakers import speaker_network
from sottovoce.models.text import embed_sentences
from sottovoce.pretraining.clinical import clinical_weights
from sottovoce.pretraining.crops import Clip, Crops, corpus_clips, make_crops, narrated_clips, noise_clips
from sottovoce.pretraining.disentangle import STAGE, TASK_SETTINGS, disentangle, voice_rows
from sottovoce.pretraining.distil import Axes, WhisperTeacher, distil, embeddings_of
from sottovoce.pretraining.readout import whisper_weights
from sottovoce.pretraining.voices import encoded_voices
from sottovoce.progress import Progress
from sottovoce.study.objectives import DEFAULT_TEXT_MODEL
from sottovoce.study.schema import ModelSettings, Study
from sottovoce.tasks import BUILT_IN

_CLINICAL_LAYOUTS = ("bridge2ai-voice", "androids", "daic-woz", "e-daic")
_PER_STUDY = ("model.heads", "model.centre")
_REFERENCE_EMBEDDINGS = 256


@dataclass(frozen=True, kw_only=True)
class PretrainingRecipe:
    """What to pretrain on, and for how long."""

    corpora: Sequence[Path]
    backbone: str
    noise: Path | None
    teacher: str
    speaker_teacher: str
    sentences: int
    crops: int
    steps: int
    seed: int
    dictionary: Path | None = None


def pretrain(recipe: PretrainingRecipe, out: Path, progress: Progress) -> None:
    """Write public weights. They have no privacy guarantee, so the corpus must be public."""
    if out.exists() or not out.absolute().parent.is_dir():
        raise SottovoceError(f"{out}: already exists, or its folder does not. Choose another --out.")
    rng = np.random.default_rng(recipe.seed)
    clips, noises, provenance = public_speech(recipe, progress)
    if recipe.backbone == "whisper-clinical":
        weights = clinical_weights(clips, provenance, crops=recipe.crops, rng=rng, progress=progress)
        write_public_weights(weights, out)
        return
    if recipe.backbone == "whisper-tiny":
        encoder, voices = encoded_voices(
            clips, noises, teacher=recipe.teacher, crops=recipe.crops, seed=recipe.seed, progress=progress
        )
        weights = whisper_weights(encoder, voices, provenance, steps=recipe.steps, rng=rng, progress=progress)
        write_public_weights(weights, out)
        return
    provenance |= {"synthetic_sentences_a_voice": recipe.sentences, "speaker_teacher": recipe.speaker_teacher}
    teachers = WhisperTeacher(recipe.teacher), speaker_network(recipe.speaker_teacher)
    bank = torch.from_numpy(embed_sentences(DEFAULT_TEXT_MODEL, ATTRIBUTE_SENTENCES))
    clips += narrated_clips(recipe.sentences, rng, progress)
    data = make_crops(clips, noises, teachers, crops=recipe.crops, rng=rng, progress=progress)
    weights = train_public_weights(data, bank, provenance, steps=recipe.steps, rng=rng, progress=progress)
    write_public_weights(weights, out)


def public_speech(
    recipe: PretrainingRecipe, progress: Progress
) -> tuple[list[Clip], list[Floats], dict[str, Any]]:
    """Return a recipe's speech and background sounds, and a record of them for the weights file."""
    clips, speakers = [], 0
    for number, corpus in enumerate(recipe.corpora):
        cohort, found = corpus_clips(corpus, progress, recipe.dictionary)
        if cohort.layout in _CLINICAL_LAYOUTS and not cohort.synthetic:
            raise SottovoceError(
                f"{corpus}: is a clinical corpus, and pretraining adds no noise. "
                "Give public speech, and train on patients with sottovoce simulate."
            )
        # Two corpora may give different people the same id.
        clips += [replace(c, speaker=replace(c.speaker, id=f"{number} {c.speaker.id}")) for c in found]
        speakers += len(cohort.participants)
    noises = noise_clips(recipe.noise, progress) if recipe.noise else []
    provenance = {
        "speakers": speakers,
        "minutes": round(sum(len(clip.samples) for clip in clips) / SAMPLE_RATE / 60, 1),
        "noise_clips": len(noises),
        "text_model": DEFAULT_TEXT_MODEL,
        **{name: getattr(recipe, name) for name in ("backbone", "teacher", "crops", "steps", "seed")},
    }
    return clips, noises, provenance


def train_public_weights(
    data: Crops,
    bank: Tensor,
    provenance: dict[str, Any],
    *,
    steps: int,
    rng: np.random.Generator,
    progress: Progress,
) -> PublicWeights:
    """Train the encoder, fit the speaker model to it, then train the heads with every default objective."""
    torch.manual_seed(int(rng.integers(2**31)))
    front_end = FrontEnd()
    public = PublicWeights({"sentences": bank}, front_end, provenance)
    model = ModelSettings(backbone="compact", code_values=1)
    setup = Setup(model=model, frames=front_end.window_frames, columns=front_end.mels, public=public)
    encoder, tmae = Compact(front_end.mels), Tmae(TmaeSettings(), setup)
    distil(encoder, tmae, data, steps=steps, progress=progress)
    embeddings = embeddings_of(encoder, data.frames)
    voices, speaker = _speaker_model(embeddings, data.voices)
    public.tensors.update(
        speaker | encoder.state_dict(prefix="model.encoder.") | tmae.state_dict(prefix="objectives.tmae.")
    )
    public.tensors["objectives.stability.prototypes"] = _prototypes(embeddings, data, rng)
    public.tensors["embeddings"] = embeddings[:_REFERENCE_EMBEDDINGS]
    study = Study(model=model, stages=(STAGE,), methods={"task": TASK_SETTINGS})
    learner = build_learner(study, tuple(BUILT_IN), public=public)
    disentangle(learner, data, voices, steps=max(steps // 16, 2), rng=rng, progress=progress)
    public.tensors.update(
        {name: t for name, t in learner.state_dict().items() if not name.startswith(_PER_STUDY)}
    )
    return public


def _speaker_model(embeddings: Tensor, taught: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
    """Fit a ridge regression from the embedding to the speaker teacher's principal axes."""
    axes = Axes(taught, WIDTH, power=0)
    voices = axes(taught)
    ridge = 1e-3 * len(embeddings) * torch.eye(WIDTH)
    weight = torch.linalg.solve(embeddings.T @ embeddings + ridge, embeddings.T @ voices).T
    units = functional.normalize(voices, dim=1)
    return voices, {
        "speaker.head.weight": weight,
        "speaker.head.bias": torch.zeros(WIDTH),  # both sides are centred
        "speaker.moment": units.T @ units / len(units),
        "speaker.mean": axes.mean,
        "speaker.axes": axes.matrix,
    }


def _prototypes(embeddings: Tensor, data: Crops, rng: np.random.Generator) -> Tensor:
    means = torch.stack([embeddings[rows].mean(dim=0) for rows in voice_rows(data).values()])
    return means[np.resize(rng.permutation(len(means)), PROTOTYPES)]
