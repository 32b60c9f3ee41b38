"""Whom each site says that it has pinned, from which ``aggregation: auto`` is settled.

No guarantee rests on it: a site masks only for the keys in its own policy.

``keys/SHA256.json``, named by the site's name and connection key, has ``version`` (1), ``key``, ``peers`` and
``sha256``. The site sends it again every few minutes, so it needs no backup.
"""

from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from sottovoce.protocol.messages import SiteKeys, site_keys
from sottovoce.protocol.sites import sha256
from sottovoce.server.folder import CoordinatorFolder
from sottovoce.server.roster import Member
from sottovoce.storage.formats import DamagedError, Format

_FORMAT = Format(version=1, cure="Remove it.")


@dataclass(frozen=True)
class AnnouncedKeys:
    """The ``keys`` folder of a coordinator."""

    folder: CoordinatorFolder

    def store(self, member: Member, keys: SiteKeys) -> None:
        """Keep what a site has announced."""
        if keys != self.of(member):
            self._path(member).parent.mkdir(mode=0o700, exist_ok=True)
            _FORMAT.write(self._path(member), asdict(keys))

    def of(self, member: Member) -> SiteKeys:
        """Return what a site last announced. One that never did has pinned nobody."""
        with suppress(OSError, DamagedError), _FORMAT.read(self._path(member)) as stored:
            return site_keys(stored)
        return site_keys({})

    def _path(self, member: Member) -> Path:
        return self.folder.path / "keys" / f"{sha256(f'{member.name} {member.key!r}'.encode())}.json"
