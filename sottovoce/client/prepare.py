"""From a site's folder and its corpus to a site that is ready for a study, or a refusal that is free."""

from collections import Counter
from collections.abc import Sequence

from sottovoce.audio.cache import FeatureCache
from sottovoce.audio.frontend import FrontEnd
from sottovoce.audio.windows import window_starts
from sottovoce.client.folder import SiteFolder
from sottovoce.client.gradients import People
from sottovoce.client.site import Site, refuse_outside_policy
from sottovoce.corpora.cohort import Cohort, Participant
from sottovoce.corpora.speech import Speaker, find_speech
from sottovoce.errors import SottovoceError
from sottovoce.methods.build import build_learner
from sottovoce.methods.learner import Learner
from sottovoce.methods.mine import has_transcripts
from sottovoce.models.inputs import study_input
from sottovoce.models.text import text_model
from sottovoce.privacy.budget import Group
from sottovoce.progress import SILENT, Progress
from sottovoce.protocol.messages import Refusal, RefusedError
from sottovoce.protocol.sites import printable
from sottovoce.strategies.plan import charges_of
from sottovoce.study.schema import Study


def open_site(
    folder: SiteFolder,
    study: Study,
    tasks: Sequence[str],
    cohort: Cohort,
    progress: Progress = SILENT,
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
    return Site(study, tasks, held, folder)


def refuse_if_not_allowed(folder: SiteFolder, study: Study) -> None:
    """Raise if the policy forbids a study, or if it would stop at the cap and so spend for no model."""
    refuse_outside_policy(folder.policy(), study)
    spent = folder.ledger.book().tally
    to_come = Counter(charges_of(study)) - Counter(spent)
    if reason := folder.ledger.meter.refusal(spent, to_come, folder.policy().cap):
        sampled = any(charge.sample_rate < 1 for charge in to_come) and folder.ledger.meter.order is None
        advice = " This cohort's accountant gives no credit for sampling, so ask for a sample_rate of 1."
        raise RefusedError(
            Refusal.OVER_BUDGET,
            f"The study {printable(study.name)} does not fit: {reason}.{advice if sampled else ''}",
        )


def refuse_if_lacking(study: Study, learner: Learner, site: str, people: Sequence[Participant]) -> None:
    """Raise, with the cure, if the site has none of some input that the study asks for."""
    lacks = [_input_lacking(study, people), _text_lacking(study, people)]
    for lack in filter(None, lacks + [term.lacks(people) for term in learner.terms.values()]):
        raise SottovoceError(f"No budget was spent, because {site} has no {lack}")


def idle_terms(learner: Learner, speakers: Sequence[Speaker], front_end: FrontEnd) -> dict[str, str]:
    """Return each objective that has nothing to work on among these people, and why. It stays at the site."""
    people = [speaker.participant for speaker in speakers]
    idle = {name: why for name, term in learner.terms.items() if (why := term.idle(people))}
    entries = (entry for speaker in speakers for entry in speaker.entries)
    if not any(len(window_starts(entry.load().voiced, front_end)) > 1 for entry in entries):
        lonely = [name for name, term in learner.terms.items() if term.needs_neighbours]
        idle |= dict.fromkeys(lonely, "no recording has more speech than one window holds")
    return idle


def _input_lacking(study: Study, people: Sequence[Participant]) -> str | None:
    front_end, sources = study.front_end, [r.source for person in people for r in person.recordings]
    model_input = study_input(study)
    if model_input.needs_waveform and not all(source.has_waveform for source in sources):
        return f"waveforms, which the input {front_end.input} needs. Set front_end.input to mel."
    reasons = filter(None, (source.refusal(front_end.frames) for source in sources))
    return next((f"recordings that suit this front end. {reason}" for reason in reasons), None)


def _text_lacking(study: Study, people: Sequence[Participant]) -> str | None:
    if not study.voting.text_model:
        return None
    if not has_transcripts(people):
        return "transcripts, which text members need. Add a transcript column, or remove voting.text_model."
    text_model(study.voting.text_model)
    return None
