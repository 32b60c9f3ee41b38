"""``model.sottovoce``: a zip of JSON, a card, ``.tflite`` and safetensors files; see ``docs/formats.md``.

Nothing in it is code or a pickle. It carries a known input and output, because some runtimes load a
model that they cannot run and then return nonsense without an error.
"""

import hashlib
import io
import json
import re
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
from safetensors import numpy as safetensors

from sottovoce import __version__
from sottovoce.audio.frontend import Floats, FrontEnd, log_mel
from sottovoce.audio.sound_types import SoundType
from sottovoce.audio.sources import Source
from sottovoce.audio.windows import cut, levelled
from sottovoce.errors import SottovoceError
from sottovoce.runtime.card import model_card, publishable, stated_sound_types
from sottovoce.runtime.heads import Architecture, Heads, HeadSettings
from sottovoce.runtime.litert import LiteEncoder
from sottovoce.runtime.scorer import EnsembleMember, Scorer
from sottovoce.storage.formats import require_version
from sottovoce.storage.migrations.bundle import upgrade_manifest
from sottovoce.tasks import task_facts, task_from

BUNDLE_VERSION = 3
MODEL = "model.sottovoce"  # the name under which a study writes its bundle
_FORMAT = "sottovoce-bundle"
_PROJECTION = "projection.safetensors"
_HEAD_SETTINGS = ("state_bits", "state_norm", "fusion", "dynamic_precision", "voting")
_MAX_UNPACKED_BYTES = 64_000_000
_TOLERANCE = 0.01
_HINT = "Copy it again from the run that made it."


@dataclass(frozen=True)
class StoredMember:
    """One model as it is stored."""

    encoder: bytes  # empty where the encoder is a pretrained one
    tensors: dict[str, np.ndarray]


@dataclass(frozen=True, kw_only=True, eq=False)
class PretrainedEncoder:
    """A frozen pretrained encoder, whose weights a bundle names but does not hold."""

    name: str  # on the hub, or a folder
    sha256: str
    layer: int
    projection: dict[str, np.ndarray]


class PretrainedInput(Protocol):
    """A pretrained encoder that is ready to run. That takes torch, so ``models`` supplies it."""

    stored: PretrainedEncoder

    def uncached(self, source: Source, voiced: NDArray[np.bool_]) -> np.ndarray:
        """Return the rows from which a recording's windows are cut."""

    def level(self, windows: np.ndarray) -> np.ndarray:
        """Turn those windows into (windows, steps, 128)."""

    def encoded(self, samples: Floats) -> Floats:
        """Turn (windows, samples) into (windows, steps, 128)."""


OpenPretrained = Callable[[PretrainedEncoder, FrontEnd], PretrainedInput]


@dataclass(frozen=True, kw_only=True, eq=False)
class Packed:
    """What a bundle holds. None of it has been run."""

    members: list[StoredMember]
    pretrained: PretrainedEncoder | None
    front_end: FrontEnd
    settings: HeadSettings
    known: dict[str, np.ndarray]
    privacy: dict[str, Any]
    about: dict[str, Any]
    digest: str
    encoder_digest: str
    wearer_check: bool


@dataclass(frozen=True, kw_only=True)
class Bundle:
    """A model that has passed its check, and what it says about itself."""

    scorer: Scorer
    privacy: dict[str, Any]
    about: dict[str, Any]
    digest: str  # the file's SHA-256
    encoder_digest: str  # the same for two models whose encoders give the same output
    pretrained: PretrainedInput | None = None
    wearer_check: bool = False  # whether a device checks for its wearer unasked

    @property
    def sound_types(self) -> tuple[SoundType, ...]:
        """The types of sound that the model is for."""
        return stated_sound_types(self.about, self.scorer.front_end.gate)

    def warnings(self) -> Iterator[str]:
        """Yield what anyone who uses the model should know of it."""
        if self.about.get("synthetic"):
            yield "This model was trained on synthetic data. Its scores say nothing about people."
        if not self.privacy.get("guarantee"):
            yield "This model has no DP guarantee."


def bundle_bytes(
    stored: list[StoredMember],
    front_end: FrontEnd,
    settings: HeadSettings,
    *,
    privacy: dict[str, Any],
    about: dict[str, Any],
    pretrained: PretrainedInput | None = None,
) -> bytes:
    """Pack trained models. ``privacy`` and ``about`` travel with them, so they hold public facts only."""
    manifest: dict[str, Any] = {
        "format": _FORMAT,
        "version": BUNDLE_VERSION,
        "written_by": __version__,
        "front_end": asdict(front_end),
        "architecture": asdict(settings.architecture),
        "heads": {name: getattr(settings, name) for name in _HEAD_SETTINGS},
        "tasks": [task_facts(task) for task in settings.task_list],
        "voters": len(stored),  # earlier releases read this before they can say that the version is too new
        "wearer_check": True,
        "privacy": privacy,
        "about": publishable(privacy, about),
    }
    files = {"MODEL_CARD.md": model_card(privacy, about, settings, front_end.gate).encode(errors="replace")}
    if pretrained:
        manifest["pretrained"] = {
            name: getattr(pretrained.stored, name) for name in ("name", "sha256", "layer")
        }
        files[_PROJECTION] = safetensors.save(pretrained.stored.projection)
    known = {"samples": _test_sound()}
    for index, model in enumerate(stored):
        if not pretrained:
            files[f"encoder-{index}.tflite"] = model.encoder
        files[f"heads-{index}.safetensors"] = safetensors.save(model.tensors)
        member = _member(model, settings)
        embedding = _embedding_of(known["samples"], member, front_end, pretrained)
        known[f"embedding-{index}"] = embedding
        known[f"answer-{index}"] = _answer(embedding, member)
    files["known.safetensors"] = safetensors.save(known)
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        listed = json.dumps(manifest, indent=1, allow_nan=False).encode()
        for name, data in ({"manifest.json": listed} | files).items():
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def is_bundle(path: Path) -> bool:
    """Say whether a file begins as a bundle does."""
    with path.open("rb") as file:
        return file.read(4) == b"PK\3\4"


def load_bundle(path: Path, open_pretrained: OpenPretrained | None = None) -> Bundle:
    """Open a bundle, and check that this machine gives its known output for its known input.

    Without ``open_pretrained``, as on a device, one that needs a pretrained encoder is refused.
    """
    if path.is_dir():
        raise SottovoceError(
            f"{path}: is a folder. Give the model itself, such as {path / 'model.sottovoce'}."
        )
    try:
        with path.open("rb") as file:
            return read_bundle(file, str(path), open_pretrained)
    except OSError as error:
        raise SottovoceError(f"{path}: cannot be read ({error.strerror}). Check the path.") from error


def read_bundle(file: io.BufferedIOBase, name: str, open_pretrained: OpenPretrained | None = None) -> Bundle:
    """Do what ``load_bundle`` does, on an open file."""
    packed = unpack(file, name)
    pretrained = None
    if packed.pretrained:
        if open_pretrained is None:
            raise SottovoceError(
                f"{name}: cannot go to a device, because its encoder is {packed.pretrained.name}, "
                "which needs torch. Use it with sottovoce score; for devices, train the default backbone."
            )
        try:
            pretrained = open_pretrained(packed.pretrained, packed.front_end)
        except SottovoceError as error:
            raise SottovoceError(f"{name}: {error}") from error
    with _damage_named(name):
        members = [_member(stored, packed.settings) for stored in packed.members]
        for index, member in enumerate(members):
            # The heads start from the stored embedding, since a last bit could flip a rounded code.
            embedding = packed.known[f"embedding-{index}"]
            if not (
                _agree(
                    _embedding_of(packed.known["samples"], member, packed.front_end, pretrained), embedding
                )
                and _agree(_answer(embedding, member), packed.known[f"answer-{index}"])
            ):
                raise SottovoceError(
                    f"{name}: does not give its known output for its known input, so its scores would be "
                    f"wrong. {_HINT} If that fails, upgrade {'torch' if pretrained else 'ai-edge-litert'}."
                )
    model_input = (pretrained.level, pretrained.uncached) if pretrained else ()
    return Bundle(
        scorer=Scorer(members, packed.front_end, packed.settings, *model_input),
        privacy=packed.privacy,
        about=packed.about,
        digest=packed.digest,
        encoder_digest=packed.encoder_digest,
        pretrained=pretrained,
        wearer_check=packed.wearer_check,
    )


def unpack(file: io.BufferedIOBase, name: str) -> Packed:
    """Read a bundle as data."""
    with _damage_named(name), zipfile.ZipFile(file) as archive:
        file.seek(0)
        digest = hashlib.file_digest(file, "sha256").hexdigest()
        files = _unzipped(archive)
        manifest = json.loads(files["manifest.json"])
        if manifest["format"] != _FORMAT:
            raise ValueError("another format")
        require_version(manifest["version"], BUNDLE_VERSION, name)
        pretrained = _pretrained_of(manifest, files)
        members = [
            _stored_member(files, index, has_encoder=not pretrained) for index in range(manifest["voters"])
        ]
        manifest = upgrade_manifest(manifest, members[0].tensors)
        settings = HeadSettings(
            task_list=tuple(task_from(facts) for facts in manifest["tasks"]),
            architecture=Architecture(**manifest["architecture"]),
            **manifest["heads"],
        )
        encoders = files[_PROJECTION] if pretrained else b"".join(member.encoder for member in members)
        return Packed(
            members=members,
            pretrained=pretrained,
            front_end=FrontEnd(**manifest["front_end"]),
            settings=settings,
            known=safetensors.load(files["known.safetensors"]),
            privacy=dict(manifest["privacy"]),
            about=dict(manifest["about"]),
            digest=digest,
            encoder_digest=_encoder_digest(manifest["front_end"], encoders),
            wearer_check=manifest["wearer_check"] is True,
        )


def _stored_member(files: dict[str, bytes], index: int, *, has_encoder: bool) -> StoredMember:
    encoder = files[f"encoder-{index}.tflite"] if has_encoder else b""
    if has_encoder and not encoder:
        raise ValueError("no encoder")
    return StoredMember(encoder, safetensors.load(files[f"heads-{index}.safetensors"]))


def _encoder_digest(front_end: dict[str, Any], encoders: bytes) -> str:
    """Return the hash under which a device keeps its wearer's onboarding, so it must never change.

    The default gate is left out, because earlier bundles did not state it.
    """
    hashed = {name: value for name, value in front_end.items() if (name, value) != ("gate", "speech")}
    return hashlib.sha256(json.dumps(hashed, sort_keys=True).encode() + encoders).hexdigest()


@contextmanager
def _damage_named(name: str) -> Iterator[None]:
    try:
        yield
    except (SottovoceError, ImportError):
        raise
    except Exception as error:  # zip, JSON, safetensors and LiteRT each fail in ways of their own
        raise SottovoceError(
            f"{name}: is not a Sottovoce model, or is damaged. Give a model.sottovoce file first. "
            f"If this is one, it may be cut short. {_HINT}"
        ) from error


def _pretrained_of(manifest: dict[str, Any], files: dict[str, bytes]) -> PretrainedEncoder | None:
    if "pretrained" not in manifest:
        return None
    encoder = PretrainedEncoder(**manifest["pretrained"], projection=safetensors.load(files[_PROJECTION]))
    if not (
        encoder.name.isprintable() and re.fullmatch("[0-9a-f]{64}", encoder.sha256) and encoder.layer >= 0
    ):
        raise ValueError("no such encoder")
    return encoder


def _member(stored: StoredMember, settings: HeadSettings) -> EnsembleMember:
    encode = LiteEncoder(stored.encoder) if stored.encoder else lambda steps: steps.mean(axis=1)
    return EnsembleMember(encode, Heads(stored.tensors, settings))


def _unzipped(archive: zipfile.ZipFile) -> dict[str, bytes]:
    """Return every file. Bytes are counted as they unpack, since the zip's directory may understate them."""
    files = {}
    left = _MAX_UNPACKED_BYTES
    for entry in archive.infolist():
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # others unpack unbounded
            raise ValueError("another compression")
        with archive.open(entry) as file:
            files[entry.filename] = file.read(left + 1)
        left -= len(files[entry.filename])
        if left < 0:
            raise ValueError("too large for a model")
    return files


def _test_sound() -> np.ndarray:
    """A quarter second of a synthetic rising buzz in noise."""
    time = np.linspace(0, 0.25, 4000)
    buzz = ((120 * time + 200 * time**2) % 1 - 0.5) * np.hanning(len(time))
    return (30_000 * buzz + np.random.default_rng(0).normal(0, 100, len(time))).astype(np.int16)


def _embedding_of(
    samples: np.ndarray, member: EnsembleMember, front_end: FrontEnd, pretrained: PretrainedInput | None
) -> Floats:
    sound = (samples / 32768).astype(np.float32)
    if pretrained:
        return member.encode(pretrained.encoded(sound[None]))
    frames = log_mel(sound, front_end)
    return member.encode(levelled(cut(frames, np.zeros(1, np.int64), front_end.window_frames), front_end))


def _answer(embedding: Floats, member: EnsembleMember) -> Floats:
    """The code, then each task's score."""
    reading = member.heads.read(embedding)
    return np.concatenate([reading.codes[0], *reading.scores.values()]).astype(np.float32)


def _agree(found: Floats, expected: Floats) -> bool:
    return found.shape == expected.shape and np.allclose(found, expected, rtol=_TOLERANCE, atol=_TOLERANCE)
