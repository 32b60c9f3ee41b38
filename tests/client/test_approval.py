"""An offer is data from outside: it cannot make a site read, fetch or run what was not approved."""

import json
from dataclasses import replace

import pytest
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from sottovoce.client import approval
from sottovoce.client.approval_text import described
from sottovoce.client.connection import Connection
from sottovoce.client.decisions import Decisions, chosen
from sottovoce.client.peers import pin, set_rules
from sottovoce.errors import SottovoceError
from sottovoce.models.encoders.registry import ENCODERS
from sottovoce.models.public import COMPACT
from sottovoce.privacy.masks import public_key
from sottovoce.protocol.route import Route
from sottovoce.protocol.sites import sha256
from sottovoce.study.schema import Study
from tests.support.offers import STAGE, approve, connect, joined_site, offer_of

SHIPPED = COMPACT.path


@pytest.fixture
def site(tmp_path, monkeypatch):
    return joined_site(tmp_path, monkeypatch)


def test_the_description_says_what_is_used_done_sent_and_spent(site):
    text = " ".join(
        described(site, offer_of(stages=[STAGE | {"objectives": {"task": 1, "mine": 1}}])).split()
    )
    used = "labels for agitation and depression; sex and age; phq8, only as 10 or more."
    for fact in (used, "task: learn", "each of 3 rounds"):
        assert fact in text
    assert "from 0.00 to 3.00, of a cap of 8" in text and "transcripts" not in text and "awaiting" in text
    assert "clip_norm: 0.15" in described(site, offer_of(), settings=True)
    assert "\x1b" not in described(site, offer_of(name="\x1b[2Jharmless\u202e"), settings=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("offer", "said"),
    [
        (replace(offer_of(privacy={"epsilon": 7}), settings=offer_of().settings), "do not have that hash"),
        (replace(offer_of(), settings="[" * 100_000), "cannot be used"),
        (replace(offer_of(), settings="[]"), "cannot be used"),
        (replace(offer_of(), settings='{"plugin": "code.py"}'), "cannot be used"),
        (replace(offer_of(), public_weights="0" * 64), "public weights are not those"),
        (offer_of(model={"weights": str(SHIPPED)}), "names a file on this machine"),
        (offer_of(stages=[{"objectives": {"theirs": 1}}]), "Code is never taken"),
        (offer_of(privacy={"epsilon": float("inf")}), "it has no noise"),
        (offer_of(seed=1), "it has a seed"),
        (
            offer_of(stages=[{"sample_rate": 0.05, "rounds": 3}], privacy={"calibration": 0}),
            "no credit for sampling",
        ),
        (offer_of(privacy={"epsilon": 9}), "lifetime epsilon of 8"),
    ],
)
def test_an_unfit_offer_is_shown_as_refused_and_cannot_be_approved(site, offer, said):
    assert said in " ".join(described(site, offer).split())
    with pytest.raises(SottovoceError, match=said):
        approve(site, offer)
    assert not Decisions(site.path).all()


@pytest.mark.parametrize(
    "changes",
    [
        {"voting": {"text_model": "theirs"}},
        {"front_end": {"input": "wav2vec2", "wav2vec2_model": "theirs"}},
        {"stages": [{"objectives": {"mine": 1}}], "methods": {"mine": {"text_model": "theirs"}}},
        {"stages": [{"objectives": {"mine": 1}}], "methods": {"mine": {"source": "transcripts"}}},
        {"stages": [{"objectives": {"ussd": 1}}], "methods": {"ussd": {"speaker_model": "ecapa"}}},
    ],
)
def test_no_outside_model_is_touched_until_it_is_allowed_by_name(site, monkeypatch, changes):
    def touched(*_):
        raise LookupError

    monkeypatch.setattr(approval, "runnable", touched)
    offer = offer_of(**changes)
    (name,) = approval.models_to_fetch(Study.model_validate(json.loads(offer.settings)))
    assert f"Fetches     {name}" in described(site, offer)
    with pytest.raises(SottovoceError, match="--allow-model"):
        approve(site, offer, "another")
    with pytest.raises(LookupError):
        approve(site, offer, name)


def test_a_weights_file_is_fetched_once_and_checked_by_hash_at_every_use(site):
    offer = offer_of(model={"backbone": "compact", "weights": sha256(weights := SHIPPED.read_bytes())})
    site.served += [weights, weights + b" "]
    with pytest.raises(SottovoceError, match="other weights"):
        approve(site, offer)
    assert approve(site, offer).digest() == approve(site, offer).digest() == offer.study
    stored = site.path / "weights" / sha256(weights)
    stored.write_bytes(weights[:-2] + b"\1\1")
    with pytest.raises(SottovoceError, match="not the same here"):
        approval.runnable(site.path, offer)


def test_an_approval_holds_for_one_study_from_one_coordinator(site):
    approve(site, offer := offer_of())
    decisions = Decisions(site.path)
    assert decisions.on(offer.study).approved and not decisions.on(offer_of(name="changed").study)
    assert not decisions.on(f"../studies/{offer.study}") and not decisions.on(None)
    connect(site)
    assert not decisions.on(offer.study)


def test_a_hash_may_be_pasted_untidily_but_not_shortened():
    offer = offer_of()
    assert chosen([offer], f" '{offer.study[:16]}\n{offer.study[16:32].upper()}' ") == offer
    for given, said in [(offer.study[:31], "all 32 digits"), ("0" * 32, "has a new one")]:
        with pytest.raises(SottovoceError, match=said):
            chosen([offer], given)


def test_a_secure_study_is_described_with_both_epsilons_both_caps_and_the_assumption(site, small_manifest):
    offer = offer_of(privacy={"aggregation": "secure", "colluders": 2, "largest_roster": 7})
    with pytest.raises(SottovoceError, match="no peer is pinned"):
        approve(site, offer)
    pin(site, [f"{name}={public_key(X25519PrivateKey.generate())}" for name in ("north", "south")])
    set_rules(site, lifetime_epsilon=25)
    approve(site, offer)
    text = " ".join(described(site, offer, corpus=small_manifest).split())
    for fact in (
        "a share of the noise",
        "Trusted epsilon 3 and no-trust epsilon 7.67",
        "trusted total goes from 0.00 to 3.00, of a cap of 8.",
        "no-trust total goes from 0.00 to 7.67, of a cap of 25.",
        "at most 2 other sites collude with the coordinator",
        "totals follow this site's policy. The trusted epsilon assumes that at most 1 other site colludes",
        "phq8, only as 10 or more",
        "Pinned here: north, south.",
        "Its tables suit the study.",
    ):
        assert fact in text
    twice = offer_of(privacy={"aggregation": "secure", "largest_roster": 3, "max_sites_per_participant": 2})
    assert "Someone at 2 sites has trusted epsilon 6.7" in " ".join(described(site, twice).split())


def test_an_offer_pins_the_weights_of_the_encoder_that_it_uses(site):
    whisper = offer_of()
    of_compact_alone = offer_of(model={"backbone": "compact"}).public_weights
    assert sha256(ENCODERS["whisper-tiny"].weights[0].path.read_bytes()) in whisper.public_weights
    with pytest.raises(SottovoceError, match="public weights are not those"):
        approve(site, replace(whisper, public_weights=of_compact_alone))
    approve(site, whisper)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("allowed", "cause"),
    [("depression", "The policy does not allow disorder"), ("disorder", "No recording of")],
)
def test_a_study_that_would_read_no_label_says_so_first_and_needs_a_flag(clinic, monkeypatch, allowed, cause):
    connect(clinic.folder)
    set_rules(clinic.folder, tasks=(allowed,))
    offer = offer_of(tasks={"disorder": {"kind": "binary"}})
    monkeypatch.setattr(Connection, "offers", lambda _: [offer])
    monkeypatch.setattr(Route, "ask", lambda *_: {})
    clinic.people()
    shown = " ".join(clinic.run("approve").split())
    assert shown.startswith("NO LABELS") and cause in shown and "suit the study" not in shown
    assert "add --without-labels" in clinic.refusal("approve", offer.study)
    assert Decisions(clinic.path).on(offer.study) is None
    assert "(approved)" in clinic.run("approve", offer.study, "--without-labels")

    set_rules(clinic.folder, tasks=("disorder",))
    clinic.save([row | {"disorder": row["depression"]} for row in clinic.rows])
    assert "NO LABELS" not in clinic.run("approve", offer.study)
