"""Shipping a simulation's models, with thresholds from public speech and never from patients."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from sottovoce.audio.cache import FeatureCache
from sottovoce.audio.frontend import Floats
from sottovoce.client.pools import speech_pool
from sottovoce.client.speech import find_speech
from sottovoce.corpora.read import read_corpus
from sottovoce.methods.build import study_input
from sottovoce.models.export import torch_encoder
from sottovoce.models.inputs.base import Input
from sottovoce.models.public import public_weights
from sottovoce.models.shipping import shipped
from sottovoce.models.voice import VoiceModel
from sottovoce.progress import SILENT
from sottovoce.runtime.scorer import Scorer
from sottovoce.simulations.synthetic.cohort import write_small_cohort
from sottovoce.study.schema import Study

_SYNTHETIC_PEOPLE = 12


def public_embeddings(study: Study, heard_as: Input, model: VoiceModel) -> Floats:
    """Return the public encoder's stored embeddings or, for any other, those of synthetic voices."""
    if has_frozen_encoder(study):
        return public_weights(study.model.weights).tensors["embeddings"].numpy()
    front_end, encode = study.front_end.frames, torch_encoder(model)
    with TemporaryDirectory() as scratch:
        cohort = read_corpus(write_small_cohort(Path(scratch) / "voices", people=_SYNTHETIC_PEOPLE))
        cache = FeatureCache(Path(scratch) / "cache")
        speakers, _ = find_speech(cohort.participants, front_end, cache, SILENT)
        pools = [speech_pool(speaker, {}, heard_as, front_end, cache) for speaker in speakers]
        return np.concatenate([encode(pool.read(np.arange(len(pool.recording)))) for pool in pools])


def ship(
    study: Study, models: Sequence[VoiceModel], *, privacy: dict[str, Any], about: dict[str, Any]
) -> tuple[bytes | None, Scorer]:
    """Return the models' bundle, if they can have one, and its scorer."""
    heard_as = study_input(study)
    public = partial(public_embeddings, study, heard_as)
    return shipped(models, study, public, heard_as, privacy=privacy, about=about)


def has_frozen_encoder(study: Study) -> bool:
    """Say whether the encoder is a public one that no stage changes."""
    return study.model.weights != "none" and not any(stage.train.get("encoder") for stage in study.stages)
