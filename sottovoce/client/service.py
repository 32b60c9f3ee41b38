"""Where a site stands with its coordinator, for ``site status`` and ``sottovoce doctor``."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sottovoce.client.connection import CONNECTION, RUN, read_connection, site_events
from sottovoce.client.decisions import Decisions, offered_study
from sottovoce.client.folder import LEDGER, SiteFolder
from sottovoce.client.spending import spending
from sottovoce.errors import SottovoceError
from sottovoce.privacy.budget import Group
from sottovoce.supervision import running
from sottovoce.wire.checkup import Check, log_check, permission_check
from sottovoce.wire.sites import HASH_DIGITS, Offer, printable

_STATUS_VERSION = 1


def site_status(folder: SiteFolder) -> dict[str, Any]:
    """Return JSON data. If the coordinator cannot be reached, ``trouble`` says why."""
    connection, spent, trouble = read_connection(folder.path), spending(folder), None
    offers = {decision.offer.study: decision.offer for decision in Decisions(folder.path).all()}
    try:
        offers |= {offer.study: offer for offer in connection.offers()}
    except SottovoceError as error:
        trouble = str(error)
    return {
        "version": _STATUS_VERSION,
        "name": connection.name,
        "coordinator": connection.route.address,
        "trouble": trouble,
        "service": running(folder.path / RUN),
        "lifetime_epsilon": spent["lifetime_epsilon"],
        "total": spent["total"],
        "studies": [_study(folder, offer) for offer in offers.values()],
    }


def site_checks(path: Path) -> Iterator[Check]:
    """Check a site's own files, then its way to the coordinator."""
    yield permission_check(path, path / CONNECTION, path / LEDGER)
    try:
        yield Check("ledger", True, f"Its {SiteFolder(path).ledger.book().entries:,} entries are verified.")
    except SottovoceError as error:
        yield Check("ledger", False, str(error))
    yield log_check(site_events(path).count)
    try:
        yield from read_connection(path).checks()
    except SottovoceError as error:
        yield Check("enrolment", False, str(error))


def _study(folder: SiteFolder, offer: Offer) -> dict[str, Any]:
    try:
        study = offered_study(offer)
        name, rounds = printable(study.name), sum(leg.stage.rounds for leg in study.legs())
    except SottovoceError:
        name, rounds = "(unreadable)", 0
    tally = folder.ledger.book().tally
    return {
        "name": name,
        "hash": offer.study[:HASH_DIGITS],
        "standing": Decisions(folder.path).standing(offer),
        "rounds": rounds,
        "rounds_charged": sum(
            n for c, n in tally.items() if c.study == offer.study and c.group == Group.TRAINING
        ),
    }
