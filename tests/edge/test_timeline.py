import re
from datetime import date, datetime

from sottovoce.edge.clock import spelled
from sottovoce.edge.folder import Folder
from sottovoce.edge.history import History, Minute
from sottovoce.edge.timeline import timeline_html
from sottovoce.edge.trends import Figure, task_figures
from sottovoce.protocol.devices import Condition

MONDAY = datetime(2027, 1, 11, 9).timestamp()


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


def test_the_page_says_whose_it_is_when_it_was_made_and_in_which_zone(tmp_path):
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
