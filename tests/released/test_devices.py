"""A hub and a device that the release left at work, upgraded in every order."""

import re
import ssl
import time
from contextlib import contextmanager

import grpc
import httpx
import pytest

from tests.released.rig import HOST, PASSWORD, PATIENCE, lost_keys, named, pinned, read_json, until

CALM = "corpus/audio/synthetic-002-1-1.flac"
LOOP = "edge run --input - --json"


@contextmanager
def staff_page(hub):
    trust = ssl.create_default_context(cafile=hub.root / "hub/authority.crt")
    url = f"https://{HOST}:{hub.json('hub status')['address']['staff']}"
    with httpx.Client(base_url=url, verify=trust, trust_env=False, timeout=PATIENCE) as client:
        yield client


def answer_to(call, enrolment, port):
    """Make an empty call with a device's certificate, and return the hub's status code."""
    pems = (enrolment[part].encode() for part in ("authority", "key", "certificate"))
    direct = [("grpc.enable_http_proxy", 0)]
    with grpc.secure_channel(f"{HOST}:{port}", grpc.ssl_channel_credentials(*pems), direct) as channel:
        with pytest.raises(grpc.RpcError) as refusal:
            list(channel.unary_stream(call)(b"", timeout=PATIENCE))
        return refusal.value.code().name


def test_staff_sign_in_and_acknowledge_the_stored_flag(today, facts):
    with today.hub(), staff_page(today) as page:
        status = today.json("hub status")
        (flag,), (stored,) = status["flags"], facts["hub"]["flags"]
        assert (flag["id"], flag["raised_at"]) == (stored["id"], stored["raised_at"])
        assert not lost_keys("hub status", status) and not status["warnings"]

        assert (
            page.post("/sign-in", data={"name": "nurse", "password": "another password"}).status_code == 403
        )
        assert "room-1" not in page.get("/").text
        assert page.post("/sign-in", data={"name": "nurse", "password": PASSWORD}).status_code == 303
        form = dict(re.findall(r'type="hidden" name="(\w+)" value="([^"]*)"', page.get("/").text))
        assert form["flag"] == stored["id"] and "room-1" in page.get("/").text
        page.post("/acknowledge", data=form)
        assert today.json("hub status")["flags"][0]["acknowledged_by"] == "nurse"

        answers = {route: page.request(*route.split()).status_code for route in pinned()["staff"]}
        assert set(answers.values()) <= {200, 303, 403}, answers
        assert page.get("/none").status_code == 404


def test_every_released_call_is_served_and_refuses_a_revoked_device(today, root):
    lost = read_json(root / "lost/link/enrolment.json")
    with today.hub():
        ports = today.json("hub status")["address"]
        for call in pinned()["grpc"]:
            if call.endswith("/Enrol"):
                assert answer_to(call, lost, ports["enrolment"]) == "INVALID_ARGUMENT"
            else:
                assert answer_to(call, lost, ports["devices"]) == "PERMISSION_DENIED", call
        assert answer_to("/sottovoce.hub.v1/None", lost, ports["devices"]) == "UNIMPLEMENTED"


def test_a_device_keeps_its_wearer_its_pause_and_its_history(today, root, facts):
    now, then = today.json("edge status"), facts["device"]
    assert now["paused"] and now["onboarded"] and now["flag"] and not now["problems"]
    assert [now[key] for key in ("model", "baseline")] == [then[key] for key in ("model", "baseline")]
    assert now["hub"]["last_contact"] == then["hub"]["last_contact"] and not lost_keys("edge status", now)

    (root / "device/status.json").write_text("damaged")  # so that the flag can come only from the history
    assert [flag["id"] for flag in today.json("edge status")["flags"]] == [then["flags"][0]["id"]]
    today.run("edge forget --yes")
    assert not [path for path in (root / "device").rglob("*") if path.is_file() and path.stat().st_size]


@pytest.mark.parametrize(
    ("hub_runs", "device_runs"),
    [("today", "release"), ("release", "today"), pytest.param("today", "today", marks=pytest.mark.soak)],
)
def test_a_device_monitors_reports_and_updates(root, facts, hub_runs, device_runs, request):
    hub, device = request.getfixturevalue(hub_runs), request.getfixturevalue(device_runs)
    digests = {release["number"]: release["digest"] for release in facts["hub"]["releases"]}
    started = time.time()

    def new_flags():
        return [flag for flag in hub.json("hub status")["flags"] if flag["received_at"] > started]

    device.run("edge resume")
    with hub.hub(), device.serving("device", f"{LOOP} --threshold 0") as loop:
        ticks = loop.hear(root / CALM, 61)
        assert ticks[0]["agitation"] == pytest.approx(facts["tick"]["agitation"], abs=0.15)
        assert ticks[-1]["flag"] and not ticks[0]["flag"] and not lost_keys("edge run", ticks)
        assert [flag["label"] for flag in until(new_flags, "the new flag", every=1)] == ["room-1"]

        hub.run("hub rotate release")  # takes the stored root key, and gives the device a new root to follow
        hub.run("hub rollout 2 --percent 100")
        hub.seen_by_hub("room-1", release=2, condition="monitoring")

        hub.run("hub rollout 3 --percent 100")  # a bundle of a later format
        status = hub.seen_by_hub("room-1", update_fault="bad_model")
        assert named(status["devices"], "label")["room-1"]["release"] == 2
        assert loop.hear(root / CALM, 1)[0]["agitation"] is not None

        for state, invitation in (("second", "device.invitation"), ("third", hub.run("hub invite 3").stdout)):
            device.run(f"edge enroll {invitation} --state {state}")
            assert (root / f"{state}/link/models/{digests[2]}.sottovoce").is_file()

    status = device.json("edge status")
    assert status["model"] == digests[2]
    assert re.search(r"Release 3 .* version 999.* Upgrade", status["hub"]["update_error"])
