"""What a coordinator can learn from a round that is given up. Each check is also shown a broken site."""

from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest

from sottovoce.client import site as site_module
from sottovoce.privacy import masks
from sottovoce.privacy.ledger import Ledger
from sottovoce.protocol.messages import RefusedError, RoundRequest, unpacked
from sottovoce.strategies.plan import plan_of
from sottovoce.strategies.secure import SecureAggregation

MASKED_SIZE = 2**30  # in clip norms. A mask is far larger, and any honest value far smaller.


def flat(arrays):
    return np.concatenate([arrays[name] for name in sorted(arrays)], axis=None)


def looks_masked(words):
    return np.median(np.abs(masks.decoded(words))) > MASKED_SIZE


def replies_of(sites, round_):
    return {site: flat(arrays) for site, sent in sites.sent.items() for _, at, arrays in sent if at == round_}


def with_a_lost_round(sites):
    """Lose round 2 to a site that computes it and then dies. Round 3 has the same weights."""

    def after(site, round_, reply):
        if (site, round_) != ("d", 2):
            return reply
        sites.stop("d")
        return None

    sites.after = after
    assert sites.run_study()["rounds_lost"] == 1
    assert sites.roster_sizes()[:3] == [4, 4, 3]
    return sites


def request_for(sites, round_):
    ((roster, weights),) = sites.requests[0, round_]
    return RoundRequest(
        study=sites.study.digest(), part=0, round=round_ - 1, weights=unpacked(weights), roster=roster
    )


def answer_or_none(site, request):
    try:
        return flat(site.answer(request))
    except RefusedError:
        return None


@pytest.mark.slow
@pytest.mark.parametrize("is_broken", [False, True])
def test_a_given_up_round_is_never_answered_in_a_second_way(federation, monkeypatch, is_broken):
    sites = with_a_lost_round(federation(3))
    if is_broken:
        charge = Ledger.charge
        monkeypatch.setattr(
            Ledger, "charge", lambda *given, cap, **_: charge(*given, planned=100, cap=cap, once="")
        )
    original = request_for(sites, 2)
    without_the_dead = replace(original, roster=request_for(sites, 3).roster)
    other_weights = replace(original, weights={name: value + 1 for name, value in original.weights.items()})
    first = replies_of(sites, 2)["a"]
    assert np.array_equal(answer_or_none(sites.sites["a"], original), first)
    others = [answer_or_none(sites.sites["a"], request) for request in (without_the_dead, other_weights)]
    assert [reply is not None for reply in others] == [is_broken] * 2
    assert (sites.charges()["a"] == 3) != is_broken


@pytest.mark.parametrize("is_broken", [False, True])
def test_no_two_replies_share_a_mask_although_a_round_follows_with_the_same_weights_and_roster(
    federation, monkeypatch, is_broken
):
    if is_broken:
        monkeypatch.setattr(
            site_module, "context_of", lambda **facts: masks.context_of(**facts | {"round_number": 0})
        )
    sites = federation(3, names="abc")
    store = Ledger.store

    def before(site, round_):
        is_crashing = (site, round_) == ("c", 2)
        monkeypatch.setattr(Ledger, "store", (lambda *_: 1 / 0) if is_crashing else store)

    sites.before = before
    assert sites.run_study()["rounds_lost"] == 1
    assert sites.requests[0, 2] == sites.requests[0, 3]
    replies = [replies_of(sites, round_)["a"] for round_ in (1, 2, 3)]
    assert all(looks_masked(one - other) for one, other in combinations(replies, 2)) != is_broken


@pytest.mark.slow
@pytest.mark.parametrize("is_broken", [False, True])
def test_the_replies_to_a_given_up_round_open_no_sum(federation, monkeypatch, is_broken):
    if is_broken:  # masks that leave out the site which then dies
        shared_with = masks.Masks.shared_with

        def without_the_last(own, peer, count):
            is_skipped = own.roster[-1] in (peer, masks.public_key(own.private))
            return np.zeros(count, np.uint64) if is_skipped else shared_with(own, peer, count)

        monkeypatch.setattr(masks.Masks, "shared_with", without_the_last)
    replies = replies_of(with_a_lost_round(federation(3)), 2)
    received = [replies[site] for site in "abc"]
    sums = [sum(some) for size in (1, 2, 3) for some in combinations(received, size)]
    assert all(map(looks_masked, sums)) != is_broken


@pytest.mark.slow
@pytest.mark.parametrize("is_broken", [False, True])
def test_the_smaller_roster_that_follows_has_the_full_noise_without_a_colluders_share(
    federation, monkeypatch, is_broken
):
    if is_broken:  # shares that are sized for the roster of four
        share = SecureAggregation._share
        monkeypatch.setattr(SecureAggregation, "_share", lambda aggregation, _: share(aggregation, 4))
    sites = with_a_lost_round(federation(6))
    # The sites have no people, so a sum is all noise. Two of its three equal shares are the honest sites'.
    sums = np.concatenate([masks.decoded(sum(replies_of(sites, round_).values())) for round_ in (3, 4, 5, 6)])
    assert sums.size > 1000
    honest_noise = sums.std() * np.sqrt(2 / 3)
    assert (honest_noise > 0.92 * plan_of(sites.study)[0].noise_multiplier) != is_broken


@pytest.mark.slow
@pytest.mark.parametrize("is_broken", [False, True])
@pytest.mark.parametrize("size", [1, 2])
def test_a_site_refuses_to_mask_among_fewer_than_three(federation, monkeypatch, size, is_broken):
    if is_broken:
        monkeypatch.setattr(masks, "FEWEST_SITES", 1)
    sites = federation(names="abc")

    def before(site, round_):
        raise KeyboardInterrupt

    sites.before = before
    with pytest.raises(KeyboardInterrupt):
        sites.run_study()
    request = request_for(sites, 1)
    reply = answer_or_none(sites.sites["a"], replace(request, roster=request.roster[:size]))
    assert (reply is not None, sites.charges()["a"]) == (is_broken, int(is_broken))
