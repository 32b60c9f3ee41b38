"""What devices send: health, flags, consent and trends. What has no consent is refused whole."""

import json
import time
from dataclasses import astuple
from datetime import date, timedelta
from typing import Any, NamedTuple

from sottovoce.hub import audit
from sottovoce.hub.database import RETENTION_DAYS, Hub
from sottovoce.hub.times import Period
from sottovoce.hub.wearers import STOPPED, Wearer
from sottovoce.protocol.devices import Condition, Consent, Day, Health, Hour, Reply, Report

# A span's state is one of these, ``STOPPED``, or the condition that kept the device from monitoring.
MONITORING = Condition.MONITORING.value
UNSHARED = "unshared"  # monitoring, without consent to flags
REPLAY = "replay"
SPAN_SECONDS = 180  # reports come every minute, and two further apart than this have a gap between them
_FLAGS_KEPT, _SPANS_KEPT, _HOURS_KEPT = 1000, 5000, 26  # for each wearer, and for each of their days
_REWRITE_SECONDS = 3600  # a flag that is over and unchanged is not written again every minute
_NOT_LISTENING = (Condition.PAUSED, Condition.NO_MICROPHONE, Condition.FAULT)


class Span(NamedTuple):
    """A run of reports that agree, in Unix seconds."""

    began: float
    ended: float
    state: str


def record(hub: Hub, wearer: Wearer, report: Report) -> Reply:
    """Store a report from a wearer's device, and return the answer to it."""
    health = report.health
    device = wearer.device
    now = time.time()
    if health.flags and report.consent.flags_since is None:
        raise ValueError("there is no consent to flags")
    condition = STOPPED if report.stopped else health.condition
    unchanged = (condition, report.update_fault) == (device.condition, device.update_fault)
    with hub.changing(durable=False):  # the device says it all again within a minute
        record_consent(hub, wearer, report.consent)
        hub.update(
            "devices",
            device.id,
            seen_at=now,
            condition=condition,
            condition_since=device.condition_since if unchanged else now,
            set_up=device.set_up or health.model is not None,
            replay=health.replay,
            model=health.model,
            newest=report.newest,
            software=report.software,
            update_fault=report.update_fault,
            margin_in_use=health.margin,
            margin_taken_at=device.margin_taken_at if health.margin == device.margin_in_use else now,
            episode_in_use=health.episode_minutes,
            dropped_percent=health.dropped_percent,
            refused_at=None,
            refused_protocol=None,
        )
        _record_flags(hub, wearer, health, now)
        _extend_span(hub, wearer.id, _state(report), health.model, now)
    last_day = hub.value("SELECT max(date) FROM days WHERE wearer = ?", wearer.id)
    return Reply(wearer.margin, last_day, wearer.episode_minutes)


def record_wrong_protocol(hub: Hub, wearer: Wearer, protocol: int) -> None:
    """Store that a device has called with another version of the protocol."""
    with hub.changing(durable=False):
        hub.update("devices", wearer.device.id, refused_at=time.time(), refused_protocol=protocol)
        if not wearer.device.wrong_protocol:
            audit.record(hub, audit.REFUSED, wearer.id, f"its protocol version is {protocol}")


def record_consent(hub: Hub, wearer: Wearer, consent: Consent) -> None:
    """Store a change of consent. Withdrawing the consent to trends deletes them."""
    flags = consent.flags_since is not None
    trends = consent.trends_since is not None
    if (wearer.consent, wearer.trends_since) == (flags, consent.trends_since):
        return
    with hub.changing():
        hub.update("wearers", wearer.id, consent=flags, trends_since=consent.trends_since)
        words = f"flags {'' if flags else 'not '}shared, trends {'' if trends else 'not '}shared"
        audit.record(hub, "changed consent", wearer.id, words)
        withdrawn = (
            wearer.trends_since != consent.trends_since
        )  # one with a new date was withdrawn in between
        if withdrawn and hub.change("DELETE FROM days WHERE wearer = ?", wearer.id):
            hub.mark_erasure()
            audit.record(hub, "erased trends", wearer.id)


def record_day(hub: Hub, wearer: Wearer, day: Day) -> None:
    """Add a day's trends to those already held for it. One outside the retention is passed over."""
    if wearer.trends_since is None:
        raise ValueError("there is no consent to trends")
    if not timedelta(-2) <= date.today() - date.fromisoformat(day.date) <= timedelta(RETENTION_DAYS):
        return
    with hub.changing(durable=False):
        held = hub.value("SELECT hours FROM days WHERE wearer = ? AND date = ?", wearer.id, day.date) or "[]"
        by_start = {hour[0]: hour for hour in (*json.loads(held), *map(astuple, day.hours))}
        hours = [by_start[start] for start in sorted(by_start)][-_HOURS_KEPT:]
        statement = "REPLACE INTO days (wearer, date, hours, tasks) VALUES (?, ?, ?, ?)"
        hub.change(statement, wearer.id, day.date, json.dumps(hours), json.dumps(day.tasks))


def days(hub: Hub, wearer: str, first: date) -> list[Day]:
    """Return a wearer's trends from a date on, oldest first."""
    query = "SELECT date, hours, tasks FROM days WHERE wearer = ? AND date >= ? ORDER BY date"
    return [
        Day(day, tuple(Hour(*hour) for hour in json.loads(hours)), json.loads(tasks))
        for day, hours, tasks in hub.rows(query, wearer, str(first))
    ]


def spans(hub: Hub, wearer: str) -> list[Span]:
    """Return what a wearer's devices reported doing, oldest first."""
    query = "SELECT began, ended, state FROM spans WHERE wearer = ? ORDER BY began"
    return list(map(Span._make, hub.rows(query, wearer)))


def hours_by_model(hub: Hub, period: Period) -> dict[str | None, float]:
    """Return the hours that each model monitored in a period, with consent to flags."""
    query = (
        "SELECT model, sum(min(ended, ?2) - max(began, ?1)) / 3600 FROM spans WHERE state = ?3 "
        "AND ended > ?1 AND began < ?2 AND +wearer IN (SELECT id FROM visible) GROUP BY model"
    )
    return dict(map(tuple, hub.rows(query, period.start, period.end, MONITORING)))


def _record_flags(hub: Hub, wearer: Wearer, health: Health, now: float) -> None:
    query = "SELECT id, raised_at, cleared_at, received_at, repeated_at FROM flags WHERE wearer = ?"
    held = {row["id"]: row for row in hub.rows(query, wearer.id)}
    for flag in {flag.id: flag for flag in health.flags}.values():
        known: Any = held.get(flag.id)
        is_repeat = known and (known["raised_at"], known["cleared_at"]) == (flag.raised_at, flag.cleared_at)
        if is_repeat and flag.cleared_at is not None and now - known["repeated_at"] < _REWRITE_SECONDS:
            continue
        # A flag from a device whose clock is ahead is moved back to when the hub first heard of it.
        received_at = known["received_at"] if known else now
        raised_at = received_at if flag.raised_at is None else flag.raised_at
        began = min(raised_at, received_at)
        until = now if flag.cleared_at is None else min(flag.cleared_at - (raised_at - began), now)
        hub.change(
            "INSERT INTO flags (wearer, id, device, model, replay, received_at, repeated_at, raised_at, "
            "cleared_at, began, until) VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?6, ?7, ?8, ?9, ?10) "
            "ON CONFLICT (wearer, id) DO UPDATE SET repeated_at = ?6, raised_at = ?7, cleared_at = ?8, "
            "began = ?9, until = ?10",
            *(wearer.id, flag.id, wearer.device.id, flag.model or health.model, health.replay),
            *(now, flag.raised_at, flag.cleared_at, began, max(until, began)),
        )
    if len(held) + len(health.flags) > _FLAGS_KEPT:
        order = "acknowledged_at IS NULL DESC, received_at DESC"
        surplus = f"SELECT rowid FROM flags WHERE wearer = ? ORDER BY {order} LIMIT -1 OFFSET {_FLAGS_KEPT}"
        hub.change(f"DELETE FROM flags WHERE rowid IN ({surplus})", wearer.id)


def _state(report: Report) -> str:
    """Return a report's state. With a full card, a wrong clock or a drifting voice, a device monitors."""
    health = report.health
    if report.stopped:
        return STOPPED
    if health.condition in _NOT_LISTENING or health.model is None:
        return Condition.NO_MODEL if health.condition == MONITORING else health.condition
    if health.replay:
        return REPLAY
    return UNSHARED if report.consent.flags_since is None else MONITORING


def _extend_span(hub: Hub, wearer: str, state: str, model: str | None, now: float) -> None:
    """Have the last span last until this report, if it came in time, and start another if they differ."""
    last = hub.row("SELECT rowid, * FROM spans WHERE wearer = ? ORDER BY began DESC LIMIT 1", wearer)
    if last and now < last["ended"]:  # the hub's clock was put back
        return
    if last and (now - last["ended"] <= SPAN_SECONDS or last["state"] == STOPPED):
        hub.change("UPDATE spans SET ended = ? WHERE rowid = ?", now, last["rowid"])
        if (last["state"], last["model"]) == (state, model):
            return
    hub.insert("spans", wearer=wearer, began=now, ended=now, state=state, model=model)
    query = "SELECT began FROM spans WHERE wearer = ? ORDER BY began DESC LIMIT 1 OFFSET ?"
    oldest_kept = hub.value(query, wearer, _SPANS_KEPT - 1)
    if oldest_kept and hub.change("DELETE FROM spans WHERE wearer = ? AND began < ?", wearer, oldest_kept):
        hub.update("wearers", wearer, recorded_since=oldest_kept)
