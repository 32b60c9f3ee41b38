"""From a study's trained models to a bundle, or to a scorer that stays on this machine.

Any threshold comes from public or synthetic speech, never from patients.
"""

import io
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from sottovoce.audio.cache import FeatureCache
from sottovoce.audio.frontend import Floats
from sottovoce.audio.windows import cut, window_starts
from sottovoce.corpora.read import read_corpus
from sottovoce.corpora.speech import find_speech
from sottovoce.corpora.synthetic.cohort import write_small_cohort
from sottovoce.models.encoders.pooled import Pooled
from sottovoce.models.encoders.registry import ENCODERS
from sottovoce.models.head_tensors import head_settings, head_tensors, torch_encoder
from sottovoce.models.inputs import study_input
from sottovoce.models.inputs.mel import EncodedMel
from sottovoce.models.inputs.pretrained import Pretrained
from sottovoce.models.loading import open_pretrained
from sottovoce.models.public import study_weights
from sottovoce.models.tflite.encoder import can_export, encoder_tflite
from sottovoce.models.voice import VoiceModel
from sottovoce.models.warm_start import earlier_model, inherited_facts
from sottovoce.progress import SILENT
from sottovoce.runtime.bundle import StoredMember, bundle_bytes, read_bundle
from sottovoce.runtime.heads import Heads
from sottovoce.runtime.scorer import EnsembleMember, Scorer
from sottovoce.study.schema import Study

_SYNTHETIC_PEOPLE = 12


def goes_to_a_device(model: VoiceModel) -> bool:
    """Say whether this model has a ``.tflite`` form."""
    return can_export(model.encoder)


def has_bundle(model: VoiceModel) -> bool:
    """Say whether this model can be stored. A pretrained encoder is named in its bundle, and needs torch."""
    return goes_to_a_device(model) or isinstance(model.encoder, Pooled)


def exported(
    models: Sequence[VoiceModel], study: Study, *, privacy: dict[str, Any], about: dict[str, Any]
) -> bytes:
    """Return the bundle of a study's ensemble."""
    front_end = study.front_end.frames
    model_input = study_input(study)
    pretrained = model_input if isinstance(model_input, Pretrained) else None
    about = about | inherited_facts(study)
    stored = [
        StoredMember(
            b"" if pretrained else encoder_tflite(model.encoder, front_end.window_frames, front_end.mels),
            _heads(study, model),
        )
        for model in models
    ]
    if study.attributes or study.recorded_tasks:  # so that an evaluation can read a corpus as the study did
        attributes = [asdict(attribute) for attribute in study.data_spec().attributes]
        about = about | {"attributes": attributes, "recorded_tasks": study.recorded_tasks}
    return bundle_bytes(
        stored,
        front_end,
        head_settings(models[0], study.voting),
        privacy=privacy,
        about=about,
        pretrained=pretrained,
    )


def bundle_and_scorer(
    study: Study, models: Sequence[VoiceModel], *, privacy: dict[str, Any], about: dict[str, Any]
) -> tuple[bytes | None, Scorer]:
    """Return the models' bundle, if they can have one, and the scorer that stands for them.

    Without a bundle, the scorer runs the encoders in torch and everything after them as a device would.
    """
    if has_bundle(models[0]):
        bundle = exported(models, study, privacy=privacy, about=about)
        return bundle, read_bundle(io.BytesIO(bundle), "The new model", open_pretrained).scorer
    return None, _scorer(study, models, [torch_encoder(model) for model in models])


def _scorer(
    study: Study, models: Sequence[VoiceModel], encoders: Sequence[Callable[[Floats], Floats]]
) -> Scorer:
    settings = head_settings(models[0], study.voting)
    members = [
        EnsembleMember(encode, Heads(_heads(study, model), settings))
        for model, encode in zip(models, encoders, strict=True)
    ]
    return Scorer(members, study.front_end.frames, settings, study_input(study).level)


def device_scorer(study: Study, models: Sequence[VoiceModel]) -> Scorer:
    """Return what a device would run."""
    model_input = study_input(study)
    if isinstance(model_input, EncodedMel):  # it holds the exported encoder already
        return _scorer(study, models, [model_input.encode] * len(models))
    return bundle_and_scorer(study, models, privacy={}, about={})[1]


def public_embeddings(study: Study, model: VoiceModel) -> Floats:
    """Return the public encoder's stored embeddings or, for any other, those of synthetic voices."""
    if study.has_frozen_encoder and ENCODERS[study.model.backbone].weights and not earlier_model(study):
        return study_weights(study).tensors["embeddings"].numpy()
    front_end = study.front_end.frames
    model_input = study_input(study)
    encode = torch_encoder(model)
    embeddings = []
    with TemporaryDirectory() as scratch:
        cohort = read_corpus(write_small_cohort(Path(scratch) / "voices", people=_SYNTHETIC_PEOPLE))
        cache = FeatureCache(Path(scratch) / "cache")
        for speaker in find_speech(cohort.participants, front_end, cache, SILENT)[0]:
            windows = [
                cut(
                    model_input.frames(recording.source, entry, cache),
                    window_starts(entry.load().voiced, front_end),
                    front_end.window_frames,
                )
                for recording, entry in zip(speaker.participant.recordings, speaker.entries, strict=True)
            ]
            embeddings.append(encode(model_input.level(np.concatenate(windows, dtype=np.float32))))
    return np.concatenate(embeddings)


def _heads(study: Study, model: VoiceModel) -> dict[str, np.ndarray]:
    return head_tensors(model, partial(public_embeddings, study, model))
