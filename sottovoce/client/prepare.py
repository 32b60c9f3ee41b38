"""From a site's folder and its corpus to a site that is ready for a study, or a refusal that is free."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from sottovoce.audio.cache import FeatureCache
from sottovoce.audio.frontend import FrontEnd
from sottovoce.audio.sources import Source
from sottovoce.audio.windows import window_starts
from sottovoce.client.folder import SiteFolder, too_few, unconfirmed_ids
from sottovoce.client.gradients import People
from sottovoce.client.site import Site, refuse_outside_policy
from sottovoce.corpora.cohort import Cohort, Participant
from sottovoce.corpora.exclusions import excluded_by_label, tell_exclusions
from sottovoce.corpora.labels import misfits_as_blanks
from sottovoce.corpora.read import read_corpus
from sottovoce.corpora.speech import Speaker, find_speech
from sottovoce.errors import SottovoceError
from sottovoce.methods.build import build_learner
from sottovoce.methods.learner import Learner
from sottovoce.methods.mine import has_transcripts
from sottovoce.models.inputs import study_input
from sottovoce.models.text import text_model
from sottovoce.privacy.budget import Group
from sottovoce.progress import SILENT, Progress, Recorder
from sottovoce.protocol.messages import Refusal, RefusedError
from sottovoce.protocol.sites import printable
from sottovoce.strategies.plan import charges_of
from sottovoce.study.schema import Study

_Given = TypeVar("_Given", Participant, Speaker)


def read_for(folder: SiteFolder, study: Study, corpus: Path, progress: Progress) -> Cohort:
    """Read the columns that the study asks for and the policy allows. No fault in them is ever raised."""
    spec = folder.policy().data_spec(study, folder.labels())
    try:
        with misfits_as_blanks() as misfits:
            cohort = read_corpus(corpus, spec=spec, needed=())
    except Exception as error:
        progress.warn(f"The corpus cannot be read for this study, so the site sends only noise. {error}")
        return Cohort(name="unread", layout="none", participants=())
    if misfits:
        progress.warn(
            f"{len(set(misfits)):,} of its cells do not fit, and count as blank. The first: {misfits[0]}"
        )
    if doubt := unconfirmed_ids(folder, cohort):
        progress.warn(doubt)
    for task in spec.tasks:
        if all(recording.label(task.name) is None for recording in cohort.recordings):
            progress.warn(f"The policy offers {task.column}, and no recording has that label.")
    return cohort


def shortfalls(folder: SiteFolder, study: Study, corpus: Path) -> list[str]:
    """Say, for the operator alone, how a corpus falls short of a study."""
    log = Recorder(SILENT)
    people = folder.split(read_for(folder, study, corpus, log).participants)[Group.TRAINING]
    return log.warnings + ([few] if (few := too_few(folder, len(people))) else [])


def open_site(
    folder: SiteFolder,
    study: Study,
    tasks: Sequence[str],
    cohort: Cohort,
    progress: Progress = SILENT,
) -> Site:
    """Check the policy, and only then read the audio of those who have not withdrawn.

    Nothing in the data can cause a refusal. Whoever lacks what the study needs adds zero, each by themselves:
    if one person could switch off the whole site, they would move its sum by far more than the clip norm.
    Only ``progress`` hears of it.
    """
    refuse_if_not_allowed(folder, study)
    cache, groups, learner = FeatureCache(), folder.split(cohort.participants), build_learner(study, tasks)
    model_input, front_end = study_input(study), study.front_end.frames

    def suits(source: Source) -> bool:
        return (source.has_waveform or not model_input.needs_waveform) and not source.refusal(front_end)

    def heard(people: Sequence[Participant]) -> list[Speaker]:
        people = [replace(p, recordings=tuple(r for r in p.recordings if suits(r.source))) for p in people]
        speakers, skipped = find_speech(people, front_end, cache, progress)
        for skip in skipped:
            progress.note(f"Skipped {skip.item}: {skip.reason}")
        model_input.prepare(speakers, cache, progress)
        return speakers

    def site(training: Sequence[Speaker]) -> Site:
        return Site(study, tasks, People(training=training, held_out=held_out, cache=cache), folder)

    def tried(some: Sequence[Speaker]) -> Sequence[Speaker]:
        site(some)
        return some

    training, held_out = (_each_that_works(heard, groups[group], progress) for group in Group)
    if few := too_few(folder, len(training)):
        progress.warn(few)
    with suppress(Exception):  # these only explain, and a plug-in's may fail on anyone's data
        everyone = [person for group in Group for person in groups[group]]
        kept = [speaker.participant for speaker in (*training, *held_out)]
        tell_exclusions(excluded_by_label(everyone, kept, study.task_list), progress)
        for lack in _lacks(study, learner, groups[Group.TRAINING]):
            progress.warn(f"Some or all participants add nothing, because they have no {lack}")
        for name, why in idle_terms(learner, training, front_end).items():
            progress.warn(f"The objective {name} has nothing to work on: {why}.")
    try:
        return site(training)
    except Exception:
        site([])  # a fault that needs nobody's data may be told
        return site(_each_that_works(tried, training, progress))


def _each_that_works(
    work: Callable[[Sequence[_Given]], Sequence[Speaker]], people: Sequence[_Given], progress: Progress
) -> list[Speaker]:
    """Do the work for everyone at once or, if that fails, for all but those for whom it does."""
    try:
        return list(work(people))
    except Exception as error:
        if len(people) <= 1:
            progress.warn(
                f"A participant cannot be prepared, and adds nothing. {type(error).__name__}: {error}"
            )
            return []
    half = len(people) // 2
    return _each_that_works(work, people[:half], progress) + _each_that_works(work, people[half:], progress)


def refuse_if_not_allowed(folder: SiteFolder, study: Study) -> None:
    """Raise if the policy forbids a study, or if it would stop at the cap and so spend for no model."""
    refuse_outside_policy(folder.policy(), study)
    spent = folder.ledger.book().tally
    to_come = Counter(charges_of(study)) - Counter(spent)
    if reason := folder.ledger.meter.refusal(spent, to_come, folder.policy().cap):
        sampled = any(charge.sample_rate < 1 for charge in to_come) and folder.ledger.meter.order is None
        advice = " This cohort's accountant gives no credit for sampling, so ask for a sample_rate of 1."
        advice = advice if sampled else ""
        if study.privacy.shares_noise and "their lifetime epsilon" in reason:
            advice += (
                " That cap is on the no-trust epsilon. Raise lifetime_epsilon in the policy, or ask for a "
                "study with more colluders or a smaller epsilon."
            )
        raise RefusedError(
            Refusal.OVER_BUDGET, f"The study {printable(study.name)} does not fit: {reason}.{advice}"
        )


def refuse_if_lacking(study: Study, learner: Learner, site: str, people: Sequence[Participant]) -> None:
    """In a simulation: raise, with the cure, if a site has none of some input that the study asks for."""
    for lack in _lacks(study, learner, people):
        raise SottovoceError(f"No budget was spent, because {site} has no {lack}")
    if study.voting.text_model:
        text_model(study.voting.text_model)


def _lacks(study: Study, learner: Learner, people: Sequence[Participant]) -> list[str]:
    lacks = [_input_lacking(study, people), _text_lacking(study, people)]
    return list(filter(None, lacks + [term.lacks(people) for term in learner.terms.values()]))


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
        if study.model.pretrained:
            return "waveforms, which a pretrained encoder needs. Use the raw audio, or the default backbone."
        return f"waveforms, which the input {front_end.input} needs. Set front_end.input to mel."
    reasons = filter(None, (source.refusal(front_end.frames) for source in sources))
    return next((f"recordings that suit this front end. {reason}" for reason in reasons), None)


def _text_lacking(study: Study, people: Sequence[Participant]) -> str | None:
    if study.voting.text_model and not has_transcripts(people):
        return "transcripts, which text members need. Add a transcript column, or remove voting.text_model."
    return None
