"""The three keys that sign updates. Each has a folder, so that each can be guarded in its own way."""

from dataclasses import dataclass
from pathlib import Path

from cryptography.hazmat.primitives.serialization import load_pem_private_key
from securesystemslib.signer import CryptoSigner

from sottovoce.errors import SottovoceError
from sottovoce.files import write_atomically

ROLES = {"root": ("root",), "release": ("targets",), "online": ("snapshot", "timestamp")}  # TUF's, by key


@dataclass(frozen=True)
class Keys:
    """Where a hub's keys are. The root key may be elsewhere, such as on a stick that is kept in a safe.

    A file is named for its key, so a rotation that is cut off leaves the old one in place.
    """

    hub: Path
    root: Path | None = None

    def create(self, kind: str) -> CryptoSigner:
        """Make and store a new key."""
        signer = CryptoSigner.generate_ed25519()
        self.folder(kind).mkdir(0o700, parents=True, exist_ok=True)
        write_atomically(self.path(kind, signer.public_key.keyid), signer.private_bytes, private=True)
        return signer

    def load(self, kind: str, key_id: str) -> CryptoSigner:
        """Read a key."""
        path = self.path(kind, key_id)
        try:
            return CryptoSigner(load_pem_private_key(path.read_bytes(), password=None))
        except (OSError, ValueError, TypeError) as error:
            cure = f"Restore it, or replace it with `sottovoce hub rotate {kind}`."
            raise SottovoceError(
                f"{path}: the {kind} key is missing, unreadable or damaged. "
                + ("Give the folder that holds it with --root-key." if kind == "root" else cure)
            ) from error

    def folder(self, kind: str) -> Path:
        """Return the folder of the root, release or online key."""
        return self.root if kind == "root" and self.root else self.hub / f"{kind}-key"

    def path(self, kind: str, key_id: str) -> Path:
        """Return a key's file."""
        return self.folder(kind) / f"{key_id[:16]}.pem"
