"""Odd names, hosts and failures at a coordinator stay harmless, and are noticed."""

import base64
import json
import socket
import sqlite3
import subprocess
import sys
import threading
import time

import pytest

from sottovoce.client.folder import unconfirmed_ids
from sottovoce.corpora.read import read_corpus
from sottovoce.net import supervision
from sottovoce.net.pki.certificates import Authority
from sottovoce.net.pki.invitations import Invitation, read_invitation
from sottovoce.protocol.route import Route, RouteError
from sottovoce.protocol.sites import Offer
from sottovoce.server.folder import create_coordinator
from sottovoce.server.roster import Roster
from sottovoce.server.status import status_of, status_page, status_text
from sottovoce.server.study_queue import Rules, State, StudyQueue
from sottovoce.study.schema import Study
from tests.browser import browser_page
from tests.privacy.helpers import new_folder
from tests.support.cli import rewritten, sottovoce

AUTHORITY = Authority.create("test").certificate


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
        assert "not_yet_invented" in shown and "0 of 40 rounds" in shown and "no DP" not in shown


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


def test_a_proxy_gets_an_ipv6_host_in_brackets_and_a_password_as_typed():
    asked = []
    with socket.create_server(("127.0.0.1", 0)) as proxy:

        def refuse():
            with proxy.accept()[0] as caller:
                asked.append(caller.recv(4096))

        threading.Thread(target=refuse, daemon=True).start()
        through = f"me:p#s/s@127.0.0.1:{proxy.getsockname()[1]}"
        with pytest.raises(RouteError):
            Route(host="::1", port=8443, authority=AUTHORITY.decode(), proxy=through).fetch("/")
    assert asked[0].startswith(b"CONNECT [::1]:8443 ") and base64.b64encode(b"me:p#s/s") in asked[0]


def test_a_host_may_have_brackets_and_must_be_one_that_can_be_called(tmp_path):
    assert "for [::1]:8443" in sottovoce("server", "init", "--host", "[::1]", "--server", tmp_path / "a").out
    for host in ("0.0.0.0", "::"):
        assert (
            "nobody can call" in sottovoce("server", "init", "--host", host, "--server", tmp_path / "b").err
        )


@pytest.mark.parametrize("after", ["", "R", "Re", "Reg", "Regards,\nIT"])
def test_an_invitation_may_be_saved_with_its_mail(tmp_path, after):
    made = Invitation(kind="site", host="127.0.0.1", port=1, authority=AUTHORITY, secret="s")
    (tmp_path / "mail.txt").write_text(
        f"Hello. Here is your Sottovoce invitation:\n\n{made.text()}\n\n{after}"
    )
    assert read_invitation(str(tmp_path / "mail.txt"), "site") == made


def test_a_home_that_cannot_be_written_names_the_variable(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.delenv("SOTTOVOCE_STATE", raising=False)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "file"))
    assert (
        "SOTTOVOCE_STATE"
        in sottovoce("site", "init", "--cohort", "a", "--size", 9, "--site", tmp_path / "s").err
    )


def test_help_has_no_backslash_and_no_error_echoes_a_long_value(tmp_path):
    assert "[default" in (shown := sottovoce("simulate", "--help").out) and "\\" not in shown
    (tmp_path / "study.yaml").write_text(f"model: {{weights: {'x/' * 1500}}}")
    for arguments in (["--epsilon", "9" * 10**5 + "x"], [tmp_path / "study.yaml"]):
        done = sottovoce("plan", *arguments)
        assert done.status == 1 and len(done.err) < 1100


def test_a_real_sites_operator_confirms_ids_that_may_be_one_persons(tmp_path, small_manifest):
    def cohort(*names):
        renamed = dict(zip(["synthetic-001", "synthetic-002", "synthetic-003"], names, strict=False))
        path = rewritten(
            small_manifest,
            tmp_path / "m.csv",
            change=lambda row: row | {"participant": renamed.get(row["participant"], row["participant"])},
        )
        return read_corpus(path)

    site = new_folder(tmp_path)
    assert unconfirmed_ids(site, cohort()) is None
    doubt = unconfirmed_ids(site, cohort("007", "7"))
    assert "007" in doubt
    with (site.path / "policy.yaml").open("a") as policy:
        policy.write(doubt[doubt.index("confirmed_ids") :])
    assert unconfirmed_ids(site, cohort("007", "7")) is None and unconfirmed_ids(
        site, cohort("007", "7", "07")
    )
