"""A deployment that the release left in mid-study, with its parties upgraded in every order."""

import json
import shutil
import ssl

import httpx
import pytest

from tests.released.rig import PATIENCE, events, lost_keys, pinned, read_json, site_reports


def charged(installation, site):
    """Return the rounds that a site has paid for, by study."""
    status = installation.json(f"site status --site {site}")
    assert not lost_keys("site status", status)
    return {study["name"]: study["rounds_charged"] for study in status["studies"]}


def noised_replies(site, hash_):
    """Return the hash of each reply that a site has ever sent for a study."""
    sent = [event["facts"] for event in events(site, "sent") if "sha256" in event["facts"]]
    return [facts["sha256"] for facts in sent if facts["study"].startswith(hash_)]


def replies_used(status):
    """Return how many of each site's replies are in each finished study."""
    finished = [study for study in status["studies"] if study["state"] == "finished"]
    return {
        s["name"]: {site["name"]: site["rounds"] for site in s["sites"] if site["rounds"]} for s in finished
    }


def run_a_new_study(coordinator, sites, facts):
    """Submit a resolved study with a private evaluation, have each site approve it, and return its hash."""
    hash_ = coordinator.submit("studies/fresh.yaml", f"--quorum {len(sites)}")
    assert facts["digests"]["fresh"].startswith(hash_)
    for name, site in sites.items():
        site.run(f"site approve {hash_} --site {name}")
    report = read_json(coordinator.ended(hash_) / "report.json")
    assert report["private_results"]["agitation"]["sites"]
    return hash_


def assert_joins(site, invitation, name):
    made = f"site init --site {name} --cohort {name} --size 10"
    assert f" as {name}." in site.outputs(made, f"site join {invitation} --site {name}")[1]


def assert_gateway_has_the_released_routes(root, status):
    """A route asks a stranger for a key, and what is no route is not found."""
    trust = ssl.create_default_context(cafile=root / "coordinator/authority.crt")
    url = f"https://{status['address']}"
    with httpx.Client(base_url=url, verify=trust, trust_env=False, timeout=PATIENCE) as client:
        answers = {route: client.request(*route.split()).status_code for route in pinned()["gateway"]}
        assert answers == dict.fromkeys(answers, 401) | {"GET /v1/hello": 200}
        assert client.get("/v1/none").status_code == 404
        assert "midway" in client.get(status["service"]["page"]).text


def test_a_site_s_records_read_as_they_did(today, root, facts):
    at_north = ("ledger --json", "ledger --export ledger.json", "status --json", "log --last 100")
    ledger, _, status, site_log, server_log = today.outputs(
        *(f"site {command} --site north" for command in at_north), "server log --last 100"
    )
    now, then = json.loads(ledger), facts["ledger"]
    assert (now["head"], now["withdrawn"]) == (then["head"], 1) and not lost_keys("site ledger", now)
    for group, total in then["total"].items():
        assert {key: now["total"][group][key] for key in total} == pytest.approx(total, rel=1e-3)
    export = read_json(root / "ledger.json")
    assert export["chain"] == facts["chain"] and not lost_keys("site ledger --export", export)

    standings = {s["hash"]: s["standing"] for s in json.loads(status)["studies"]}
    decided = dict.fromkeys(("finished", "midway", "waiting"), "approved") | {"declined": "declined"}
    assert standings == {facts["hashes"][name]: standing for name, standing in decided.items()}
    assert "joined" in site_log and "finished" in server_log


def test_a_released_mark_exposes_an_older_ledger(today):
    assert "is an older copy" in today.refusal("site ledger --site north-backup")


def test_a_finished_study_cannot_be_submitted_again(today):
    assert "already finished" in today.refusal("server submit studies/finished.yaml --quorum 1")


@pytest.mark.parametrize("south_runs", ["release", pytest.param("today", marks=pytest.mark.soak)])
def test_todays_coordinator_finishes_what_the_release_began(today, root, facts, south_runs, request):
    """North is upgraded with the coordinator. Both sites paid for round 3, which was never checkpointed."""
    sites, hashes = {"north": today, "south": request.getfixturevalue(south_runs)}, facts["hashes"]

    with today.coordinator(), sites["north"].site("north"), sites["south"].site("south"):
        stated = read_json(today.ended(hashes["midway"]) / "report.json")["privacy"]["sites"]
        assert [site["epsilon"] for site in stated] == pytest.approx([1, 1], abs=0.01)
        today.ended(hashes["waiting"])  # it starts from the stored weights file
        fresh = run_a_new_study(today, sites, facts)
        assert not lost_keys("site report", site_reports(root, fresh))
        assert not lost_keys("deployed report", read_json(today.ended(fresh) / "report.json"))

        status, rounds = today.json("server status"), {"finished": 2, "midway": 5, "waiting": 1, "fresh": 2}
        assert replies_used(status) == {study: dict.fromkeys(sites, count) for study, count in rounds.items()}
        for name, site in sites.items():
            assert charged(site, name) == rounds | {"declined": 0}
            sent = noised_replies(root / name, hashes["midway"])
            assert (len(sent), len(set(sent))) == (6, 5)  # round 3 went twice, and was the same

        assert not lost_keys("server status", status)
        assert not lost_keys("doctor", today.json("doctor --site north --server coordinator"))
        assert_gateway_has_the_released_routes(root, status)
        assert_joins(today, "site.invitation", "west")
        assert_joins(sites["south"], today.run("server invite east").stdout, "east")


def test_an_offer_with_an_unknown_setting_is_refused_uncharged(today, release, root, facts):
    hash_ = facts["hashes"]["ahead"]
    with release.coordinator("--server coordinator-ahead"):
        for site in (release, today):
            assert "not_yet_invented" in site.refusal(f"site approve {hash_} --site north")
    assert not list(root.glob(f"north/studies/{hash_}*"))
    assert today.json("site ledger --site north")["head"] == facts["ledger"]["head"]


def test_todays_site_serves_the_released_coordinator_and_never_gives_a_study_twice(
    today, release, root, facts
):
    """The coordinator is put back to before any study, and runs the finished one again without south.

    So its first round is the one that north has answered, and the second comes with other weights.
    """
    shutil.rmtree(root / "coordinator")
    (root / "coordinator-backup").rename(root / "coordinator")
    release.run("server revoke south")
    hash_ = facts["hashes"]["finished"]
    before = noised_replies(root / "north", hash_)

    with release.coordinator(), today.site("north"):
        assert release.submit("studies/finished.yaml") == hash_
        release.ended(hash_)
        assert noised_replies(root / "north", hash_) == [*before, before[0]]
        assert today.json("site ledger --site north")["head"] == facts["ledger"]["head"]

        run_a_new_study(release, {"north": today}, facts)
        assert replies_used(release.json("server status")) == {
            "finished": {"north": 1},
            "fresh": {"north": 2},
        }
        assert_joins(today, release.run("server invite east").stdout, "east")


def test_a_released_site_refuses_shared_noise_uncharged(today, release, root):
    """Today's code refuses too, under the released policy. South has not been upgraded."""
    today.run("server invite east")
    hash_ = today.submit("studies/fresh.yaml", "--aggregation secure")
    ledgers = {path: path.read_bytes() for path in root.glob("*/ledger.sqlite")}
    with today.coordinator():
        said = release.refusal(f"site approve {hash_} --site south")
        assert "cannot be used: there is no setting named aggregation" in said and "compare versions" in said
        assert "no peer is pinned" in today.refusal(f"site approve {hash_} --site north")
    assert not list(root.glob(f"*/studies/{hash_}*.json"))
    assert all(path.read_bytes() == data for path, data in ledgers.items())
