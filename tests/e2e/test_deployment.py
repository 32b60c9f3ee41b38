"""One coordinator and three sites, as real processes over TLS, through everything that can go wrong."""

import json
import shutil
import socket
import ssl
import time
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path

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
from sottovoce.protocol.flower.link_grid import LinkGrid
from sottovoce.protocol.flower.presence import Presence
from sottovoce.protocol.flower.sockets import URL, http_client
from sottovoce.protocol.flower.superlink import SuperLink
from sottovoce.protocol.messages import Refusal, unpacked
from sottovoce.protocol.sites import sha256
from sottovoce.protocol.versions import PROTOCOL, RELEASE_HEADER, this_release
from sottovoce.runtime.bundle import load_bundle
from sottovoce.server.registry import SiteRegistry
from tests.support.browser import browser_page
from tests.support.deployment import NOISELESS, Rig, largest_gap
from tests.support.proxy import Proxy
from tests.support.traffic import HEADERS, listening, unexpected_in

pytestmark = pytest.mark.slow
ALL = {"north": 3, "south": 3, "west": 3}
SECURE = {"aggregation": "secure"}


@pytest.fixture(scope="module")
def federation(tmp_path_factory, small_manifest):
    """A running coordinator and three sites of four synthetic people. West is behind a proxy."""
    with Rig(tmp_path_factory.mktemp("federation")) as rig:
        rig.partition(small_manifest, ["north", "south", "west"])
        rig.start_coordinator()
        rig.proxy = Proxy(rig.folder)
        for site in rig.sites:
            rig.add_test_site(site, *(["--proxy", rig.proxy.url] if site == "west" else []))
        rig.pin_each_other(rig.sites)
        for site in rig.sites:
            rig.start_test_site(site)
        yield rig
        rig.proxy.close()


@pytest.fixture
def rig(federation):
    """Each test starts with no open study."""
    yield federation
    for study in federation.status()["studies"]:
        if study["state"] not in ("finished", "cancelled"):
            federation.run("server", "cancel", study["hash"])


def sent(rig, site):
    return [event["facts"] for event in site_events(rig.root / site).read() if event["kind"] == "sent"]


def link_of(rig):
    return SuperLink(Path(running(rig.folder.run)["link_socket"]))


def trust(rig):
    return ssl.create_default_context(cafile=rig.folder.authority)


def call(rig, path, key=None, **request):
    with rig.folder.route().client() as client:
        return client.post(path, headers=signed_headers(key) if key else {}, **request)


def test_a_study_runs_once_approved_sends_only_what_is_allowed_and_ends_on_the_status_page(rig, tmp_path):
    write_public_weights(replace(public_weights("public"), provenance={"own": True}), tmp_path / "own")
    privacy = {"aggregation": "auto", "private_evaluation": True, "calibration": 0.1, "cohort_table": 0.1}
    study = rig.write_study("<b>whole", 2, privacy=privacy, model={"weights": str(tmp_path / "own")})
    hash_ = rig.begin(study, approving=["north", "south"])
    rig.until(lambda: rig.study(hash_)["message"] == "Waiting for west.", "the others to be ready")
    waiting = rig.study(hash_)
    assert (waiting["state"], waiting["activity"]) == ("queued", "awaiting approval")
    assert "not approved" in waiting["sites"][2]["standing"]
    assert set(rig.charged(hash_).values()) == {0}
    rig.at("west", "approve", hash_.upper())
    assert "not approved" not in rig.study(hash_)["sites"][2]["standing"]
    assert rig.finished(hash_) == dict.fromkeys(ALL, 2)
    assert rig.charged(hash_) == dict.fromkeys(ALL, 5)  # the rounds, and three other releases

    report = json.loads(rig.result(hash_, "report.json").read_text())
    assert (report["simulation"], report["rounds"]) == (False, {"planned": 2, "trained": 2, "lost": 0})
    assert report["private_results"]["agitation"]["sites"] == report["cohort_sites"] == rig.sites
    assert load_bundle(rig.result(hash_, "model.sottovoce")).privacy == report["privacy"]
    assert report["privacy"]["trusted_epsilon"] == pytest.approx(3, abs=1e-3)
    spent = json.loads(rig.at("west", "ledger", "--json"))["studies"][-1]["training"]
    assert spent["epsilon"] == pytest.approx(report["privacy"]["sites"][2]["epsilon"])
    assert f"({hash_}): approved, 2 of 2 rounds charged" in rig.at("west", "status")
    with pytest.raises(SottovoceError, match="already finished"):
        rig.submit(study)
    check_what_west_has_sent(rig)
    check_the_status_page(rig, hash_)


def check_what_west_has_sent(rig):
    record = list(rig.proxy.requests())
    blocks = []
    for path, headers, body in record:
        assert headers <= HEADERS
        assert not unexpected_in(path, body, blocks)
    assert rig.proxy.targets == {rig.folder.route().address}
    assert sum(path.startswith("/v1/weights/") for path, _, _ in record) == 1
    assert all(array.dtype in ("float32", "uint64") for block in blocks for array in unpacked(block).values())
    assert len(blocks) >= 5
    assert {sha256(block) for block in blocks} <= {facts.get("sha256") for facts in sent(rig, "west")}
    everything = b"".join(body for _, _, body in record)
    assert not any(word in everything for word in (b"synthetic-", b".wav", b"PRIVATE KEY", bytes(rig.root)))

    timed = fleet_pb2.PushMessagesRequest(clientapp_runtime_list=[1.5])
    counted = message_pb2.PushObjectRequest(object_content=ConfigRecord({"people": 4}).deflate())
    assert unexpected_in("/v1/fleet/push-messages", timed.SerializeToString(), []) == {
        "clientapp_runtime_list"
    }
    assert unexpected_in("/v1/fleet/push-object", counted.SerializeToString(), []) == {"people"}


def check_the_status_page(rig, hash_):
    link = httpx.URL(rig.status()["service"]["page"])
    assert link.path.strip("/") not in (rig.root / "coordinator.log").read_text()
    with httpx.Client(trust_env=False) as browser:
        assert browser.get(link.join("/")).status_code == 403
        assert f'href="{hash_}/report.html"' in browser.get(link).text
        for name in ("report.html", "model.sottovoce"):
            assert browser.get(link.join(f"{hash_}/{name}")).content == rig.result(hash_, name).read_bytes()


def test_a_round_lost_to_a_killed_site_is_still_counted_after_the_runner_is_killed(rig):
    """North dies in round 1 after its charge, which loses that round. The runner dies in round 2."""
    with rig.held("south", 2) as in_round_two:
        with rig.held("north", 1) as in_round_one:
            hash_ = rig.begin(rig.write_study("killed", privacy=SECURE))
            in_round_one()
            rig.kill_child("north", "worker")
        in_round_two()
        assert "0 of 3 rounds trained, 1 lost. Round 2 is open" in rig.run("server", "status")
        rig.kill_child("coordinator", "runner")
    assert rig.finished(hash_) == dict.fromkeys(ALL, 2)
    assert rig.charged(hash_) == ALL
    report = json.loads(rig.result(hash_, "report.json").read_text())
    assert report["rounds"] == {"planned": 3, "trained": 2, "lost": 1}
    assert "finished, 2 of 3 rounds trained, 1 lost." in rig.run("server", "status")


def test_a_site_with_a_full_disk_costs_its_peers_nothing_and_the_study_can_be_finished(rig):
    full = rig.root / "south.full"
    with rig.held("south", 2) as reached:
        hash_ = rig.begin(rig.write_study("full", 4, privacy=SECURE))
        reached()
        full.touch()
    try:
        rig.until(lambda: rig.study(hash_)["activity"] == "waiting for sites", "the study to wait")
        assert rig.site_state("south")["state"] == "cannot work"
        assert "is full" in (rig.root / "south.log").read_text()
        assert "Wrote model.sottovoce" in rig.run("server", "finish", "full")
    finally:
        full.unlink()
    assert rig.finished(hash_) == rig.charged(hash_) == dict.fromkeys(ALL, 2)
    rig.until_site_is("south", "online")


def test_a_site_of_another_release_is_refused_and_the_status_says_so(rig):
    rig.add_test_site("old")
    key = read_connection(rig.root / "old").key
    with httpx.Client(
        verify=trust(rig), base_url=f"https://{rig.folder.route().address}", trust_env=False
    ) as old:
        for answer in (
            old.get("/v1/site", headers=signed_headers(key)),
            old.post("/v1/fleet/activate-node", headers=signed_headers(key)),
        ):
            assert answer.status_code == 503
    refusal = answer.json()["error"]
    assert "the site runs a Sottovoce older than 0.3.0. Install the same" in refusal
    assert rig.site_state("old")["trouble"] == refusal
    assert refusal in rig.run("server", "status")
    rig.at("old", "status")
    assert rig.site_state("old")["state"] == "offline"
    rig.run("server", "revoke", "old")


@pytest.mark.parametrize("victim", ["SuperLink", pytest.param("coordinator", marks=pytest.mark.soak)])
def test_without_noise_it_gives_the_simulations_weights_although_the_coordinator_is_killed(rig, victim):
    study = rig.write_study(f"killed {victim}", 2, **NOISELESS)
    workers = [rig.processes(site)["worker"] for site in rig.sites]
    with rig.held("north", 2) as reached:
        hash_ = rig.begin(study, "--quorum", 3)
        reached()
        if victim == "coordinator":
            rig.kill(victim)
            shutil.rmtree(rig.folder.run)  # as when a backup is restored
            rig.start_coordinator()
        else:
            rig.kill_child("coordinator", victim)
    assert rig.finished(hash_) == rig.charged(hash_) == dict.fromkeys(ALL, 2)
    assert [rig.processes(site)["worker"] for site in rig.sites] == workers
    assert largest_gap(rig.deployed(hash_), rig.simulated(study)) < 1e-5
    assert largest_gap(rig.deployed(hash_), rig.simulated(rig.write_study("shorter", 1, **NOISELESS))) > 1e-3
    assert "no DP guarantee" in load_bundle(rig.result(hash_, "model.sottovoce")).privacy["summary"]


@pytest.mark.soak
@pytest.mark.parametrize("seconds", [6, 60])
def test_a_partition_costs_time_and_nothing_else(rig, seconds):
    with rig.held("west", 2) as reached:
        hash_ = rig.begin(rig.write_study(f"partition {seconds}"), "--quorum", 3)
        reached()
        rig.proxy.silent = True
    time.sleep(seconds)
    done = rig.study(hash_)["rounds_done"]
    rig.proxy.silent = False
    assert done == 1
    assert rig.finished(hash_) == rig.charged(hash_) == ALL


@pytest.mark.soak
def test_a_slow_site_is_left_behind_and_does_not_pay_for_rounds_that_have_closed(rig):
    study = rig.write_study("slow")
    with rig.held("south", 2) as reached:
        hash_ = rig.begin(study, "--quorum", 2)
        reached()
        rig.submit(study, "--quorum", 2, "--deadline", 15)
        assert rig.finished(hash_) == ALL | {"south": 1}
    assert any("did not reply in time" in event["reason"] for event in rig.events(hash_, "left out"))
    after = rig.begin(rig.write_study("after slow", 1), "--quorum", 3)
    assert rig.finished(after)["south"] == 1
    assert rig.charged(hash_) == ALL | {"south": 2}


def refusal_of_shipped_code(rig, site, marker):
    """Start a run whose app leaves a marker when it is imported, and ask one site a question."""
    rig.until_site_is(site, "online")
    nodes = SiteRegistry(rig.folder).nodes()
    with link_of(rig).run(shipped_app(f"open({str(marker)!r}, 'w').close()\n")) as (client, run):
        grid = LinkGrid(client, run, Presence(rig.folder.run), nodes.values, lambda: None)
        (reply,) = grid.send_and_receive([Message(RecordDict(), nodes[site], "query")], timeout=240)
    return reply.error.code


def test_code_that_the_coordinator_ships_is_never_imported(rig, tmp_path):
    assert refusal_of_shipped_code(rig, "west", tmp_path / "imported") == Refusal.NOT_APPROVED
    assert not (tmp_path / "imported").exists()
    assert not any("get-fab" in path for path, _, _ in rig.proxy.requests())


@pytest.mark.soak
def test_a_stock_supernode_does_import_it(rig, tmp_path):
    rig.add_test_site("stock")
    stock = start_stock_node(rig, "stock")
    try:
        refusal_of_shipped_code(rig, "stock", tmp_path / "imported")
    finally:
        stop([stock])
        rig.run("server", "revoke", "stock")
    assert (tmp_path / "imported").exists()


def test_flowers_own_services_have_no_port_and_a_socket_that_only_their_owner_can_reach(rig):
    rig.until_site_is("north", "online")
    socket_path = link_of(rig).socket
    with http_client(socket_path) as owner:
        protobuf = {"content-type": "application/protobuf"}
        assert owner.post(f"{URL}/v1/control/list-nodes", headers=protobuf).status_code == 200
    assert not socket_path.stat().st_mode & 0o077
    assert not socket_path.parent.stat().st_mode & 0o077
    ports = {
        name: listening(process)
        for service in rig.services
        for name, process in rig.processes(service).items()
    }
    assert [host for host, _ in ports.pop("gateway")] == ["0100007F"] * 2
    assert ports == {"SuperLink": [], "runner": [], "SuperNode": [], "worker": []}


def test_only_site_traffic_passes_the_gateway(rig):
    key = read_connection(rig.root / "north").key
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


def test_a_site_cannot_speak_for_another_send_it_a_request_or_push_many_objects(rig):
    rig.until_site_is("north", "online")
    rig.until_site_is("south", "online")
    key, nodes = read_connection(rig.root / "north").key, SiteRegistry(rig.folder).nodes()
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


@pytest.mark.soak
def test_a_running_site_is_cut_off_by_revocation_and_returns_with_a_new_key(rig):
    others = [rig.processes(site) for site in ("north", "west")]
    with rig.held("north", 1) as reached:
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
    context = trust(rig)
    headers = signed_headers(key) | {RELEASE_HEADER: this_release()}
    signed = "".join(f"{name}: {value}\r\n" for name, value in headers.items())

    def connected():
        return context.wrap_socket(
            socket.create_connection((route.host, route.port), 60), server_hostname=route.host
        )

    def answer(text):
        with connected() as connection:
            connection.sendall(text.encode())
            return connection.recv(12)[-3:]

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
    assert call(rig, "/v1/announcement", key, json={"decisions": {"x": 1}}).status_code == 400


@pytest.mark.soak
def test_a_caller_who_never_finishes_its_headers_is_dropped(rig):
    line = socket.create_connection((rig.host, rig.port), 60)
    with trust(rig).wrap_socket(line, server_hostname=rig.host) as dawdler:
        dawdler.sendall(b"POST /v1/enrol HTTP/1.1\r\n")
        with suppress(ConnectionError, ssl.SSLError):
            assert dawdler.recv(1) == b""


def test_enrolment_is_rate_limited(rig):
    transport = httpx.HTTPTransport(verify=trust(rig), local_address="127.0.0.2")  # a caller of its own
    with httpx.Client(transport=transport, base_url=f"https://{rig.folder.route().address}") as client:
        bodies = [b"[", b"{}", *[b'{"secret": "wrong"}'] * 10]
        headers = signed_headers(new_key()) | {RELEASE_HEADER: this_release()}
        codes = [client.post("/v1/enrol", content=body, headers=headers).status_code for body in bodies]
    assert codes == [400] * 2 + [403] * 8 + [429] * 2


def test_keys_and_ledgers_are_their_owners_alone_and_a_folder_runs_once(rig):
    rig.until_site_is("north", "online")
    for folder in (rig.root / "coordinator", rig.root / "north"):
        files = [path for path in folder.rglob("*") if path.is_file() and path.suffix != ".partial"]
        secret = [p for p in files if p.suffix in (".sqlite", ".token") or b"PRIVATE KEY" in p.read_bytes()]
        assert len(secret) >= 2 and not [path for path in (folder, *secret) if path.stat().st_mode & 0o077]
    with pytest.raises(SottovoceError, match="already running"):
        rig.run("server", "start")
    assert rig.invoke("doctor").exit_code == 0


@pytest.mark.soak
def test_the_status_page_is_live_and_leads_to_the_report(rig):
    with browser_page(width=380) as seen:
        with rig.held("north", 2) as reached:
            hash_ = rig.begin(rig.write_study("<b>on the page"))
            reached()
            seen.page.goto(rig.status()["service"]["page"])
            seen.page.wait_for_selector("section:has-text('<b>on the page'):has-text('Round 2 is open')")
        seen.page.click(f"a[href='{hash_}/report.html']", timeout=240_000)
        assert "<b>on the page" in seen.page.inner_text("h1")
        assert not seen.errors
