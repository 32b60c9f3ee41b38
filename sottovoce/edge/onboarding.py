"""Onboarding: three calm recordings become encoder outputs, which are kept in place of the audio."""

import hashlib
import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from statistics import median_low

import numpy as np
from safetensors import SafetensorError
from safetensors import numpy as safetensors

from sottovoce.audio.frontend import SAMPLE_RATE, Floats, fixed_blocks, without_dc
from sottovoce.audio.vad import voiced_chunks
from sottovoce.edge.folder import Folder
from sottovoce.edge.inference import TICK_SAMPLES, infer, run_heads, speech_seconds
from sottovoce.edge.speaker import Segment, reverberant, speaker_model, unit
from sottovoce.errors import SottovoceError, UnusableAudioError
from sottovoce.runtime.bundle import Bundle
from sottovoce.storage.files import write_atomically
from sottovoce.storage.formats import require_version

RECORDINGS = 3
_VERSION = 1
CALM_LIMIT, _ODD_ONE_OUT = 1.8, 1.0
_SHOUT_LIMIT, _POINTS_AN_OCTAVE, _USUAL_HERTZ = 2.7, 1.5, 200
_LEAST_SECONDS, _LEAST_SPEECH_SECONDS = 1.2, 0.5
_MOST_TICKS = 60  # of one recording: its first five minutes
_ROOMS = 2
_LARGEST_BYTES = 70_000_000


@dataclass(frozen=True, eq=False)
class OnboardingRecording:
    """One recording, as each model's embeddings by its digest, with the first model's score."""

    embeddings: dict[str, Floats]
    agitation: float
    pitch: float  # in hertz
    speech_seconds: float

    @property
    def effort(self) -> float:
        """The score, raised for a high pitch and lowered for a low one."""
        return self.agitation + _POINTS_AN_OCTAVE * float(np.log2(self.pitch / _USUAL_HERTZ))


@dataclass(frozen=True, eq=False)
class Onboarding:
    """The stored recordings' encoder outputs, by encoder digest."""

    recordings: dict[str, list[Floats]]
    digest: str

    def voice(self) -> Floats | None:
        """Return the speaker model's profile, unless the onboarding was made without that model."""
        recordings = self.recordings.get(speaker_model().digest)
        return profile_of(recordings) if recordings else None


def profile_of(recordings: Sequence[Floats]) -> Floats:
    """Join the recordings' speaker embeddings into two profiles: as heard, and as if across a room."""
    return unit(np.sum(recordings, axis=(0, 1)))


def encode_recording(blocks: Iterable[Floats], models: Sequence[Bundle]) -> OnboardingRecording:
    """Encode one recording as the loop would, with every model. Raise if it has too little speech."""
    results: dict[str, list[Floats]] = {model.encoder_digest: [] for model in models}
    scorers = {model.encoder_digest: model.scorer for model in models}
    segments: list[Segment] = []
    far: list[Segment] = []
    rng = np.random.default_rng(0)
    seconds = speech = 0.0
    for samples in map(without_dc, islice(fixed_blocks(blocks, TICK_SAMPLES), _MOST_TICKS)):
        chunks = {
            gate: voiced_chunks(samples, gate) for gate in {one.front_end.gate for one in scorers.values()}
        }
        seconds += len(samples) / SAMPLE_RATE
        speech += speech_seconds(passed := chunks[models[0].scorer.front_end.gate])
        segments += speaker_model().segments(samples, passed)
        for _ in range(_ROOMS):
            far += speaker_model().segments(reverberant(samples, rng), passed)
        for encoder, scorer in scorers.items():
            if one := infer(scorer, samples, chunks[scorer.front_end.gate]):
                results[encoder].append(one.embeddings)
    if seconds < _LEAST_SECONDS:
        raise UnusableAudioError(f"it is too short, at {seconds:.1f} s. Record about 20 s of calm talk.")
    if speech < _LEAST_SPEECH_SECONDS or not (segments and all(results.values())):
        raise UnusableAudioError(
            f"it has too little speech: {speech:.1f} s. Record about 20 s of calm talk, near the microphone."
        )
    embeddings = {encoder: np.concatenate(parts, axis=1) for encoder, parts in results.items()}
    voices = np.array([sum(one.seconds * one.voice for one in way) for way in (segments, far)], np.float32)
    score = run_heads(models[0].scorer, embeddings[models[0].encoder_digest]).agitation
    pitch = float(np.median([one.pitch for one in segments]))
    return OnboardingRecording(embeddings | {speaker_model().digest: voices[None]}, score, pitch, speech)


def agitated(take: OnboardingRecording, takes: Sequence[OnboardingRecording], model: Bundle) -> str | None:
    """Say why one of the takes is not calm enough, if it is not.

    A microphone or a room shifts every score, but not the pitch, nor one take from the others. So a high
    score needs those to bear it out. A model trained on synthetic voices has no true zero for a
    person, so it only compares the takes.
    """
    over_the_rest = take.agitation - median_low(one.agitation for one in takes)
    borne_out = over_the_rest > _ODD_ONE_OUT or np.median([one.effort for one in takes]) > _SHOUT_LIMIT
    shouted = take.agitation > CALM_LIMIT and take.effort > _SHOUT_LIMIT and borne_out
    if over_the_rest <= CALM_LIMIT and (model.about.get("synthetic") or not shouted):
        return None
    return (
        f"it sounds agitated: it scores {take.agitation:.1f}, at a pitch of {take.pitch:.0f} Hz. Record it "
        "again when the wearer is calm, or give --accept-agitated if this is their calm voice."
    )


def save_onboarding(folder: Folder, takes: Sequence[OnboardingRecording]) -> None:
    """Replace the stored onboarding, whole or not at all."""
    tensors = {
        f"{encoder}/{number}": embeddings
        for number, take in enumerate(takes)
        for encoder, embeddings in take.embeddings.items()
    }
    about = {"version": _VERSION, "sha256": _digest(tensors)}
    folder.create()
    data = safetensors.save(tensors, {"sottovoce": json.dumps(about)})
    write_atomically(folder.onboarding, folder.stored_form(data), private=True)


def load_onboarding(folder: Folder) -> Onboarding | None:
    """Return the stored onboarding, or ``None`` if there has been none."""
    path = folder.onboarding
    try:
        with path.open("rb") as file:
            data = folder.plaintext(file.read(_LARGEST_BYTES))
        header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
        about = json.loads(header["__metadata__"]["sottovoce"])
        require_version(about["version"], _VERSION, path)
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


Say = Callable[[str], None]

_MOST_ATTEMPTS = 9
_TOPICS = ("what you did this morning", "a meal that you like", "the way from your home to here")


def from_files(
    paths: Sequence[Path], models: Sequence[Bundle], say: Say, *, any_score: bool
) -> list[OnboardingRecording]:
    """Return the usable recordings among files and folders, saying why any is not. Raise with too few."""
    from sottovoce.audio.decode import audio_files, decode  # the loop does without its memory

    takes: dict[Path, OnboardingRecording] = {}
    files = [file for path in paths for file in (audio_files(path) if path.is_dir() else [path])]
    for file in files:
        try:
            if file in takes:
                raise UnusableAudioError("it is given twice. Give different recordings.")
            takes[file] = encode_recording(decode(file), models)
        except UnusableAudioError as error:
            say(f"Rejected {file}: {error}")
    results = list(takes.values())
    for file, take in list(takes.items()):
        if not any_score and (reason := agitated(take, results, models[0])):
            say(f"Rejected {file}: {reason}")
            del takes[file]
    if len(takes) < RECORDINGS:
        raise SottovoceError(
            f"onboarding needs {RECORDINGS} calm recordings, and has {len(takes)} usable of {len(files)}. "
            "Nothing was changed. Add or replace recordings, and run it again."
        )
    return list(takes.values())


def guided(
    record: Callable[[str], Iterable[Floats]], models: Sequence[Bundle], say: Say, *, any_score: bool
) -> list[OnboardingRecording]:
    """Ask for recordings until three are usable. ``record`` shows a prompt and gives what it then hears."""
    takes: list[OnboardingRecording] = []
    for attempt in range(_MOST_ATTEMPTS):
        prompt = f"Recording {len(takes) + 1} of {RECORDINGS}: talk calmly about {_TOPICS[attempt % 3]}."
        try:
            takes.append(encode_recording(record(prompt), models))
        except UnusableAudioError as error:
            say(f"Rejected that recording: {error}")
            continue
        results = list(takes)
        for number, take in enumerate(results, 1):
            if not any_score and (reason := agitated(take, results, models[0])):
                say(f"Rejected recording {number}: {reason}")
                takes.remove(take)
        if len(takes) == RECORDINGS:
            return takes
    raise SottovoceError(
        f"{_MOST_ATTEMPTS} recordings gave only {len(takes)} that could be used. Nothing was changed. "
        "Check the microphone, and try again at a calmer time."
    )
