"""Odd names, hosts and failures at a coordinator stay harmless, and are noticed."""

import json
import sqlite3
import subprocess
import sys
import time

import pytest

from sottovoce.net import supervision
from sottovoce.protocol.sites import Offer
from sottovoce.server.folder import create_coordinator
from sottovoce.server.roster import Roster
from sottovoce.server.status import status_of, status_page, status_text
from sottovoce.server.study_queue import Rules, State, StudyQueue
from sottovoce.study.schema import Study
from tests.browser import browser_page
from tests.support.cli import sottovoce


@pytest.fixture
def folder(tmp_path):
    return create_coordinator(tmp_path / "why? My%20Study", ["127.0.0.1"], supervision.free_port())


def submitted(folder, name):
    study, queue = Study(name=name), StudyQueue(folder)
    offer = Offer(study=study.digest(), settings=json.dumps(study.model_dump()), public_weights="")
    queue.submit(name, offer, Rules(quorum=1, deadline_seconds=1, wait_seconds=1))
    return queue, queue.jobs()[0]


def test_a_studys_name_forges_no_line(folder, tmp_path):
    submitted(folder, "a\n  b (0): finished\x1b[2J")
    assert "\x1b" not in (text := status_text(status_of(folder))) and "\n  b (0)" not in text
    (tmp_path / "study.yaml").write_text('name: "a\\nb"')
    assert "line 1: name must be one line" in sottovoce("plan", tmp_path / "study.yaml").err


def test_a_study_with_an_unknown_setting_is_listed_beside_the_others_with_no_claim(folder):
    queue, job = submitted(folder, "ahead")
    submitted(folder, "plain")
    settings = json.dumps(json.loads(job.offer.settings) | {"not_yet_invented": 1})
    queue.update(job, offer=json.dumps(vars(job.offer) | {"settings": settings}))
    done = sottovoce("server", "status", "--server", folder.path)
    assert done.status == 0
    for shown in (done.out, status_page(status_of(folder))):
        assert "not_yet_invented" in shown and "0 of 66 rounds" in shown and "no DP" not in shown


def test_a_paused_study_shows_how_a_site_stands_now(folder):
    Roster(folder).invite("north", hours=1)
    Roster(folder).revoke("north")
    queue, job = submitted(folder, "a")
    standings = json.dumps({"standings": {"north": "it is offline"}})
    queue.update(job, state=State.PAUSED, message="Too few sites.", progress=standings)
    with browser_page() as seen:
        seen.page.set_content(status_page(status_of(folder)).replace('"refresh"', '"held-still"'))
        page = seen.page.inner_text("body")
    assert "revoked now" in page and "it is offline" not in page and "When it paused: Too few" in page


@pytest.mark.skipif(sqlite3.sqlite_version_info < (3, 35), reason="its state is then in memory")
def test_the_superlink_keeps_its_database_in_a_folder_with_any_name(folder):
    folder.run.mkdir()
    link = supervision.Child(
        "SuperLink", "sottovoce.server.link:serve", [folder.path, supervision.free_port()]
    ).start()
    try:
        while not (folder.run / "superlink.sqlite").exists():
            assert link.poll() is None and [path.name for path in folder.path.parent.iterdir()] == [
                folder.path.name
            ]
            time.sleep(0.2)
    finally:
        supervision.stop([link])


def test_status_and_doctor_notice_a_process_that_keeps_ending(folder):
    code = (
        "import sys, pathlib; from sottovoce.net.supervision import *\n"
        "with claimed(run := pathlib.Path(sys.argv[1])):\n"
        "    supervise(run, [[Child('SuperLink', 'sys:exit')]], lambda *a, **k: None, page='')"
    )
    service = subprocess.Popen([sys.executable, "-c", code, folder.run])
    try:
        deadline = time.monotonic() + 120
        while "SuperLink keeps ending" not in sottovoce("server", "status", "--server", folder.path).out:
            assert time.monotonic() < deadline
            time.sleep(0.2)
        assert "FAIL  service" in sottovoce("doctor", "--server", folder.path).out
    finally:
        supervision.stop([service])
