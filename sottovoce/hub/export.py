"""Flags and their outcomes as CSV and as FHIR R4, and the audit log as CSV. Times are in UTC.

- The CSV has a row a flag: ``label``, ``ward``, ``device``, ``flag``, ``raised_at``, ``cleared_at``,
  ``received_at``, ``test``, ``release``, ``model``, ``outcome``, ``note``, ``acknowledged_at``,
  ``acknowledged_by``. Text that starts like a formula gets a leading ``'``.
- FHIR is a collection Bundle. Each wearer is a Patient known only by label, with a Device, and each flag is
  an Observation whose value is the outcome. A test has the security label ``HTEST``. The codes are
  Sottovoce's own, and ids are the same in every export.
"""

import csv
import io
import json
import time
import uuid
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from typing import Any

from sottovoce.hub import audit, flags
from sottovoce.hub.repository import Repository
from sottovoce.hub.store import Hub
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
    *("outcome", "note", "acknowledged_at", "acknowledged_by"),
)
_AUDIT_COLUMNS = ("id", "at", "via", "name", "action", "label", "subject", "detail", "chain")
_NAMESPACE = uuid.UUID("5b0f6c1e-8d0a-4c57-9a53-2f6d3f0e7a41")
_SYSTEM = f"urn:uuid:{_NAMESPACE}"  # of Sottovoce's codes and identifiers: no standard has them
_TEST_DATA = {"system": "http://terminology.hl7.org/CodeSystem/v3-ActReason", "code": "HTEST"}


def export_flags(hub: Hub, kind: str, device: str | None = None) -> Iterator[bytes]:
    """Return the flags that ``hub`` may see, or one device's, as ``csv`` or ``fhir``. This is audited.

    The pieces are written as they are taken, which needs no open hub.
    """
    numbers = {offer.digest: offer.number for offer in Repository(hub).offers()}
    found = flags.find(hub, "device = coalesce(?, device)", device, order="began")
    rows = (
        flag
        | {"flag": flag["id"], "release": numbers.get(flag["model"]), "test": int(flag["test"])}
        | {"raised_at": _time(flag["began"]), "cleared_at": _time(flag["ended"])}
        | {name: _time(flag[name]) for name in ("received_at", "acknowledged_at")}
        for flag in found
    )
    with hub.changing():
        audit.record(hub, "exported flags", device or "", f"{len(found)} as {kind.upper()}")
    return _fhir(rows) if kind == "fhir" else _csv(_FLAG_COLUMNS, rows)


def export_audit(hub: Hub, since: float = 0) -> Iterator[bytes]:
    """Return the lines of the audit log from a Unix time on. This too is audited."""
    with hub.changing():
        audit.record(hub, "exported the audit log")
    return _csv(_AUDIT_COLUMNS, (entry | {"at": _time(entry["at"])} for entry in audit.entries(hub, since)))


def _time(moment: float | None) -> str | None:
    return None if moment is None else datetime.fromtimestamp(moment, UTC).isoformat(timespec="seconds")


def _csv(columns: tuple[str, ...], rows: Iterable[dict[str, Any]]) -> Iterator[bytes]:
    """The byte-order mark is how Excel knows UTF-8."""
    yield f"\ufeff{','.join(columns)}\r\n".encode()
    writer = csv.writer(line := io.StringIO())
    for row in rows:
        cells = (row[column] for column in columns)
        writer.writerow([csv_text(cell) if isinstance(cell, str) else cell for cell in cells])
        yield line.getvalue().encode()
        line.truncate(line.seek(0))


def _fhir(rows: Iterable[dict[str, Any]]) -> Iterator[bytes]:
    """A Bundle, an entry at a time: one call for all of it would hold up the hub's other threads."""
    yield f'{{"resourceType": "Bundle", "type": "collection", "timestamp": "{_time(time.time())}"'.encode()
    count = 0
    for count, (url, resource) in enumerate(_resources(rows), 1):
        entry = {"fullUrl": url, "resource": resource | {"id": url.removeprefix("urn:uuid:")}}
        yield (b",\n" if count > 1 else b', "entry": [\n') + json.dumps(entry).encode()
    yield b"]}\n" if count else b"}\n"


def _resources(rows: Iterable[dict[str, Any]]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield a Patient known only by label and a Device for each wearer, and an Observation for each flag."""
    urls: dict[str, tuple[str, str]] = {}
    for row in rows:
        if row["device"] not in urls:
            patient, device = urls[row["device"]] = (
                _url("Patient", row["device"]),
                _url("Device", row["device"]),
            )
            yield patient, {"resourceType": "Patient", "identifier": [_identifier("label", row["label"])]}
            facts = {
                "identifier": [_identifier("device", row["device"])],
                "status": "active" if row["standing"] == "enrolled" else "inactive",
                "type": {"text": "Sottovoce speech monitor"},
                "patient": {"reference": patient},
            }
            yield device, {"resourceType": "Device", **facts}
        yield _url("Observation", row["device"], row["flag"]), _observation(row, *urls[row["device"]])


def _observation(row: dict[str, Any], patient: str, device: str) -> dict[str, Any]:
    # ``Observation.note`` is Markdown, so the note goes in a component, where it stays text.
    parts = ("ward", "release", "model", "note", "acknowledged_at", "acknowledged_by")
    outcome = row["outcome"]
    return _filled(
        {
            "resourceType": "Observation",
            "meta": (row["test"] or outcome == "test") and {"security": [_TEST_DATA]},
            "identifier": [_identifier("flag", f"{row['device']}/{row['flag']}")],
            "status": "final" if row["acknowledged_at"] else "preliminary",
            "code": _concept("agitation-flag", "Review flag for agitated speech; not a diagnosis"),
            "subject": {"reference": patient},
            "device": {"reference": device},
            "effectivePeriod": _filled({"start": row["raised_at"], "end": row["cleared_at"]}),
            "issued": row["received_at"],
            "valueCodeableConcept": outcome and _concept(outcome, flags.OUTCOMES[outcome]),
            "component": [
                {"code": _concept(name, name.replace("_", " ").capitalize()), "valueString": str(row[name])}
                for name in parts
                if row[name]
            ],
        }
    )


def _filled(fields: dict[str, Any]) -> dict[str, Any]:
    """FHIR allows no null and no empty list."""
    return {name: value for name, value in fields.items() if value}


def _url(*parts: str) -> str:
    """The same in every export, so that a second import can update the first."""
    return uuid.uuid5(_NAMESPACE, "/".join(parts)).urn


def _identifier(kind: str, value: str) -> dict[str, Any]:
    return {"type": {"text": f"Sottovoce {kind}"}, "system": _SYSTEM, "value": value}


def _concept(code: str, text: str) -> dict[str, Any]:
    return {"coding": [{"system": _SYSTEM, "code": code}], "text": text}
