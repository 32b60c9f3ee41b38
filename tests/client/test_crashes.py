"""Real processes on one ledger: whatever happens, no more is released than recorded, or than the cap."""

import json
import os
import random
import select
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from sottovoce.privacy.budget import Group, epsilon_spent
from tests.support.sites import new_folder

pytestmark = pytest.mark.skipif(not hasattr(os, "pidfd_open"), reason="needs Linux")


@pytest.fixture(scope="module")
def spawner():
    command = [sys.executable, "-m", "tests.support.spender"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    environment = os.environ | {"OMP_NUM_THREADS": "1"}  # a thread pool does not survive a fork
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], env=environment, **pipes) as process:
        yield process


class Clinic:
    def __init__(self, spawner, parent, **rules):
        self._spawner, self._received = spawner, parent / "received"
        self.folder = new_folder(parent, **rules)

    def order(self, **job):
        places = {
            "site": self.folder.path,
            "marks": self.folder.ledger.mark.folder,
            "received": self._received,
        }
        print(json.dumps(places | job, default=str), file=self._spawner.stdin, flush=True)

    def started(self):
        """Return a handle on the next child to get going, or ``None`` if it has ended already."""
        assert select.select([self._spawner.stdout], [], [], 120)[0], "the site could not start"
        pid = b""
        while not pid.endswith(b"\n"):
            pid += os.read(self._spawner.stdout.fileno(), 1) or pytest.fail("the spawner has ended")
        try:
            return os.pidfd_open(int(pid))
        except ProcessLookupError:
            return None

    def run(self, *, kill_after=None, **job):
        self.order(**job)
        child = self.started()
        if kill_after is not None and child is not None and not select.select([child], [], [], kill_after)[0]:
            with suppress(ProcessLookupError):
                signal.pidfd_send_signal(child, signal.SIGKILL)
        wait_for(child)

    def received(self):
        lines = self._received.read_text().split()
        return {line for line in lines if len(line) == 64}, [line for line in lines if len(line) != 64]

    def recorded(self):
        return self.folder.ledger.state().charges.total()

    def epsilon(self):
        return epsilon_spent(self.folder.ledger.state().charges, Group.TRAINING, 1e-5)


def wait_for(child):
    if child is not None:
        assert select.select([child], [], [], 120)[0], "the site did not end"
        os.close(child)


@pytest.mark.slow
@pytest.mark.parametrize("kills", [12, pytest.param(200, marks=pytest.mark.soak)])
def test_a_site_killed_at_random_points_never_releases_more_than_it_recorded(spawner, tmp_path, kills):
    clinic = Clinic(spawner, tmp_path, lifetime_epsilon=2.0)
    for _ in range(kills):
        clinic.run(study="long", rounds=100_000, kill_after=random.uniform(0, 0.15))
        assert len(clinic.received()[0]) <= clinic.recorded()
    replies, refusals = clinic.received()
    print(f"{kills} kills: {len(replies)} released, {clinic.recorded()} recorded")
    assert not refusals  # no kill left the ledger unusable
    assert clinic.recorded() - len(replies) <= kills
    patience = 0.1
    while not clinic.received()[1]:  # and on to the cap, still being killed
        clinic.run(study="dear", rounds=60, kill_after=random.uniform(0, patience := patience * 1.3))
    assert clinic.received()[1] == ["OVER_BUDGET"]
    assert 0 < len(clinic.received()[0]) <= clinic.recorded()
    assert 1.95 < clinic.epsilon() <= 2


@pytest.mark.slow
def test_a_site_that_charges_after_sending_is_caught_by_the_same_count(spawner, tmp_path):
    clinic = Clinic(spawner, tmp_path)
    clinic.run(study="late", rounds=5, late_charge=True)
    assert len(clinic.received()[0]) > clinic.recorded()


@pytest.mark.slow
def test_two_processes_on_one_ledger_stop_at_the_cap_together(spawner, tmp_path):
    clinic = Clinic(spawner, tmp_path, lifetime_epsilon=4.0)  # either study fits, and both do not
    for name in ("one", "other"):
        clinic.order(study=name, rounds=80, meet_at=[1, 60])  # or one may finish before the other starts
    for child in [clinic.started(), clinic.started()]:
        wait_for(child)
    replies, refusals = clinic.received()
    studies = [json.loads(entry.event)["name"] for entry in clinic.folder.ledger.entries()[1:]]
    assert set(studies) == {"one", "other"}
    assert refusals == ["OVER_BUDGET"] * 2
    assert len(replies) == clinic.recorded()  # so the two also drew different noise, though forked from one
    assert 3.97 < clinic.epsilon() <= 4


@pytest.mark.slow
@pytest.mark.parametrize("spare_bytes", [-8192, 0, 4096, 12_288])
def test_a_full_disk_means_no_release(spawner, tmp_path, spare_bytes):
    clinic = Clinic(spawner, tmp_path)
    clinic.run(study="full", rounds=500, file_limit=clinic.folder.ledger.path.stat().st_size + spare_bytes)
    replies, refusals = clinic.received()
    assert refusals == ["SITE_ERROR"]
    assert len(replies) <= clinic.recorded() < 500
    before = clinic.recorded()
    clinic.run(study="with room again", rounds=2)
    assert clinic.recorded() == before + 2
