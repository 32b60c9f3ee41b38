"""The sites that were invited, have joined or were revoked."""

import sqlite3
import time
from dataclasses import dataclass

from sottovoce.errors import SottovoceError
from sottovoce.net.pki.invitations import Invitation, InvitationBook, InvitationRefusedError
from sottovoce.protocol.sites import sha256
from sottovoce.server.folder import CoordinatorFolder

_LONGEST_NAME = 64


@dataclass(frozen=True)
class Member:
    """A site as the coordinator knows it. It has a key once it has joined, and a node once it has run."""

    name: str
    key: str | None
    node: int | None
    revoked: bool

    @property
    def active(self) -> bool:
        """Whether it may take part."""
        return self.key is not None and not self.revoked


@dataclass(frozen=True)
class SiteRegistry:
    """The only record of who may call. Flower's own list of nodes is filled from it."""

    folder: CoordinatorFolder

    def members(self) -> list[Member]:
        """Return every site, by name."""
        return self._where("1 ORDER BY name")

    def holder(self, key: str) -> Member | None:
        """Return the site that has this public key."""
        return next(iter(self._where("key = ?", key)), None)

    def nodes(self) -> dict[str, int]:
        """Return the Flower node of each active site that has one."""
        return {member.name: member.node for member in self.members() if member.active and member.node}

    def invite(self, name: str, *, hours: float, replace: bool = False) -> Invitation:
        """Return a site's invitation. Any earlier one for that name stops working."""
        name = " ".join(name.split())
        if not (0 < len(name) <= _LONGEST_NAME and name.isprintable()):
            raise SottovoceError(f"A site's name must be 1 to {_LONGEST_NAME} printable characters.")
        for member in self._where("name = ?", name):
            name = member.name
            if member.active and not replace:
                raise SottovoceError(
                    f"{name} has already joined. Choose another name, or add --replace to give it a new key."
                )
        route = self.folder.route()
        expires = time.time() + hours * 3600
        with self.folder.database() as database:
            secret = InvitationBook(database).issue(name, expires=expires)
            database.execute("INSERT OR IGNORE INTO sites VALUES (?, NULL, NULL, 0)", (name,))
            database.execute("UPDATE sites SET key = NULL, revoked = 0 WHERE name = ? AND revoked", (name,))
        self.folder.events.add("invited", site=name, hours=hours)
        return Invitation(
            kind="site", host=route.host, port=route.port, authority=route.authority.encode(), secret=secret
        )

    def enrol(self, secret: str, key: str) -> str:
        """Bind an invitation to a public key, and return the site's name."""
        with self.folder.database() as database:
            name = InvitationBook(database).redeem(secret, key, now=time.time())
            try:
                database.execute(
                    "UPDATE sites SET key = ?, node = NULL WHERE name = ? AND key IS NOT ?", (key, name, key)
                )
            except sqlite3.IntegrityError as error:
                raise InvitationRefusedError("That key is another site's. Each needs its own.") from error
        self.folder.events.add("joined", site=name, key=sha256(key.encode()))
        return name

    def revoke(self, name: str) -> str:
        """Refuse a site's key and invitation from now on, and return its name as stored."""
        found = self._where("name = ?", " ".join(name.split()))
        if not found:
            known = ", ".join(member.name for member in self.members()) or "none"
            raise SottovoceError(f"There is no site named {name}. The sites are: {known}.")
        with self.folder.database() as database:
            InvitationBook(database).withdraw(found[0].name)
            database.execute("UPDATE sites SET revoked = 1 WHERE name = ?", (found[0].name,))
        self.folder.events.add("revoked", site=found[0].name)
        return found[0].name

    def note_node(self, key: str, node: int) -> None:
        """Note the node that Flower has given a key. Its 64 bits do not fit SQLite's signed integers."""
        with self.folder.database() as database:
            database.execute("UPDATE sites SET node = ? WHERE key = ?", (str(node), key))

    def _where(self, condition: str, *values: str) -> list[Member]:
        with self.folder.database() as database:
            rows = database.execute(f"SELECT * FROM sites WHERE {condition}", values).fetchall()
        return [Member(name, key, node and int(node), bool(revoked)) for name, key, node, revoked in rows]
