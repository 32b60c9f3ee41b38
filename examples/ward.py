"""Fills a hub with synthetic wearers and their past, for the demo, the benchmark and the tests of pages."""

import json
import math
import random
from datetime import date, datetime
from itertools import groupby
from typing import Any

from sottovoce import __version__
from sottovoce.hub.accounts import ward_named
from sottovoce.hub.reports import MONITORING, record
from sottovoce.hub.repository import Repository
from sottovoce.hub.store import DAY, Hub
from sottovoce.protocol.devices import MARGIN, Condition, Consent, DeviceFlag, Health, Report

WARDS = ("North", "South", "Home visits")
_GAPS = ("paused", "no_microphone", "stopped", None)
_NOTES = {
    "confirmed": "Synthetic: upset after a phone call, and settled after a talk.",
    "false_alarm": "Synthetic: laughing with visitors.",
    "another_voice": "Synthetic: the television was on.",
}


def populate(
    hub: Hub, devices: int, days: int, now: float, *, flags_a_day: float = 0.5, seed: int = 0
) -> list[str]:
    """Add wearers as if they had been monitored until ``now``, and return their devices' ids.

    The hub's releases share the days in turn, withdrawn ones first, and each gives fewer false flags than
    the last. Every wearer has about one gap a day, two in three share trends, and one in 25 has an open flag.
    """
    rng, offers = random.Random(seed), Repository(hub).offers()
    models = [offer.digest for offer in sorted(offers, key=lambda one: (not one.withdrawn, one.number))]
    start, added = now - days * DAY, []

    def release_at(moment: float) -> int:
        return min(int((moment - start) / (now - start) * len(models)), len(models) - 1)

    with hub.changing():
        for number in range(devices):
            added.append(device := f"{rng.getrandbits(128):032x}")
            _insert(
                *(hub, "devices"),
                id=device,
                label=f"Synthetic {number + 1}",
                ward=ward_named(hub, WARDS[number % len(WARDS)]),
                standing="enrolled",
                consent=True,
                trends_since=start if number % 3 < 2 else None,
                enrolled_at=start,
                seen_at=now,
                condition=MONITORING,
                model=models[-1],
                newest=models[-1],
                software=__version__,
                adjustable=True,
                margin_in_use=MARGIN,
                margin_taken_at=start,
            )
            spans, raised = _spans(start, now, rng), []
            for began, ended, state in spans:
                model = models[release_at(began)]
                _insert(hub, "spans", device=device, began=began, ended=ended, state=state, model=model)
                moment = began
                while (
                    state == MONITORING
                    and (moment := moment + rng.expovariate(flags_a_day / DAY)) < ended - 3600
                ):
                    raised.append(moment)
                    true = 0.45 + 0.25 * release_at(began) / max(len(models) - 1, 1)
                    (outcome,) = rng.choices(list(_NOTES), [true, 0.7 * (1 - true), 0.3 * (1 - true)])
                    _add_flag(hub, device, moment, model, outcome, rng)
            if number % 25 == 0:
                _add_flag(hub, device, now - 600, models[-1], None, rng)
            if number % 3 < 2:
                _add_trends(hub, device, spans, raised, now, rng)
    return added


def keep_reporting(hub: Hub, devices: list[str]) -> None:
    """Report for these wearers as their devices would, taking any sensitivity that staff have set."""
    for row in hub.rows("SELECT * FROM devices WHERE standing = 'enrolled'"):
        if row["id"] in devices:
            query = "SELECT id, raised_at, cleared_at FROM flags WHERE device = ? AND cleared_at IS NULL"
            flags = tuple(DeviceFlag(*flag) for flag in hub.rows(query, row["id"]))
            health = Health(Condition.MONITORING, row["model"], flags, margin=row["margin"])
            consent = Consent(row["enrolled_at"], row["trends_since"])
            report = Report(
                health=health, software=__version__, newest=row["model"], update_fault=None, consent=consent
            )
            record(hub, row["id"], report)


def _spans(start: float, now: float, rng: random.Random) -> list[tuple[float, float, str]]:
    spans = []
    while (ended := start + rng.uniform(0.3, 1.7) * DAY) < now - DAY / 3:
        spans.append((start, ended, MONITORING))
        start = ended + min(rng.expovariate(1 / 5400), DAY / 4)
        if gap := rng.choice(_GAPS):
            spans.append((ended, start, gap))
    return [*spans, (start, now, MONITORING)]


def _add_flag(hub: Hub, device: str, at: float, model: str, outcome: str | None, rng: random.Random) -> None:
    flag, seen = f"{rng.getrandbits(64):016x}", at + rng.uniform(60, 900)
    facts: dict[str, Any] = {"cleared_at": None, "repeated_at": at + 600}
    if outcome:
        note = _NOTES[outcome] * (rng.random() < 0.3)
        facts = {"cleared_at": at + rng.uniform(900, 3000), "repeated_at": at + 3600, "note": note}
        facts |= {"acknowledged_at": seen, "acknowledged_by": "nurse", "outcome": outcome}
    _insert(hub, "flags", device=device, id=flag, raised_at=at, received_at=at, model=model, **facts)
    if outcome:
        _insert(hub, "outcomes", device=device, flag=flag, at=seen, name="nurse", outcome=outcome, note=note)


def _add_trends(
    hub: Hub,
    device: str,
    spans: list[tuple[float, float, str]],
    raised: list[float],
    now: float,
    rng: random.Random,
) -> None:
    baseline, phase, flagged = (
        round(rng.uniform(0.7, 1.3), 2),
        rng.uniform(0, 6),
        {at // 3600 for at in raised},
    )
    hours = [
        (3600 * hour, round(baseline + rng.gauss(0, 0.12) + 0.9 * (hour in flagged), 2), baseline, 12)
        for began, ended, state in spans
        for hour in range(math.ceil(began / 3600), int(ended // 3600))
        if state == MONITORING and (hour in flagged or 7 <= datetime.fromtimestamp(3600 * hour).hour < 22)
    ]
    for day, group in groupby(hours, lambda hour: date.fromtimestamp(hour[0])):
        score = round(0.4 + 0.15 * math.sin(phase + day.toordinal() / 9) + rng.gauss(0, 0.03), 3)
        tasks = {"depression": score} if day < date.fromtimestamp(now) else {}
        _insert(
            hub, "days", device=device, date=str(day), hours=json.dumps(list(group)), tasks=json.dumps(tasks)
        )


def _insert(hub: Hub, table: str, **fields: Any) -> None:
    hub.rows(
        f"INSERT INTO {table} ({', '.join(fields)}) VALUES ({', '.join('?' * len(fields))})", *fields.values()
    )
