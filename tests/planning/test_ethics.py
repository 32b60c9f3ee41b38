"""The description for an ethics board follows the study's settings."""

from sottovoce.planning.ethics import ethics_description
from sottovoce.resolver import load_study

OWN_TASK = {"tasks": {"disorder": {"kind": "binary"}}}


def described(sites, **settings):
    return ethics_description(load_study(OWN_TASK | settings), sites).partition("## Every setting")[0]


def test_it_states_both_epsilons_and_every_release_of_a_default_study():
    text = described(7)
    assert "trusted epsilon 2.8" in text and "no-trust epsilon 8," in text
    assert "In each of 60 rounds" in text and text.count("- Once, ") == 4
    assert "fit under it is 1." in text


def test_it_follows_the_settings():
    privacy = {"epsilon": 1, "private_evaluation": False, "cohort_table": 0}
    text = described(2, privacy=privacy, stages=[{"rounds": 5}], name="<b>*ward*")
    assert "at epsilon 1," in text and "secure aggregation" not in text
    assert "In each of 5 rounds" in text and text.count("- Once, ") == 2
    assert r"\<b\>\*ward\*" in text


def test_a_study_without_noise_claims_no_guarantee():
    text = described(3, privacy={"epsilon": "inf"})
    assert "no privacy guarantee" in text and "with noise added" not in text and "ledger" not in text
