import itertools
import sys

import pytest

from sottovoce import progress
from sottovoce.progress import ProgressBars


@pytest.fixture
def slow_clock(monkeypatch):
    """Each item takes 30 seconds."""
    monkeypatch.setattr(progress.time, "monotonic", itertools.count(step=30).__next__)
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)


def tracked(total):
    with ProgressBars() as bars:
        bars.warn("This is for the report.")
        return list(bars.track(range(total), "Reading", total))


def test_quick_work_prints_nothing(capsys):
    assert tracked(3) == [0, 1, 2]
    assert capsys.readouterr() == ("", "")


@pytest.mark.usefixtures("slow_clock")
def test_a_log_gets_lines_with_the_time_left(capsys):
    tracked(3)
    assert capsys.readouterr() == ("", "Reading: 1 of 3, 0:01:00 left\nReading: 2 of 3, 0:00:30 left\n")


@pytest.mark.usefixtures("slow_clock")
def test_a_notebook_gets_one_line_that_is_redrawn_and_then_cleared(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "ipykernel", None)
    tracked(2)
    drawn, cleared, rest = capsys.readouterr().err.split("\r")
    assert drawn == "[##########          ] Reading: 1 of 2, 0:00:30 left"
    assert (cleared, rest) == (" " * len(drawn), "")


def test_a_terminal_gets_a_bar(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    tracked(3)
    shown = capsys.readouterr().err
    assert "Reading" in shown and "left" in shown
