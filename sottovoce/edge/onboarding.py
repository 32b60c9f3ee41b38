"""Onboarding: three calm recordings become encoder outputs, which are kept in place of the audio."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors import numpy as safetensors

from sottovoce.audio.frontend import SAMPLE_RATE, Floats, fixed_blocks
from sottovoce.audio.vad import voiced_chunks
from sottovoce.edge.folder import STORE_VERSION, Folder, refuse_newer
from sottovoce.edge.hearing import TICK_SAMPLES, hear, interpret, speech_seconds
from sottovoce.errors import SottovoceError, UnusableAudioError
from sottovoce.files import write_atomically
from sottovoce.runtime.bundle import Bundle

RECORDINGS = 3
CALM_LIMIT = 1.8
_LEAST_SECONDS, _LEAST_SPEECH_SECONDS = 1.2, 0.5
_MOST_TICKS = 60  # of one recording: its first five minutes
_LARGEST_BYTES = 50_000_000


@dataclass(frozen=True, eq=False)
class Take:
    """One recording, as encoder outputs by encoder digest, with the first model's score."""

    embeddings: dict[str, Floats]
    agitation: float
    speech_seconds: float


@dataclass(frozen=True, eq=False)
class Onboarding:
    """The stored recordings' encoder outputs, by encoder digest."""

    recordings: dict[str, list[Floats]]
    digest: str


def take_of(blocks: Iterable[Floats], models: Sequence[Bundle]) -> Take:
    """Hear one recording as the loop would, with every model. Raise if it has too little speech."""
    heard: dict[str, list[Floats]] = {model.encoder_digest: [] for model in models}
    scorers = {model.encoder_digest: model.scorer for model in models}
    seconds = speech = 0.0
    for samples in islice(fixed_blocks(blocks, TICK_SAMPLES), _MOST_TICKS):
        chunks = voiced_chunks(samples)
        seconds += len(samples) / SAMPLE_RATE
        speech += speech_seconds(chunks)
        for encoder, scorer in scorers.items():
            if one := hear(scorer, samples, chunks):
                heard[encoder].append(one.embeddings)
    if seconds < _LEAST_SECONDS:
        raise UnusableAudioError(f"it is too short, at {seconds:.1f} s. Record about 20 s of calm talk.")
    if speech < _LEAST_SPEECH_SECONDS or not all(heard.values()):
        raise UnusableAudioError(
            f"it has too little speech: {speech:.1f} s. Record about 20 s of calm talk, near the microphone."
        )
    embeddings = {encoder: np.concatenate(own, axis=1) for encoder, own in heard.items()}
    return Take(
        embeddings, interpret(models[0].scorer, embeddings[models[0].encoder_digest]).agitation, speech
    )


def agitated(take: Take, takes: Sequence[Take], model: Bundle) -> str | None:
    """Say why one of the takes is not calm enough, if it is not.

    A model trained on synthetic voices has no true zero for a person, so it only compares the takes.
    """
    limit = CALM_LIMIT + (np.median([one.agitation for one in takes]) if model.about.get("synthetic") else 0)
    if take.agitation <= limit:
        return None
    return (
        f"it sounds agitated: it scores {take.agitation:.1f}, and the limit is {limit:.1f}. Record it again "
        "when the wearer is calm, or give --accept-agitated if this is their calm voice."
    )


def save_onboarding(folder: Folder, takes: Sequence[Take]) -> None:
    """Replace the stored onboarding, whole or not at all."""
    tensors = {
        f"{encoder}/{number}": embeddings
        for number, take in enumerate(takes)
        for encoder, embeddings in take.embeddings.items()
    }
    about = {"version": STORE_VERSION, "sha256": _digest(tensors)}
    folder.create()
    data = safetensors.save(tensors, {"sottovoce": json.dumps(about)})
    write_atomically(folder.onboarding, data, private=True)


def load_onboarding(path: Path) -> Onboarding | None:
    """Return the stored onboarding, or ``None`` if there has been none."""
    try:
        with path.open("rb") as file:
            data = file.read(_LARGEST_BYTES)
        header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
        about = json.loads(header["__metadata__"]["sottovoce"])
        refuse_newer(about["version"], path)
        tensors = safetensors.load(data)
        if _digest(tensors) != about["sha256"]:
            raise ValueError("its content has changed")
    except FileNotFoundError:
        return None
    except OSError as error:
        raise SottovoceError(f"{path}: cannot be read ({error.strerror}). Check its permissions.") from error
    except (ValueError, KeyError, TypeError, SafetensorError) as error:
        raise SottovoceError(
            f"{path}: is damaged. Run `sottovoce edge onboard` again; the history is kept."
        ) from error
    recordings: dict[str, list[Floats]] = {}
    for name in sorted(tensors):
        recordings.setdefault(name.partition("/")[0], []).append(tensors[name])
    return Onboarding(recordings, about["sha256"])


def _digest(tensors: dict[str, Floats]) -> str:
    parts = (f"{name}{tensors[name].shape}".encode() + tensors[name].tobytes() for name in sorted(tensors))
    return hashlib.sha256(b"".join(parts)).hexdigest()
