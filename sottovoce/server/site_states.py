"""How each site stands at this moment, from its calls to the gateway. It does not wait on any study.

``announcements/SHA256.json``, named by a site's name and connection key, has ``version`` (1), ``sha256`` and
the site's last announcement. A site repeats that every minute, so the folder needs no backup.
"""

from contextlib import suppress
from dataclasses import dataclass, replace
from enum import StrEnum
from pathlib import Path

from sottovoce.protocol.announcements import Announcement
from sottovoce.protocol.flower.presence import Presence
from sottovoce.protocol.messages import Refusal
from sottovoce.protocol.sites import sha256
from sottovoce.protocol.versions import release_refusal, this_release
from sottovoce.server.absence import OFFLINE, RECONNECTING, Absence, refused
from sottovoce.server.folder import CoordinatorFolder
from sottovoce.server.registry import Member, SiteRegistry
from sottovoce.storage.files import write_atomically
from sottovoce.storage.formats import DamagedError, Format

_FORMAT = Format(version=1, cure="Remove it.")
_SILENT_SECONDS = 45  # a site that is up calls at least every 25 s
_RECONNECT_SECONDS = 60  # after a restart, sites take up to half of this to call again


class Condition(StrEnum):
    """Only a site that is ``ONLINE`` is asked for anything."""

    INVITED = "invited"
    REVOKED = "revoked"
    OTHER_RELEASE = "other release"
    OFFLINE = "offline"
    CANNOT_WORK = "cannot work"
    ONLINE = "online"


@dataclass(frozen=True, kw_only=True)
class SiteState:
    """One site, as the gateway last saw it.

    Args:
        last_seen: When its node last called, in seconds since 1970; 0 if it never has.
        release: What it runs, if that is not the coordinator's release.
        may_reconnect: The coordinator has only just started, so the site may not have found it yet.
    """

    condition: Condition
    last_seen: float = 0
    announcement: Announcement | None = None
    release: str = ""
    may_reconnect: bool = False

    @property
    def has_joined(self) -> bool:
        """Whether it has a key that is not revoked."""
        return self.condition not in (Condition.INVITED, Condition.REVOKED)

    @property
    def trouble(self) -> str | None:
        """What an operator must put right, if anything."""
        if self.condition is Condition.OTHER_RELEASE:
            return release_refusal(coordinator=this_release(), site=self.release)
        if self.condition is Condition.CANNOT_WORK:
            return "Its disk may be full. Its operator can see the cause with sottovoce doctor."
        return None

    def decision(self, study: str) -> bool | None:
        """Return whether it is known to have approved or declined a study."""
        return self.announcement.decisions.get(study) if self.announcement else None

    def obstacle(self, study: str) -> Absence | None:
        """Return why there is no use in asking it about a study now, or ``None``."""
        if self.condition is Condition.INVITED:
            return Absence("it has not joined", is_site_state=True)
        if self.condition is Condition.REVOKED:
            return Absence("it is revoked", is_final=True, is_site_state=True)
        if self.condition is Condition.OTHER_RELEASE:
            return Absence(f"it is refused, since it runs {self.release}", is_site_state=True)
        if self.decision(study) is False:
            return Absence("it has declined the study", is_final=True, is_site_state=True)
        if self.condition is Condition.OFFLINE:
            return RECONNECTING if self.may_reconnect else OFFLINE
        if self.condition is Condition.CANNOT_WORK:
            return refused(Refusal.CANNOT_WORK)
        if self.announcement and self.decision(study) is None:
            return refused(Refusal.NOT_APPROVED)
        return None


@dataclass(frozen=True)
class SiteStates:
    """The gateway writes what it hears. The runner and the status read it."""

    folder: CoordinatorFolder

    def all(self, *, is_serving: bool = True) -> dict[str, SiteState]:
        """Return each site's state, by name. While the coordinator is not serving, no site is online."""
        members = SiteRegistry(self.folder).members()
        return {member.name: self._state(member, is_serving) for member in members}

    def announcement(self, member: Member) -> Announcement | None:
        """Return what a site last announced."""
        with suppress(OSError, DamagedError), _FORMAT.read(self._announcement_file(member)) as stored:
            return Announcement.from_json(stored)
        return None

    def note_announcement(self, member: Member, announcement: Announcement) -> None:
        """Keep what a site has announced."""
        earlier = self.announcement(member)
        if earlier and announcement.can_work is None:
            announcement = replace(announcement, can_work=earlier.can_work)
        if announcement != earlier:
            path = self._announcement_file(member)
            path.parent.mkdir(mode=0o700, exist_ok=True)
            _FORMAT.write(path, announcement.as_json())

    def note_release(self, member: Member, release: str) -> None:
        """Keep the release that a site's last call named, unless it is the coordinator's own."""
        if release == this_release():
            self._release_file(member).unlink(missing_ok=True)
        elif release != self._other_release(member):
            write_atomically(self._release_file(member), release.encode())

    def _state(self, member: Member, is_serving: bool) -> SiteState:
        presence = Presence(self.folder.run)
        restarted = presence.restarted
        last_seen = 0
        is_online = False
        if member.node:
            seen = presence.seen(member.node)
            last_seen = seen.read()
            has_left = last_seen <= max(presence.signed_off(member.node).read(), restarted.read())
            is_online = is_serving and not has_left and seen.age() < _SILENT_SECONDS
        announcement = self.announcement(member)
        release = self._other_release(member) if is_serving else ""
        if member.revoked:
            condition = Condition.REVOKED
        elif member.key is None:
            condition = Condition.INVITED
        elif release:
            condition = Condition.OTHER_RELEASE
        elif not is_online:
            condition = Condition.OFFLINE
        elif announcement and announcement.can_work is False:
            condition = Condition.CANNOT_WORK
        else:
            condition = Condition.ONLINE
        return SiteState(
            condition=condition,
            last_seen=last_seen / 1e9,
            announcement=announcement,
            release=release,
            may_reconnect=is_serving
            and last_seen < restarted.read()
            and restarted.age() < _RECONNECT_SECONDS,
        )

    def _other_release(self, member: Member) -> str:
        with suppress(FileNotFoundError):
            return self._release_file(member).read_text("utf-8")
        return ""

    def _announcement_file(self, member: Member) -> Path:
        return self.folder.path / "announcements" / f"{_file_name(member)}.json"

    def _release_file(self, member: Member) -> Path:
        return self.folder.run / f"{_file_name(member)}.release"


def _file_name(member: Member) -> str:
    """A site that joins again with a new key starts afresh."""
    return sha256(f"{member.name} {member.key!r}".encode())
