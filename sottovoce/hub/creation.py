"""Makes a hub, and replaces its keys."""

from pathlib import Path
from tempfile import TemporaryDirectory

from sottovoce.errors import SottovoceError
from sottovoce.hub import audit
from sottovoce.hub.database import Address, Hub, create_database, open_hub
from sottovoce.hub.repository import Keys, Repository, new_passphrase
from sottovoce.net.pki.certificates import Authority, dialled_host


def create_hub(folder: Path, host: str, port: int, root_key: Path | None = None) -> str | None:
    """Make a hub in a new or empty folder, whole or not at all. It uses ``port`` and the next two.

    Returns:
        The passphrase of the root key, if that is kept in the hub. It is stored nowhere.
    """
    host = dialled_host(host)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise SottovoceError(
            f"{folder}: is not empty. Give --hub a new folder: devices trust one hub's keys."
        )
    if root_key and root_key.resolve().is_relative_to(folder.resolve()):
        raise SottovoceError(
            f"--root-key: {root_key} is inside the hub. Give another place, or leave it out."
        )
    authority = Authority.create("Sottovoce hub")
    passphrase = None if root_key else new_passphrase()
    folder = folder.resolve()
    folder.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=folder.parent, prefix=f".{folder.name}.") as scratch:
        draft = Path(scratch) / "hub"
        draft.mkdir(0o700)
        authority.save(draft)
        create_database(draft)
        with open_hub(draft) as hub:
            hub.set_address(Address(host, port, port and port + 1, port and port + 2))
            with hub.changing():
                Repository(hub, Keys(draft, root_key, passphrase)).create()
        draft.replace(folder)
    return passphrase


def rotate_key(hub: Hub, kind: str, keys: Keys) -> Path:
    """Replace the root, release or online key, and return the folder of the new one."""
    with hub.changing():
        old = Repository(hub, keys).rotate(kind)
        audit.record(hub, "rotated a key", detail=kind)
    keys.path(kind, old).unlink(missing_ok=True)
    return keys.folder(kind)
