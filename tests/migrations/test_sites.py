"""A deployment that a release left in mid-study, once every party has been upgraded."""

import shutil
from contextlib import ExitStack

import pytest

from tests.support.released import rig
from tests.support.released.ports import edit_coordinator
from tests.support.released.rig import events, named, read_json
from tests.support.released.surface import lost_keys


def rounds_charged(today, site):
    studies = today.json(f"site status --site {site}")["studies"]
    return {study["name"]: study["rounds_charged"] for study in studies}


def spent(today, site):
    """Return a site's epsilons, and what each of its studies has released."""
    ledger = today.json(f"site ledger --site {site}")
    return ledger["total"], ledger["studies"]


def replies(site, hash_):
    """Return the hash of each noised reply that a site has sent for a study, and None for each other one."""
    sent = [event["facts"] for event in events(site, "sent")]
    return [facts.get("sha256") for facts in sent if facts["study"].startswith(hash_)]


def test_a_ledger_opens_whole(today, root, facts, release):
    for site, then in facts["ledgers"].items():
        now = today.json(f"site ledger --site {site}")
        assert now["withdrawn"] == len(facts["withdrawn"][site])
        assert now["accountant"] == then["accountant"]
        assert named(now["studies"], "digest").keys() == named(then["studies"], "digest").keys()
        for group, total in then["total"].items():
            assert {key: now["total"][group][key] for key in total} == pytest.approx(total, rel=1e-3)

    today.run("site ledger --site north --export ledger.json")
    export = read_json(root / "ledger.json")
    assert export["chain"][: len(facts["chain"])] == facts["chain"]
    assert not lost_keys(release, "site ledger", export)


@pytest.mark.parametrize("release", [rig.SECOND])
def test_a_site_keeps_its_masking_key_and_its_pinned_peers(today, facts):
    for site, key in facts["keys"].items():
        assert today.run(f"site key --site {site}").strip() == key
        assert today.json(f"site ledger --site {site}")["peers"] == facts["ledgers"][site]["peers"]


def test_approvals_and_event_logs_read_as_they_did(today, facts, release):
    status = today.json("site status --site north")
    standings = {study["name"]: study["standing"] for study in status["studies"]}
    offered = [name for name in facts["hashes"] if name != "ahead"]
    assert standings == dict.fromkeys(offered, "approved") | {"declined": "declined"}
    assert {study["hash"] for study in status["studies"]} == {facts["hashes"][name] for name in offered}
    assert not lost_keys(release, "site status", status)
    assert "joined" in today.run("site log --site north --last 1000")
    assert "finished" in today.run("server log --last 1000")


def test_the_queue_reads_as_it_did(today, facts):
    studies = named(today.json("server status")["studies"])
    assert {name: study["hash"] for name, study in studies.items()}.items() <= facts["hashes"].items()
    assert [studies[name]["state"] for name in ("finished", "waiting", "declined")] == [
        "finished",
        "queued",
        "cancelled",
    ]
    assert [studies[name]["rounds_done"] for name in ("finished", "midway")] == [2, 2]


def test_a_released_mark_exposes_an_older_ledger(today):
    assert "is an older copy" in today.refusal("site ledger --site north-backup")


def test_a_finished_study_cannot_be_submitted_again(today, facts):
    for study in ("studies/finished.yaml", f"coordinator/studies/{facts['hashes']['finished']}/study.yaml"):
        assert "already finished" in today.refusal(f"server submit {study}")


@pytest.mark.soak
def test_unfinished_studies_finish_and_a_finished_one_never_spends_again(today, root, facts, release):
    """The parties take long to start, so they serve both halves."""
    sites = list(facts["groups"])
    # The coordinator forgets the finished study, so that only the sites' ledgers can stop a second charge.
    edit_coordinator(root / "coordinator/coordinator.sqlite", "DELETE FROM studies WHERE name = 'finished'")
    shutil.rmtree(root / "coordinator/studies" / facts["hashes"]["finished"])

    with ExitStack() as services:
        for site in sites:
            with (root / site / "policy.yaml").open("a") as policy:
                policy.write("\nreply_time_scale: 0.001\n")
            services.enter_context(today.site(site))
        services.enter_context(today.coordinator())
        finish_what_the_release_began(today, facts, sites)
        assert not lost_keys(release, "server status", today.json("server status"))
        assert not lost_keys(release, "doctor", today.json("doctor --site north --server coordinator"))
        report = read_json(today.finished(facts["hashes"]["midway"]) / "report.json")
        assert not lost_keys(release, "deployed report", report)

        today.run("site init --site west --cohort west --size 10")
        assert " as west." in today.run("site join site.invitation --site west")
        today.run("server revoke west")

        submit_the_finished_study_again(today, facts, sites)


def submit_the_finished_study_again(today, facts, sites):
    hash_ = facts["hashes"]["finished"]
    spent_before = {site: spent(today, site) for site in sites}
    sent_before = {site: replies(today.root / site, hash_) for site in sites}

    assert today.submit("studies/finished.yaml", f"--quorum {len(sites)} --wait 120") == hash_
    today.ended(hash_)

    for site in sites:
        assert spent(today, site) == spent_before[site]
        sent = replies(today.root / site, hash_)
        assert len(sent) > len(sent_before[site]), "the site was never asked"
        assert set(sent) - {None} == set(sent_before[site]) - {None}


def finish_what_the_release_began(today, facts, sites):
    """Every site paid for round 3 of ``midway`` and of ``cancelled``, which was never checkpointed."""
    hashes = facts["hashes"]
    rounds = {"midway": 5, "waiting": 1}
    if "cancelled" in hashes:
        assert today.submit("studies/cancelled.yaml", f"--quorum {len(sites)}") == hashes["cancelled"]
        rounds["cancelled"] = 4

    for name in rounds:
        stated = read_json(today.finished(hashes[name]) / "report.json")["privacy"]["sites"]
        epsilons = [site.get("trusted_epsilon", site["epsilon"]) for site in stated]
        assert epsilons == pytest.approx([1] * len(sites), abs=0.01)

    studies = named(today.json("server status")["studies"])
    for name, count in rounds.items():
        used = {site["name"]: site["rounds"] for site in studies[name]["sites"] if site["rounds"]}
        assert used == dict.fromkeys(sites, count)
    for site in sites:
        assert rounds_charged(today, site) == rounds | {"finished": 2, "declined": 0}
