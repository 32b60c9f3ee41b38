"""A site with nobody in it replies with pure noise, which must be as large as its ledger says, and fresh."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
from scipy import stats

from sottovoce.audit.rig import (
    DECLARED_SIZE,
    FALSE_ALARM,
    Check,
    NoReplyError,
    Probe,
    Rig,
    nudged_weights,
    other_releases,
    varied,
)
from sottovoce.privacy.budget import Charge
from sottovoce.protocol.messages import Arrays
from sottovoce.strategies.releases.base import PrivateRelease
from sottovoce.study.schema import Study, Voting

_REPLIES = 96  # enough to tell half the noise in a tensor of one value
_ROUNDS_A_SITE = 24
_EVALUATIONS = 6
_VALUES_A_TENSOR = 2000


def noise_checks(study: Study) -> Iterator[tuple[str, Callable[[Rig, str], Check]]]:
    """Yield a check for each stage of one speech member, one text member, and each other release."""
    for index, stage_run in enumerate(study.stage_runs()):
        if stage_run.member in (0, study.voting.seeds):
            yield f"noise: stage {stage_run.stage.name}", partial(_training, study, index)
    evaluated = varied(study, privacy={"private_evaluation": True}, voting=Voting())
    for release in other_releases(evaluated):
        yield f"noise: {release.name}", partial(_other_release, release)


def _training(study: Study, stage_run: int, rig: Rig, name: str) -> Check:
    stage, weights = study.stage_runs()[stage_run].stage, nudged_weights(study, stage_run)
    rounds, replies = min(stage.rounds, _ROUNDS_A_SITE), []
    for site in range(math.ceil(_REPLIES / rounds)):
        probe = rig.probe(study, [], name="ab"[site % 2])  # the same requests, at two names and new ledgers
        for number in range(rounds):
            probe = rig.restarted(probe, []) if number == rounds // 2 else probe
            replies.append(_trimmed(probe.train(weights, number, stage_run)))
    charged = _charged(probe)
    stated = charged.noise_multiplier * stage.clip_norm / (charged.sample_rate * DECLARED_SIZE)
    return _judged(name, replies, stated, "rounds, sites and restarts")


def _other_release(release: PrivateRelease, rig: Rig, name: str) -> Check:
    study = release.study
    weights = nudged_weights(study)
    probes = [rig.probe(study, []) for _ in range(_EVALUATIONS)]
    replies = [_trimmed(probe.release(release.name, weights)) for probe in probes]
    return _judged(
        name, replies, _charged(probes[0]).noise_multiplier * release.bound(study.task_names), "sites"
    )


def _charged(probe: Probe) -> Charge:
    tally = probe.site.folder.ledger.state().charges
    if not tally:
        raise NoReplyError("The site replied and charged nothing.")
    return next(iter(tally))


def _trimmed(reply: Arrays) -> Arrays:
    """Keep values from all along each tensor, so that a large model needs little memory."""
    return {
        name: value.ravel()[:: -(-value.size // _VALUES_A_TENSOR)].copy() for name, value in reply.items()
    }


def _judged(name: str, replies: Sequence[Arrays], stated: float, across: str) -> Check:
    if stated == 0:
        return Check(name, False, "The study adds no noise.")
    tensors = {key: np.array([reply[key] for reply in replies], np.float64) / stated for key in replies[0]}
    values = np.concatenate(list(tensors.values()), axis=1)
    faults = [
        f"{key} has {_size(noise):.2f} of it" for key, noise in tensors.items() if _wrong(noise, len(tensors))
    ]
    if _wrong(values, 1) and not faults:
        faults.append("its size is wrong")
    if not faults:  # these tests take the size as given
        tests = {
            "it is not Gaussian": _misshapen,
            f"it repeats across {across}": _alike,
            "it repeats within a reply": _echoes,
        }
        faults = [fault for fault, test in tests.items() if test(values)]
    found = f"In {len(replies)} replies the noise has {_size(values):.3f} of the size that the ledger records"
    if faults:
        return Check(name, False, f"{found}, and {'; '.join(faults[:3])}.")
    return Check(
        name,
        True,
        f"{found}. It is right in all {len(tensors)} tensors, Gaussian, and independent across {across}.",
    )


def _size(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(values**2)))


def _wrong(values: np.ndarray, tests: int) -> bool:
    """The sum of squares of standard normal numbers is chi-squared."""
    tail = FALSE_ALARM / (2 * tests)
    return not stats.chi2.ppf(tail, values.size) <= np.sum(values**2) <= stats.chi2.isf(tail, values.size)


def _misshapen(values: np.ndarray) -> bool:
    """The Dvoretzky-Kiefer-Wolfowitz inequality bounds the Kolmogorov-Smirnov distance."""
    distance = stats.kstest(values.ravel(), "norm", method="asymp").statistic
    return bool(distance > math.sqrt(math.log(2 / FALSE_ALARM) / (2 * values.size)))


def _alike(values: np.ndarray) -> bool:
    """The squared cosine between two independent Gaussian vectors has a beta distribution."""
    units = values / np.linalg.norm(values, axis=1, keepdims=True)
    cosines = (units @ units.T)[np.triu_indices(len(units), 1)]
    limit = stats.beta.isf(FALSE_ALARM / len(cosines), 0.5, (values.shape[1] - 1) / 2)
    return not np.max(cosines**2) <= limit


def _echoes(values: np.ndarray) -> bool:
    """At each lag, the sum of products is a quadratic form that Laurent and Massart's inequality bounds."""
    width = values.shape[1]
    products = np.fft.irfft((np.abs(np.fft.rfft(values)) ** 2).sum(axis=0), width)[1:]
    surprise = math.log(2 * width / FALSE_ALARM)
    return bool(np.abs(products).max(initial=0) > 2 * math.sqrt(values.size * surprise) + 2 * surprise)
