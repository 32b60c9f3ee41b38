"""A device's membership of a hub. Reading it needs only the standard library."""

import shutil
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from sottovoce.edge.link.records import link_folder, locked, read_record, write_record
from sottovoce.errors import SottovoceError

_ENROLMENT, _CONTACT = "enrolment.json", "contact.json"


@dataclass(frozen=True, kw_only=True)
class Enrolment:
    """One file holds it all, so that a key is never stored without its certificate. Keys are PEM."""

    host: str
    port: int
    device: str
    label: str
    consent: bool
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
        write_record(link_folder(state) / _ENROLMENT, asdict(self))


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
    path = link_folder(state) / _ENROLMENT
    try:
        fields = read_record(path)
        return None if fields is None else Enrolment(**fields)
    except (ValueError, TypeError) as error:
        raise SottovoceError(
            f"{path}: is damaged. Ask for a new invitation, and run `sottovoce edge enroll --replace`."
        ) from error


def read_contact(state: Path) -> Contact:
    """Return what was last stored, or nothing if that is lost."""
    try:
        return Contact(**read_record(link_folder(state) / _CONTACT) or {})
    except (SottovoceError, OSError, ValueError, TypeError):
        return Contact()


def describe(state: Path) -> dict[str, Any] | None:
    """Return ``hub``, ``label``, ``consent`` and the fields of ``Contact``, or ``None`` if not enrolled."""
    try:
        enrolment = read_enrolment(state)
    except SottovoceError as error:
        return {"hub": None, "label": None, "consent": False} | asdict(Contact(link_error=str(error)))
    if enrolment is None:
        return None
    facts = {"hub": f"{enrolment.host}:{enrolment.port}", "label": enrolment.label}
    return facts | {"consent": enrolment.consent} | asdict(read_contact(state))


def leave(state: Path) -> str | None:
    """Ask the hub to erase this device's flags, then erase the key, the enrolment and the shelf.

    Return a warning if the hub could not be told.
    """
    if not link_folder(state).exists():
        return None
    warning = None
    try:
        if enrolment := read_enrolment(state):
            from sottovoce.edge.link.connection import connect

            with connect(enrolment) as hub:
                hub.leave()
    except SottovoceError as error:
        warning = (
            f"The hub was not told, and keeps this device's flags. ({error}) "
            "Ask its operator to run `sottovoce hub revoke LABEL --erase`."
        )
    with locked(state):
        (link_folder(state) / _ENROLMENT).unlink(missing_ok=True)  # first, so that a running link stops
        shutil.rmtree(link_folder(state))
    return warning
