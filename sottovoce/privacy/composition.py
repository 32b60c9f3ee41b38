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
from sottovoce.privacy.statement import rounded_up

Statement = Mapping[str, Any]
_Steps = Counter[tuple[float, float]]  # by noise multiplier and sample rate

# The prefixes of each epsilon's fields.
_NO_TRUST = ""
_TRUSTED = "trusted_"
_MOST_CASES = 8
_ALONE = ("guarantee", "epsilon", "delta", "ledger", "max_sites_per_participant", "sites", "assumption")
_SIMULATED = (
    "An earlier study was a simulation, which keeps no lasting ledger: every other run on its people adds to "
    "epsilon. If release 0.1 or 0.2 ran it, it took its sites' sizes and tasks, and who trained where, as "
    "public."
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
    guaranteed = all(study.get("guarantee") is True and study.get("sites") for study in [*before, current])
    result = {**current, "guarantee": guaranteed, "this_study": _alone(current), "earlier": before}
    result |= _composed_figures(result, _NO_TRUST)
    if "trusted_epsilon" in current:
        result |= _composed_figures(result, _TRUSTED)
        for study in filter(_is_trusted, before):
            assumed = f" In {study['study']}: {study['assumption']}"
            result["assumption"] += assumed
            result["trusted"] += assumed
    if any(study.get("ledger") != "site" for study in before):
        result["ledger"] = "throwaway"
        result["not_covered"] = [*current["not_covered"], _SIMULATED]
    result["summary"] = _summary(result, current)
    return result


def _composed_figures(whole: Statement, prefix: str) -> dict[str, Any]:
    """Return one of the two epsilons, and the sites, with the earlier studies added."""
    delta = whole["delta"]
    guaranteed = whole["guarantee"]
    past = _together(_cases(study, prefix) for study in whole["earlier"])

    def with_past(spend: Statement) -> dict[str, Any]:
        releases = _worst(_together([past, [_steps(spend[f"{prefix}releases"])]]), delta)
        return {
            **spend,
            f"{prefix}epsilon": epsilon_of(releases, delta) if guaranteed else None,
            f"{prefix}releases": [asdict(release) for release in releases],
        }

    sites = []
    for site in whole["sites"]:
        held_out = site["held_out"]
        if held_out[f"{prefix}releases"]:
            held_out = with_past(held_out)
        sites.append(with_past(site) | {"guarantee": guaranteed, "held_out": held_out})
    worst = _worst(_together([past, _cases(whole["this_study"], prefix)]), delta)
    return {f"{prefix}epsilon": epsilon_of(worst, delta) if guaranteed else None, "sites": sites}


def _alone(statement: Statement) -> dict[str, Any]:
    return {key: statement[key] for key in _ALONE if key in statement}


def _is_trusted(study: Statement) -> bool:
    """Say whether a study counts at its trusted epsilon.

    What shared sums cost someone at several sites cannot be read off the sites' own rows.
    """
    return "assumption" in study and study["max_sites_per_participant"] == 1


def _cases(study: Statement, prefix: str) -> list[_Steps]:
    """Return the most releases that one person can be in, for each number of sites at which they trained."""
    key = f"{prefix}releases" if _is_trusted(study) else "releases"
    sites = study.get("sites", ())
    training = [_steps(site[key]) for site in sites]
    held_out = [_steps(site.get("held_out", {}).get(key, ())) for site in sites]
    attended = min(study.get("max_sites_per_participant", 1), len(sites))
    return [_most(training, count) + _most(held_out, attended - count) for count in range(attended + 1)]


def _steps(releases: Iterable[Mapping[str, Any]]) -> _Steps:
    steps: _Steps = Counter()
    for release in releases:
        noise = release["noise_multiplier"]
        rate = release["sample_rate"]
        count = release["steps"]
        if not (0 <= noise < math.inf and 0 < rate <= 1 and count >= 0):
            raise ValueError("no mechanism makes such a release")
        steps[noise, rate] += count
    return steps


def _most(sites: Sequence[_Steps], count: int) -> _Steps:
    """Return, for each kind of release, the steps of the ``count`` sites that made the most of it."""
    most: _Steps = Counter()
    for kind in dict.fromkeys(kind for site in sites for kind in site):
        made = sorted((site[kind] for site in sites), reverse=True)
        most[kind] = sum(made[:count])
    return +most


def _together(studies: Iterable[list[_Steps]]) -> list[_Steps]:
    """Return every way to take one case of each study. Too many give way to one that bounds them all."""
    cases: list[_Steps] = [Counter()]
    for study in studies:
        options = [case for case in study if case] or [Counter()]
        cases = [case + option for case in cases for option in options]
        if len(cases) > _MOST_CASES:
            cases = [reduce(operator.or_, cases)]
    return cases


def _worst(cases: Iterable[_Steps], delta: float) -> list[Release]:
    """Return the releases of the case that has the largest epsilon."""
    return max(map(_releases, cases), key=lambda releases: epsilon_of(releases, delta))


def _releases(case: _Steps) -> list[Release]:
    return [
        Release(noise_multiplier=noise, sample_rate=rate, steps=steps)
        for (noise, rate), steps in case.items()
    ]


def _summary(whole: Statement, current: Statement) -> str:
    if not current["guarantee"]:
        return str(current["summary"])
    if not whole["guarantee"]:
        return "It started from an earlier model that has none, so it has no DP guarantee."
    names = ", ".join(str(study["study"]) for study in whole["earlier"])
    figures = f"epsilon {rounded_up(whole['epsilon']):g}"
    if "trusted_epsilon" in whole:
        figures = f"trusted epsilon {rounded_up(whole['trusted_epsilon']):g} and no-trust {figures}"
    summary = (
        f"Differential privacy for each training participant at {figures}, delta {whole['delta']:g}, "
        f"for this study together with what it started from ({names}), in case the same people are in both."
    )
    if whole["ledger"] != "site":
        summary += " A simulation keeps no lasting ledger, so that covers these runs only."
    if "trusted_epsilon" in whole:
        summary += f" {whole['assumption']}"
    return summary
