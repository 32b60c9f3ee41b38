from itertools import groupby

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sottovoce.edge.flags import ENOUGH_TICKS, HYSTERESIS, FlagDetector, FlagRules

MINUTE = 12
CALM, ANGRY, SILENT = [-0.4], [0.4], [None]
both_rules = pytest.mark.parametrize("rule", ["cusum", "median"])


def flags(excesses, modulation_db=None, **rules):
    detector = FlagDetector(FlagRules(**rules))
    raised = []
    for tick, excess in enumerate(excesses):
        detector.add(5 * tick, excess, modulation_db)
        raised.append(detector.raised)
    return raised


def count(raised):
    return sum(up for up, _ in groupby(raised))


@pytest.mark.parametrize("minutes", [2, 5, 30])
def test_the_shortest_episode_is_flagged_however_long_the_calm_before_it(minutes):
    three_in_four = (CALM + ANGRY * 3) * (minutes * MINUTE // 4 + 1)
    assert any(flags(CALM * 1000 + three_in_four, episode_minutes=minutes))
    unbroken = flags(CALM * 1000 + ANGRY * minutes * MINUTE, episode_minutes=minutes)
    assert unbroken.index(True) == 1000 + minutes * MINUTE // 2 - 1


def test_a_short_outburst_raises_nothing_however_loud():
    assert not any(flags((CALM * 100 + [3.0] * 2 * MINUTE) * 5))


def test_strong_ticks_outweigh_as_many_calm_ones_but_never_hasten_a_flag():
    strong = [2.0]
    assert not any(flags((ANGRY + CALM) * 500))
    assert flags((strong + CALM) * 500).index(True) == 2 * 29
    assert flags(strong * 100).index(True) == flags(ANGRY * 100).index(True)
    assert not any(flags((strong + SILENT * 7) * 300))
    assert not flags(strong * 2000 + CALM * 34)[-1]


def test_a_smaller_rise_counts_across_a_room_but_not_under_the_papers_rule_or_a_fixed_threshold():
    just_under = [-0.05] * 400
    assert any(flags(just_under, modulation_db=17))
    assert not any(flags(just_under, modulation_db=25))
    assert not any(flags([-0.15] * 400, modulation_db=5))
    assert not any(flags(just_under, modulation_db=17, rule="median"))
    assert not any(flags(just_under, modulation_db=17, fixed_threshold=2.5))


def test_pauses_slow_a_flag_and_scattered_ticks_never_add_up_to_one():
    assert any(flags((ANGRY + SILENT) * 4 * MINUTE))
    assert not any(flags((ANGRY + SILENT * 7) * 300))


def test_the_stated_run_length_is_that_of_the_detector():
    rules = FlagRules(episode_minutes=2)
    rng = np.random.default_rng(0)
    lengths = []
    for _ in range(150):
        detector = FlagDetector(rules)
        ticks = 0
        while not detector.raised:
            ticks += 1
            detector.add(5 * ticks, 0.45 - rng.random())
        lengths.append(ticks)
    assert np.mean(lengths) == pytest.approx(rules.ticks_to_a_false_flag(0.45), rel=0.2)


@both_rules
@pytest.mark.parametrize("between", [CALM, SILENT])
def test_a_flag_ends_after_calm_or_sleep_and_agitation_that_returns_raises_another(rule, between):
    raised = flags(ANGRY * 100 + between * 31 * MINUTE + ANGRY * 250, rule=rule)
    assert (count(raised), raised[-1]) == (2, True)


def test_a_flag_outlasts_a_short_silence_and_ends_soon_after_even_a_long_episode():
    assert all(flags(ANGRY * 100 + SILENT * 14 * MINUTE)[29:])
    assert not flags(ANGRY * 100 + SILENT * 16 * MINUTE)[-1]
    assert not flags(ANGRY * 2000 + CALM * 30)[-1]


@both_rules
def test_a_wearer_who_hovers_at_the_threshold_makes_one_flag(rule):
    hovering = ([0.05] * 400 + [0.01 - HYSTERESIS] * 400) * 2
    raised = flags(hovering + [-0.01 - HYSTERESIS] * 400, rule=rule)
    assert (count(raised), raised[len(hovering)], raised[-1]) == (1, True, False)


def test_the_median_rule_needs_half_of_thirty_minutes_and_enough_speech():
    assert flags([-0.5] * 1000 + ANGRY * 400, rule="median").index(True) == 1000 + 180
    assert flags(ANGRY * 100, rule="median").index(True) == ENOUGH_TICKS - 1
    assert not any(flags((ANGRY + SILENT * 6) * 300, rule="median"))


def test_a_new_margin_applies_to_the_medians_whole_window_at_once():
    detector = FlagDetector(FlagRules(rule="median"))
    for tick in range(100):
        detector.add(5 * tick, -0.1)
    assert not detector.raised
    detector.set_rules(FlagRules(rule="median", margin=FlagRules().margin - 0.2))
    detector.add(500, None)
    assert (detector.raised, detector.median_excess) == (True, pytest.approx(0.1))


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.integers(0, 1 << 30), st.integers(1, 900), st.floats(0, 0.9))
def test_the_median_is_that_of_the_voiced_ticks_of_the_last_thirty_minutes(seed, count, silent):
    rng, detector = np.random.default_rng(seed), FlagDetector(FlagRules())
    values = [None if rng.random() < silent else rng.normal() for _ in range(count)]
    for tick, value in enumerate(values):
        detector.add(5 * tick, value)
    voiced = [value for value in values[-360:] if value is not None]
    assert detector.median_excess == (np.median(voiced) if len(voiced) >= ENOUGH_TICKS else None)
