import numpy as np
import pytest
import torch
from scipy.special import ndtri

from sottovoce.privacy.randomness import Randomness, SeededRandomness


def test_only_a_seed_makes_the_noise_repeat():
    def drawn(source):
        np.random.seed(0)
        torch.manual_seed(0)
        return source.normal(4).tolist()

    assert drawn(Randomness()) != drawn(Randomness())
    assert (
        drawn(SeededRandomness(1, "a")) == drawn(SeededRandomness(1, "a")) != drawn(SeededRandomness(1, "b"))
    )


def test_noise_is_four_separate_draws_by_the_inverse_distribution():
    count = 40_001  # over two blocks
    uniform = SeededRandomness(0, "a").uniform(4 * count).reshape(4, count)
    assert SeededRandomness(0, "a").normal(count) == pytest.approx(ndtri(uniform).sum(axis=0) / 2, abs=1e-13)
    assert len(np.unique(Randomness().normal(count))) == count


@pytest.mark.parametrize(("byte", "end"), [(b"\0", 2.0**-53), (b"\xff", 1 - 2.0**-53)])
def test_the_most_extreme_bytes_give_finite_noise(monkeypatch, byte, end):
    monkeypatch.setattr(Randomness, "take", lambda _, count: byte * count)
    assert Randomness().uniform(1) == end and Randomness().normal(1) == pytest.approx(2 * ndtri(end))


def test_the_stream_is_chacha20_under_a_fresh_key_from_the_system(monkeypatch):
    asked = []
    monkeypatch.setattr("os.urandom", lambda count: asked.append(count) or bytes(count))
    randomness = Randomness()
    assert {randomness.take(8).hex() for _ in range(2)} == {"76b8e0ada0f13d90"}  # RFC 8439, A.1
    assert asked == [32, 32]
