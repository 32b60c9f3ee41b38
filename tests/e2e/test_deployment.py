"""One coordinator and three sites, as real processes over TLS, through everything that can go wrong."""

import json
import shutil
import socket
import ssl
import time
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import httpx
import pytest
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.proto import fleet_pb2, message_pb2

from examples.stock import shipped_app, start_stock_node
from sottovoce.client.connection import read_connection, site_events
from sottovoce.errors import SottovoceError
from sottovoce.models.public import public_weights, write_public_weights
from sottovoce.net.pki.certificates import new_key
from sottovoce.net.pki.identity import signed_headers
from sottovoce.net.supervision import running, stop
from sottovoce.privacy.accounting import Release, epsilon_of
from sottovoce.protocol.messages import Refusal, unpacked
from sottovoce.protocol.sites import PROTOCOL, sha256
from sottovoce.runtime.bundle import load_bundle
from sottovoce.server.grid import LinkGrid
from sottovoce.server.link import Link
from sottovoce.server.roster import Roster
from tests.browser import browser_page
from tests.support.deployment import NOISELESS, Rig, largest_gap
from tests.support.proxy import Proxy
from tests.support.traffic import HEADERS, listening, unexpected_in

pytestmark = pytest.mark.slow
ALL = {"north": 3, "south": 3, "west": 3}


@pytest.fixture(scope="module")
def federation(tmp_path_factory, small_manifest):
    """A running coordinator and three sites of four synthetic people. West is behind a proxy."""
    with Rig(tmp_path_factory.mktemp("federation")) as rig:
        rig.partition(small_manifest, ["north", "south", "west"])
        rig.run("hub", "init", "--host", rig.host, "--port", 0, "--hub", rig.root / "hub")
        rig.start_coordinator("--publish-to", rig.root / "hub")
        rig.proxy = Proxy(rig.folder)
        for site in rig.sites:
            rig.add_test_site(site, *(["--proxy", rig.proxy.url] if site == "west" else []))
            rig.start_test_site(site)
        yield rig
        rig.proxy.close()


@pytest.fixture
def rig(federation):
    """Each test starts with no open study."""
    yield federation
    for study in status(federation)["studies"]:
        if study["state"] not in ("finished", "cancelled"):
            federation.run("server", "cancel", study["hash"])


def status(rig):
    return json.loads(rig.run("server", "status", "--json"))


def sent(rig, site):
    return [event["facts"] for event in site_events(rig.root / site).read() if event["kind"] == "sent"]


def link_of(rig):
    return Link(rig.folder, running(rig.folder.run)["link_port"])


def online(rig, site):
    rig.until(
        lambda: {s["name"]: s["state"] for s in status(rig)["sites"]}[site] == "online", f"{site} to call"
    )


def call(rig, path, key=None, **request):
    with rig.folder.route().client() as client:
        return client.post(path, headers=signed_headers(key) if key else {}, **request)


def test_without_noise_a_deployment_gives_the_simulations_weights(rig):
    study = rig.write_study(
        "same", stage={"windows_per_person": 8}, model={}, **NOISELESS
    )  # all the defaults
    hash_ = rig.begin(study)
    assert rig.finished(hash_) == rig.charged(hash_) == ALL
    assert largest_gap(rig.deployed(hash_), rig.simulated(study)) < 1e-5
    shorter = rig.write_study("shorter", 2, {"windows_per_person": 8}, model={}, **NOISELESS)
    assert largest_gap(rig.deployed(hash_), rig.simulated(shorter)) > 1e-3
    privacy = load_bundle(rig.result(hash_, "model.sottovoce")).privacy
    assert not privacy["guarantee"] and privacy["epsilon"] is None and "no DP guarantee" in privacy["summary"]
    assert (
        "DP" in rig.events(hash_, "published")[0]["refusal"]
        and "did not take it" in rig.study(hash_)["message"]
    )


def test_a_study_runs_only_once_approved_and_ends_in_a_bundle_and_a_private_report(rig, tmp_path):
    write_public_weights(replace(public_weights("public"), provenance={"own": True}), tmp_path / "own")
    privacy = {"private_evaluation": True, "calibration": 0.1}
    settings = {"privacy": privacy, "model": {"weights": str(tmp_path / "own")}}
    earlier = rig.begin(rig.write_study("private", **settings), approving=["west"])
    rig.run("server", "cancel", "private")
    hash_ = rig.begin(rig.write_study("private", 2, **settings), approving=["north", "south"])
    rig.until(lambda: rig.study(hash_)["message"] == "Waiting for west.", "the others to be ready")
    assert hash_ != earlier and set(rig.charged(hash_).values()) == {0}
    assert "not approved" in rig.study(hash_)["sites"][2]["standing"]
    assert f"sottovoce site approve {hash_}" in rig.at("west", "approve")
    rig.at("west", "approve", hash_.upper())
    assert rig.finished(hash_) == dict.fromkeys(ALL, 2)
    assert rig.charged(hash_) == dict.fromkeys(ALL, 4)  # the rounds, the calibration and the evaluation

    report = json.loads(rig.result(hash_, "report.json").read_text())
    assert report["simulation"] is False and report["results"] == {} and not report["warnings"]
    assert report["private_results"]["agitation"]["sites"] == rig.sites
    assert load_bundle(rig.result(hash_, "model.sottovoce")).privacy == report["privacy"]
    assert report["privacy"]["guarantee"] and "simulation" not in json.dumps(report["privacy"])
    spent = json.loads(rig.at("west", "ledger", "--json"))["studies"][-1]
    assert spent["training"]["releases"] == report["privacy"]["sites"][2]["releases"]
    assert epsilon_of([Release(**r) for r in spent["held_out"]["releases"]], 1e-5) == pytest.approx(
        3, abs=1e-4
    )
    assert rig.events(hash_, "published")[0]["refusal"] is None
    assert "synthetic" in rig.result(hash_, "report.html").read_text().lower()
    assert sum(path.startswith("/v1/weights/") for path, _, _ in rig.proxy.requests()) == 1
    assert f"private ({hash_}): approved, 2 of 2 rounds charged" in rig.at("west", "status")
    with pytest.raises(SottovoceError, match="already finished"):
        rig.submit(rig.root / "private.yaml")


def test_secure_aggregation_outlives_a_killed_site_and_a_killed_runner(rig):
    """North dies in round 2 after its charge, which loses that round. The runner dies in round 3."""
    rig.pin_each_other(rig.sites)
    with rig.fault("north", "hold", 2) as reached:
        hash_ = rig.begin(rig.write_study("secure", 4), "--aggregation", "secure", "--quorum", 3)
        reached()
        rig.kill_child("north", "worker")
        (rig.root / "south.fault").write_text("hold 3")
    with rig.fault("south", "hold", 3) as reached:
        reached()
        rig.kill_child("coordinator", "runner")
    assert rig.finished(hash_) == ALL and rig.charged(hash_) == dict.fromkeys(ALL, 4)
    stated = load_bundle(rig.result(hash_, "model.sottovoce")).privacy
    assert (stated["trusted_epsilon"], stated["epsilon"]) == pytest.approx((3, 4.463), abs=1e-3)
    spent = json.loads(rig.at("north", "ledger", "--json"))["studies"][-1]["training"]
    assert spent.items() <= stated["sites"][0].items() and "trusted_releases" in spent
    said = rig.run("server", "status")
    assert (
        "trusted epsilon 3.00 of 3 and no-trust epsilon 4.47 of 4.47" in said
        and stated["assumption"][:-1] in said
    )


def test_a_site_killed_after_its_charge_sits_that_round_out_and_pays_for_it_once(rig):
    with rig.fault("north", "hold", 2) as reached:
        hash_ = rig.begin(rig.write_study("killed site"), "--quorum", 3)
        reached()
        rig.kill("north")
    rig.start_test_site("north")
    assert rig.finished(hash_) == ALL | {"north": 2} and rig.charged(hash_) == ALL
    assert [e["round"] for e in rig.events(hash_, "left out") if "round spent" in e["reason"]] == [2]
    report = json.loads(rig.result(hash_, "report.json").read_text())
    assert report["warnings"] == ["north is in 2 of the 3 rounds."]
    assert report["privacy"]["sites"][0]["releases"][0]["steps"] == 3


@pytest.mark.parametrize(
    "victims", [["coordinator"], pytest.param(["SuperLink", "gateway"], marks=pytest.mark.soak)]
)
def test_a_killed_coordinator_goes_on_to_the_same_weights_without_a_second_charge(rig, victims):
    study = rig.write_study(f"killed {victims[0]}", **NOISELESS)
    with rig.fault("north", "hold", 2) as reached:
        hash_ = rig.begin(study, "--quorum", 3)
        reached()
        rig.until(lambda: set(rig.charged(hash_).values()) == {2}, "every site to pay for round 2")
        for victim in victims:
            rig.kill(victim) if victim == "coordinator" else rig.kill_child("coordinator", victim)
    if victims == ["coordinator"]:
        rig.start_coordinator("--publish-to", rig.root / "hub")
    assert rig.finished(hash_) == rig.charged(hash_) == ALL
    assert largest_gap(rig.deployed(hash_), rig.simulated(study)) < 1e-5


@pytest.mark.parametrize("whole", [False, pytest.param(True, marks=pytest.mark.soak)])
def test_a_coordinator_restored_from_an_old_backup_makes_nobody_pay_again(rig, whole):
    study = rig.write_study(f"restored {whole}", 7)
    with rig.fault("south", "hold", 6) as late:
        with rig.fault("north", "hold", 2) as early:
            hash_ = rig.begin(study, "--quorum", 3)
            early()
            backup = (checkpoint := rig.result(hash_, "checkpoint.safetensors")).read_bytes()
        late()
        rig.until(lambda: set(rig.charged(hash_).values()) == {6}, "every site to pay for round 6")
        rig.run("server", "cancel", hash_)
    rig.until(lambda: sent(rig, "south")[-1].get("round") == 6, "south to store its reply")
    checkpoint.write_bytes(backup)
    if whole:  # a backup leaves out the SuperLink's database
        rig.kill("coordinator")
        shutil.rmtree(rig.folder.run)
        rig.start_coordinator("--publish-to", rig.root / "hub")
    rig.submit(study, "--quorum", 3)
    assert rig.finished(hash_) == dict.fromkeys(ALL, 2) and rig.charged(hash_) == dict.fromkeys(ALL, 7)
    assert [event["round"] for event in rig.events(hash_, "round")].count(6) == 1  # none after the cancel


@pytest.mark.parametrize("seconds", [6, pytest.param(60, marks=pytest.mark.soak)])
def test_a_partition_costs_time_and_nothing_else(rig, seconds):
    with rig.fault("west", "hold", 2) as reached:
        hash_ = rig.begin(rig.write_study(f"partition {seconds}"), "--quorum", 3)
        reached()
        rig.proxy.silent = True
    time.sleep(seconds)
    done, rig.proxy.silent = rig.study(hash_)["rounds_done"], False
    assert done == 1 and rig.finished(hash_) == rig.charged(hash_) == ALL


@pytest.mark.soak
def test_a_slow_site_is_left_behind_and_does_not_pay_for_rounds_that_have_closed(rig):
    study = rig.write_study("slow")
    with rig.fault("south", "hold", 2) as reached:
        hash_ = rig.begin(study, "--quorum", 2)
        reached()
        for deadline in (4, 15, 60):  # on a busy machine the others may miss a short one too
            rig.submit(study, "--quorum", 2, "--deadline", deadline, "--wait", 0)
            if rig.ended(hash_)["state"] == "finished":
                break
    assert rig.finished(hash_) == ALL | {"south": 1}
    assert any("did not reply in time" in event["reason"] for event in rig.events(hash_, "left out"))
    after = rig.begin(rig.write_study("after slow", 1), "--quorum", 3)
    assert rig.finished(after)["south"] == 1 and rig.charged(hash_) == ALL | {"south": 2}


def test_nan_is_dropped_and_too_few_sites_pause_a_run_that_can_go_on(rig):
    study = rig.write_study("nan")
    with rig.fault("south", "nan", 2) as reached:
        hash_ = rig.begin(study, "--quorum", 3)
        reached()
        rig.submit(study, "--quorum", 3, "--wait", 0)
        paused = rig.ended(hash_)
    assert (paused["state"], paused["rounds_done"]) == ("paused", 1)
    assert "Round 2 has 2 of the 3 sites" in paused["message"] and "is not finite" in paused["message"]
    assert not rig.result(hash_, "model.sottovoce").exists()
    rig.submit(study, "--quorum", 2)
    assert rig.finished(hash_) == ALL | {"south": 2} and rig.charged(hash_) == ALL
    assert load_bundle(rig.result(hash_, "model.sottovoce")).privacy["guarantee"]


def test_a_site_that_runs_out_of_budget_or_withdraws_approval_stops_paying_at_once(rig):
    try:
        with rig.fault("north", "hold", 2) as reached:
            hash_ = rig.begin(rig.write_study("budget"), "--quorum", 1)
            reached()
            rig.until(lambda: set(rig.charged(hash_).values()) == {2}, "every site to pay for round 2")
            rig.set_policy("west", lifetime_epsilon=1)
            rig.at("south", "decline", hash_)
        assert rig.finished(hash_) == rig.charged(hash_) == {"north": 3, "south": 2, "west": 2}
        standings = [site["standing"] for site in rig.study(hash_)["sites"]]
        assert "outside policy" in standings[1] and "over budget" in standings[2]
        with pytest.raises(SottovoceError, match="past their lifetime epsilon of 1"):
            rig.begin(rig.write_study("too dear"), approving=["west"])
    finally:
        rig.set_policy("west", lifetime_epsilon=float("inf"))


@pytest.mark.soak
def test_with_too_few_approvals_no_model_is_made_until_the_quorum_is_lowered(rig):
    study = rig.write_study("unwanted", 1)
    with pytest.raises(
        SottovoceError, match=r"unwanted is paused\. Too few sites: 0 ready, and the quorum is 2"
    ):
        rig.submit(study, "--wait", 0, "--follow")
    hash_ = status(rig)["studies"][-1]["hash"]
    assert not list(rig.result(hash_, "").iterdir())
    rig.at("north", "approve", hash_), rig.at("south", "decline", hash_), rig.at("west", "decline", hash_)
    said = rig.run("server", "submit", study, "--quorum", 1, "--follow")
    assert "Wrote model.sottovoce" in said and rig.result(hash_, "model.sottovoce").exists()
    assert rig.charged(hash_) == {"north": 1, "south": 0, "west": 0} and rig.study(hash_)["synthetic"]


def test_a_site_sends_only_the_allowed_fields(rig):
    hash_ = rig.begin(
        rig.write_study("recorded", 1, privacy={"private_evaluation": True, "calibration": 0.1})
    )
    rig.finished(hash_)
    record, blocks = list(rig.proxy.requests()), []
    for path, headers, body in record:
        assert headers <= HEADERS and not unexpected_in(path, body, blocks)
    assert rig.proxy.targets == {rig.folder.route().address}
    assert all(array.dtype in ("float32", "uint64") for block in blocks for array in unpacked(block).values())
    logged = {facts.get("sha256") for facts in sent(rig, "west")}
    assert len(blocks) >= 2 and {sha256(block) for block in blocks} <= logged
    everything = b"".join(body for _, _, body in record)
    assert not any(word in everything for word in (b"synthetic-", b".wav", b"PRIVATE KEY", bytes(rig.root)))

    timed = fleet_pb2.PushMessagesRequest(clientapp_runtime_list=[1.5]).SerializeToString()
    count = message_pb2.PushObjectRequest(
        object_content=ConfigRecord({"people": 4}).deflate()
    ).SerializeToString()
    assert unexpected_in("/v1/fleet/push-messages", timed, []) == {"clientapp_runtime_list"}
    assert unexpected_in("/v1/fleet/push-object", count, []) == {"people"}


def test_code_that_the_coordinator_ships_is_never_imported(rig, tmp_path):
    marker = tmp_path / "imported"
    app = shipped_app(f"open({str(marker)!r}, 'w').close()\n")

    def asked(site):
        online(rig, site)
        with link_of(rig).run(app) as (client, run):
            grid = LinkGrid(client, run, Roster(rig.folder), lambda: None)
            question = Message(RecordDict(), Roster(rig.folder).nodes()[site], "query")
            return grid.send_and_receive([question], timeout=240)[0].error.code

    assert asked("west") == Refusal.NOT_APPROVED and not marker.exists()
    assert not any("get-fab" in path for path, _, _ in rig.proxy.requests())
    rig.add_test_site("stock")
    stock = start_stock_node(rig, "stock")
    try:
        asked("stock")
    finally:
        stop([stock])
        rig.run("server", "revoke", "stock")
    assert marker.exists()


def test_only_site_traffic_passes_the_gateway(rig):
    key, link = read_connection(rig.root / "north").key, link_of(rig)
    with httpx.Client(base_url=link.url, verify=link.trust(), trust_env=False) as inside:
        protobuf = {"content-type": "application/protobuf"}
        assert inside.post("/v1/control/list-nodes", headers=protobuf).status_code == 200
    for path in (
        "/v1/control/list-nodes",
        "/v1/control/start-run",
        "/v1/runtime/acquire-task",
        "/v1/fleet/register-node",
        "/v1/fleet/..%2Fcontrol%2Flist-nodes",
        "/v1/fleet/%2e%2e",
        "/docs",
        "/",
    ):
        assert call(rig, path, key).status_code == 404, path
    for service in rig.services:
        for name, process in rig.processes(service).items():
            assert {host for host, _ in listening(process)} <= {"0100007F"}, name
    assert [port for _, port in listening(rig.processes("coordinator")["SuperLink"])] == [link.port]


def test_a_site_cannot_speak_for_another_send_it_a_request_or_push_many_objects(rig):
    online(rig, "north"), online(rig, "south")
    key, nodes = read_connection(rig.root / "north").key, Roster(rig.folder).nodes()
    cases = [
        (nodes["south"], "a" * 64, 1),
        (1, "", 1),
        (nodes["north"], "", 1),
        (nodes["north"], "a" * 64, 9),
    ]
    for source, reply_to, objects in cases:
        head = message_pb2.Metadata(
            src_node_id=source, dst_node_id=nodes["south"], reply_to_message_id=reply_to
        )
        pushed = fleet_pb2.PushMessagesRequest(
            messages_list=[message_pb2.Message(metadata=head)],
            message_object_trees=[
                message_pb2.ObjectTree(children=[message_pb2.ObjectTree()] * (objects - 1))
            ],
        )
        pushed.node.node_id = nodes["north"]
        answer = call(rig, "/v1/fleet/push-messages", key, content=pushed.SerializeToString())
        assert answer.status_code == 400 and "one reply of its own" in answer.text


def test_unknown_and_revoked_sites_and_spent_invitations_are_refused(rig):
    assert "unknown" in call(rig, "/v1/fleet/activate-node", new_key()).text
    assert call(rig, "/v1/fleet/pull-messages").status_code == 401
    for site in ("east", "other"):
        rig.at(site, "init", "--cohort", site, "--size", 10)
    with pytest.raises(SottovoceError, match="has expired"):
        rig.at("east", "join", rig.run("server", "invite", "east", "--hours", 0))
    rig.at("east", "join", invitation := rig.run("server", "invite", "east"))
    with pytest.raises(SottovoceError, match="already used"):
        rig.at("other", "join", invitation)
    assert rig.invoke("doctor", "--site", rig.root / "east").exit_code == 0
    rig.run("server", "revoke", "EAST")
    answer = call(rig, "/v1/fleet/activate-node", read_connection(rig.root / "east").key)
    assert answer.status_code == 401 and "east was revoked" in answer.text
    found = rig.invoke("doctor", "--site", rig.root / "east")
    assert found.exit_code == 1 and "FAIL  enrolment" in found.stdout
    assert "was revoked" in rig.run("server", "log")


def test_a_running_site_is_cut_off_by_revocation_and_returns_with_a_new_key(rig):
    others = [rig.processes(site) for site in ("north", "west")]
    with rig.fault("north", "hold", 1) as reached:
        hash_ = rig.begin(rig.write_study("revoked", 2), "--quorum", 2)
        reached()
        rig.until(lambda: rig.charged(hash_)["south"], "south to pay for round 1")
        rig.run("server", "revoke", "south")
    assert rig.finished(hash_)["west"] == 2 and rig.charged(hash_)["south"] == 1
    rig.at("south", "join", rig.run("server", "invite", "south"))
    rig.run("server", "renew", "--host", "127.0.0.1", "--host", "localhost")
    assert rig.finished(rig.begin(rig.write_study("returned", 1), "--quorum", 3)) == dict.fromkeys(ALL, 1)
    assert [rig.processes(site) for site in ("north", "west")] == others
    assert replace(rig.folder.route(), host="localhost").ask("/v1/hello")["protocol"] == PROTOCOL


def test_bad_requests_get_a_quick_refusal(rig):
    route, key = rig.folder.route(), read_connection(rig.root / "north").key
    context = ssl.create_default_context(cadata=route.authority)
    signed = "".join(f"{name}: {value}\r\n" for name, value in signed_headers(key).items())

    def connected():
        return context.wrap_socket(
            socket.create_connection((route.host, route.port), 60), server_hostname=route.host
        )

    def answer(text):
        with connected() as connection:
            connection.sendall(text.encode())
            return connection.recv(12)[-3:]

    with connected() as dawdler:
        dawdler.sendall(b"POST /v1/enrol HTTP/1.1\r\n")
        head = f"POST /v1/fleet/%s HTTP/1.1\r\nhost: x\r\n{signed}%s\r\n\r\n"
        assert answer(head % ("push-object", "content-length: 9999999999")) == b"413"
        assert answer(head % ("pull-messages", "content-length: 99999")) == b"413"
        assert answer(head % ("push-object", "transfer-encoding: chunked")) == b"411"
        assert answer("not HTTP at all\r\n\r\n") == b"400"
        assert call(rig, "/v1/fleet/push-messages", key, content=b"\xff" * 9).status_code == 400
        assert call(rig, "/v1/fleet/pull-messages", key, content=b"\xff" * 9).status_code == 400
        with route.client() as client:
            late = signed_headers(key, datetime.now(UTC) - timedelta(hours=1))
            assert "behind the coordinator's" in client.get("/v1/site", headers=late).text
        with suppress(ConnectionError, ssl.SSLError):
            assert dawdler.recv(1) == b""


def test_enrolment_is_rate_limited(rig):
    transport = httpx.HTTPTransport(
        verify=link_of(rig).trust(), local_address="127.0.0.2"
    )  # a caller of its own
    with httpx.Client(transport=transport, base_url=f"https://{rig.folder.route().address}") as client:
        bodies = [b"[", b"{}", *[b'{"secret": "wrong"}'] * 10]
        codes = [
            client.post("/v1/enrol", content=body, headers=signed_headers(new_key())).status_code
            for body in bodies
        ]
    assert codes == [400] * 2 + [403] * 8 + [429] * 2


def test_keys_and_ledgers_are_their_owners_alone_and_a_folder_runs_once(rig):
    online(rig, "north")
    for folder in (rig.root / "coordinator", rig.root / "north"):
        files = [path for path in folder.rglob("*") if path.is_file() and path.suffix != ".partial"]
        secret = [p for p in files if p.suffix in (".sqlite", ".secret") or b"PRIVATE KEY" in p.read_bytes()]
        assert len(secret) >= 4 and not [path for path in (folder, *secret) if path.stat().st_mode & 0o077]
    with pytest.raises(SottovoceError, match="already running"):
        rig.run("server", "start")
    assert rig.invoke("doctor").exit_code == 0


def test_the_status_page_is_live_and_local(rig):
    with rig.fault("north", "hold", 2) as reached, browser_page(width=380) as seen:
        hash_ = rig.begin(rig.write_study("<b>on the page"))
        reached()
        page = status(rig)["service"]["page"]
        seen.page.set_content(httpx.get(page, trust_env=False).text.replace('"refresh"', '"held-still"'))
        text = seen.page.inner_text("section")
        assert "<b>on the page" in text and "1 of 3 rounds" in text and "epsilon 1.63 of 3" in text
        assert "online" in seen.page.inner_text("table") and not seen.scrolls_sideways()
        seen.page.goto(page)
        rig.run("server", "cancel", hash_[:8])
        seen.page.wait_for_selector("section:first-of-type .cancelled", timeout=60_000)
        assert not seen.errors and set(seen.requests) == {page}
    assert httpx.get(page, headers={"host": "elsewhere.example"}, trust_env=False).status_code == 400
    rig.submit(rig.root / "<b>on the page.yaml")
    assert rig.finished(hash_) == rig.charged(hash_) == ALL
