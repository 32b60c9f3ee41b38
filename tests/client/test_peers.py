"""Exchanging keys, and what a site's commands and files then say."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
from flwr.app import MessageType

from sottovoce.audit.rig import arrays_of, flat, nudged_weights
from sottovoce.client.eligibility import refuse_if_not_allowed
from sottovoce.client.folder import SiteFolder
from sottovoce.protocol.messages import RefusedError
from tests.support.ledgers import KEYS
from tests.support.sites import new_folder, opened, spend
from tests.support.studies import compact_study, quick_study

ASSUMPTION = "The trusted epsilon assumes that at most 1 other site colludes with the coordinator."
POLICY = Path("site/policy.yaml")
PEERS = [f"peer-{number}={key}" for number, key in enumerate(KEYS[:6])]


def secure(sites=3, **privacy):
    return quick_study(privacy={"aggregation": "secure", "largest_roster": sites} | privacy)


@pytest.fixture
def site(command):
    assert command("site", "init", "--cohort", "St Mary's", "--size", 150)[0] == 0
    return SiteFolder(Path("site"))


def test_each_ledger_has_a_lasting_key_of_its_own(site, command):
    command("site", "init", "--cohort", "other", "--size", 150, "--site", "other")
    first, again, other = (command("site", "key", "--site", name)[1] for name in ("site", "site", "other"))
    assert first == again and first.startswith("st-mary-s=") and first[-65:] != other[-65:]


def test_pinning_keeps_the_operators_comments_and_the_old_cap_as_the_trusted_one(site, command):
    POLICY.write_text(f"# Agreed with the ethics board.\n{POLICY.read_text()}")
    before = POLICY.read_text()
    Path("keys.txt").write_text(f"{PEERS[0].upper()}\r\n\r\n{command('site', 'key')[1]}", encoding="utf-16")
    assert (
        "Pinned peer-0, peer-1. Peers in site/policy.yaml: 2."
        in command("site", "pin", "keys.txt", PEERS[1])[1]
    )
    assert POLICY.read_text().startswith(before.partition("trusted_lifetime_epsilon:")[0])
    POLICY.write_text(
        POLICY.read_text().replace("\nlifetime_epsilon: 8.0", "\nlifetime_epsilon: 25") + "# End.\n"
    )
    said = command("site", "pin", *PEERS[1:3])[1]
    assert "Pinned peer-2." in said and "trusted epsilon 8 and no-trust epsilon 25" in said
    assert site.policy().pinned == KEYS[:3] and POLICY.read_text().endswith("\n# End.\n")


@pytest.mark.parametrize(
    ("given", "said"),
    [(PEERS[1][:-1], "is not NAME=KEY"), (f"zero={'0' * 64}", "low order"), ("keys.txt", "is not NAME=KEY")],
)
def test_one_bad_key_pins_nothing(site, command, given, said):
    before = POLICY.read_text()
    status, _, error = command("site", "pin", PEERS[0], given)
    assert status == 1 and said in error and POLICY.read_text() == before


def test_a_policy_edited_by_hand_is_checked(site, command):
    POLICY.write_text(POLICY.read_text().replace("peers: []", f"peers:\n- {PEERS[0]}\n- again={KEYS[0]}"))
    status, _, error = command("site", "ledger")
    assert status == 1 and "a key is there twice" in error and "policy.yaml, line" in error


def test_what_a_policy_refuses_it_refuses_with_the_cure(site, command):
    with pytest.raises(RefusedError, match="no peer is pinned with sottovoce site pin"):
        refuse_if_not_allowed(site, secure())
    command("site", "pin", *PEERS)
    refuse_if_not_allowed(site, secure(7, colluders=2))
    with pytest.raises(RefusedError, match=r"on the no-trust epsilon\. Raise lifetime_epsilon"):
        refuse_if_not_allowed(site, secure(7, no_trust_epsilon=9))
    POLICY.write_text(POLICY.read_text().replace("colluders: 1", "colluders: 2"))
    with pytest.raises(RefusedError, match="allows for 1 colluding, and the site asks for 2"):
        refuse_if_not_allowed(site, secure())


def test_a_ledger_adds_local_and_shared_studies_to_both_totals(site, command):
    command("site", "pin", *PEERS[:2])
    spend(site, quick_study())
    spend(site, secure())

    spent = json.loads(command("site", "ledger", "--json")[1])
    total, (local, shared) = spent["total"]["training"], (study["training"] for study in spent["studies"])
    assert (total["trusted_epsilon"], total["epsilon"]) == pytest.approx((4.46, 5.66), abs=0.01)
    assert local["trusted_releases"] == local["releases"] and shared["trusted_releases"] != shared["releases"]
    text = " ".join(command("site", "ledger")[1].split())
    assert "together 4.47" in text.partition("Trusted epsilon")[2] and f"{ASSUMPTION} Its cap is 8." in text


def test_plan_gives_both_epsilons_for_a_site_and_its_pinned_peers(site, command):
    command("site", "pin", *PEERS)
    Path("study.yaml").write_text(
        "privacy: {calibration: 0, site_counts: 0, cohort_table: 0, no_trust_epsilon: 9}"
    )
    status, out, error = command("plan", "study.yaml", "--aggregation", "secure", "--site", "site")
    assert (
        "trusted epsilon 3.00 and no-trust epsilon 8.56" in out
        and f"Up to 7 sites share the noise. {ASSUMPTION}" in out
    )
    assert status == 1 and "past their lifetime epsilon of 8" in error


def test_a_site_that_has_pinned_nobody_never_sends_a_mere_share_of_the_noise(tmp_path, small_cohort):
    nobody = replace(small_cohort, participants=())
    with pytest.raises(RefusedError, match="no peer is pinned"):
        opened(new_folder(tmp_path), secure(), nobody)
    # A coordinator may also leave the choice open in its offer, and then send a roster.
    study = compact_study(privacy={"aggregation": "auto", "largest_roster": 30})
    probe = opened(new_folder(tmp_path, "other"), study, nobody)
    reply = probe.send(MessageType.TRAIN, nudged_weights(study), part=0, round=0, roster=list(KEYS))
    (charge,) = probe.site.folder.ledger.state().charges
    assert (charge.colluders, charge.noise_multiplier) == (None, pytest.approx(1.3906 * 3**0.5, rel=1e-4))
    in_clip_norms = flat(arrays_of(reply)) * 10 / study.stages[0].clip_norm
    assert in_clip_norms.std() == pytest.approx(charge.noise_multiplier, rel=0.3)  # of 260 values


def test_a_rotated_key_is_erased_and_its_peers_replace_it(site, command):
    old_key = site.ledger.mask_key().private_bytes_raw()
    command("site", "init", "--cohort", "other", "--size", 150, "--site", "other")
    old_line = command("site", "key").out.strip()
    command("site", "pin", old_line, "--site", "other")
    new_line = command("site", "key", "--rotate").out.strip()
    assert new_line == command("site", "key").out.strip() != old_line
    assert old_key not in site.ledger.path.read_bytes()
    assert "is no longer pinned" in command("site", "pin", new_line, "--site", "other").out
    assert SiteFolder(Path("other")).policy().peers == (new_line,)
