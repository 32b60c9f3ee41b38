import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from sottovoce.edge.flags import ENOUGH_TICKS, HYSTERESIS, FlagDetector, FlagRules


def flags(excesses):
    detector, raised = FlagDetector(FlagRules()), []
    for tick, excess in enumerate(excesses):
        detector.add(5 * tick, excess)
        raised.append(detector.raised)
    return raised


def test_the_flag_rises_once_half_of_the_last_thirty_minutes_is_over_the_threshold():
    assert flags([-0.5] * 1000 + [0.4] * 400).index(True) == 1000 + 180


def test_a_short_outburst_raises_nothing():
    assert not any(flags([-0.4] * 400 + [3.0] * 170 + [-0.4] * 400))


def test_it_takes_enough_speech_within_one_window():
    assert flags([1.0] * 100).index(True) == ENOUGH_TICKS - 1
    assert not any(flags(([1.0] + [None] * 6) * 300))


def test_a_median_that_hovers_at_the_threshold_makes_one_flag():
    hovering = ([0.05] * 400 + [0.01 - HYSTERESIS] * 400) * 3
    raised = flags([*hovering, *[-0.01 - HYSTERESIS] * 400])
    assert np.abs(np.diff(np.array(raised, int))).sum() == 2
    assert (raised[len(hovering)], raised[-1]) == (True, False)


def test_silence_is_unknown_and_so_does_not_lower_a_flag():
    detector = FlagDetector(FlagRules())
    for tick, excess in enumerate([1.0] * 100 + [None] * 1000):
        detector.add(5 * tick, excess)
    assert (detector.raised, detector.median_excess) == (True, None)


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.integers(0, 1 << 30), st.integers(1, 900), st.floats(0, 0.9))
def test_the_median_is_that_of_the_voiced_ticks_of_the_last_thirty_minutes(seed, count, silent):
    rng, detector = np.random.default_rng(seed), FlagDetector(FlagRules())
    values = [None if rng.random() < silent else rng.normal() for _ in range(count)]
    for tick, value in enumerate(values):
        detector.add(5 * tick, value)
    voiced = [value for value in values[-360:] if value is not None]
    assert detector.median_excess == (np.median(voiced) if len(voiced) >= ENOUGH_TICKS else None)
