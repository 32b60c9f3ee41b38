import re
import time
from dataclasses import replace
from datetime import UTC, date, datetime
from types import SimpleNamespace

import pytest

from sottovoce.edge import timeline
from sottovoce.edge.clock import spelled
from sottovoce.edge.folder import Folder
from sottovoce.edge.history import History, Minute
from sottovoce.edge.timeline import timeline_html
from sottovoce.edge.trends import Figure, task_figures
from sottovoce.protocol.devices import Condition
from tests.support.devices import NOON, Device, Fed, angry, calm

MONDAY = datetime(2027, 1, 11, 9).timestamp()


@pytest.fixture(autouse=True)
def now(monkeypatch):
    """The page is made as the last record ends, unless a test moves this on."""
    clock = SimpleNamespace(time=lambda: 0, strftime=time.strftime, localtime=time.localtime)
    monkeypatch.setattr(timeline, "time", clock)
    return clock


def minute(day, at=0, **fields):
    usual = {"clock": "set", "condition": Condition.MONITORING, "scores": [1.0] * 12, "flag": None}
    return Minute(time=MONDAY + 86_400 * day + 60 * at, median=1.0, threshold=1.4, **usual | fields)


def page_of(path, minutes, days=14):
    folder = Folder(path)
    history = History(folder)
    folder.create()
    for one in minutes:
        history.add(one)
    history.flush()
    return timeline_html(folder, days, print).decode()


def test_a_flag_raised_before_the_days_shown_keeps_its_start(tmp_path):
    page = page_of(tmp_path, [minute(0), minute(0, 30, flag="a"), minute(2, -540, flag="a")], days=1)
    assert re.findall("<tr><td>(.*?)</td>", page) == [spelled(MONDAY + 1800)]


def test_a_flag_older_than_the_history_is_not_given_a_start_that_it_lacks(tmp_path):
    assert f"<td>By {spelled(MONDAY)}" in page_of(tmp_path, [minute(0, flag="a")])


def test_a_pause_and_a_dead_microphone_show_under_a_flag(tmp_path):
    conditions = [Condition.MONITORING, Condition.PAUSED, Condition.NO_MICROPHONE]
    page = page_of(tmp_path, [minute(0, at, flag="a", condition=one) for at, one in enumerate(conditions)])
    bands = re.findall(r'<rect class="(\w+)" x="(\d+)" width="(\d+)" height="([\d.]+)"', page)
    assert bands == [("listening", "540", "1", "4"), ("deaf", "541", "2", "4"), ("flag", "540", "3", "0.3")]


def test_the_page_says_whose_it_is_when_it_was_made_and_in_which_zone(tmp_path, now):
    now.time = time.time
    page = page_of(tmp_path / "<b>room 4", [minute(0)])
    assert "timeline: &lt;b&gt;room 4</h1>" in page
    assert f"As of {date.today()}" in page and f"last record is from {spelled(MONDAY)}" in page
    assert f"(UTC{datetime.now().astimezone():%z})" in page


def test_a_task_has_a_figure_a_day_and_a_week_beyond_the_days_shown_and_no_flag(tmp_path):
    minutes = [
        minute(-1, clock="replay", tasks={"depression": 0.0}),
        minute(0, tasks={"depression": 0.2}),
        minute(6, scores=[1.0] * 4, tasks={"depression": 0.6}),
        minute(28, tasks={"depression": 0.9}),
    ]
    weeks = task_figures(minutes[1:], weekly=True)["depression"]
    assert weeks == [Figure(date(2027, 1, 11), 0.3, 4 / 3), Figure(date(2027, 2, 8), 0.9, 1)]
    page = page_of(tmp_path, minutes, days=1)
    assert re.findall(r"Week of ([\d-]+): ([\d.]+),", page) == [
        ("2027-01-11", "0.30"),
        ("2027-02-08", "0.90"),
    ]
    assert 'd="M0.5 80.0h0M6.5 40.0h0M28.5 10.0h0"' in page and "None on these days" in page


def gaps(page):
    return re.findall("Not monitored from (.*)\\.<", page)


@pytest.mark.parametrize("next_is_live", [False, True])
def test_a_flag_that_was_up_when_its_replay_ended_is_given_no_time_of_clearing(state, models, next_is_live):
    Device(state, models["first"], source=Fed(live=False)).hears(angry(60))
    Device(state, models["first"], source=Fed(live=next_is_live), origin=NOON + 300).hears(calm(12))
    assert "<td>Still up when its replay ended</td>" in timeline_html(Folder(state), 14, print).decode()


def test_a_flag_that_cleared_during_a_replay_has_its_time(tmp_path):
    page = page_of(tmp_path, [minute(0, clock="replay", flag="a"), minute(0, 1, clock="replay")])
    assert f"<td>{spelled(MONDAY + 60)}</td></tr>" in page


def test_the_hour_that_a_clock_change_repeats_is_drawn_after_the_first(tmp_path, monkeypatch, request):
    request.addfinalizer(lambda: (monkeypatch.undo(), time.tzset()))
    monkeypatch.setenv("TZ", "GMT0BST,M3.5.0/1,M10.5.0")
    time.tzset()
    start = datetime(2027, 10, 31, tzinfo=UTC).timestamp()  # 01:00 BST
    conditions = [Condition.MONITORING] * 60 + [Condition.PAUSED] * 60
    minutes = [replace(minute(0, condition=one), time=start + 60 * at) for at, one in enumerate(conditions)]
    page = page_of(tmp_path, minutes)
    bands = re.findall(r'<rect class="(\w+)" x="(\d+)" width="(\d+)"', page)
    assert bands == [("listening", "60", "60"), ("deaf", "120", "60")]
    assert "<span>01:00 BST</span><span>01:00 GMT</span>" in page
    assert gaps(page) == ["01:00 GMT to 02:00 GMT: paused"]


@pytest.mark.parametrize(
    ("condition", "reason"), [(Condition.PAUSED, "paused"), (Condition.FAULT, "a fault")]
)
def test_a_pause_or_a_fault_is_a_gap_that_breaks_the_median(tmp_path, condition, reason):
    page = page_of(tmp_path, [minute(0), minute(0, 1, condition=condition), minute(0, 2)])
    assert 'class="median" d="M540 3.00h1M542 3.00h1"' in page and 'class="deaf" x="541"' in page
    assert gaps(page) == [f"09:01 to 09:02: {reason}"]


def test_days_with_no_record_are_shown_up_to_today_and_every_gap_has_its_times(tmp_path, now):
    now.time = lambda: MONDAY + 3 * 86_400
    page = page_of(tmp_path, [minute(0), minute(0, 30), minute(2)])
    assert re.findall(r"<h3>\w+ 2027-01-(\d+)", page) == ["14", "13", "12", "11"]
    assert page.count("No record on this day") == 2
    assert [gap.removesuffix(": off, or locked") for gap in gaps(page)] == [
        *("00:00 to 09:00", "00:00 to 09:00", "09:01 to 24:00", "00:00 to 24:00"),
        *("09:01 to 09:30", "09:31 to 24:00"),
    ]
