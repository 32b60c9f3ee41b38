"""When a real site replies depends on its policy and the study, unless it overruns."""

import math
import time

import pytest

from sottovoce.client import deployed_app, preparation
from sottovoce.client.connection import site_events
from sottovoce.client.schedule import Schedule
from sottovoce.corpora.synthetic.cohort import write_small_cohort
from sottovoce.methods.site_gradients import SiteGradients
from tests.support.cli import sottovoce
from tests.support.manifests import rows_of, write_rows
from tests.support.service import Worker
from tests.support.sites import new_folder
from tests.support.studies import compact_study, quick_study


class Clock:
    """Moves only when something sleeps, or says that it has worked."""

    now = 0.0

    def __call__(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds


def test_work_is_held_until_its_time_and_an_overrun_doubles_that_for_good():
    clock = Clock()
    overruns = []
    schedule = Schedule(lambda *overrun: overruns.append(overrun), clock, clock.sleep)
    taken = []
    for work, seconds in [("a", 0), ("a", 9.9), ("a", 21), ("a", 1), ("b", 1)]:
        started = clock()
        clock.sleep(seconds)
        schedule.wait(work, started, 10)
        taken.append(clock() - started)
    assert taken == pytest.approx([10, 10, 40, 40, 10]) and overruns == [("a", 4)]


@pytest.fixture
def reply_times(tmp_path, small_manifest, monkeypatch):
    """Return when a site's first two replies come, if each person costs it so much time."""
    monkeypatch.setenv("SOTTOVOCE_STATE", str(tmp_path))
    real_prepare = preparation.read_people
    real_sum = SiteGradients.clipped_sum

    def timed(people, seconds_a_person=0.02):
        clock = Clock()

        def read_people(*given, **named):
            clock.sleep(people * 10 * seconds_a_person)
            return real_prepare(*given, **named)

        def clipped_sum(*given):
            clock.sleep(people * seconds_a_person)
            return real_sum(*given)

        monkeypatch.setattr(
            deployed_app, "Schedule", lambda on_overrun: Schedule(on_overrun, clock, clock.sleep)
        )
        monkeypatch.setattr(preparation, "read_people", read_people)
        monkeypatch.setattr(SiteGradients, "clipped_sum", clipped_sum)
        folder = new_folder(tmp_path, f"{people} at {seconds_a_person}", reply_time_scale=1)
        manifest = write_rows(tmp_path / "manifest.csv", rows_of(small_manifest)[: 4 * people : 4])
        worker = Worker(folder, compact_study(), manifest)
        times = []
        for number in range(2):
            worker.train(number)
            times.append(clock())
        return times, [
            event["facts"] for event in site_events(folder.path).read() if event["kind"] == "overran"
        ]

    return timed


@pytest.mark.slow
@pytest.mark.parametrize("is_scheduled", [True, False])
def test_one_more_person_does_not_change_when_the_replies_come(reply_times, monkeypatch, is_scheduled):
    if not is_scheduled:
        monkeypatch.setattr(Schedule, "wait", lambda *_: None)
    (with_two, _), (with_three, overruns) = reply_times(2), reply_times(3)
    assert (with_two == pytest.approx(with_three)) == is_scheduled and not overruns


def test_an_overrun_shows_only_a_power_of_two_and_is_logged(reply_times):
    (usual, _), (slow, overruns) = reply_times(2), reply_times(2, seconds_a_person=1)
    factor = (slow[1] - slow[0]) / (usual[1] - usual[0])
    assert math.isclose(factor, 4) and [overrun["factor"] for overrun in overruns] == [2, 4]


@pytest.mark.soak
def test_on_a_real_clock_a_new_person_and_a_withdrawal_change_no_reply_time(tmp_path, monkeypatch):
    """Prints the figures in docs/privacy.md. The new person's audio is in no cache."""
    monkeypatch.setenv("SOTTOVOCE_STATE", str(tmp_path))
    monkeypatch.setenv("SOTTOVOCE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("SOTTOVOCE_WORKERS", "1")
    rows = rows_of(write_small_cohort(tmp_path / "cohort", people=24))
    usual = rows[:48]
    with_newcomer = usual + [row | {"participant": "new"} for row in rows[48:]]  # two minutes of speech
    study = quick_study(stage={"train": {"state": 1}})
    Worker(new_folder(tmp_path, "warm-up"), study, write_rows(tmp_path / "warm-up.csv", usual)).train(0)

    def timed(name, worker, number):
        wall = time.monotonic()
        processor = time.process_time()
        worker.train(number)
        seconds = time.monotonic() - wall
        print(f"{name}: {seconds:.2f} s, of which {time.process_time() - processor:.2f} s of work")
        return seconds

    first_replies = []
    for name, people in {"without": usual, "with": with_newcomer}.items():
        folder = new_folder(tmp_path, name, declared_size=150, reply_time_scale=1)
        worker = Worker(folder, study, write_rows(tmp_path / f"{name}.csv", people))
        first_replies.append(timed(f"The first reply {name} a new person", worker, 0))
    before = timed("A round", worker, 1)
    assert sottovoce("site", "withdraw", "new", "--site", folder.path).status == 0
    assert timed("The round after a withdrawal", worker, 2) == pytest.approx(before, abs=0.3)
    assert first_replies[0] == pytest.approx(first_replies[1], rel=0.02)
