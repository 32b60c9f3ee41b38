"""The presets of the plain and the private code, and the setting that trades hiding against accuracy."""

import pytest
import torch
import yaml

from sottovoce.errors import SottovoceError
from sottovoce.methods.build import build_learner, untrained_blocks
from sottovoce.resolver import load_study, resolve
from sottovoce.study.load import study_yaml

OWN_TASK = {"tasks": {"disorder": {"kind": "binary"}}, "front_end": {"gate": "voice"}}


@pytest.mark.parametrize("settings", [{}, OWN_TASK])
def test_the_two_codes_start_from_the_same_random_model_at_full_rank(settings):
    studies = [load_study({"extends": name} | settings) for name in ("plain-code", "private-code")]
    learners = [build_learner(study, study.task_names) for study in studies]
    plain, private = (learner.model.state_dict() for learner in learners)
    torch.testing.assert_close(plain, private, rtol=0, atol=0)
    assert torch.linalg.matrix_rank(plain["state.rows.shared.weight"]) == 32
    assert studies[0].privacy == studies[1].privacy
    assert untrained_blocks(studies[1], learners[1]) == []


def test_without_hiding_the_private_code_trains_exactly_as_the_plain_one():
    (plain,) = load_study("plain-code").stages
    (private,) = load_study({"extends": "private-code", "hiding": 0}).stages
    assert private.active == plain.active == {"task": 1}
    assert private.train["state"] == plain.train["state"]
    assert private.model_copy(update={"objectives": plain.objectives, "train": plain.train}) == plain


def test_hiding_scales_only_the_hiding_objectives_and_only_once():
    objectives = {"task": 1, "tmae": 1, "smoothness": 1, "vib": 1, "mine": 2, "ussd": 3, "opl": 4}
    study = load_study({"hiding": "0,5", "stages": [{"objectives": objectives}]})
    assert study.stages[0].objectives == objectives | {"vib": 0.5, "mine": 1, "ussd": 1.5, "opl": 2}
    assert resolve(study) == study
    assert load_study(yaml.safe_load(study_yaml(study))).digest() == study.digest()


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"extends": "plain-code", "hiding": 2}, "add extends: private-code"),
        (OWN_TASK | {"hiding": 2}, "no objective"),
        ({"hiding": 0, "stages": [{"objectives": {"vib": 1}}]}, "needs a weight above 0"),
        ({"hiding": 100, "stages": [{"objectives": {"vib": 1000}}]}, "none over 10000"),
        ({"extends": "private-code", "hiding": -1}, "hiding"),
        ({"extends": "private-code", "model": {"code": "narrow"}}, "shrinkage to 0"),
        ({"extends": "private-code", "model": {"head_width": 8}}, "shrinkage to 0"),
        ({"extends": "private-code", "model": {"state_norm": True}}, "shrinkage to 0"),
        ({"extends": "private-code", "model": {"fusion": True}}, "shrinkage to 0"),
    ],
)
def test_a_setting_that_would_hide_less_than_it_says_is_refused(settings, said):
    with pytest.raises(SottovoceError, match=said):
        load_study(settings)
