"""Small studies."""

import math

from sottovoce.resolver import resolve
from sottovoce.study.schema import Study

ONLY_GRADIENTS = {
    "aggregation": "local",
    "calibration": 0,
    "cohort_table": 0,
    "site_counts": 0,
    "sound_types": 0,
    "private_evaluation": False,
}
NOISELESS = {"privacy": {"epsilon": math.inf}, "seed": 0}


def quick_study(*, stage=None, privacy=None, **settings):
    """Three rounds of the task alone, with local noise and no other release."""
    usual_stage = {
        "rounds": 3,
        "windows_per_person": 8,
        "objectives": {"task": 1},
        "train": {"state": 1, "heads": 1},
    }
    usual = {"stages": [usual_stage | (stage or {})], "privacy": ONLY_GRADIENTS | (privacy or {})}
    return resolve(Study.model_validate(usual | settings))


def compact_study(**settings):
    """A ``quick_study`` on the smallest encoder, for a test that builds many sites."""
    return quick_study(model={"backbone": "compact"}, **settings)
