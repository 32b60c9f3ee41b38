"""Stores what devices send: health, flags, consent and trends. What has no consent is refused whole."""

import json
import time
from dataclasses import astuple
from datetime import date, timedelta
from typing import Any

from sottovoce.hub import audit
from sottovoce.hub.store import RETENTION_DAYS, Hub
from sottovoce.protocol.devices import Condition, Consent, Day, Reply, Report

STOPPED, REPLAY, MONITORING = "stopped", "replay", Condition.MONITORING.value
SPAN_SECONDS = 180  # reports come every minute, and two further apart than this have a gap between them
_FLAGS_KEPT, _SPANS_KEPT, _HOURS_KEPT = 1000, 5000, 26  # for each device, and for each of its days
_DEAF = (Condition.PAUSED, Condition.NO_MICROPHONE, Condition.FAULT)


def record(hub: Hub, device: str, report: Report) -> Reply:
    """Store a report, and return the answer to it."""
    health, now = report.health, time.time()
    with hub.changing(durable=False) as database:  # the device says it all again within a minute
        erased = report.consent is not None and _set_consent(hub, device, report.consent)
        known = hub.row("SELECT * FROM devices WHERE id = ?", device)
        if health.flags and not known["consent"]:
            raise ValueError("no consent to flags is recorded")
        facts = {
            "seen_at": now,
            "condition": STOPPED if report.stopped else health.condition,
            "model": health.model,
            "newest": report.newest,
            "software": report.software,
            "update_fault": report.update_fault,
            "replay": health.replay,
            "adjustable": report.consent is not None,
            "margin_in_use": health.margin,
            "margin_taken_at": known["margin_taken_at"] if known["margin_in_use"] == health.margin else now,
        }
        hub.rows(f"UPDATE devices SET {' = ?, '.join(facts)} = ? WHERE id = ?", *facts.values(), device)
        database.executemany(
            "INSERT INTO flags (device, id, raised_at, cleared_at, received_at, repeated_at, model, test) "
            "VALUES (?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (device, id) DO UPDATE SET "
            "raised_at = excluded.raised_at, "
            "cleared_at = excluded.cleared_at, repeated_at = excluded.repeated_at "
            # A flag that is over and unchanged is not written again every minute.
            "WHERE cleared_at IS NULL OR repeated_at < excluded.repeated_at - 3600 "
            "OR (raised_at, cleared_at) IS NOT (excluded.raised_at, excluded.cleared_at)",
            [
                (device, f.id, f.raised_at, f.cleared_at, now, now, f.model or health.model, health.replay)
                for f in health.flags
            ],
        )
        hub.rows(
            "DELETE FROM flags WHERE rowid IN (SELECT rowid FROM flags WHERE device = ? "
            "ORDER BY acknowledged_at IS NULL DESC, received_at DESC LIMIT -1 OFFSET ?)",
            *(device, _FLAGS_KEPT),
        )
        _extend_span(hub, device, _state(report), health.model, now)
    if erased:
        hub.scrub()
    return Reply(known["margin"], hub.row("SELECT max(date) FROM days WHERE device = ?", device)[0])


def record_consent(hub: Hub, device: str, consent: Consent) -> None:
    """Store a change of consent. Withdrawing the second one deletes the trends."""
    with hub.changing():
        erased = _set_consent(hub, device, consent)
    if erased:
        hub.scrub()


def record_day(hub: Hub, device: str, day: Day) -> None:
    """Add a day's trends to those already held for it. One outside the retention is passed over."""
    with hub.changing(durable=False):
        if not hub.row("SELECT 1 FROM devices WHERE id = ? AND trends_since IS NOT NULL", device):
            raise ValueError("no consent to trends is recorded")
        if not timedelta(-2) <= date.today() - date.fromisoformat(day.date) <= timedelta(RETENTION_DAYS):
            return
        (held,) = hub.row("SELECT hours FROM days WHERE device = ? AND date = ?", device, day.date) or ("[]",)
        hours = {hour[0]: hour for hour in (*json.loads(held), *map(astuple, day.hours))}
        hub.rows(
            "INSERT OR REPLACE INTO days (device, date, hours, tasks) VALUES (?, ?, ?, ?)",
            *(device, day.date, json.dumps([hours[at] for at in sorted(hours)][-_HOURS_KEPT:])),
            json.dumps(day.tasks),
        )


def _set_consent(hub: Hub, device: str, consent: Consent) -> bool:
    """Say whether trends were deleted. A consent with a new date was withdrawn in between."""
    had_flags, since = hub.row("SELECT consent, trends_since FROM devices WHERE id = ?", device)
    flags, trends = consent.flags_since is not None, consent.trends_since is not None
    if (had_flags, since) == (flags, consent.trends_since):
        return False
    hub.rows(
        "UPDATE devices SET consent = ?, trends_since = ? WHERE id = ?", flags, consent.trends_since, device
    )
    words = f"flags {'' if flags else 'not '}shared, trends {'' if trends else 'not '}shared"
    audit.record(hub, "changed consent", device, words)
    if since == consent.trends_since or not hub.change("DELETE FROM days WHERE device = ?", device):
        return False
    audit.record(hub, "erased trends", device)
    return True


def _state(report: Report) -> str:
    """A device with a full card, a wrong clock or a drifting voice still monitors."""
    health = report.health
    if report.stopped:
        return STOPPED
    if health.condition in _DEAF or health.model is None:
        return Condition.NO_MODEL if health.condition == MONITORING else health.condition
    return REPLAY if health.replay else MONITORING


def _extend_span(hub: Hub, device: str, state: str, model: str | None, now: float) -> None:
    """A span is a stretch of reports that agree. It lasts until the next report, if that comes in time."""
    last: Any = hub.row("SELECT rowid, * FROM spans WHERE device = ? ORDER BY began DESC LIMIT 1", device)
    if last and now < last["ended"]:  # the hub's clock was put back
        return
    if last and (now - last["ended"] <= SPAN_SECONDS or last["state"] == STOPPED):
        hub.rows("UPDATE spans SET ended = ? WHERE rowid = ?", now, last["rowid"])
        if (last["state"], last["model"]) == (state, model):
            return
    query = "INSERT INTO spans (device, began, ended, state, model) VALUES (?, ?, ?, ?, ?)"
    hub.rows(query, device, now, now, state, model)
    hub.rows(
        "DELETE FROM spans WHERE rowid IN "
        "(SELECT rowid FROM spans WHERE device = ? ORDER BY began DESC LIMIT -1 OFFSET ?)",
        *(device, _SPANS_KEPT),
    )
