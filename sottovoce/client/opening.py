"""From a site's folder and its corpus to a site that is ready for one study."""

from collections import Counter
from collections.abc import Sequence

from sottovoce.audio.cache import FeatureCache
from sottovoce.client.folder import SiteFolder
from sottovoce.client.heldout import ScorerOf
from sottovoce.client.people import People
from sottovoce.client.preflight import idle_terms, refuse_if_lacking
from sottovoce.client.site import Site, refuse_outside_policy
from sottovoce.client.speech import find_speech
from sottovoce.corpora.cohort import Cohort
from sottovoce.methods.build import build_learner
from sottovoce.methods.plan import charges_of
from sottovoce.privacy.budget import Group
from sottovoce.progress import SILENT, Progress
from sottovoce.study.schema import Study
from sottovoce.wire.messages import Refusal, RefusedError


def open_site(
    folder: SiteFolder,
    study: Study,
    tasks: Sequence[str],
    cohort: Cohort,
    scorer_of: ScorerOf,
    progress: Progress = SILENT,
    *,
    once: bool = False,
) -> Site:
    """Check the policy, and only then read the audio of those who have not withdrawn.

    Whether the checks on the data pass is not noised, and the coordinator sees it, as the privacy page says.
    """
    policy, cache = folder.policy(), FeatureCache()
    refuse_if_not_allowed(folder, study)
    groups = folder.split(cohort.participants)
    learner = build_learner(study, tasks)
    refuse_if_lacking(study, learner, policy.cohort, groups[Group.TRAINING])
    speakers = {}
    for group, people in groups.items():
        speakers[group], skipped = find_speech(people, study.front_end.frames, cache, progress)
        for skip in skipped:
            progress.note(f"Skipped {skip.item}: {skip.reason}")
    if len(speakers[Group.TRAINING]) < policy.minimum_cohort:
        raise RefusedError(
            Refusal.OUTSIDE_POLICY,
            f"{policy.cohort} has {len(speakers[Group.TRAINING])} training participants with speech, and its "
            f"policy asks for at least {policy.minimum_cohort}.",
        )
    for name, why in idle_terms(learner, speakers[Group.TRAINING], study.front_end.frames).items():
        progress.warn(f"The objective {name} has nothing to work on: {why}.")
    held = People(training=speakers[Group.TRAINING], held_out=speakers[Group.HELD_OUT], cache=cache)
    return Site(study, tasks, held, folder, scorer_of, once=once, apart=True)


def refuse_if_not_allowed(folder: SiteFolder, study: Study) -> None:
    """Raise if the policy forbids a study, or if it would stop at the cap and so spend for no model."""
    refuse_outside_policy(folder.policy(), study)
    spent = folder.ledger.book().tally
    to_come = Counter(charges_of(study)) - Counter(spent)
    if reason := folder.ledger.meter.refusal(spent, to_come, folder.policy().cap):
        sampled = any(charge.sample_rate < 1 for charge in to_come) and folder.ledger.meter.order is None
        advice = " This cohort's accountant gives no credit for sampling, so ask for a sample_rate of 1."
        raise RefusedError(
            Refusal.OVER_BUDGET, f"The study {study.name} does not fit: {reason}.{advice if sampled else ''}"
        )
