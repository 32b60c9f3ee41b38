"""A site's tie to its coordinator: the way there, and the private key, which never leaves this machine.

``connection.json`` has ``version`` (2), ``name``, ``authority``, the private ``key`` and ``sha256``; and
``host``, ``port`` and ``proxy``, which may be edited.
"""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path

from sottovoce.errors import SottovoceError
from sottovoce.net.pki.certificates import fingerprint, new_key
from sottovoce.net.pki.identity import private_key
from sottovoce.net.pki.invitations import Invitation
from sottovoce.protocol import sites
from sottovoce.protocol.checkup import Check, route_checks
from sottovoce.protocol.route import Route, RouteError
from sottovoce.storage.event_log import EventLog
from sottovoce.storage.files import write_atomically
from sottovoce.storage.formats import Format

_FORMAT = Format(
    version=2, cure="Put back a copy, or ask for a new invitation.", editable=("host", "port", "proxy")
)
CONNECTION = "connection.json"
RUN = "run"
_JOINING = "joining.key"


@dataclass(frozen=True, kw_only=True)
class Connection:
    """``name`` is the one that the site was invited by."""

    name: str
    route: Route
    key: bytes = field(repr=False)

    @property
    def coordinator(self) -> str:
        """The fingerprint of the coordinator's authority."""
        return fingerprint(self.route.authority.encode())

    def offers(self) -> list[sites.StudyOffer]:
        """Return the studies that the coordinator has open."""
        answer = self.route.ask(sites.SITE, self.key)
        try:
            offers = [sites.StudyOffer(**offer) for offer in answer["offers"]]
            if all(sites.is_hash(offer.study) and isinstance(offer.settings, str) for offer in offers):
                return offers
        except (KeyError, TypeError):
            pass
        raise SottovoceError("The coordinator's list of studies cannot be read. Run sottovoce doctor.")

    def checks(self) -> Iterator[Check]:
        """Check the way to the coordinator, and that it still knows this site."""
        found = list(route_checks(self.route))
        yield from found
        if all(check.passed for check in found):
            try:
                self.offers()
                yield Check("enrolment", True, f"The coordinator knows this site as {self.name}.")
            except SottovoceError as error:
                yield Check("enrolment", False, str(error))


def site_events(site: Path) -> EventLog:
    """Return a site's event log."""
    return EventLog(site / "events.jsonl")


def route_of(invitation: Invitation, proxy: str | None) -> Route:
    """Return the way to whoever sent an invitation."""
    return Route(
        host=invitation.host, port=invitation.port, authority=invitation.authority.decode(), proxy=proxy
    )


def join(site: Path, invitation: Invitation, proxy: str | None) -> Connection:
    """Enrol a new key. Until that has worked, the invitation and any earlier connection are as they were."""
    route = route_of(invitation, proxy)
    pending = site / _JOINING
    for check in route_checks(route):
        if not check.passed:
            raise RouteError(check.name, check.detail)
    if not pending.exists():  # kept, so that a join whose answer was lost can be repeated
        write_atomically(pending, new_key(), private=True)
    key = pending.read_bytes()
    name = sites.printable(route.ask(sites.ENROL, key, {"secret": invitation.secret}).get("name"))
    _FORMAT.write(site / CONNECTION, {"name": name, **asdict(route), "key": key.decode()})
    pending.unlink()
    connection = Connection(name=name, route=route, key=key)
    site_events(site).add("joined", name=name, address=route.address, coordinator=connection.coordinator)
    return connection


def read_connection(site: Path) -> Connection:
    """Return what ``join`` stored."""
    path = site / CONNECTION
    if not path.exists():
        raise SottovoceError(f"{site}: has not joined a coordinator. Run sottovoce site join INVITATION.")
    with _FORMAT.read(path) as stored:
        name = stored.pop("name")
        key = stored.pop("key").encode()
        # Each of these raises if its part of the file is damaged.
        private_key(key)
        fingerprint(stored["authority"].encode())
        proxy = str(stored.pop("proxy", None) or "").strip() or None
        return Connection(name=name, route=Route(**stored, proxy=proxy), key=key)
