"""A device's membership of a hub, and its wearer's consent. Reading it loads no gRPC or cryptography."""

from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from sottovoce.edge.records import link_folder, read_record, write_record
from sottovoce.errors import SottovoceError
from sottovoce.protocol.addresses import address
from sottovoce.protocol.devices import Consent
from sottovoce.storage.formats import Format
from sottovoce.storage.migrations import device_store

ENROLMENT, CONSENT, _CONTACT = "enrolment.json", "consent.json", "contact.json"
_FORMAT = Format(version=2, cure="Ask for a new invitation, and run `sottovoce edge enroll --replace`.")


@dataclass(frozen=True, kw_only=True)
class Enrolment:
    """One file holds it all, so that a key is never stored without its certificate. Keys are PEM."""

    host: str
    port: int
    device: str
    label: str
    consent: bool  # to flags, at enrolment; ``read_consent`` has what holds now
    enrolled_at: float  # consent does not reach back before this
    invitation: str  # the SHA-256 of its secret
    authority: str
    root: str  # the TUF root that the invitation pinned
    certificate: str
    valid_from: float  # the certificate's, in Unix seconds, so that the loop need not parse it
    valid_until: float
    key: str = field(repr=False)

    def save(self, state: Path) -> None:
        """Store it, for its owner alone."""
        write_record(link_folder(state) / ENROLMENT, asdict(self))


@dataclass(frozen=True, kw_only=True)
class Contact:
    """How the link last fared. The time is in Unix seconds, and the errors are sentences."""

    last_contact: float | None = None
    link_error: str | None = None
    update_error: str | None = None

    def save(self, state: Path) -> None:
        """Store it if the card allows."""
        with suppress(OSError):
            write_record(link_folder(state) / _CONTACT, asdict(self))


def read_enrolment(state: Path) -> Enrolment | None:
    """Return the device's enrolment, if it has one."""
    path = link_folder(state) / ENROLMENT
    with suppress(FileNotFoundError, NotADirectoryError), _FORMAT.read(path) as fields:
        return Enrolment(**fields)
    return None


def read_consent(state: Path, enrolment: Enrolment) -> tuple[Consent, str | None]:
    """Return what the wearer shares now, and what is wrong if that cannot be read. Then it is nothing."""
    path = link_folder(state) / CONSENT
    try:
        fields = read_record(path)
        if fields and fields["device"] == enrolment.device:
            return Consent(fields["flags_since"], fields["trends_since"]), None
    except (SottovoceError, OSError, KeyError, TypeError, ValueError):
        return Consent(), f"{path}: cannot be read, so nothing is shared. Run `sottovoce edge consent` again."
    return Consent(enrolment.enrolled_at if enrolment.consent is True else None), None


def read_contact(state: Path) -> Contact:
    """Return what was last stored, or nothing if that is lost."""
    try:
        return Contact(**device_store.upgraded_contact(read_record(link_folder(state) / _CONTACT)))
    except (SottovoceError, OSError, TypeError):
        return Contact()


def describe(state: Path) -> dict[str, Any] | None:
    """Return the hub, the label, both consents and the fields of ``Contact``, or ``None`` if not enrolled."""
    try:
        enrolment = read_enrolment(state)
    except SottovoceError as error:
        unknown = {
            "hub": None,
            "label": None,
            "consent": False,
            "trends_consent": False,
            "consent_error": None,
        }
        return unknown | asdict(Contact(link_error=str(error)))
    if enrolment is None:
        return None
    consent, consent_error = read_consent(state, enrolment)
    return {
        "hub": address(enrolment.host, enrolment.port),
        "label": enrolment.label,
        "consent": consent.flags_since is not None,
        "trends_consent": consent.trends_since is not None,
        **asdict(read_contact(state)),
        "consent_error": consent_error,
    }
