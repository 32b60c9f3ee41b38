"""Makes a hub, and replaces its keys."""

from pathlib import Path
from tempfile import TemporaryDirectory

from sottovoce.errors import SottovoceError
from sottovoce.hub import audit
from sottovoce.hub.repository import Keys, Repository
from sottovoce.hub.store import Address, Hub, create_database, open_hub
from sottovoce.net.pki.certificates import Authority, dialled_host


def create_hub(folder: Path, host: str, port: int, root_key: Path | None = None) -> None:
    """Make a hub in a new or empty folder, whole or not at all. It uses ``port`` and the next two."""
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
    folder = folder.resolve()
    folder.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=folder.parent, prefix=f".{folder.name}.") as scratch:
        (draft := Path(scratch) / "hub").mkdir(0o700)
        authority.save(draft)
        create_database(draft)
        with open_hub(draft) as hub:
            hub.settle_at(Address(host, *(port and port + step for step in range(3))))
            with hub.changing():
                Repository(hub, Keys(draft, root_key)).create()
        draft.replace(folder)


def rotate_key(hub: Hub, kind: str, root_key: Path | None = None) -> Path:
    """Replace the root, release or online key, and return the folder of the new one."""
    keys = Keys(hub.folder, root_key)
    with hub.changing():
        old = Repository(hub, keys).rotate(kind)
        audit.record(hub, "rotated a key", detail=kind)
    keys.path(kind, old).unlink(missing_ok=True)
    return keys.folder(kind)
