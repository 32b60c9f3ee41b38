"""Keys, masks and fixed-point numbers."""

import numpy as np
import pytest

from sottovoce.privacy.masks import Masks, decoded, encoded, key_fault
from tests.support.ledgers import KEYS, PRIVATE_KEYS

PRIME = 2**255 - 19


def spelt(number):
    return number.to_bytes(32, "little").hex()


@pytest.mark.parametrize("sites", [2, 3, 30])
def test_masks_cancel_exactly_and_only_in_the_whole_sum(sites):
    values = np.random.default_rng(0).normal(0, 100, (sites, 50))
    replies = [
        Masks(private=private, roster=KEYS[:sites], context=bytes(32)).applied(encoded(row))
        for private, row in zip(PRIVATE_KEYS, values, strict=False)
    ]
    assert decoded(np.sum(replies, axis=0)).tolist() == (np.rint(values * 2**24).sum(axis=0) / 2**24).tolist()
    assert np.abs(decoded(np.sum(replies[1:], axis=0))).min() > 1e6


def test_values_beyond_the_range_wrap_without_an_error():
    values = np.array([2**-25 * 3, -(2.0**39), 2.0**39, 2.0**40 + 1, -(2.0**40) - 1, 1e200])
    with np.errstate(all="raise"):
        assert decoded(encoded(values)).tolist() == [2**-23, -(2**39), -(2**39), 1, -1, 0]


@pytest.mark.parametrize(
    ("key", "fault"),
    [
        (KEYS[0], "twice"),
        (spelt(int.from_bytes(bytes.fromhex(KEYS[0]), "little") + 2**255), "twice"),  # the top bit is ignored
        *((spelt(point), "low order") for point in (0, 1, PRIME - 1, PRIME, PRIME + 1)),
        ("e0eb7a7c3b41b8ae1656e3faf19fc46ada098deb9c32b1fd866205165f49b800", "low order"),  # of order 8
        (KEYS[1][:-2], "64 hex digits"),
    ],
)
def test_a_key_that_would_weaken_the_masks_is_named(key, fault):
    assert key_fault(KEYS) is None and fault in key_fault([KEYS[0], key])
