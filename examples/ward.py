"""Fills a hub with synthetic wearers and their past, for the demo, the benchmark and the tests of pages."""

import json
import math
import random
from datetime import date, datetime
from itertools import groupby
from typing import Any

from sottovoce import __version__
from sottovoce.hub import flags, wards, wearers
from sottovoce.hub.database import Hub
from sottovoce.hub.reports import MONITORING, record
from sottovoce.hub.repository import Repository
from sottovoce.hub.times import DAY
from sottovoce.protocol.devices import EPISODE_MINUTES, MARGIN, Condition, Consent, DeviceFlag, Health, Report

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
    """Add wearers as if they had been monitored until ``now``. Return their ids, which their devices share.

    The hub's releases share the days in turn, withdrawn ones first, and each gives fewer false flags than
    the last. Every wearer has about one gap a day, two in three share trends, and one in 25 has an open flag.
    """
    rng, releases = random.Random(seed), Repository(hub).releases()
    models = [release.digest for release in sorted(releases, key=lambda one: (not one.withdrawn, one.number))]
    start, added = now - days * DAY, []

    def release_at(moment: float) -> int:
        return min(int((moment - start) / (now - start) * len(models)), len(models) - 1)

    with hub.changing():
        for number in range(devices):
            device = f"{rng.getrandbits(128):032x}"
            added.append(device)
            hub.insert(
                "wearers",
                id=device,
                device=device,
                label=f"Synthetic {number + 1}",
                ward=wards.add(hub, WARDS[number % len(WARDS)]),
                consent=True,
                trends_since=start if number % 3 < 2 else None,
                enrolled_at=start,
                recorded_since=start,
            )
            hub.insert(
                "devices",
                id=device,
                wearer=device,
                standing=wearers.ENROLLED,
                enrolled_at=start,
                seen_at=now,
                condition=MONITORING,
                set_up=True,
                model=models[-1],
                newest=models[-1],
                software=__version__,
                margin_in_use=MARGIN,
                margin_taken_at=start,
                episode_in_use=EPISODE_MINUTES,
            )
            spans, raised = _spans(start, now, rng), []
            for began, ended, state in spans:
                model = models[release_at(began)]
                hub.insert("spans", wearer=device, began=began, ended=ended, state=state, model=model)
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
    for wearer in wearers.every(hub):
        if wearer.device.id in devices and wearer.device.enrolled:
            model = wearer.device.model
            up = tuple(DeviceFlag(flag.id, flag.raised_at, None) for flag in flags.up_now(hub, wearer.id))
            health = Health(
                Condition.MONITORING, model, up, margin=wearer.margin, episode_minutes=wearer.episode_minutes
            )
            consent = Consent(wearer.enrolled_at, wearer.trends_since)
            report = Report(
                health=health, software=__version__, newest=model, update_fault=None, consent=consent
            )
            record(hub, wearer, report)


def _spans(start: float, now: float, rng: random.Random) -> list[tuple[float, float, str]]:
    spans = []
    while (ended := start + rng.uniform(0.3, 1.7) * DAY) < now - DAY / 3:
        spans.append((start, ended, MONITORING))
        start = ended + min(rng.expovariate(1 / 5400), DAY / 4)
        if gap := rng.choice(_GAPS):
            spans.append((ended, start, gap))
    return [*spans, (start, now, MONITORING)]


def _add_flag(hub: Hub, device: str, at: float, model: str, outcome: str | None, rng: random.Random) -> None:
    flag = f"{rng.getrandbits(64):016x}"
    seen = at + rng.uniform(60, 900)
    facts: dict[str, Any] = {"raised_at": at, "began": at, "received_at": at, "model": model, "replay": False}
    if outcome is None:
        hub.insert(
            "flags", wearer=device, device=device, id=flag, repeated_at=at + 600, until=at + 600, **facts
        )
        return
    note = _NOTES[outcome] if rng.random() < 0.3 else ""
    ended = at + rng.uniform(900, 3000)
    facts |= {"cleared_at": ended, "until": ended, "repeated_at": at + 3600}
    facts |= {
        "acknowledged_at": seen,
        "acknowledged_by": "nurse",
        "note": note,
        "note_by": "nurse" if note else None,
    }
    facts |= {"outcome": outcome, "outcome_at": seen, "outcome_by": "nurse"}
    hub.insert("flags", wearer=device, device=device, id=flag, **facts)
    hub.insert("outcomes", wearer=device, flag=flag, at=seen, name="nurse", outcome=outcome, note=note)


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
        hub.insert(
            "days", wearer=device, date=str(day), hours=json.dumps(list(group)), tasks=json.dumps(tasks)
        )
