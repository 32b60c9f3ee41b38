"""The hash-chained log that a site and a coordinator each keep."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from sottovoce.errors import SottovoceError
from sottovoce.storage.event_log import EventLog


@pytest.fixture
def log(tmp_path):
    log = EventLog(tmp_path / "events.jsonl")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda number: log.add("counted", number=number, text="é\n"), range(20)))
    return log


def test_a_log_keeps_every_writers_events_and_survives_a_torn_line(log):
    assert sorted(event["facts"]["number"] for event in log.read()) == list(range(20))
    log.path.write_bytes(log.path.read_bytes()[:-30])
    assert log.count() == 19
    log.add("after")
    assert log.count() == 20 and log.path.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda lines: [*lines[:4], lines[4].replace("counted", "other"), *lines[5:]], "line 5 was altered"),
        (lambda lines: lines[:4] + lines[5:], "line 5 was altered"),
        (lambda lines: lines[1:], "line 1 was altered"),
        (lambda lines: [*lines, "[]\n"], "line 21 was altered"),
        (lambda lines: [lines[0].replace('"version": 1', '"version": 2')], "newer Sottovoce"),
    ],
)
def test_a_changed_log_is_noticed(log, change, said):
    log.path.write_text("".join(change(log.path.read_text().splitlines(keepends=True))))
    with pytest.raises(SottovoceError, match=said):
        log.count()
