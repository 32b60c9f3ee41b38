"""``model.sottovoce``: a zip of JSON, a card, ``.tflite`` and safetensors files; see ``docs/formats.md``.

Nothing in it is code or a pickle. It carries a known input and output, because some runtimes load a
model that they cannot run and then return nonsense without an error.
"""

import hashlib
import io
import json
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import numpy as safetensors

from sottovoce import __version__
from sottovoce.audio.frontend import Floats, FrontEnd, log_mel
from sottovoce.audio.windows import cut, levelled
from sottovoce.errors import SottovoceError
from sottovoce.runtime.card import model_card, publishable
from sottovoce.runtime.heads import Heads, HeadSettings
from sottovoce.runtime.litert import LiteEncoder
from sottovoce.runtime.scorer import EnsembleMember, Scorer
from sottovoce.stored import require_version
from sottovoce.tasks import BUILT_IN, task_facts, task_from

BUNDLE_VERSION = 2
MODEL = "model.sottovoce"  # the name under which a study writes its bundle
_FORMAT = "sottovoce-bundle"
_MAX_UNPACKED_BYTES = 64_000_000
_TOLERANCE = 0.01
_CURE = "Copy it again from the run that made it."


@dataclass(frozen=True)
class StoredMember:
    """One model as it is stored."""

    encoder: bytes
    tensors: dict[str, np.ndarray]


@dataclass(frozen=True, kw_only=True)
class Bundle:
    """A model that has passed its check, and what it says about itself."""

    scorer: Scorer
    privacy: dict[str, Any]
    about: dict[str, Any]
    digest: str  # the file's SHA-256
    encoder_digest: str  # the same for two models whose encoders give the same output


def bundle_bytes(
    stored: list[StoredMember],
    front_end: FrontEnd,
    settings: HeadSettings,
    *,
    privacy: dict[str, Any],
    about: dict[str, Any],
) -> bytes:
    """Pack trained models. ``privacy`` and ``about`` travel with them, so they hold public facts only."""
    heads = {name: value for name, value in vars(settings).items() if name != "task_list"}
    manifest = {
        "format": _FORMAT,
        # The first release runs the built-in tasks, though without their calibration, and refuses the rest.
        "version": 1
        if set(settings.tasks) <= BUILT_IN.keys() and front_end.gate == "speech"
        else BUNDLE_VERSION,
        "written_by": __version__,
        "front_end": front_end.stored(),
        "heads": {"tasks": settings.tasks, **heads},
        "tasks": [task_facts(task) for task in settings.task_list],
        "voters": len(stored),
        "privacy": privacy,
        "about": publishable(privacy, about),
    }
    files = {
        "manifest.json": json.dumps(manifest, indent=1, allow_nan=False).encode(),
        "MODEL_CARD.md": model_card(privacy, about, settings).encode(errors="replace"),
    }
    known = {"samples": _test_sound()}
    for index, model in enumerate(stored):
        files[f"encoder-{index}.tflite"] = model.encoder
        files[f"heads-{index}.safetensors"] = safetensors.save(model.tensors)
        member = EnsembleMember(LiteEncoder(model.encoder), Heads(model.tensors, settings))
        embedding = _embedding_of(known["samples"], member, front_end)
        known |= {f"embedding-{index}": embedding, f"answer-{index}": _answer(embedding, member)}
    files["known.safetensors"] = safetensors.save(known)
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, data in files.items():
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def load_bundle(path: Path) -> Bundle:
    """Open a bundle, and check that this machine gives its known output for its known input."""
    if path.is_dir():
        raise SottovoceError(
            f"{path}: is a folder. Give the model itself, such as {path / 'model.sottovoce'}."
        )
    try:
        with path.open("rb") as file:
            return read_bundle(file, str(path))
    except OSError as error:
        raise SottovoceError(f"{path}: cannot be read ({error.strerror}). Check the path.") from error


def read_bundle(file: io.BufferedIOBase, name: str) -> Bundle:
    """Do what ``load_bundle`` does, on an open file."""
    try:
        with zipfile.ZipFile(file) as archive:
            file.seek(0)
            return _unpacked(archive, name, hashlib.file_digest(file, "sha256").hexdigest())
    except (SottovoceError, ImportError):
        raise
    except Exception as error:  # zip, JSON, safetensors and LiteRT each fail in ways of their own
        raise SottovoceError(
            f"{name}: is not a Sottovoce model, or is damaged. Give a model.sottovoce file first. "
            f"If this is one, it may be cut short. {_CURE}"
        ) from error


def _unpacked(archive: zipfile.ZipFile, name: str, digest: str) -> Bundle:
    files = _members(archive)
    manifest = json.loads(files["manifest.json"])
    if manifest["format"] != _FORMAT or manifest["voters"] < 1:
        raise ValueError("another format")
    require_version(manifest["version"], BUNDLE_VERSION, name)
    front_end = FrontEnd(**manifest["front_end"])
    names = manifest["heads"].pop("tasks")
    tasks = map(task_from, manifest["tasks"]) if "tasks" in manifest else map(BUILT_IN.__getitem__, names)
    settings = HeadSettings(task_list=tuple(tasks), **manifest["heads"])
    known, members = safetensors.load(files["known.safetensors"]), []
    encoders = hashlib.sha256(json.dumps(manifest["front_end"], sort_keys=True).encode())
    for index in range(manifest["voters"]):
        heads = Heads(safetensors.load(files[f"heads-{index}.safetensors"]), settings)
        encoders.update(encoder := files[f"encoder-{index}.tflite"])
        member = EnsembleMember(LiteEncoder(encoder), heads)
        # The heads start from the stored embedding, since a last-bit difference could flip a rounded code.
        embedding = known[f"embedding-{index}"]
        if not (
            _agree(_embedding_of(known["samples"], member, front_end), embedding)
            and _agree(_answer(embedding, member), known[f"answer-{index}"])
        ):
            raise SottovoceError(
                f"{name}: does not give its known output for its known input, so its scores would be wrong. "
                f"{_CURE} If that does not help, upgrade ai-edge-litert."
            )
        members.append(member)
    return Bundle(
        scorer=Scorer(members, front_end, settings),
        privacy=dict(manifest["privacy"]),
        about=dict(manifest["about"]),
        digest=digest,
        encoder_digest=encoders.hexdigest(),
    )


def _members(archive: zipfile.ZipFile) -> dict[str, bytes]:
    """Count the bytes as they unpack, since the zip's directory may understate them."""
    files, left = {}, _MAX_UNPACKED_BYTES
    for entry in archive.infolist():
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # others unpack unbounded
            raise ValueError("another compression")
        with archive.open(entry) as file:
            files[entry.filename] = file.read(left + 1)
        if (left := left - len(files[entry.filename])) < 0:
            raise ValueError("too large for a model")
    return files


def _test_sound() -> np.ndarray:
    """A quarter second of a synthetic rising buzz in noise."""
    time = np.linspace(0, 0.25, 4000)
    buzz = ((120 * time + 200 * time**2) % 1 - 0.5) * np.hanning(len(time))
    return (30_000 * buzz + np.random.default_rng(0).normal(0, 100, len(time))).astype(np.int16)


def _embedding_of(samples: np.ndarray, member: EnsembleMember, front_end: FrontEnd) -> Floats:
    frames = log_mel((samples / 32768).astype(np.float32), front_end)
    return member.encode(levelled(cut(frames, np.zeros(1, np.int64), front_end.window_frames), front_end))


def _answer(embedding: Floats, member: EnsembleMember) -> Floats:
    """The code, then each task's score."""
    reading = member.heads.read(embedding)
    return np.concatenate([reading.codes[0], *reading.scores.values()]).astype(np.float32)


def _agree(found: Floats, expected: Floats) -> bool:
    return found.shape == expected.shape and np.allclose(found, expected, rtol=_TOLERANCE, atol=_TOLERANCE)
