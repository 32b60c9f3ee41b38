"""A study goes on whenever a quorum is ready, and nobody pays for a round that is known to be hopeless."""

import math

import numpy as np
import pytest
from flwr.app import ConfigRecord, Error, Message, RecordDict

from sottovoce.audio.cache import FeatureCache
from sottovoce.client.peers import set_rules
from sottovoce.corpora.speech import find_speech
from sottovoce.privacy.ledger import Ledger
from sottovoce.progress import SILENT
from sottovoce.protocol.messages import CONSTANTS, PACKED, Refusal, packed, unpacked
from sottovoce.server.checkpoints import CHECKPOINT
from sottovoce.server.status import rounds_text
from tests.support.coordinator import DEADLINE, Federation, small_study

LOCAL = {"aggregation": "local"}


def each(names, count):
    return dict.fromkeys(names, count)


def dies_in(sites, victim, fatal_round):
    """Have a site go offline as a round's request reaches it."""

    def before(site, round_):
        if (site, round_) == (victim, fatal_round):
            sites.before = lambda *_: None
            sites.stop(victim)

    sites.before = before


def changed(sites, reply, change):
    arrays = unpacked(reply.content[CONSTANTS][PACKED])
    block = packed({name: np.asarray(change(array)) for name, array in arrays.items()})
    return Message(RecordDict({CONSTANTS: ConfigRecord({PACKED: block})}), reply_to=sites.request)


@pytest.mark.slow
def test_without_noise_masked_rounds_train_the_model_that_plain_ones_do(
    tmp_path_factory, monkeypatch, small_cohort
):
    def weights(aggregation):
        study = small_study(2, privacy={"epsilon": math.inf, "aggregation": aggregation}, seed=0)
        speakers, _ = find_speech(
            small_cohort.participants[:3], study.front_end.frames, FeatureCache(), SILENT
        )
        sites = Federation(tmp_path_factory.mktemp("run"), monkeypatch, study, "abc", speakers)
        assert sites.run_study()["state"] == "finished"
        trained = sorted(sites.trained.checkpoint.state.weights.items())
        return np.concatenate([value for _, value in trained], axis=None)

    assert np.abs(weights("secure") - weights("local")).max() < 1e-5


def test_a_late_reply_is_asked_for_again_at_no_cost(federation):
    sites = federation(2)
    sites.after = lambda site, round_, reply: None if (site, round_) == ("b", 2) and sites.now < 5 else reply
    assert sites.run_study()["rounds_lost"] == 0
    assert sites.charges() == sites.used() == each("abcd", 2)
    assert sites.now >= 5
    assert sites.report()["warnings"] == []


@pytest.mark.slow
def test_a_round_is_given_up_for_a_site_that_was_dropped_earlier_and_has_recovered(federation):
    sites = federation(10)

    def before(site, round_):
        if (site, round_) == ("d", 8):
            sites.stop("d")

    sites.before = before
    sites.after = lambda site, round_, reply: None if site == "b" and round_ in (2, 3) else reply
    study = sites.run_study()
    assert study["state"] == "finished"
    assert sites.roster_sizes() == [4, 4, 4, 3, 3, 3, 3, 3, 3, 3]
    assert sites.used() == {"a": 7, "b": 3, "c": 7, "d": 5}
    assert sites.charges() == {"a": 10, "b": 5, "c": 10, "d": 7}
    assert rounds_text(study) == "7 of 10 rounds trained, 3 lost."
    assert sites.report()["rounds"] == {"planned": 10, "trained": 7, "lost": 3}


def test_an_open_round_is_given_up_as_soon_as_an_offline_site_returns_to_make_a_quorum(federation):
    sites = federation(3)

    def before(site, round_):
        if (site, round_) == ("a", 1):
            sites.while_waiting = lambda: sites.now > 5 * DEADLINE and sites.start("b")
        if (site, round_) == ("d", 2):
            sites.stop("d")

    def after(site, round_, reply):
        if (site, round_) == ("b", 1):
            sites.stop("b")
        return reply

    sites.before = before
    sites.after = after
    assert sites.run_study()["state"] == "finished"
    assert sites.roster_sizes() == [4, 3, 3]
    assert sites.used() == {"a": 2, "b": 2, "c": 2, "d": 1}
    assert 5 * DEADLINE < sites.now < 6 * DEADLINE


def test_a_paused_study_gives_its_open_round_up_at_once_when_it_is_submitted_with_a_quorum(federation):
    sites = federation(2)
    dies_in(sites, "d", 1)
    assert sites.run_study(quorum=4, wait=0)["state"] == "paused"
    assert rounds_text(sites.run_study(quorum=3)) == "1 of 2 rounds trained, 1 lost."
    assert sites.now == 0


def test_three_sites_never_go_on_masking_with_two(federation):
    sites = federation(names="abc")
    dies_in(sites, "c", 3)
    paused = sites.run_study(quorum=2)
    assert (paused["state"], paused["quorum"]) == ("paused", 3)
    assert "Round 3 has 2 of the 3 sites that it needs. c: it is offline." in paused["message"]
    assert "server finish" in paused["message"]
    sites.start("c")
    assert sites.run_study(quorum=2)["rounds_trained"] == 4
    assert sites.roster_sizes() == [3] * 4
    assert sites.charges() == each("abc", 4)


def test_the_status_counts_an_open_round_as_paid_for_across_a_restart(federation):
    sites = federation(2, names="abc")
    dies_in(sites, "c", 2)
    for _ in range(2):
        paused = sites.run_study(wait=0)
        assert rounds_text(paused) == "1 of 2 rounds trained. Round 2 is open, and counts as paid for."
        assert paused["trusted_epsilon_spent"] == pytest.approx(3, abs=1e-3)
    assert sites.charges() == {"a": 2, "b": 2, "c": 1}


def test_lost_rounds_are_in_the_report_of_a_run_that_was_restarted(federation):
    sites = federation()

    def after(site, round_, reply):
        if (site, round_) == ("a", 4):
            raise KeyboardInterrupt
        return reply

    dies_in(sites, "b", 2)
    sites.after = after
    with pytest.raises(KeyboardInterrupt):
        sites.run_study()
    sites.after = lambda site, round_, reply: reply
    sites.start("b")
    assert rounds_text(sites.restart()) == "3 of 4 rounds trained, 1 lost."
    assert sites.roster_sizes() == [4, 4, 3, 3]  # the open roster is repeated, although b is back
    assert sites.charges() == {"a": 4, "b": 1, "c": 4, "d": 4}
    assert sites.report()["warnings"] == [
        "1 of the 4 rounds gave no sum, although sites may have paid for them. The model is from 3 rounds.",
        "b is in 1 of the 3 rounds that trained.",
    ]


@pytest.mark.slow
@pytest.mark.parametrize("standing", [{"can_work": False}, {"approved": False}])
def test_a_site_that_cannot_work_or_declines_is_in_no_further_roster_and_costs_no_round(federation, standing):
    sites = federation(3)

    def after(site, round_, reply):
        if (site, round_) == ("b", 1):
            sites.announce("b", **standing)
        return reply

    sites.after = after
    assert sites.run_study()["rounds_lost"] == 0
    assert sites.charges() == sites.used() == each("acd", 3) | {"b": 1}


def test_a_pause_between_rounds_leaves_no_round_open_for_the_others_to_pay(federation):
    sites = federation(2, names="abc")

    def after(site, round_, reply):
        if (site, round_) == ("c", 1):
            sites.announce("c", can_work=False)
        return reply

    sites.after = after
    for _ in range(2):
        paused = sites.run_study()
        assert (paused["state"], paused["open_round"]) == ("paused", None)
        assert "c: it cannot work now" in paused["message"]
    assert sites.charges() == each("abc", 1)
    sites.announce("c")
    assert sites.run_study()["rounds_trained"] == 2


def test_a_site_that_fails_every_round_cannot_use_up_the_study(federation, monkeypatch):
    sites = federation(10, names="abc")
    store = Ledger.store
    broken = sites.folders["c"].ledger
    monkeypatch.setattr(
        Ledger, "store", lambda ledger, *rest: 1 / 0 if ledger is broken else store(ledger, *rest)
    )
    paused = sites.run_study()
    assert (paused["state"], paused["rounds_lost"]) == ("paused", 3)
    assert "c: it has cost too many rounds in a row" in paused["message"]
    assert sites.charges() == each("abc", 3)


def test_a_site_that_runs_out_of_budget_costs_one_round(federation):
    sites = federation()

    def before(site, round_):
        if (site, round_) == ("b", 2):
            set_rules(sites.folders["b"], lifetime_epsilon=1)

    sites.before = before
    assert sites.run_study()["rounds_lost"] == 1
    assert sites.roster_sizes() == [4, 4, 3, 3]
    assert sites.now == 0


def test_a_site_that_hangs_does_not_hold_up_each_round_with_its_roll_call(federation):
    sites = federation(6)
    roll_calls = []

    def after(site, round_, reply):
        if site != "b" or (0, 2) not in sites.requests:
            return reply
        if round_ == 0:
            roll_calls.append(sites.now)
        return None

    sites.after = after
    assert sites.run_study()["rounds_trained"] == 5
    assert len(roll_calls) == 1


def test_a_site_that_a_peer_has_not_pinned_is_left_out_and_wastes_no_round(federation):
    sites = federation(2)
    set_rules(sites.folders["b"], peers=sites.folders["b"].policy().peers[1:])
    assert "have not both pinned each other's keys" in sites.run_study(quorum=4)["message"]
    assert sites.charges() == each("abcd", 0)
    assert sites.run_study()["rounds_trained"] == 2
    assert sites.charges() == each("acd", 2) | {"b": 0}


def test_a_sum_whose_masks_do_not_cancel_is_discarded(federation):
    sites = federation(3)

    def after(site, round_, reply):
        is_tampered = (site, round_) == ("b", 2)
        return changed(sites, reply, lambda words: words ^ np.uint64(2**40)) if is_tampered else reply

    sites.after = after
    assert sites.run_study()["rounds_lost"] == 1
    assert sites.requests[0, 2] == sites.requests[0, 3]  # the same weights go on


def test_a_study_starts_once_every_site_is_ready_or_has_declined(federation):
    sites = federation(1)
    sites.announce("c", approved=None)
    sites.announce("d", approved=False)
    seen = []

    def after(site, round_, reply):
        if (site, round_) == ("c", 0) and sites.now < 20:
            return Message(Error(int(Refusal.PREPARING)), reply_to=sites.request)
        return reply

    def while_waiting():
        study = sites.status()
        seen.append((study["state"], study["activity"], study["sites"][2]["standing"]))
        if sites.now > 5:
            sites.announce("c")

    sites.after = after
    sites.while_waiting = while_waiting
    sites.run_study()
    assert list(dict.fromkeys(seen)) == [
        ("queued", "awaiting approval", "it has not approved the study yet"),
        ("queued", "preparing", "it has approved the study, and is reading its recordings"),
    ]
    assert sites.charges() == each("abc", 1) | {"d": 0}


def test_too_few_approvals_pause_a_study_before_anything_is_spent(federation):
    sites = federation(1, privacy=LOCAL)
    for site in "bcd":
        sites.announce(site, approved=False)
    assert "Too few sites: 1 ready, and the quorum is 3" in sites.run_study()["message"]
    assert (sites.now, sites.charges()) == (0, each("abcd", 0))
    assert sites.run_study(quorum=1)["state"] == "finished"


def test_a_late_site_is_waited_for_and_taken_in_when_the_study_is_submitted_again(federation):
    sites = federation(3, privacy=LOCAL)
    sites.announce("d", approved=None)
    dies_in(sites, "c", 2)
    assert sites.run_study(wait=0)["state"] == "paused"
    sites.announce("d")

    def after(site, round_, reply):
        if (site, round_) == ("d", 0) and sites.now < 5:
            return Message(Error(int(Refusal.PREPARING)), reply_to=sites.request)
        return reply

    sites.after = after
    sites.run_study()
    assert sites.used() == {"a": 3, "b": 3, "c": 1, "d": 2}


def test_with_local_noise_a_bad_reply_is_dropped_and_too_few_pause_the_study(federation):
    sites = federation(3, names="abc", privacy=LOCAL)

    def after(site, round_, reply):
        return changed(sites, reply, lambda values: values * np.nan) if (site, round_) == ("b", 2) else reply

    sites.after = after
    paused = sites.run_study(wait=0)
    assert "Round 2 has 2 of the 3 sites" in paused["message"]
    assert "is not finite" in paused["message"]
    sites.run_study(quorum=2)
    assert sites.used() == {"a": 3, "b": 2, "c": 3}
    assert sites.charges() == each("abc", 3)


def test_with_local_noise_a_site_that_lost_its_reply_sits_the_round_out_and_pays_once(
    federation, monkeypatch
):
    sites = federation(3, names="abc", privacy=LOCAL)
    store = Ledger.store

    def before(site, round_):
        is_crashing = (site, round_) == ("a", 2)
        monkeypatch.setattr(Ledger, "store", (lambda *_: 1 / 0) if is_crashing else store)

    sites.before = before
    assert sites.run_study()["rounds_lost"] == 0
    assert sites.used() == {"a": 2, "b": 3, "c": 3}
    assert sites.charges() == each("abc", 3)


@pytest.mark.slow
@pytest.mark.parametrize("aggregation", ["local", "secure"])
def test_a_coordinator_restored_from_an_old_backup_makes_nobody_pay_again(federation, aggregation):
    sites = federation(7, names="abc", privacy={"aggregation": aggregation})
    backup = []

    def before(site, round_):
        checkpoint = sites.queue.next().folder / CHECKPOINT
        if (site, round_) == ("a", 2):
            backup.append(checkpoint.read_bytes())
        if (site, round_) == ("a", 7):
            checkpoint.write_bytes(backup[0])
            raise KeyboardInterrupt

    sites.before = before
    with pytest.raises(KeyboardInterrupt):
        sites.run_study()
    sites.before = lambda *_: None
    assert rounds_text(sites.restart()) == "2 of 7 rounds trained, 5 lost."
    assert sites.charges() == each("abc", 7)
