import hashlib
import time

import pytest

from sottovoce.edge.hub_client import client, smoke_test, sync
from sottovoce.hub import accounts, ward_pages
from sottovoce.hub.creation import create_hub
from sottovoce.hub.store import open_hub
from sottovoce.protocol.devices import DeviceFlag
from tests.hub.rig import Served, failure_in_this_process, sync_in_this_process
from tests.hub.staff import PASSWORD


@pytest.fixture
def unserved(tmp_path):
    create_hub(tmp_path / "hub", "127.0.0.1", 0)
    with open_hub(tmp_path / "hub") as hub:
        yield (rig := Served(hub, tmp_path))
        rig.stop()


@pytest.fixture
def served(unserved, monkeypatch):
    monkeypatch.setattr(smoke_test, "failure_of", failure_in_this_process)
    monkeypatch.setattr(sync, "run_in_child", sync_in_this_process)
    monkeypatch.setattr(client, "_FIRST_RETRY_SECONDS", 0.05)
    monkeypatch.setattr(client, "_LAST_RETRY_SECONDS", 0.2)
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


@pytest.fixture
def ward(served, monkeypatch):
    """An administrator, a nurse of the North ward, and Room 1 there with a flag up. Hashing is quick."""
    monkeypatch.setattr(accounts, "_hashed", lambda word, salt: hashlib.sha256(salt + word.encode()).digest())
    monkeypatch.setattr(ward_pages, "REFRESH_SECONDS", 3600)
    served.publish("first")
    for name, only in (("admin", None), ("nurse", ["North"])):
        accounts.set_password(served.hub, name, PASSWORD)
        accounts.set_access(served.hub, name, admin=only is None, only=only)
    served.flagged = served.add("Room 1", DeviceFlag("one", time.time() - 900, None), ward="North")
    served.url = f"https://127.0.0.1:{served.address.staff}"
    return served
