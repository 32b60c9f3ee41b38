"""Coordinators' databases of versions 1 and 2. A study keeps its digest, so it can never be paid for anew."""

import json
import sqlite3

from sottovoce.storage.migrations.checkpoint import rounds_lost
from sottovoce.storage.migrations.study import upgrade_pinned_weights


def has_checksum(version: int) -> bool:
    """Say whether a database of this version can be verified."""
    return version > 1


def upgrade_coordinator(database: sqlite3.Connection) -> None:
    """Bring a database to version 3, within the caller's transaction. The caller then stores its checksum."""
    database.execute("CREATE TABLE IF NOT EXISTS checksum (sha256 TEXT)")
    for digest, offer, progress in database.execute("SELECT digest, offer, progress FROM studies").fetchall():
        database.execute(
            "UPDATE studies SET offer = ?, progress = ? WHERE digest = ?",
            (_upgraded_offer(offer), _upgraded_progress(progress), digest),
        )
    database.execute("PRAGMA user_version = 3")


def _upgraded_offer(stored: str) -> str:
    offer = json.loads(stored)
    offer["public_weights"] = upgrade_pinned_weights(offer["public_weights"], json.loads(offer["settings"]))
    return json.dumps(offer)


def _upgraded_progress(stored: str) -> str:
    progress = json.loads(stored)
    if "rounds_done" in progress:
        is_masked = "trusted_epsilon_spent" in progress
        progress["rounds_lost"] = rounds_lost(progress["rounds_done"], progress["used"], is_masked)
    return json.dumps(progress)
