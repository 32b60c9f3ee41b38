"""The two consents, from the device's command to what the hub holds."""

import errno
import json
import os
import time
from datetime import date, datetime, timedelta
from types import SimpleNamespace

import pytest

from sottovoce.edge.folder import Folder
from sottovoce.edge.history import History, Minute
from sottovoce.edge.hub_client import client, joining
from sottovoce.edge.hub_client.card_key import unlock
from sottovoce.edge.hub_client.connection import HubConnection, HubError, connect
from sottovoce.edge.hub_client.joining import change_consent, join
from sottovoce.hub import invitations
from sottovoce.protocol.device_calls import Call
from sottovoce.protocol.devices import Condition, Consent, Day, DeviceFlag, Health, Hour, Reply, to_bytes
from tests.support.cli import sottovoce
from tests.support.hub import eventually

TASKS = {"depression": 0.25, "emotion.ANG": 0.5}


def noon(days_ago):
    day = date.today() - timedelta(days_ago)
    return datetime(day.year, day.month, day.day, 12).timestamp()


def consent(device, *options):
    done = sottovoce("edge", "consent", *options, "--state", device.state)
    assert done.status == 0, done.err
    return done


def held(served):
    return {row["date"]: json.loads(row["tasks"]) for row in served.hub.rows("SELECT * FROM days")}


@pytest.fixture
def worn(served, monkeypatch):
    """A device with consent to flags, whose wearer spoke at noon two, three and four days ago."""
    monkeypatch.setattr(client, "_LOOK_SECONDS", 0.05)
    monkeypatch.setattr(client, "_PARTING_SECONDS", 60)
    device = served.device()
    unlock(device.folder)
    history = History(device.folder)
    for days_ago in (4, 3, 2):
        unjudged = {"median": None, "threshold": 1.4, "flag": None, "baseline": 1.0, "tasks": TASKS}
        history.add(
            Minute(time=noon(days_ago), clock="set", condition=Condition.MONITORING, scores=[2.0], **unjudged)
        )
    history.flush()
    return device


@pytest.fixture
def shares(worn, monkeypatch):
    """The wearer gave the second consent between the first of those days and the next."""
    with monkeypatch.context() as patch:
        patch.setattr(joining, "time", SimpleNamespace(time=lambda: noon(4) + 3600))
        change_consent(worn.state, trends=True)
    return worn


@pytest.fixture
def calls(monkeypatch):
    made, ask = [], HubConnection.ask
    monkeypatch.setattr(
        HubConnection, "ask", lambda hub, call, body=b"": made.append(call) or ask(hub, call, body)
    )
    return made


def test_consent_to_flags_sends_no_score_and_the_hub_would_refuse_one(served, worn, calls):
    with worn.link() as link:
        eventually(lambda: link._revision)
    assert set(calls) == {Call.REPORT} and link._trends is None
    assert consent(worn).out == "The hub gets health and review flags.\n"
    with connect(worn.enrolment) as hub, pytest.raises(HubError, match="may not be sent"):
        hub.ask(Call.TRENDS, to_bytes(Day(str(date.today()), (), TASKS)))
    assert held(served) == {}


def test_trends_start_at_the_second_consent_and_go_when_it_is_withdrawn(served, shares, calls):
    with shares.link() as link:
        eventually(lambda: len(held(served)) == 2)
        assert held(served) == {str(date.fromtimestamp(noon(ago))): TASKS for ago in (3, 2)}
        assert json.loads(served.hub.row("SELECT hours FROM days")[0]) == [[noon(3), 2.0, 1.0, 0.1]]
    assert "health and review flags." in consent(shares, "--no-trends").out
    assert held(served) == {} and served.seen()["consent"]
    assert b"emotion.ANG" not in b"".join(path.read_bytes() for path in served.hub.folder.glob("hub.sqlite*"))
    consent(shares, "--trends")
    with shares.link() as link:
        eventually(lambda: link._trends and link._trends.ident)
        link._trends.join()
    assert (calls.count(Call.TRENDS), held(served)) == (2, {})


def test_a_withdrawal_that_the_hub_missed_still_deletes_the_trends(served, shares):
    with shares.link():
        eventually(lambda: len(held(served)) == 2)
    served.stop()
    assert "will tell the hub when it can" in consent(shares, "--no-trends").err
    consent(shares, "--trends")
    served.start()
    with shares.link():
        eventually(lambda: held(served) == {})


def test_flags_are_withdrawn_and_given_again_while_the_loop_runs(served, worn):
    def known():
        return {flag["id"] for flag in served.status()["flags"]}

    enrolment, worn.flags = worn.enrolment, (DeviceFlag("first", time.time(), None),)
    with worn.link():
        eventually(known)
        assert "keeps the flags that it already has" in consent(worn, "--no-flags").out
        worn.flags, worn.condition = (DeviceFlag("private", time.time(), time.time()),), Condition.PAUSED
        eventually(lambda: (served.seen()["condition"], served.seen()["consent"]) == ("paused", False))
        consent(worn, "--flags")
        worn.flags += (DeviceFlag("third", time.time(), None),)
        eventually(lambda: "third" in known())
    assert (known(), worn.enrolment) == ({"first", "third"}, enrolment)
    changes = served.hub.rows("SELECT detail FROM audit WHERE action = 'changed consent'")
    assert changes[0][0] == "flags not shared, trends not shared"


def test_enrolment_takes_either_consent_and_a_new_one_inherits_neither(served, tmp_path):
    invitation = served.command("invite", "Room 1").out
    done = sottovoce("edge", "enroll", invitation, "--consent-trends", "--state", tmp_path / "pi")
    assert "hourly and daily scores, but no flags" in done.out
    assert served.seen()["trends_since"] and not served.seen()["consent"]
    join(tmp_path / "pi", invitations.invite(served.hub, "Room 2", 1), consent=False, replace=True)
    assert "health alone" in sottovoce("edge", "consent", "--state", tmp_path / "pi").out


def test_on_a_full_card_a_withdrawal_still_holds_and_damage_shares_nothing(served, shares, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        assert sottovoce("edge", "consent", "--flags", "--state", shares.state).status == 1
        assert shares.described("trends_consent")
        assert "both consents were withdrawn" in consent(shares, "--no-trends").err
    assert not (shares.described("consent") or shares.described("trends_consent") or served.seen()["consent"])
    assert "nothing is shared" in sottovoce("edge", "status", "--state", shares.state).out


def test_consent_cannot_be_given_under_an_unset_clock_or_with_no_hub(worn, tmp_path, monkeypatch):
    assert "not enrolled" in sottovoce("edge", "consent", "--flags", "--state", tmp_path).err
    monkeypatch.setattr(joining, "trusted", lambda _: False)
    assert "clock is not set" in sottovoce("edge", "consent", "--trends", "--state", worn.state).err
    assert "health alone" in consent(worn, "--no-flags").out


@pytest.mark.parametrize(("asked", "taken"), [(0.3, 0.3), (-5, 0.2), (4, 0.8)])
def test_a_hub_cannot_move_the_margin_out_of_its_bounds(asked, taken):
    assert Reply.from_bytes(to_bytes(Reply(asked, None))).margin == taken


@pytest.mark.parametrize(("asked", "taken"), [(10, 10), (0, 2), (600, 30)])
def test_a_hub_cannot_move_the_shortest_episode_out_of_its_bounds(asked, taken):
    assert Reply.from_bytes(to_bytes(Reply(0.4, None, asked))).episode_minutes == taken


@pytest.mark.parametrize(("flags_since", "sent"), [(1.0, 40), (None, None)])
def test_the_dropped_share_is_sent_only_with_consent_to_flags(tmp_path, flags_since, sent):
    link = client.HubClient(
        Folder(tmp_path), lambda: Health(Condition.MONITORING, None, (), dropped_percent=40), print
    )
    assert link._report(Consent(flags_since), stopped=False).health.dropped_percent == sent


@pytest.mark.parametrize(
    "change",
    [
        {"date": "yesterday"},
        {"tasks": {"a\nb": 1}},
        {"tasks": {"mood": "low"}},
        {"tasks": {"mood": float("nan")}},
        {"tasks": dict.fromkeys(map(str, range(201)), 1)},
        {"tasks": ["mood"]},
        {"hours": [{"start": 1}]},
        {"hours": [dict.fromkeys(("start", "agitation", "baseline", "speech_minutes"), 1)] * 27},
    ],
)
def test_a_malformed_day_cannot_be_read(change):
    day = Day("2027-01-15", (Hour(1.8e9, 2, 1, 5),), TASKS)
    assert Day.from_bytes(to_bytes(day)) == day
    with pytest.raises(ValueError):
        Day.from_bytes(json.dumps(json.loads(to_bytes(day)) | change).encode())
