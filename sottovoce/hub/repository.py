"""The TUF repository, kept in the hub's database so that a release appears whole or not at all.

The root key names the other keys. The release key signs the catalogue and the bundles. The online key,
the only one that the service reads, says that they are current. Callers hold ``hub.changing()``.
"""

import hashlib
import os
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.serialization import (
    BestAvailableEncryption,
    Encoding,
    PrivateFormat,
    load_pem_private_key,
)
from securesystemslib.exceptions import UnverifiedSignatureError
from securesystemslib.signer import CryptoSigner, Signer
from tuf.api.exceptions import RepositoryError
from tuf.api.metadata import Metadata, MetaFile, Root, Signed, Snapshot, TargetFile, Targets, Timestamp

from sottovoce.errors import SottovoceError
from sottovoce.hub.database import DATABASE, Hub
from sottovoce.protocol.devices import CATALOGUE, ModelRelease, catalogue_bytes, read_catalogue
from sottovoce.storage.files import write_atomically

ROLES = {"root": ("root",), "release": ("targets",), "online": ("snapshot", "timestamp")}  # TUF's, by key
_LETTERS = "abcdefghijkmnpqrstuvwxyz23456789"  # none that looks like another


def new_passphrase() -> str:
    """Return a passphrase of 120 random bits, to be written down."""
    return "-".join("".join(secrets.choice(_LETTERS) for _ in range(4)) for _ in range(6))


def is_encrypted(key_file: Path) -> bool:
    """Say whether a key's file is there, and needs a passphrase."""
    return os.access(key_file, os.R_OK) and b"ENCRYPTED" in key_file.read_bytes()


@dataclass(frozen=True)
class Keys:
    """Where a hub's keys are. The root key is either elsewhere, such as on a stick in a safe, or encrypted.

    A file is named for its key, so a rotation that is cut off leaves the old one in place.
    """

    hub: Path
    root: Path | None = None
    passphrase: str | None = field(default=None, repr=False)  # the root key's

    def create(self, kind: str) -> CryptoSigner:
        """Make and store a new key."""
        signer = CryptoSigner.generate_ed25519()
        pem = signer.private_bytes
        if kind == "root" and self.passphrase:
            encryption = BestAvailableEncryption(self._password)
            pem = load_pem_private_key(pem, None).private_bytes(Encoding.PEM, PrivateFormat.PKCS8, encryption)
        self.folder(kind).mkdir(0o700, parents=True, exist_ok=True)
        write_atomically(self.path(kind, signer.public_key.keyid), pem, private=True)
        return signer

    def load(self, kind: str, key_id: str) -> CryptoSigner:
        """Read a key."""
        path = self.path(kind, key_id)
        encrypted = is_encrypted(path)
        try:
            signer = CryptoSigner(
                load_pem_private_key(path.read_bytes(), self._password if encrypted else None)
            )
            if signer.public_key.keyid != key_id:
                raise ValueError("it is another key")
            return signer
        except (OSError, ValueError, TypeError, UnsupportedAlgorithm) as error:
            if encrypted:
                raise SottovoceError(
                    f"{path}: the passphrase is wrong. Give the one that was printed when the key was made."
                ) from error
            hint = f"Restore it, or replace it with `sottovoce hub rotate {kind}`."
            raise SottovoceError(
                f"{path}: the {kind} key is missing, unreadable or damaged. "
                + ("Give the folder that holds it with --root-key." if kind == "root" else hint)
            ) from error

    @property
    def _password(self) -> bytes:
        """The passphrase, however its letters were spaced or capitalised when it was typed back."""
        return "".join(filter(str.isalnum, self.passphrase or "")).lower().encode()

    def folder(self, kind: str) -> Path:
        """Return the folder of the root, release or online key."""
        return self.root if kind == "root" and self.root else self.hub / f"{kind}-key"

    def path(self, kind: str, key_id: str) -> Path:
        """Return a key's file."""
        return self.folder(kind) / f"{key_id[:16]}.pem"


_LIFETIME_DAYS = {"root": 3 * 365, "targets": 365, "snapshot": 7, "timestamp": 7}
_WARNING_DAYS = 90


class Repository:
    """Reads and signs one hub's metadata."""

    def __init__(self, hub: Hub, keys: Keys | None = None) -> None:
        self._hub = hub
        self._keys = keys or Keys(hub.folder)

    def create(self) -> None:
        """Make the keys, and sign an empty catalogue."""
        root, signers = Root(), {kind: self._keys.create(kind) for kind in ROLES}
        for kind, roles in ROLES.items():
            for role in roles:
                root.add_key(signers[kind].public_key, role)
        self._sign(root, signers["root"])
        self._list(Targets(), [], signers["release"])

    def releases(self) -> list[ModelRelease]:
        """Return the releases, newest first, for display."""
        return self._releases_in(self._latest("targets").signed)

    def verified_releases(self) -> list[ModelRelease]:
        """Return the releases as the release key last signed them.

        So someone who can write the database, but has no key, cannot get a model signed along with the next.
        """
        return self._releases_in(self._signed_by("targets", self._signer("release")))

    def sign_catalogue(self, releases: Sequence[ModelRelease], *, new: bytes | None = None) -> None:
        """Sign a changed catalogue. ``new`` is the bundle of ``releases[0]``, if that was just added."""
        signer = self._signer("release")
        targets = self._signed_by("targets", signer)
        if new is not None:
            self._add(targets, releases[0].target, new)
        for release in releases:
            if release.withdrawn and (gone := targets.targets.pop(release.target, None)):
                self._hub.database.execute("DELETE FROM files WHERE name = ?", (_stored_as(gone),))
        self._list(targets, releases, signer)

    def rotate(self, kind: str) -> str:
        """Replace a key, and sign afresh what it signed. Return the old key's id."""
        root_signer = self._signer("root")
        root = self._signed_by("root", root_signer)
        (old,) = root.roles[ROLES[kind][0]].keyids
        targets = self._checked("targets", root.keys[root.roles["targets"].keyids[0]])
        new = self._keys.create(kind)
        for role in ROLES[kind]:
            root.revoke_key(old, role)
            root.add_key(new.public_key, role)
        self._sign(root, root_signer, *([new] if kind == "root" else []))
        if kind == "release":
            self._sign(targets, new)
        self.stamp()
        return old

    def stamp(self) -> None:
        """Sign that the catalogue is current. Devices hear of each new stamp."""
        signer = self._signer("online")
        self._sign(Snapshot(meta={"targets.json": self._described("targets")}), signer)
        self._sign(Timestamp(snapshot_meta=self._described("snapshot")), signer)

    def stamp_is_due(self) -> bool:
        """Say whether the stamp is a day old, or was made under a clock that ran ahead."""
        return not 0 <= _LIFETIME_DAYS["timestamp"] - self._days_left("timestamp") < 1

    def revision(self) -> bytes:
        """Return a short name that changes with every stamp."""
        return hashlib.sha256(self._read("latest/timestamp")).digest()[:16]

    def piece(self, name: str, start: int, size: int) -> bytes | None:
        """Return part of a file, or ``None`` if there is no such file. A whole bundle is never in memory."""
        row_id = self._hub.value("SELECT rowid FROM files WHERE name = ?", name)
        if row_id is None:
            return None
        with self._hub.database.blobopen("files", "data", row_id, readonly=True) as blob:
            blob.seek(min(start, len(blob)))
            return blob.read(size)

    def root_key_file(self) -> Path:
        """Return where the root key that is in force should be."""
        return self._keys.path("root", self._latest("root").signed.roles["root"].keyids[0])

    def root(self, digest: str | None = None) -> bytes | None:
        """Return the signing root with this SHA-256, or the newest one."""
        if digest is None:
            return self._read("latest/root")
        roots = self._hub.rows("SELECT data FROM files WHERE name GLOB 'metadata/*.root.json'")
        return next((data for (data,) in roots if hashlib.sha256(data).hexdigest() == digest), None)

    def warnings(self) -> list[str]:
        """Say which signatures are running out. Devices take no update once one has."""
        return [
            f"The {kind} key's signature {f'expires in {days:.0f} days' if days > 0 else 'has expired'}, "
            f"after which devices take no updates. Run `sottovoce hub rotate {kind}`."
            for kind in ("root", "release")
            if (days := self._days_left(ROLES[kind][0])) < _WARNING_DAYS
        ]

    def _list(self, targets: Targets, releases: Sequence[ModelRelease], signer: Signer) -> None:
        self._add(targets, CATALOGUE, catalogue_bytes(releases))
        self._sign(targets, signer)
        self.stamp()

    def _add(self, targets: Targets, name: str, data: bytes) -> None:
        targets.targets[name] = TargetFile.from_data(name, data, ["sha256"])
        self._write(_stored_as(targets.targets[name]), data)

    def _releases_in(self, targets: Targets) -> list[ModelRelease]:
        listed = targets.targets[CATALOGUE]
        data = self._read(_stored_as(listed))
        if hashlib.sha256(data).hexdigest() != listed.hashes["sha256"]:
            raise self._altered(CATALOGUE)
        return read_catalogue(data)

    def _sign(self, signed: Signed, *signers: Signer) -> None:
        role = signed.type
        first = self._hub.row("SELECT 1 FROM files WHERE name = ?", f"latest/{role}") is None
        signed.version = 1 if first else self._latest(role).signed.version + 1
        signed.expires = datetime.now(UTC) + timedelta(days=_LIFETIME_DAYS[role])
        metadata: Metadata[Any] = Metadata(signed)
        for signer in signers:
            metadata.sign(signer, append=True)
        prefix = "" if role == "timestamp" else f"{signed.version}."
        for name in (f"metadata/{prefix}{role}.json", f"latest/{role}"):
            self._write(name, metadata.to_bytes())

    def _signer(self, kind: str) -> Signer:
        return self._keys.load(kind, self._latest("root").signed.roles[ROLES[kind][0]].keyids[0])

    def _signed_by(self, role: str, signer: Signer) -> Any:
        return self._checked(role, signer.public_key)

    def _checked(self, role: str, key: Any) -> Any:
        metadata = self._latest(role)
        try:
            key.verify_signature(metadata.signatures[key.keyid], metadata.signed_bytes)
        except (KeyError, UnverifiedSignatureError) as error:
            raise self._altered(f"{role}.json") from error
        return metadata.signed

    def _described(self, role: str) -> MetaFile:
        return MetaFile.from_data(self._latest(role).signed.version, self._read(f"latest/{role}"), ["sha256"])

    def _days_left(self, role: str) -> float:
        return (self._latest(role).signed.expires - datetime.now(UTC)) / timedelta(days=1)

    def _latest(self, role: str) -> Metadata[Any]:
        try:
            return Metadata.from_bytes(self._read(f"latest/{role}"))
        except RepositoryError as error:
            raise self._altered(f"{role}.json") from error

    def _read(self, name: str) -> bytes:
        if (row := self._hub.row("SELECT data FROM files WHERE name = ?", name)) is None:
            raise self._altered(name)
        return row["data"]

    def _write(self, name: str, data: bytes) -> None:
        """A file keeps its row, which a download may have just looked up."""
        self._hub.database.execute(
            "INSERT INTO files VALUES (?, ?) ON CONFLICT (name) DO UPDATE SET data = excluded.data",
            (name, data),
        )

    def _altered(self, name: str) -> SottovoceError:
        return SottovoceError(
            f"{self._hub.folder / DATABASE}: its {name} is not as this hub's keys signed it. "
            "It was damaged or altered. Restore it from a backup."
        )


def _stored_as(target: TargetFile) -> str:
    return f"targets/{target.get_prefixed_paths()[0]}"
