"""One test for each of the ten threats in TUF's specification, against a real hub over mutual TLS.

Each asserts the refusal, and that the device still runs the model it had.
"""

import hashlib
import itertools
import threading
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest
from cryptography.hazmat.primitives.serialization import load_pem_private_key
from securesystemslib.signer import CryptoSigner
from tuf.api.metadata import Metadata, MetaFile, TargetFile
from tuf.ngclient._internal import trusted_metadata_set

from sottovoce.edge.hub_client import updates
from sottovoce.edge.hub_client.connection import HubConnection
from sottovoce.edge.hub_client.updates import UpdateError
from sottovoce.errors import SottovoceError
from sottovoce.hub import releases
from sottovoce.hub.repository import Keys, Repository
from sottovoce.protocol.devices import CATALOGUE, ModelRelease, UpdateFault, catalogue_bytes
from tests.support.hub import write_bundle


def refuses(device, fault, saying, still_runs=1):
    with pytest.raises(UpdateError, match=saying) as refusal:
        device.update()
    assert refusal.value.fault == fault
    assert device.runs() == still_runs


def stolen(served, kind):
    (path,) = served.keys.folder(kind).iterdir()
    return CryptoSigner(load_pem_private_key(path.read_bytes(), password=None))


def stored_name(offer):
    return f"targets/{offer.digest}.{offer.target}"


def forge(served, release_key, online_key, *, offers=None, bundles=(), leap=1):
    """Serve a thief's own catalogue and bundles, signed with the keys that they have."""
    files, new = served.files(), {}
    targets, snapshot, timestamp = (
        Metadata.from_bytes(files[f"latest/{role}"]) for role in ("targets", "snapshot", "timestamp")
    )
    listed = {CATALOGUE: catalogue_bytes(offers)} if offers else {}
    for name, data in (listed | dict(bundles)).items():
        targets.signed.targets[name] = TargetFile.from_data(name, data)
        new[f"targets/{hashlib.sha256(data).hexdigest()}.{name}"] = data
    if release_key:
        targets.signed.version += leap
        targets.sign(release_key)
    snapshot.signed.meta["targets.json"] = MetaFile(targets.signed.version)
    snapshot.signed.version += leap
    timestamp.signed.snapshot_meta = MetaFile(snapshot.signed.version)
    timestamp.signed.version += leap
    snapshot.sign(online_key)
    timestamp.sign(online_key)
    new[f"metadata/{targets.signed.version}.targets.json"] = targets.to_bytes()
    new[f"metadata/{snapshot.signed.version}.snapshot.json"] = snapshot.to_bytes()
    served.put(new | {"metadata/timestamp.json": timestamp.to_bytes()})


def planted(served, number=9):
    data = write_bundle(served.scratch / "planted.sottovoce").read_bytes()
    offer = ModelRelease(number=number, digest=hashlib.sha256(data).hexdigest(), encoder="", percent=100)
    return {"offers": [offer, *Repository(served.hub).releases()], "bundles": {offer.target: data}}


def test_arbitrary_installation(served, device):
    offer = served.publish("second")
    served.put({stored_name(offer): write_bundle(served.scratch / "theirs.sottovoce").read_bytes()})
    refuses(device, UpdateFault.UNTRUSTED, "hash")


def test_wrong_software_installation(served, device):
    """A model that the hub did sign, for other devices, is served in place of the one asked for."""
    others, offer = served.publish("others", percent=0), served.publish("wanted")
    served.put({stored_name(offer): served.files()[stored_name(others)]})
    refuses(device, UpdateFault.UNTRUSTED, "hash")
    assert device.numbers() == [1]


def test_rollback(served, device):
    bad = served.publish("second")
    before = served.files()
    releases.withdraw(served.hub, bad.number)
    device.update()
    served.put(before)
    refuses(device, UpdateFault.UNTRUSTED, "version")


def test_fast_forward(served, device):
    forge(served, None, stolen(served, "online"), leap=10**6)
    device.update()
    served.publish("second")
    refuses(device, UpdateFault.UNTRUSTED, "version")
    served.rotate("online")
    device.update()
    assert device.runs() == 2


def test_indefinite_freeze(served, device, monkeypatch):
    frozen = served.files()
    served.publish("second")
    served.put(frozen)
    device.update()  # for a week, nobody can tell this from a quiet hub
    later = SimpleNamespace(now=lambda _: datetime.now(UTC) + timedelta(days=7, minutes=1))
    clock = SimpleNamespace(datetime=later, timezone=SimpleNamespace(utc=UTC))
    monkeypatch.setattr(trusted_metadata_set, "datetime", clock)
    refuses(device, UpdateFault.EXPIRED, "stale")


def test_mix_and_match(served, device):
    """Files that were each signed, but never together: a withdrawn release's list under today's stamp."""
    bad = served.publish("second")
    old = served.files()
    releases.withdraw(served.hub, bad.number)
    served.put({"metadata/4.targets.json": old["latest/targets"], stored_name(bad): old[stored_name(bad)]})
    refuses(device, UpdateFault.UNTRUSTED, "length|hash")


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["2.root.json", "timestamp.json", "targets.json", CATALOGUE, ".sottovoce"])
def test_endless_data(served, device, monkeypatch, ending):
    served.publish("second")
    honest, sent = Repository.piece, itertools.count()

    def endless(self, name, start, size):
        return bytes(64_000 + 0 * next(sent)) if name.endswith(ending) else honest(self, name, start, size)

    monkeypatch.setattr(Repository, "piece", endless)
    refuses(device, UpdateFault.UNTRUSTED, "maximum allowed length")
    assert next(sent) < 1000


def test_a_signed_catalogue_past_the_limit_is_not_fetched(served, device):
    padded = catalogue_bytes(Repository(served.hub).releases()).ljust(1_000_001)
    forge(served, stolen(served, "release"), stolen(served, "online"), bundles={CATALOGUE: padded})
    refuses(device, UpdateFault.UNTRUSTED, "over 1,000,000 bytes")


def test_extraneous_dependencies(served, device, monkeypatch):
    """Files that are signed but not offered to this device are not even asked for."""
    served.publish("for others", percent=0)
    offer = served.publish("wanted")
    forge(served, stolen(served, "release"), stolen(served, "online"), bundles={"plugin.py": b"print()"})
    asked, stream = [], HubConnection.stream
    monkeypatch.setattr(
        HubConnection, "stream", lambda *call: asked.append(call[2].decode()) or stream(*call)
    )
    device.update()
    assert [name for name in asked if name.startswith("targets/")][1:] == [stored_name(offer)]
    assert (device.numbers(), len(list(device.models.folder.iterdir()))) == ([3, 1], 2)


@pytest.mark.slow
def test_malicious_mirror(served, device, monkeypatch):
    """A server that stalls cannot hold the device for ever, or hide that it has."""
    served.publish("second")
    honest, released = Repository.piece, threading.Event()

    def stalling(self, name, start, size):
        if start:
            released.wait(60)
        return honest(self, name, start, size)

    with monkeypatch.context() as patch:
        patch.setattr(Repository, "piece", stalling)
        patch.setattr(updates, "_DOWNLOAD_SECONDS", 1)
        refuses(device, UpdateFault.DOWNLOAD, "took over")
    released.set()
    device.update()
    assert device.runs() == 2


def test_key_compromise(served, device):
    online, release = stolen(served, "online"), stolen(served, "release")
    forge(served, online, online, **planted(served))
    refuses(device, UpdateFault.UNTRUSTED, "targets was signed by 0/1")  # the service's key signs no model

    forge(served, release, online, leap=5, **planted(served))
    device.update()
    assert device.runs() == 9  # both keys do, until they are replaced
    for kind in ("online", "release", "root"):
        served.rotate(kind)
    device.update()
    assert (device.runs(), device.numbers()) == (1, [1])

    forge(served, release, online, leap=50, **planted(served))
    refuses(device, UpdateFault.UNTRUSTED, "timestamp was signed by 0/1")


def test_a_root_that_the_pinned_one_did_not_sign_is_refused(served, device):
    thief, root = Keys(served.scratch).create("root"), Metadata.from_bytes(served.files()["latest/root"])
    root.signed.add_key(thief.public_key, "root")
    root.signed.version += 1
    root.sign(thief)
    served.put({"metadata/2.root.json": root.to_bytes()})
    refuses(device, UpdateFault.UNTRUSTED, "root was signed by 0/1")


def test_the_operator_is_not_tricked_into_signing_a_planted_catalogue(served, device):
    online = stolen(served, "online")
    forge(served, online, online, **planted(served))
    served.put({"latest/targets": served.files()["metadata/3.targets.json"]})
    for act in (lambda: served.publish("second"), lambda: served.rotate("release")):
        with pytest.raises(SottovoceError, match="damaged or altered"):
            act()


def test_without_the_hash_check_a_swapped_model_would_get_through(served, device, monkeypatch):
    offer, theirs = served.publish("second"), write_bundle(served.scratch / "theirs.sottovoce").read_bytes()
    served.put({stored_name(offer): theirs})
    monkeypatch.setattr(TargetFile, "verify_length_and_hashes", lambda self, file: None)
    (device.state / "link" / "tuf" / CATALOGUE).unlink()  # or the old one would now pass for the new
    device.update()
    assert device.models.usable()[0].path.read_bytes() == theirs
