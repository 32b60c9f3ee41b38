"""What the loop keeps for the wearer's page, and the sensitivity that the hub sets."""

from datetime import datetime

import pytest

from sottovoce.edge.folder import Folder
from sottovoce.edge.history import History, Minute
from sottovoce.edge.hub_client.smoke_test import _try
from sottovoce.edge.trends import summarised
from sottovoce.protocol.devices import Condition, Day, Hour, Reply
from tests.support.cli import sottovoce
from tests.support.devices import NOON, Device, calm

NINE = datetime(2027, 1, 15, 9).timestamp()


def minute(at, scores, clock="set", **tasks):
    unjudged = {"condition": Condition.MONITORING, "median": None, "threshold": 1.4, "flag": None}
    return Minute(time=NINE + 60 * at, clock=clock, scores=scores, baseline=1.0, tasks=tasks, **unjudged)


def test_hours_and_days_are_means_over_speech_and_are_given_only_once_they_are_over():
    minutes = [
        minute(-1, [4.0], mood=1),  # before the consent
        *(minute(0, [1.0] * 9, mood=0.2), minute(1, [3.0] * 3, mood=0.6), minute(2, [])),
        *(minute(3, [4.0], "replay", mood=1), minute(4, [4.0], "unset", mood=1)),
        minute(60, [2.0] * 12, mood=0.5),
    ]
    hours = Hour(NINE, 1.5, 1.0, 1.0), Hour(NINE + 3600, 2.0, 1.0, 1.0)
    assert summarised(minutes, NINE, NINE + 3599) == []
    assert summarised(minutes, NINE, NINE + 7199) == [Day("2027-01-15", hours[:1], {})]
    assert summarised(minutes, NINE, NINE + 15 * 3600 - 1) == [Day("2027-01-15", hours, {})]
    assert summarised(minutes, NINE, NINE + 15 * 3600) == [Day("2027-01-15", hours, {"mood": 0.4})]


def test_every_other_task_of_the_bundle_gets_a_daily_figure_by_its_name(state, models):
    ticks = Device(state, models["more tasks"]).hears([*calm(3), *[None] * 9])
    (day,) = summarised(History(Folder(state)).minutes(), 0, NOON + 2 * 86_400)
    assert list(day.tasks) == ["vhi", "emotion.ANG", "emotion.NEU"]
    assert day.tasks["vhi"] == pytest.approx(sum(tick.tasks["vhi"] for tick in ticks[:3]) / 3, abs=1e-3)
    assert day.tasks["vhi"] > 4 and day.tasks["emotion.ANG"] + day.tasks["emotion.NEU"] == pytest.approx(
        1, abs=2e-3
    )
    assert sottovoce("edge", "report", "--state", state).status == 0
    assert f"Mean vhi score {day.tasks['vhi']:.2f}" in Folder(state).report.read_text()


@pytest.mark.parametrize(
    ("name", "said"), [("depression", "has no agitation head"), ("percent", "from 0 to 4")]
)
def test_hub_and_device_refuse_a_bundle_that_cannot_raise_flags(
    state, models, tmp_path, capsys, monkeypatch, name, said
):
    monkeypatch.setattr("signal.alarm", lambda _: None)
    assert _try(models[name]) == 1 and said in capsys.readouterr().out  # as when a hub has sent it
    assert sottovoce("hub", "init", "--host", "127.0.0.1", "--hub", tmp_path / "hub").status == 0
    for command in (
        ("hub", "publish", "--hub", tmp_path / "hub"),
        ("edge", "bench", "--state", state, "--model"),
    ):
        done = sottovoce(*command, models[name])
        assert (done.status, said in done.err) == (1, True)


def test_the_sensitivity_moves_the_threshold_and_outlasts_a_restart_but_yields_to_a_fixed_one(state, models):
    device = Device(state, models["first"])
    before = device.hears(calm(60))[-1]
    device.loop.take_reply(Reply(0.2, None, episode_minutes=10))
    (after,) = device.hears([None])
    assert (after.threshold, device.health.margin) == (pytest.approx(before.threshold - 0.1, abs=2e-4), 0.2)
    restarted = Device(state, models["first"], origin=NOON + 310)
    (resumed,) = restarted.hears([None])
    assert (resumed.threshold, restarted.health.episode_minutes) == (after.threshold, 10)
    assert [after.median, resumed.median] == pytest.approx([before.median] * 2, abs=0.01)
    fixed = Device(state, models["first"], overrides={"fixed_threshold": 2.5})
    fixed.loop.take_reply(Reply(0.8, None))
    assert (fixed.hears([None])[0].threshold, fixed.health.margin) == (2.5, None)
