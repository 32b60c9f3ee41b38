"""Sentence embeddings from a frozen public model."""

from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

import numpy as np

from sottovoce.audio.frontend import Floats
from sottovoce.models.backbones.base import WIDTH
from sottovoce.models.downloads import fetching, optional_module

DEFAULT_TEXT_MODEL = "sentence-transformers/all-mpnet-base-v2"


@cache
def text_model(name: str) -> Any:
    """Load a sentence-transformers model by its name or from a folder."""
    library = optional_module("sentence_transformers", extra="text")
    with fetching(f"the text model {name}"):
        return library.SentenceTransformer(name, device="cpu")


def embed_sentences(name: str, sentences: Sequence[str]) -> Floats:
    """Return a unit vector for each sentence. Each is embedded alone, so none can affect another."""
    return np.array([_embed(name, sentence) for sentence in sentences], dtype=np.float32)


def text_features(name: str, sentences: Sequence[str]) -> Floats:
    """Return (sentences, 128) for a text member, on the scale of an encoder's output."""
    embeddings = embed_sentences(name, sentences)
    return embeddings @ fixed_projection(embeddings.shape[1])


@cache
def fixed_projection(width: int) -> Floats:
    """Return a constant random (width, 128) matrix, which takes a unit vector to values near 1 in size."""
    return np.random.RandomState(0).standard_normal((width, WIDTH)).astype(np.float32)


@lru_cache(maxsize=4096)
def _embed(name: str, sentence: str) -> Floats:
    return text_model(name).encode(sentence, normalize_embeddings=True, show_progress_bar=False)
