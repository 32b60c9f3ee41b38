"""Sentence embeddings from a frozen public model."""

from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

import numpy as np

from sottovoce.audio.frontend import Floats
from sottovoce.errors import SottovoceError
from sottovoce.models.downloads import (
    fetching,
    held_folder,
    local_folder,
    optional_module,
    weights_digest,
    weights_in,
)
from sottovoce.models.encoders.base import WIDTH


def text_model(name: str) -> Any:
    """Load a sentence-transformers model by its name or from a folder, and again if its weights change."""
    return _loaded(name, _held_digest(name))


def text_digest(name: str) -> str:
    """Return the SHA-256 of the weights that ``text_model`` gives."""
    text_model(name)
    if (digest := _held_digest(name)) is None:
        raise SottovoceError(f"{name} has no weights that can be hashed. Save it again, as safetensors.")
    return digest


def _held_digest(name: str) -> str | None:
    """Return the hash of this machine's copy. The library looks for a bare name among its makers' too."""
    optional_module("sentence_transformers", extra="text")  # or the hub's client would name another extra
    folder = held_folder(name) or held_folder(f"sentence-transformers/{name}")
    return weights_digest(files) if folder and (files := weights_in(folder)) else None


@lru_cache(maxsize=4)
def _loaded(name: str, _digest: str | None) -> Any:
    library = optional_module("sentence_transformers", extra="text")
    with fetching(name, "text model"):
        return library.SentenceTransformer(str(local_folder(name) or name), device="cpu")


def embed_sentences(name: str, sentences: Sequence[str]) -> Floats:
    """Return a unit vector for each sentence. Each is embedded alone, so none can affect another."""
    digest = _held_digest(name)
    return np.array([_embed(name, digest, sentence) for sentence in sentences], dtype=np.float32)


def text_features(name: str, sentences: Sequence[str]) -> Floats:
    """Return (sentences, 128) for a text member, on the scale of an encoder's output."""
    embeddings = embed_sentences(name, sentences)
    return embeddings @ fixed_projection(embeddings.shape[1])


@cache
def fixed_projection(width: int) -> Floats:
    """Return a constant random (width, 128) matrix, which takes a unit vector to values near 1 in size."""
    return np.random.RandomState(0).standard_normal((width, WIDTH)).astype(np.float32)


@lru_cache(maxsize=4096)
def _embed(name: str, digest: str | None, sentence: str) -> Floats:
    return _loaded(name, digest).encode(sentence, normalize_embeddings=True, show_progress_bar=False)
