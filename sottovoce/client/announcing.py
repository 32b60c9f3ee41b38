"""Telling the coordinator whom a site has pinned, what it has approved and whether it can work."""

import time
from contextlib import suppress
from pathlib import Path

from sottovoce.client import SITE_LOG
from sottovoce.client.connection import read_connection
from sottovoce.client.decisions import Decisions
from sottovoce.client.folder import SiteFolder
from sottovoce.client.health import health_fault
from sottovoce.errors import SottovoceError
from sottovoce.privacy.masks import public_key
from sottovoce.protocol.announcements import Announcement
from sottovoce.protocol.messages import SiteKeys
from sottovoce.protocol.sites import ANNOUNCEMENT

_CHECK_EVERY_SECONDS = 5
_REPEAT_EVERY_SECONDS = 60


def announce(folder: SiteFolder) -> None:
    """Tell the coordinator of a change at once. If it cannot be reached, the service does so later."""
    with suppress(SottovoceError):
        _send(folder, _announcement(folder, can_work=None))


class Announcer:
    """Keeps the coordinator informed for as long as a site's service runs."""

    def __init__(self, folder: SiteFolder, corpus: Path) -> None:
        self.fault: str | None = None  # why the site cannot work, as of the last update
        self._folder = folder
        self._corpus = corpus
        self._latest = Announcement(keys=SiteKeys(key="", peers=()))
        self._sent: Announcement | None = None
        self._next_check = 0.0
        self._next_repeat = 0.0

    def update_if_due(self) -> None:
        """Update every few seconds."""
        if time.monotonic() >= self._next_check:
            self.update()

    def update(self) -> None:
        """Check the site's health, and send an announcement if it has changed or is due again."""
        fault = health_fault(self._folder, self._corpus)
        try:
            self._latest = _announcement(self._folder, can_work=fault is None)
        except (SottovoceError, OSError) as error:
            fault = fault or str(error)
            self._latest = Announcement(
                keys=self._latest.keys, decisions=self._latest.decisions, can_work=False
            )
        if fault and not self.fault:
            SITE_LOG.warning("The site cannot work, and stays out of rounds. %s", fault)
        elif self.fault and not fault:
            SITE_LOG.info("The site can work again.")
        self.fault = fault
        if self._latest != self._sent or time.monotonic() >= self._next_repeat:
            with suppress(SottovoceError):  # the SuperNode logs why the coordinator is out of reach
                _send(self._folder, self._latest)
                self._sent = self._latest
                self._next_repeat = time.monotonic() + _REPEAT_EVERY_SECONDS
        self._next_check = time.monotonic() + _CHECK_EVERY_SECONDS


def _announcement(folder: SiteFolder, *, can_work: bool | None) -> Announcement:
    pinned = folder.policy().pinned
    key = public_key(folder.ledger.mask_key()) if pinned else ""
    decisions = {decision.offer.study: decision.approved for decision in Decisions(folder.path).all()}
    return Announcement(keys=SiteKeys(key=key, peers=pinned), decisions=decisions, can_work=can_work)


def _send(folder: SiteFolder, announcement: Announcement) -> None:
    connection = read_connection(folder.path)
    connection.route.ask(ANNOUNCEMENT, connection.key, announcement.as_json())
