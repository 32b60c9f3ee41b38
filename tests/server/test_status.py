"""Odd names, hosts and failures at a coordinator stay harmless, and are noticed."""

import json
import math
import re
import subprocess
import sys
import time

import pytest
from starlette.testclient import TestClient

from sottovoce.net import supervision
from sottovoce.protocol.sites import StudyOffer
from sottovoce.server.folder import create_coordinator
from sottovoce.server.registry import SiteRegistry
from sottovoce.server.status import status_of, status_text
from sottovoce.server.status_page import status_app, status_page
from sottovoce.server.study_queue import QuorumRules, StudyQueue, StudyState
from sottovoce.study.schema import Study
from tests.support.cli import sottovoce

RULES = QuorumRules(quorum=1, deadline_seconds=1, wait_seconds=1)


@pytest.fixture
def folder(tmp_path):
    return create_coordinator(tmp_path / "why? My%20Study", ["127.0.0.1"], supervision.free_port())


def submitted(folder, name, **settings):
    study = Study(name=name, **settings)
    queue = StudyQueue(folder)
    offer = StudyOffer(study=study.digest(), settings=json.dumps(study.model_dump()), public_weights="")
    queue.submit(name, offer, RULES)
    return queue, queue.jobs()[-1]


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


def test_a_study_without_noise_claims_no_guarantee(folder):
    submitted(folder, "plain", privacy={"epsilon": math.inf})
    assert "It has no DP guarantee." in status_text(status_of(folder))


def test_each_row_follows_its_site_while_the_runner_does_nothing(federation):
    sites = federation(1, names="abc")
    sites.announce("a", approved=None)
    sites.stop("b")
    sites.run_study(wait=0)
    sites.queue.submit("small", sites.queue.jobs()[0].offer, RULES)

    def shown():
        study = sites.status()
        return study["activity"], [site["standing"] for site in study["sites"]][:2]

    waiting = ["it has not approved the study yet", "approved, but it is offline"]
    assert shown() == ("awaiting approval", waiting)
    sites.announce("a")
    assert shown() == ("waiting for sites", ["approved", "approved, but it is offline"])
    sites.start("b")
    sites.announce("a", can_work=False)
    assert shown() == ("waiting for sites", ["approved, but it cannot work now", "approved"])
    assert "sottovoce doctor" in status_of(sites.folder)["sites"][0]["trouble"]
    SiteRegistry(sites.folder).revoke("a")
    assert shown() == ("preparing", ["approved, but it is revoked", "approved"])


def test_a_site_that_has_replied_is_shown_so_while_another_holds_the_round_up(federation):
    sites = federation(1, names="abc")
    seen = []

    def before(site, round_):
        if site == "c":
            sites.now += 2
            sites.check()
            seen.extend(row["standing"] for row in sites.status()["sites"])

    sites.before = before
    sites.run_study()
    assert seen == ["replied", "replied", "working"]


@pytest.fixture
def page(folder):
    """A browser's view of a coordinator with a finished study and a paused one."""
    folder.run.mkdir()
    folder.status_token.write_text("secret")
    for name, state in (("<b>done", StudyState.FINISHED), ("stuck", StudyState.PAUSED)):
        queue, job = submitted(folder, name)
        queue.update(job, state=state)
        job.folder.mkdir(parents=True)
        for file in ("report.html", "model.sottovoce", "checkpoint.safetensors"):
            (job.folder / file).write_text(f"the {file}")
    with TestClient(status_app(folder), base_url="http://127.0.0.1") as client:
        yield client


def test_a_finished_study_links_to_its_report_and_its_model(page):
    shown = page.get("/secret/")
    assert "&lt;b&gt;done" in shown.text
    assert shown.headers["referrer-policy"] == "no-referrer"
    links = re.findall(r'<a [^>]*href="([^"]+)"', shown.text)
    assert [page.get(f"/secret/{link}").text for link in links] == ["the report.html", "the model.sottovoce"]
    assert "attachment" in page.get(f"/secret/{links[1]}").headers["content-disposition"]


@pytest.mark.parametrize("is_broken", [False, True])
def test_nothing_is_served_without_the_token(page, folder, monkeypatch, is_broken):
    if is_broken:
        monkeypatch.setattr("secrets.compare_digest", lambda *_: True)
    model = f"{StudyQueue(folder).jobs()[0].hash}/model.sottovoce"
    for token in ("secre", "secrets", "s%C3%A9cret"):
        codes = [page.get(path).status_code for path in (f"/{token}/", f"/{token}/{model}")]
        assert codes == [200 if is_broken else 403] * 2
    for path in ("/", f"/{model}"):
        assert "sottovoce server status" in page.get(path).text
    assert page.get("/secret/", headers={"host": "elsewhere.example"}).status_code == 400


def test_only_a_finished_studys_results_can_be_downloaded(page, folder):
    finished, paused = (job.hash for job in StudyQueue(folder).jobs())
    others = [
        f"{finished}/checkpoint.safetensors",
        f"{paused}/report.html",
        f"{finished}/..%2F..%2Fauthority.key",
    ]
    assert not any(page.get(f"/secret/{path}").is_success for path in others)


@pytest.mark.slow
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
