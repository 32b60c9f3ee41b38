import hashlib
import sqlite3
import time
from contextlib import closing

import pytest

from sottovoce.edge.hub_client import client, smoke_test, sync
from sottovoce.hub import accounts, wards
from sottovoce.hub.web import ward_pages
from sottovoce.protocol.devices import DeviceFlag
from tests.support.hub import failure_in_this_process, new_hub, sync_in_this_process
from tests.support.receivers import Mailbox, Webhook
from tests.support.staff import PASSWORD


@pytest.fixture
def unserved(tmp_path):
    with new_hub(tmp_path) as rig:
        yield rig


@pytest.fixture
def quick_devices(monkeypatch):
    monkeypatch.setattr(smoke_test, "failure_of", failure_in_this_process)
    monkeypatch.setattr(sync, "run_in_child", sync_in_this_process)
    monkeypatch.setattr(client, "_FIRST_RETRY_SECONDS", 0.05)
    monkeypatch.setattr(client, "_LAST_RETRY_SECONDS", 0.2)


@pytest.fixture
def served(unserved, quick_devices):
    unserved.start()
    return unserved


@pytest.fixture
def device(served):
    """An enrolled device that runs release 1."""
    served.publish("first")
    device = served.device()
    device.update()
    assert device.runs() == 1
    return device


@pytest.fixture(scope="module")
def shared_hub(tmp_path_factory):
    """A running hub with one release, and a copy of its database as that is."""
    with new_hub(tmp_path_factory.mktemp("shared")) as rig, closing(sqlite3.connect(":memory:")) as copy:
        rig.start()
        rig.publish("first")
        rig.url = f"https://127.0.0.1:{rig.address.staff}"
        rig.hub.database.backup(copy)
        rig.clean_copy = copy
        yield rig


@pytest.fixture
def ward(shared_hub, quick_devices, tmp_path, monkeypatch):
    """The shared hub with an administrator, a nurse of the North ward, and Room 1 there with a flag up.

    Hashing is quick, and pages do not renew themselves.
    """
    rig = shared_hub
    if rig.starts > 1:  # the last test restarted it, perhaps with other settings
        rig.restart()
        rig.starts = 1
    rig.clean_copy.backup(rig.hub.database)
    rig.scratch = tmp_path
    rig.log.clear()
    monkeypatch.setattr(accounts, "_hashed", lambda word, salt: hashlib.sha256(salt + word.encode()).digest())
    monkeypatch.setattr(ward_pages, "RENEW_SECONDS", 3600)
    wards.add(rig.hub, "North")
    for name, only in (("admin", None), ("nurse", ["North"])):
        accounts.set_password(rig.hub, name, PASSWORD)
        accounts.set_access(rig.hub, name, admin=only is None, only=only)
    rig.flagged = rig.add("Room 1", DeviceFlag("one", time.time() - 900, None), ward="North")
    return rig


@pytest.fixture
def mail():
    mailbox = Mailbox()
    yield mailbox
    mailbox.stop()


@pytest.fixture
def hook(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    webhook = Webhook()
    yield webhook
    webhook.stop()
