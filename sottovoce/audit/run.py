"""The whole audit of a study.

The tests plant bugs for each check to catch. It passes when:

- Accounting: the study's releases meet both of its epsilons, and it has real noise.
- Sensitivity, for each stage, each objective alone, and each other release: one more participant (huge
  values, NaN, 1,000 clips) moves the sum by at most the clip norm over three rounds and leaves the others'
  part alone, and earlier rounds change no reply.
- Crafted weights: the same holds, at a real site, for weights up to 1,000 times too large.
- Noise: in every tensor it has the size that the ledger records. It is Gaussian, and independent across
  rounds, sites and restarts.
- Reply content: sound requests are answered, and different cohorts give the same replies but for the noised
  values.
- Retries: there are as many distinct replies as charges.
- Sampling: people take part at the rate that is charged, afresh each round.
- Canaries, at epsilon 1 and at the study's: an attacker who guesses which of 1,000 participants joined does
  no better than epsilon allows.

``audit --json`` has ``version`` (1), ``study``, ``passed`` and ``checks``, a list of ``name``, ``passed`` and
``detail``.
"""

import math
from collections.abc import Callable
from functools import partial

from sottovoce.audit.canaries import canary_check, sampling_check
from sottovoce.audit.noise import noise_checks
from sottovoce.audit.replies import content_check, retry_check
from sottovoce.audit.rig import Check, NoReplyError, Rig, open_rig
from sottovoce.audit.secure import secure_checks
from sottovoce.audit.sensitivity import sensitivity_checks
from sottovoce.privacy.budget import Group, epsilon_spent, trusted_charges
from sottovoce.privacy.masks import MOST_SITES
from sottovoce.privacy.statement import assumption
from sottovoce.progress import SILENT, Progress
from sottovoce.simulations.local_engine import site_log_shown
from sottovoce.strategies.federation import for_sites
from sottovoce.strategies.plan import charges_of
from sottovoce.study.schema import Study

_USUAL_SITES = 7
_TELLING_EPSILON = 1.0  # a hundred guesses can show no more than about 3.5, so one attack is run well below

Test = Callable[[Rig, str], Check]


def planned_checks(study: Study) -> list[tuple[str, Test]]:
    """Return each check's name, and the function that makes it.

    Both aggregations clip and sample with the same code, so that is tested on a site with local noise.
    """
    given = for_sites(study, _USUAL_SITES) if study.privacy.aggregation == "auto" else study
    study = study.with_privacy(aggregation="local")
    epsilons = sorted({_TELLING_EPSILON, study.privacy.epsilon} - {math.inf})
    return [
        ("accounting", partial(_accounting, given)),
        *sensitivity_checks(study),
        *noise_checks(study),
        ("reply content", partial(content_check, study)),
        ("retries", partial(retry_check, study)),
        ("sampling", partial(sampling_check, study)),
        *((f"canaries: epsilon {epsilon:g}", partial(canary_check, study, epsilon)) for epsilon in epsilons),
        *secure_checks(study),
    ]


def run_audit(study: Study, progress: Progress = SILENT) -> list[Check]:
    """Make every check. The statistical ones fail sound code less than once in a million audits."""
    planned = planned_checks(study)
    with open_rig(study) as rig:
        return [
            made(test, rig, name, progress)
            for name, test in progress.track(planned, "Auditing", len(planned))
        ]


def made(test: Test, rig: Rig, name: str, progress: Progress = SILENT) -> Check:
    """Make one check. The sites' log is shown only if it fails, since some checks provoke refusals."""
    log = _Lines()
    with site_log_shown(log):
        try:
            check = test(rig, name)
        except NoReplyError as error:
            check = Check(name, False, str(error))
    for line in () if check.passed else log.lines:
        progress.note(line)
    return check


class _Lines(Progress):
    def __init__(self) -> None:
        self.lines: list[str] = []

    def note(self, text: str) -> None:
        self.lines.append(text)


def _accounting(study: Study, rig: Rig, name: str) -> Check:
    privacy, charges = study.privacy, charges_of(study)
    spent, alone = (
        max(epsilon_spent(tally, group, privacy.delta) for group in Group)
        for tally in (trusted_charges(charges), charges)
    )
    if math.isinf(spent):
        return Check(name, False, "The study has a seed or no noise, so it makes no DP guarantee.")
    shared = (
        f" That is the trusted epsilon. {assumption(privacy.colluders)} Among "
        f"{privacy.largest_roster or MOST_SITES} sites the no-trust epsilon is {alone:.4f}."
    )
    return Check(
        name,
        spent <= privacy.epsilon and alone <= privacy.no_trust_limit,
        f"Its {sum(charges.values()):,} releases add up to epsilon {spent:.4f} at delta {privacy.delta:g}; "
        f"the study states {privacy.epsilon:g}.{shared if privacy.shares_noise else ''}",
    )
