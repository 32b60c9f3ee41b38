"""Flags and their outcomes as CSV and as FHIR R4, and the audit log as CSV. Times are in UTC.

- The CSV has a row a flag: ``label``, ``ward``, ``device``, ``flag``, ``raised_at``, ``cleared_at``,
  ``received_at``, ``test``, ``release``, ``model``, ``outcome``, ``note``, ``acknowledged_at``,
  ``acknowledged_by``, ``wearer``, ``outcome_at``, ``outcome_by`` and ``note_by``. The last three name whoever
  recorded the outcome and the note that stand now. Text that starts like a formula gets a leading ``'``.
- FHIR is a transaction Bundle. Each wearer is a Patient, each device a Device, and each flag an Observation
  whose value is the outcome. Their identifiers are in a system of this hub's own, and every request is
  conditional on one, so a second import updates the first. A test has the security label ``HTEST``. The codes
  are Sottovoce's own.
"""

import csv
import io
import json
import time
import uuid
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any
from urllib.parse import quote

from sottovoce.hub import audit, flags, wearers
from sottovoce.hub.audit import AuditFilter
from sottovoce.hub.database import Hub
from sottovoce.hub.flags import Flag
from sottovoce.hub.repository import Repository
from sottovoce.hub.times import Period, in_utc
from sottovoce.net.pki.certificates import AUTHORITY_CERTIFICATE, fingerprint
from sottovoce.storage.files import csv_text

_FLAG_COLUMNS = (
    *(
        "label",
        "ward",
        "device",
        "flag",
        "raised_at",
        "cleared_at",
        "received_at",
        "test",
        "release",
        "model",
    ),
    *(
        "outcome",
        "note",
        "acknowledged_at",
        "acknowledged_by",
        "wearer",
        "outcome_at",
        "outcome_by",
        "note_by",
    ),
)
_AUDIT_COLUMNS = ("id", "at", "via", "name", "action", "label", "subject", "detail", "chain")
# ``Observation.note`` is Markdown, so the note goes in a component, where it stays text.
_COMPONENTS = (
    *("label", "ward", "release", "model", "note", "note_by"),
    *("outcome_at", "outcome_by", "acknowledged_at", "acknowledged_by"),
)
_NAMESPACE = uuid.UUID("5b0f6c1e-8d0a-4c57-9a53-2f6d3f0e7a41")  # of Sottovoce's codes: no standard has them
_TEST_DATA = {"system": "http://terminology.hl7.org/CodeSystem/v3-ActReason", "code": "HTEST"}


def export_flags(hub: Hub, kind: str, period: Period, wearer: str | None = None) -> Iterator[bytes]:
    """Return a period's flags that ``hub`` may see, or one wearer's, as ``csv`` or ``fhir``. This is audited.

    The pieces are written as they are taken, which needs no open hub.
    """
    numbers: dict[str | None, int] = {one.digest: one.number for one in Repository(hub).releases()}
    found = flags.in_period(hub, period, wearer)
    with hub.changing():
        audit.record(hub, "exported flags", wearer or "", f"{len(found)} as {kind.upper()}, {period}")
    rows = (_row(flag, numbers.get(flag.model)) for flag in found)
    if kind == "csv":
        return _csv(_FLAG_COLUMNS, rows)
    # The authority lasts as long as the hub does, through every restore and rotation.
    system = uuid.uuid5(_NAMESPACE, fingerprint((hub.folder / AUTHORITY_CERTIFICATE).read_bytes()))
    return _bundle(_entries(rows, system, enrolled=set(wearers.margins(hub))))


def export_audit(hub: Hub, wanted: AuditFilter) -> Iterator[bytes]:
    """Return the wanted lines of the audit log. This too is audited."""
    with hub.changing():
        audit.record(hub, "exported the audit log")
    return _csv(
        _AUDIT_COLUMNS, (one._asdict() | {"at": in_utc(one.at)} for one in audit.entries(hub, wanted))
    )


def _row(flag: Flag, release: int | None) -> dict[str, Any]:
    row: dict[str, Any] = flag._asdict() | {"flag": flag.id, "release": release, "test": int(flag.test)}
    row |= {"raised_at": flag.began, "cleared_at": flag.ended}
    for name in ("raised_at", "cleared_at", "received_at", "acknowledged_at", "outcome_at"):
        row[name] = row[name] and in_utc(row[name])
    return row


def _csv(columns: tuple[str, ...], rows: Iterable[dict[str, Any]]) -> Iterator[bytes]:
    """Yield a table a line at a time. The byte-order mark is how Excel knows UTF-8."""
    yield f"\ufeff{','.join(columns)}\r\n".encode()
    line = io.StringIO()
    writer = csv.writer(line)
    for row in rows:
        cells = (row[column] for column in columns)
        writer.writerow([csv_text(cell) if isinstance(cell, str) else cell for cell in cells])
        yield line.getvalue().encode()
        line.truncate(line.seek(0))


def _bundle(entries: Iterable[dict[str, Any]]) -> Iterator[bytes]:
    """Yield a Bundle an entry at a time. One call for all of it would hold up the hub's other threads."""
    yield f'{{"resourceType": "Bundle", "type": "transaction", "timestamp": "{in_utc(time.time())}"'.encode()
    count = 0
    for count, entry in enumerate(entries, 1):
        yield (b",\n" if count > 1 else b', "entry": [\n') + json.dumps(entry).encode()
    yield b"]}\n" if count else b"}\n"


def _entries(
    rows: Iterable[dict[str, Any]], system: uuid.UUID, enrolled: set[str]
) -> Iterator[dict[str, Any]]:
    """Yield an Observation for each flag, after its Patient and its Device if those have not come yet."""
    references: dict[tuple[str, str], dict[str, str]] = {}
    for row in rows:
        if ("Patient", row["wearer"]) not in references:
            yield (entry := _entry("Patient", system, row["wearer"], {}))
            references["Patient", row["wearer"]] = {"reference": entry["fullUrl"]}
        patient = references["Patient", row["wearer"]]
        if ("Device", row["device"]) not in references:
            status = "active" if row["device"] in enrolled else "inactive"
            facts = {"status": status, "type": {"text": "Sottovoce speech monitor"}, "patient": patient}
            yield (entry := _entry("Device", system, row["device"], facts))
            references["Device", row["device"]] = {"reference": entry["fullUrl"]}
        facts = _observation(row) | {"subject": patient, "device": references["Device", row["device"]]}
        yield _entry("Observation", system, f"{row['wearer']}.{row['flag']}", facts)


def _entry(kind: str, system: uuid.UUID, identifier: str, facts: dict[str, Any]) -> dict[str, Any]:
    """Return a request that creates a resource or updates it, by its identifier."""
    search = f"identifier={system.urn}{quote('|')}{identifier}"
    request = {"method": "PUT", "url": f"{kind}?{search}"}
    if kind == "Patient":  # one that exists is left alone, with whatever the clinic has added to it
        request = {"method": "POST", "url": kind, "ifNoneExist": search}
    resource = {"resourceType": kind, "identifier": [{"system": system.urn, "value": identifier}], **facts}
    return {
        "fullUrl": uuid.uuid5(system, f"{kind}/{identifier}").urn,
        "resource": resource,
        "request": request,
    }


def _observation(row: dict[str, Any]) -> dict[str, Any]:
    outcome = row["outcome"]
    return _filled(
        {
            "meta": row["test"] and {"security": [_TEST_DATA]},
            "status": "final" if row["acknowledged_at"] else "preliminary",
            "code": _concept("agitation-flag", "Review flag for agitated speech; not a diagnosis"),
            "effectivePeriod": _filled({"start": row["raised_at"], "end": row["cleared_at"]}),
            "issued": row["received_at"],
            "performer": row["outcome_by"] and [{"display": row["outcome_by"]}],
            "valueCodeableConcept": outcome and _concept(outcome, flags.OUTCOMES[outcome]),
            "component": [
                {"code": _concept(name, name.replace("_", " ").capitalize()), "valueString": str(row[name])}
                for name in _COMPONENTS
                if row[name]
            ],
        }
    )


def _filled(fields: dict[str, Any]) -> dict[str, Any]:
    """Drop what is empty, since FHIR allows no null and no empty list."""
    return {name: value for name, value in fields.items() if value}


@cache
def _concept(code: str, text: str) -> dict[str, Any]:
    return {"coding": [{"system": _NAMESPACE.urn, "code": code}], "text": text}
