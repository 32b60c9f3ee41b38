"""What a whole simulation says of its own privacy."""

import io
import json
import math
import zipfile
from dataclasses import replace

import pytest

from sottovoce.errors import SottovoceError
from sottovoce.evaluation.report import report_html, report_json
from sottovoce.privacy.accounting import Release
from sottovoce.runtime.bundle import read_bundle
from sottovoce.runtime.card import model_card
from sottovoce.simulations.simulate import simulate
from tests.support.cli import sottovoce
from tests.support.ledgers import independent_epsilon
from tests.support.studies import NOISELESS, compact_study, quick_study

pytestmark = pytest.mark.usefixtures("brief_attackers")

ASSUMPTION = "The trusted epsilon assumes that at most 1 other site colludes with the coordinator."


def test_the_statement_the_report_and_the_card_give_both_epsilons_and_the_assumption(small_cohort):
    study = compact_study(sites=3, holdout=0, privacy={"aggregation": "secure", "calibration": 0.1})
    outcome = simulate(study, [small_cohort])
    stated, bundle = outcome.report["privacy"], read_bundle(io.BytesIO(outcome.bundle), "bundle")
    assert bundle.privacy == stated and stated["assumption"] == ASSUMPTION
    assert len(stated["sites"]) == 3
    for site in stated["sites"]:
        assert site["trusted_epsilon"] == stated["trusted_epsilon"] == pytest.approx(3, abs=1e-4)
        assert site["epsilon"] == stated["epsilon"] == pytest.approx(4.46, abs=0.005)
        assert [release["steps"] for release in site["releases"]] == [3, 1]
        for own, shared in zip(site["releases"], site["trusted_releases"], strict=True):
            assert shared["noise_multiplier"] == pytest.approx(own["noise_multiplier"] * math.sqrt(2))
    card = model_card(stated, {}, bundle.scorer.settings, "speech")
    for text in (card, report_html(outcome.report, "").decode()):
        assert "trusted epsilon 3 and no-trust epsilon 4.47" in text and ASSUMPTION in text


@pytest.mark.parametrize(
    ("sites", "privacy", "said"),
    [
        (2, {}, "needs 3 to 30 sites, and there are 2.*--aggregation local"),
        (3, {"colluders": 2}, "needs 4 to 30 sites, and there are 3.*lower privacy.colluders"),
        (4, {"largest_roster": 3}, "There are 4 sites, and privacy.largest_roster is 3"),
    ],
)
def test_a_federation_that_the_protocol_does_not_fit_is_refused(small_cohort, sites, privacy, said):
    with pytest.raises(SottovoceError, match=said):
        simulate(compact_study(sites=sites, privacy={"aggregation": "secure"} | privacy), [small_cohort])


def test_the_reports_epsilon_can_be_recomputed_from_the_report_alone(small_cohort):
    first = compact_study().stages[0]
    second = first.model_copy(update={"name": "sampled", "rounds": 6, "sample_rate": 0.4, "share": 2.0})
    study = compact_study(sites=2, holdout=0, privacy={"max_sites_per_participant": 2}, voting={"seeds": 2})
    outcome = simulate(study.model_copy(update={"stages": (first, second)}), [small_cohort])
    privacy = json.loads(report_json(outcome.report))["privacy"]
    each = [[Release(**release) for release in site["releases"]] for site in privacy["sites"]]
    assert [[release.steps for release in releases] for releases in each] == [[3, 6, 3, 6]] * 2
    for site, releases in zip(privacy["sites"], each, strict=True):
        assert site["epsilon"] == pytest.approx(independent_epsilon(releases, site["delta"]), rel=0.02)
    assert privacy["epsilon"] == pytest.approx(independent_epsilon(each[0] + each[1], 1e-5), rel=0.02)
    assert privacy["epsilon"] > 4 and "up to 2 sites" in privacy["summary"]


def test_private_evaluation_reaches_the_report_and_the_statement(small_cohort):
    study = compact_study(sites=2, holdout=0.5, privacy={"private_evaluation": True})
    outcome = simulate(study, [small_cohort])
    report = outcome.report
    assert report["private_results"]["depression"]["noise"] == pytest.approx(1.3906 * 2, rel=1e-4)
    assert [round(site["held_out"]["epsilon"], 3) for site in report["privacy"]["sites"]] == [3, 3]
    assert b"Privately evaluated" in report_html(report, "")
    stated = read_bundle(io.BytesIO(outcome.bundle), "bundle").privacy
    assert stated == report["privacy"] and stated["ledger"] == "throwaway"
    assert all(
        stated[key]
        for key in ("unit", "neighbours", "epsilon", "delta", "accountant", "trusted", "not_covered")
    )


def test_without_noise_private_evaluation_gives_the_exact_figures(small_cohort):
    privacy = {"epsilon": math.inf, "private_evaluation": True}
    report = simulate(quick_study(sites=2, holdout=0.8, privacy=privacy, seed=0), [small_cohort]).report
    private, exact = report["private_results"]["depression"], report["results"]["depression"]
    assert private["people"] == exact["people"] > 6
    assert private["figures"]["macro_f1"]["value"] == pytest.approx(exact["figures"]["model"]["macro_f1"])


@pytest.mark.parametrize("is_guarded", [True, False])
def test_a_site_name_from_the_data_is_nowhere_in_the_bundle(small_cohort, monkeypatch, is_guarded):
    if not is_guarded:
        monkeypatch.setattr("sottovoce.simulations.simulate.without_site_names", lambda privacy: privacy)
    wards = ["Ward 9 forensic", "Ward 2"] * 2
    people = [replace(one, site=ward) for one, ward in zip(small_cohort.participants, wards, strict=False)]
    study = compact_study(holdout=0, privacy={"private_evaluation": True, "cohort_table": 0.1})
    outcome = simulate(study, [replace(small_cohort, participants=tuple(people))])
    with zipfile.ZipFile(io.BytesIO(outcome.bundle)) as bundle:
        assert all(b"forensic" not in bundle.read(name) for name in bundle.namelist()) == is_guarded


def test_one_more_simulation_does_not_make_a_model_without_a_guarantee_fit_to_submit(small_cohort, tmp_path):
    cohort = replace(small_cohort, participants=small_cohort.participants[:3])
    model = tmp_path / "model.sottovoce"
    model.write_bytes(simulate(compact_study(sites=1, holdout=0, **NOISELESS), [cohort]).bundle)
    model.write_bytes(
        simulate(quick_study(sites=1, holdout=0, model={"weights": str(model)}), [cohort]).bundle
    )
    (tmp_path / "next.yaml").write_text(f"model: {{weights: {model}}}")
    server = ("--server", tmp_path / "server")
    sottovoce("server", "init", "--host", "127.0.0.1", *server)
    sottovoce("server", "invite", "north", *server)
    refused = sottovoce("server", "submit", tmp_path / "next.yaml", *server)
    assert refused.status == 1 and "has no DP guarantee" in refused.err
    assert sottovoce("server", "submit", tmp_path / "next.yaml", "--start-is-public", *server).status == 0
