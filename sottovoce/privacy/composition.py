"""The statement of a study that started from an earlier study's model.

The new model depends on both studies' releases, and nothing says who was in which. So every figure is for
someone who was in both, at whichever site of the earlier one released the most. Releases compose in sequence
whatever the later study took from the earlier, so the accountant that serves one study serves several.
"""

import math
import operator
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from functools import reduce
from typing import Any

from sottovoce.privacy.accounting import Release, epsilon_of

Statement = Mapping[str, Any]
_Steps = Counter[tuple[float, float]]  # by noise multiplier and sample rate

_TRUSTED = "trusted_"
_MOST_CASES = 8
_ALONE = ("guarantee", "epsilon", "delta", "ledger", "max_sites_per_participant", "sites", "assumption")
_SIMULATED = (
    "An earlier study was a simulation, which keeps no lasting ledger: every other run on its people adds to "
    "epsilon. It took its sites' sizes and tasks, and who trained where, as public."
)


def composed(current: Statement, earlier: Statement, **about: Any) -> dict[str, Any]:
    """Return a finished statement, changed to cover the model that its study started from as well.

    Args:
        current: The statement of the new study alone. It is kept under ``this_study``.
        earlier: The statement in the earlier bundle, which may cover still earlier studies.
        about: The earlier bundle's ``study`` and ``sha256``, and other facts to list it with.
    """
    last = _alone(earlier.get("this_study", earlier)) | {"guarantee": earlier.get("guarantee")} | about
    before = [*earlier.get("earlier", ()), last]
    delta, studies = current["delta"], [*before, current]
    guaranteed = all(study.get("guarantee") is True and study.get("sites") for study in studies)
    result: dict[str, Any] = dict(current) | {
        "guarantee": guaranteed,
        "this_study": _alone(current),
        "earlier": before,
    }
    for kind in ("", _TRUSTED) if f"{_TRUSTED}epsilon" in current else ("",):
        past = _together(_cases(study, kind) for study in before)
        whole = _worst(_together([past, _cases(current, kind)]), delta)
        result[f"{kind}epsilon"] = epsilon_of(whole, delta) if guaranteed else None
        result["sites"] = [
            _after(past, site, kind, delta, guaranteed)
            | {"guarantee": guaranteed, "held_out": _after(past, site["held_out"], kind, delta, guaranteed)}
            for site in result["sites"]
        ]
    if f"{_TRUSTED}epsilon" in current:
        more = "".join(f" In {s['study']}: {s['assumption']}" for s in before if _is_trusted(s))
        result |= {key: current[key] + more for key in ("assumption", "trusted")}
    simulated = any(study.get("ledger") != "site" for study in before)
    result["ledger"] = "throwaway" if simulated else current["ledger"]
    result["not_covered"] = [*current["not_covered"], *[_SIMULATED] * simulated]
    return result | {"summary": _summary(result, current)}


def _alone(statement: Statement) -> dict[str, Any]:
    return {key: statement[key] for key in _ALONE if key in statement}


def _is_trusted(study: Statement) -> bool:
    """What shared sums cost someone at several sites cannot be read off the sites' own rows."""
    return "assumption" in study and study["max_sites_per_participant"] == 1


def _cases(study: Statement, kind: str) -> list[_Steps]:
    """Bound the releases that one person can be in: for each number of sites at which they trained."""
    key = f"{kind}releases" if _is_trusted(study) else "releases"
    sites = study.get("sites", ())
    training = [_steps(site[key]) for site in sites]
    held_out = [_steps(site.get("held_out", {}).get(key, ())) for site in sites]
    attended = min(study.get("max_sites_per_participant", 1), len(sites))
    return [_most(training, count) + _most(held_out, attended - count) for count in range(attended + 1)]


def _steps(releases: Iterable[Mapping[str, Any]]) -> _Steps:
    steps: _Steps = Counter()
    for release in releases:
        noise, rate, count = release["noise_multiplier"], release["sample_rate"], release["steps"]
        if not (0 <= noise < math.inf and 0 < rate <= 1 and count >= 0):
            raise ValueError("no mechanism makes such a release")
        steps[noise, rate] += count
    return steps


def _most(sites: Sequence[_Steps], count: int) -> _Steps:
    """For each kind of release, the steps of the ``count`` sites that made the most of it."""
    kinds = dict.fromkeys(kind for site in sites for kind in site)
    return +Counter({k: sum(sorted((site[k] for site in sites), reverse=True)[:count]) for k in kinds})


def _together(studies: Iterable[list[_Steps]]) -> list[_Steps]:
    """Return every way to take one case of each study. Too many give way to one that bounds them all."""
    cases: list[_Steps] = [Counter()]
    for study in studies:
        cases = [case + more for case in cases for more in list(filter(None, study)) or [Counter()]]
        if len(cases) > _MOST_CASES:
            cases = [reduce(operator.or_, cases)]
    return cases


def _worst(cases: Iterable[_Steps], delta: float) -> list[Release]:
    each = (
        [Release(noise_multiplier=noise, sample_rate=rate, steps=n) for (noise, rate), n in case.items()]
        for case in cases
    )
    return max(each, key=lambda releases: epsilon_of(releases, delta))


def _after(past: list[_Steps], spend: Statement, kind: str, delta: float, known: bool) -> dict[str, Any]:
    """Add the earlier studies to one group of one site."""
    if not (steps := _steps(spend[f"{kind}releases"])) and "held_out" not in spend:
        return dict(spend)  # its held-out people released nothing
    releases = _worst(_together([past, [steps]]), delta)
    return dict(spend) | {
        f"{kind}epsilon": epsilon_of(releases, delta) if known else None,
        f"{kind}releases": [asdict(release) for release in releases],
    }


def _summary(whole: Statement, current: Statement) -> str:
    if not current["guarantee"]:
        return str(current["summary"])
    if not whole["guarantee"]:
        return "It started from an earlier model that has none, so it has no DP guarantee."
    names = ", ".join(str(study["study"]) for study in whole["earlier"])
    figures, assumed = f"epsilon {_rounded_up(whole['epsilon'])}", ""
    if f"{_TRUSTED}epsilon" in whole:
        figures = f"trusted epsilon {_rounded_up(whole['trusted_epsilon'])} and no-trust {figures}"
        assumed = f" {whole['assumption']}"
    simulated = " A simulation keeps no lasting ledger, so that covers these runs only."
    return (
        f"Differential privacy for each training participant at {figures}, delta {whole['delta']:g}, "
        f"for this study together with what it started from ({names}), in case the same people are in both."
        f"{simulated if whole['ledger'] != 'site' else ''}{assumed}"
    )


def _rounded_up(epsilon: float) -> str:
    return f"{math.ceil(epsilon * 100) / 100:g}"
