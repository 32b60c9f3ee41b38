"""A device's files from Sottovoce 0.1 and 0.2, upgraded in memory as each is opened.

Nothing is rewritten for the sake of it: a device must start on a full card, the history is only ever appended
to, and a failed upgrade goes back to the old software. The onboarding has not changed.
"""

import json
import zlib
from typing import Any


def upgraded_minute(fields: dict[str, Any]) -> dict[str, Any]:
    """Return a line of history as version 2, which added a checksum, the baseline and the other tasks."""
    if fields["version"] != 1:
        return fields
    if "crc" in fields:
        raise ValueError("a flipped bit has changed the version")
    upgraded: dict[str, Any] = {"baseline": None, "tasks": {}} | fields | {"version": 2}
    return upgraded | {"crc": zlib.crc32(json.dumps(upgraded).encode())}


def upgraded_status(fields: dict[str, Any]) -> dict[str, Any]:
    """Return ``status.json`` with a sensitivity, which was fixed in 0.1."""
    return {"margin": 0.4, "fixed_threshold": False} | fields


def upgraded_contact(fields: dict[str, Any]) -> dict[str, Any]:
    """Return ``contact.json`` without 0.2's complaint about a hub of 0.1."""
    return {name: value for name, value in fields.items() if name != "consent_error"}
