"""The estimator, on data whose mutual information is known."""

import numpy as np
import pytest
import torch
from scipy.integrate import quad
from scipy.stats import norm

from sottovoce.methods.critic import (
    BilinearCritic,
    Critic,
    MlpCritic,
    sentence_coordinates,
    spectrally_normed,
)

WIDTH = 4
BANK = sentence_coordinates(torch.eye(2), WIDTH)


def true_information(shift):
    """Between a fair sign s and a draw from N(s x shift, 1), in nats."""
    return np.log(2) - quad(lambda z: norm.pdf(z - shift) * np.logaddexp(0, -2 * shift * z), -12, 12)[0]


def estimated(draw, *, time_aware, bilinear=False):
    if bilinear:
        critic = BilinearCritic(WIDTH, time_aware=time_aware)
    else:
        critic = MlpCritic(WIDTH, [32, 16], time_aware=time_aware)
    optimizer = torch.optim.Adam(critic.parameters(), 2e-2 if bilinear else 3e-3)

    def estimate(count):
        own = torch.randint(2, (count,))
        return critic.estimate(draw(2.0 * own - 1), BANK, torch.eye(2, dtype=torch.bool)[own]).mean()

    for _ in range(300):
        optimizer.zero_grad()
        (-estimate(256)).backward()
        optimizer.step()
    return estimate(20_000).item()


@pytest.mark.slow
@pytest.mark.parametrize(("time_aware", "bilinear"), [(True, False), (False, False), (True, True)])
@pytest.mark.parametrize("shift", [0, 0.5, 1.5])
def test_it_finds_the_known_information(shift, time_aware, bilinear):
    def draw(signs):
        sequences = torch.randn(len(signs), 4, WIDTH)
        sequences[..., 0] += shift * signs[:, None]
        return sequences

    found = estimated(draw, time_aware=time_aware, bilinear=bilinear)
    assert found == pytest.approx(true_information(2 * shift), abs=0.03)


@pytest.mark.slow
def test_attention_finds_one_telling_frame_that_the_mean_loses():
    def draw(signs):
        sequences = torch.randn(len(signs), 32, WIDTH)
        sequences[torch.arange(len(signs)), torch.randint(32, signs.shape), 0] = 6 * signs
        return sequences

    assert estimated(draw, time_aware=True) > estimated(draw, time_aware=False) + 0.15


def test_pooling_by_the_true_sentence_would_invent_information(monkeypatch):
    """The paper's form, as a broken variant: the zero-information check must be able to fail."""
    honest = Critic.estimate

    def leaky(self, sequences, bank, own):
        pooled = self._contexts(sequences, bank)[own]
        return honest(self, pooled[:, None], bank, own)

    monkeypatch.setattr(Critic, "estimate", leaky)
    assert estimated(lambda signs: torch.randn(len(signs), 16, WIDTH), time_aware=True) > 0.3


def test_a_person_of_whom_nothing_is_known_adds_exactly_nothing():
    critic = MlpCritic(WIDTH, [8], time_aware=True)
    torch.nn.init.normal_(critic.last)
    sequences = torch.randn(3, 5, WIDTH, requires_grad=True)
    estimate = critic.estimate(sequences, BANK, torch.ones(3, 2, dtype=torch.bool)).sum()
    estimate.backward()
    assert estimate == 0
    assert not sequences.grad.any()
    assert not critic.last.grad.any()


def test_no_layer_stretches():
    assert torch.linalg.matrix_norm(spectrally_normed(5 * torch.randn(7, 9)), 2) == pytest.approx(1, abs=1e-5)
