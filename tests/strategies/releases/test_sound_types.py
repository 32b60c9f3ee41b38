"""What the coordinator concludes from the noised counts of sound types."""

import numpy as np
import pytest

from sottovoce.resolver import load_study
from sottovoce.strategies.plan import plan_of
from sottovoce.strategies.releases.base import RunState
from sottovoce.strategies.releases.sound_types import SoundTypes

VOWELS = load_study("vowels")


def concluded(counts, noise):
    (release,) = SoundTypes.of_study(VOWELS)
    state = RunState(kept={release.name: {"total/counts": np.array(counts), "noise/counts": np.array(noise)}})
    return release.results(None, state, []).get("sound_types")


@pytest.mark.parametrize(
    ("counts", "noise", "expected"),
    [
        ([12, 200, -9], 8, ["vowel"]),
        ([100, 173, 5], 8, ["speech", "vowel"]),  # one sentence to three vowels
        ([3, 200, 2], 0, ["vowel"]),  # a few misclassified recordings
        ([18, 60, 0], 8, ["vowel"]),  # 18 could be the noise alone
        ([25, 10, -4], 8, None),
        ([0, 0, 0], 0, None),
    ],
)
def test_a_type_counts_if_it_is_common_and_clear_of_the_noise(counts, noise, expected):
    assert concluded(counts, noise) == expected


def test_a_lost_round_concludes_nothing():
    (release,) = SoundTypes.of_study(VOWELS)
    assert release.results(None, RunState(), []) == {}


def test_it_is_charged_and_only_where_the_gate_passes_more_than_speech():
    (part,) = [part for part in plan_of(VOWELS) if isinstance(part.release, SoundTypes)]
    assert part.noise_multiplier > 1 and part.charges
    assert not SoundTypes.of_study(load_study("default"))
