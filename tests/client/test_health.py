"""A site that cannot work says so, to its operator and to the coordinator, before a roster includes it."""

import errno
import json
import shutil
import tempfile

import pytest
from flwr.app import ConfigRecord, Message, MessageType, RecordDict

from sottovoce.client import preparation
from sottovoce.client.connection import site_events
from sottovoce.client.deployed_app import DeployedSite
from sottovoce.client.peers import set_rules
from sottovoce.client.people import Placement
from sottovoce.protocol.flower.simulation_grids import InProcessGrid
from sottovoce.protocol.messages import CONSTANTS, Refusal
from sottovoce.protocol.route import Route
from tests.support.cli import sottovoce
from tests.support.offers import approve, joined_site, offer_of


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A site's service, which has approved a study. ``announced`` holds what it has told the coordinator."""
    monkeypatch.setenv("SOTTOVOCE_STATE", str(tmp_path))
    folder = joined_site(tmp_path, monkeypatch)
    set_rules(folder, reply_time_scale=0.001)
    approve(folder, offer_of())
    folder.corpus = tmp_path / "corpus"
    folder.corpus.mkdir()
    (folder.corpus / "manifest.csv").write_text("path,participant\n")
    folder.announced = []
    monkeypatch.setattr(
        Route, "ask", lambda route, path, key=None, body=None: folder.announced.append(body) or {}
    )
    folder.service = DeployedSite(folder.path, folder.corpus)
    return folder


def roll_call(site):
    grid = InProcessGrid(site.service.answer, 1)
    constants = ConfigRecord({"study": offer_of().study, "tasks": ["agitation", "depression"]})
    message = Message(RecordDict({CONSTANTS: constants}), grid.get_node_ids()[0], MessageType.QUERY)
    (reply,) = grid.send_and_receive([message])
    return Refusal(reply.error.code) if reply.has_error() else None


def fill_the_disk(site, monkeypatch):
    usage = shutil.disk_usage(site.path)._replace(free=4096)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)


def use_up_the_quota(site, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EDQUOT, "Disk quota exceeded")

    monkeypatch.setattr(tempfile, "TemporaryFile", refuse)


def lose_the_mark(site, monkeypatch):
    site.ledger.mark.path.unlink()


def damage_the_log(site, monkeypatch):
    with site_events(site.path).path.open("a") as log:
        log.write("rubbish\n")


def damage_the_policy(site, monkeypatch):
    (site.path / "policy.yaml").write_text("cohort: [")


def unmount_the_corpus(site, monkeypatch):
    (site.corpus / "manifest.csv").unlink()


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        (fill_the_disk, "is full"),
        (use_up_the_quota, "Disk quota exceeded"),
        (lose_the_mark, "high-water mark"),
        (damage_the_log, "was altered"),
        (damage_the_policy, "policy.yaml"),
        (unmount_the_corpus, "is mounted"),
    ],
)
def test_the_coordinator_hears_only_that_it_cannot_work(site, monkeypatch, caplog, fault, said):
    site.service.announcer.update()
    site.service.announcer.update()
    well = {"key": "", "peers": [], "decisions": {offer_of().study: True}, "can_work": True}
    assert site.announced == [well]
    fault(site, monkeypatch)
    assert roll_call(site) == Refusal.CANNOT_WORK
    assert site.announced == [well, well | {"can_work": False}]
    assert said in caplog.text


@pytest.mark.parametrize("fault", [fill_the_disk, use_up_the_quota])
def test_status_and_doctor_name_the_disk(site, monkeypatch, fault):
    fault(site, monkeypatch)
    assert "cannot work." in sottovoce("site", "status", "--site", site.path).out
    status = json.loads(sottovoce("site", "status", "--json", "--site", site.path).out)
    assert not status["can_work"]
    assert str(site.path) in status["trouble"]
    assert "FAIL  disk" in sottovoce("doctor", "--site", site.path).out


@pytest.mark.slow
def test_a_preparation_during_which_the_disk_filled_is_begun_again(site, monkeypatch):
    readings = []

    def read_people(*_, **__):
        readings.append(True)
        if len(readings) == 1:
            fill_the_disk(site, filled)
        return Placement()

    monkeypatch.setattr(preparation, "read_people", read_people)
    with monkeypatch.context() as filled:
        roll_call(site)
        site.service._preparation.done.wait()
    assert roll_call(site) == Refusal.CANNOT_WORK
    assert roll_call(site) == Refusal.PREPARING
    site.service._preparation.done.wait()
    assert (roll_call(site), len(readings)) == (None, 2)
