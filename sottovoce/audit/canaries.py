"""Whole participants as canaries, after Steinke, Nasr and Jagielski (2023).

A coin decides whether each canary joins. Each has several clips and a huge gradient on a weight of its
own. An attacker who reads the replies then guesses the coins, and their success bounds epsilon from below.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from scipy import stats
from scipy.optimize import brentq
from scipy.special import expit
from torch import Tensor, nn

from sottovoce.audit.rig import (
    DECLARED_SIZE,
    FALSE_ALARM,
    Check,
    Rig,
    nudged_weights,
    repeated,
    varied,
)
from sottovoce.corpora.speech import Speaker
from sottovoce.methods.objective import OBJECTIVES, Objective, ParticipantAudio, Person, Settings, Setup
from sottovoce.privacy.accounting import gaussian_noise
from sottovoce.study.schema import ModelSettings, Stage, Study, Voting

_CANARIES = 1000
_GUESSES = 100
_CLIPS = 3
_ROUNDS = 4
_SAMPLED_CANARIES, _SAMPLED_ROUNDS = 100, 16
_OVERSIZE = 1e3
CANARY = "audit_canary"
LARGEST_DELTA = 1e-5  # a larger one would excuse almost any number of right guesses


class _Canary(Objective):
    """Pushes hard on the one weight that a participant's id names."""

    uses_steps = False

    def __init__(self, settings: Settings, setup: Setup) -> None:
        super().__init__(settings, setup)
        self.marks = nn.Parameter(torch.zeros(_CANARIES))

    def describe(self, heard: ParticipantAudio) -> np.ndarray:
        return np.full((len(heard.participant.recordings), 1), int(heard.participant.id))

    def loss(self, person: Person) -> Tensor:
        return _OVERSIZE * self.marks.gather(0, person.facts[:, 0].long()).mean()


def canary_check(study: Study, epsilon: float, rig: Rig, name: str) -> Check:
    """Attack a run at this epsilon. It fails if the attacker does better than the epsilon allows."""
    delta, joined = min(study.privacy.delta, LARGEST_DELTA), coin_flips()
    attacked = varied(study, privacy={"epsilon": epsilon, "delta": delta})
    scores = _replies(attacked, rig, np.flatnonzero(joined), rounds=_ROUNDS, rate=1.0).sum(axis=0)
    return judged_attack(name, scores, joined, epsilon, delta)


def coin_flips() -> np.ndarray:
    """Return whether each canary joins."""
    return np.random.default_rng().random(_CANARIES) < 0.5


def judged_attack(name: str, scores: np.ndarray, joined: np.ndarray, epsilon: float, delta: float) -> Check:
    """Guess from each canary's score whether it joined, and compare the success with a claim."""
    ranked, half = joined[np.argsort(scores)], _GUESSES // 2
    right = int(ranked[-half:].sum() + (~ranked[:half]).sum())
    found, allowed = _separation(scores, joined), 1 / gaussian_noise(epsilon, delta)
    scale = math.sqrt(joined.sum() * (~joined).sum() / _CANARIES)
    passed = stats.binom.sf(
        right - 1, _GUESSES, expit(epsilon)
    ) > FALSE_ALARM and found * scale <= stats.nct.isf(FALSE_ALARM, _CANARIES - 2, allowed * scale)
    return Check(
        name,
        bool(passed),
        f"{right} of {_GUESSES} guesses about {_CANARIES:,} canary participants were right, so epsilon is at "
        f"least {epsilon_lower_bound(right, delta):.2f} with 95% confidence; {epsilon:.3g} is claimed. "
        f"The two groups stand {found:.2f} +- {1 / scale:.2f} deviations apart, "
        f"and the claim allows {allowed:.2f}.",
    )


def sampling_check(study: Study, rig: Rig, name: str) -> Check:
    """With the noise off, see who took part. It also shows that the attack above would hear a canary."""
    rate = min(stage.sample_rate for stage in study.stages)
    exact = varied(study, privacy={"epsilon": math.inf})
    heard = _replies(exact, rig, np.arange(_SAMPLED_CANARIES), rounds=_SAMPLED_ROUNDS, rate=rate)
    took_part = heard[:, :_SAMPLED_CANARIES] > 0.5
    whole = np.allclose(heard, np.pad(took_part, ((0, 0), (0, _CANARIES - _SAMPLED_CANARIES))), atol=1e-4)
    twice = took_part[::2] & took_part[1::2]
    fair = all(
        stats.binomtest(int(drawn.sum()), drawn.size, chance).pvalue > FALSE_ALARM
        for drawn, chance in ((took_part, rate), (twice, rate**2))
    )
    return Check(
        name,
        bool(whole and fair),
        f"Canaries took part in {took_part.mean():.1%} of rounds, where {rate:.1%} is charged, and in "
        f"{twice.mean():.1%} of pairs of rounds. The largest contribution was {heard.max():.4f} clip norms.",
    )


def epsilon_lower_bound(right: int, delta: float, doubt: float = 0.05) -> float:
    """Return the largest epsilon that this many right guesses rule out."""

    def chance(epsilon: float) -> float:
        guesses, short = stats.binom(_GUESSES, expit(epsilon)), np.arange(1, right + 1)
        near = np.cumsum(guesses.pmf(right - short)) / short
        return float(guesses.sf(right - 1) + 2 * _CANARIES * delta * near.max(initial=0))

    return 0.0 if chance(0) >= doubt else float(brentq(lambda epsilon: chance(epsilon) - doubt, 0, 20))


def _separation(scores: np.ndarray, joined: np.ndarray) -> float:
    inside, outside = scores[joined], scores[~joined]
    variance = (inside.var() * len(inside) + outside.var() * len(outside)) / (len(scores) - 2)
    return float((inside.mean() - outside.mean()) / max(math.sqrt(variance), 1e-6))


def canaries(rig: Rig, joined: np.ndarray) -> list[Speaker]:
    """Return the canaries with these numbers."""
    return [repeated(rig.ordinary[0], str(index), _CLIPS) for index in joined]


def canary_study(study: Study, *, rounds: int, rate: float) -> Study:
    """Return a study that trains the canaries' weights. The encoder plays no part, so it is the smallest."""
    stage = Stage(
        rounds=rounds, sample_rate=rate, windows_per_person=_CLIPS, clip_norm=study.stages[0].clip_norm
    )
    return varied(
        study,
        privacy={"private_evaluation": False},
        front_end=study.front_end.model_copy(update={"input": "mel"}),
        model=ModelSettings(backbone="compact", weights="none"),
        stages=(stage.model_copy(update={"train": {CANARY: 1.0}, "objectives": {CANARY: 1.0}}),),
        voting=Voting(),
    )


def _replies(study: Study, rig: Rig, joined: np.ndarray, *, rounds: int, rate: float) -> np.ndarray:
    """Return (rounds, canaries) in clip norms."""
    study = canary_study(study, rounds=rounds, rate=rate)
    with canary_objective():
        probe = rig.probe(study, canaries(rig, joined))
        weights = nudged_weights(study)
        replies = [probe.train(weights, number)[f"objectives.{CANARY}.marks"] for number in range(rounds)]
    return np.array(replies, np.float64) * rate * DECLARED_SIZE / study.stages[0].clip_norm


@contextmanager
def canary_objective() -> Iterator[None]:
    """No study may name it, so it is known only for the length of a check."""
    OBJECTIVES[CANARY] = _Canary
    try:
        yield
    finally:
        del OBJECTIVES[CANARY]
