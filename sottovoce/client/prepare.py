"""From a site's people to a ``Site`` that is ready for a study.

Nothing in the data can cause a refusal. Whoever lacks what the study needs adds zero, each by themselves. If
one person could switch off the whole site, they would move its sum by far more than the clip norm.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from sottovoce.audio.cache import FeatureCache
from sottovoce.client.folder import SiteFolder
from sottovoce.client.people import Placement
from sottovoce.client.site import Site
from sottovoce.corpora.cohort import Participant
from sottovoce.corpora.exclusions import excluded_by_label, tell_exclusions
from sottovoce.corpora.speech import Speaker, find_speech
from sottovoce.methods.build import build_learner
from sottovoce.methods.requirements import idle_objectives, missing_inputs
from sottovoce.methods.site_data import KeptWindows, PreparedPerson, Preparer, SiteData
from sottovoce.models.inputs import study_input
from sottovoce.privacy.budget import Group
from sottovoce.progress import Progress
from sottovoce.study.schema import Study


@dataclass(frozen=True, kw_only=True)
class People:
    """Two groups with nobody in common, and the cache that holds their features."""

    training: Sequence[Speaker]
    held_out: Sequence[Speaker] = ()
    cache: FeatureCache
    kept: KeptWindows | None = None


def site_of(
    study: Study,
    tasks: Sequence[str],
    people: People,
    folder: SiteFolder,
    *,
    shared_batches: bool = False,
    device: str = "cpu",
) -> Site:
    """Return a site for people whose audio is read already, as in a simulation. A fault is raised."""
    card = folder.policy().card(study)
    preparer = Preparer(study, card.tasks, people.cache, device, people.kept)
    prepared = [preparer.prepared(speaker, Group.TRAINING) for speaker in people.training]
    prepared += [preparer.prepared(speaker, Group.HELD_OUT) for speaker in people.held_out]
    data = SiteData(study, tasks, card, prepared, people.cache, shared_batches=shared_batches, device=device)
    return Site(study, data, folder)


def real_site(
    study: Study, tasks: Sequence[str], people: Sequence[PreparedPerson], folder: SiteFolder
) -> Site:
    """Return a real site, whose model has heads for ``tasks``. How long this takes depends on nobody."""
    return Site(study, SiteData(study, tasks, folder.policy().card(study), people, FeatureCache()), folder)


def prepare_people(
    study: Study, preparer: Preparer, placement: Placement, progress: Progress
) -> list[PreparedPerson]:
    """Read the audio of those who have not withdrawn. Only ``progress`` hears of anyone who is left out."""
    prepared = []
    for group, people in ((Group.TRAINING, placement.training), (Group.HELD_OUT, placement.held_out)):
        speakers = _speakers_without_faults(study, people, progress)
        _tell_exclusions(study, people, speakers, progress)
        if group is Group.TRAINING:
            _explain_idle_objectives(study, people, speakers, progress)
        for speaker in speakers:
            aliases = placement.aliases[speaker.participant.id]
            try:
                prepared.append(preparer.prepared(speaker, group, aliases.ids))
            except Exception as error:
                _tell_fault(error, progress)
    return prepared


def _speakers_without_faults(
    study: Study, people: Sequence[Participant], progress: Progress
) -> list[Speaker]:
    """Read everyone's audio at once. After an error, halve them until those who cause it are found."""
    try:
        return _speakers(study, people, progress)
    except Exception as error:
        if len(people) <= 1:
            _tell_fault(error, progress)
            return []
    half = len(people) // 2
    first_half = _speakers_without_faults(study, people[:half], progress)
    return first_half + _speakers_without_faults(study, people[half:], progress)


def _speakers(study: Study, people: Sequence[Participant], progress: Progress) -> list[Speaker]:
    """Return those who have speech that the study's model can take, with their features cached."""
    cache = FeatureCache()
    model_input = study_input(study)
    front_end = study.front_end.frames

    def suited(person: Participant) -> Participant:
        recordings = [
            recording
            for recording in person.recordings
            if recording.source.has_waveform or not model_input.needs_waveform
            if not recording.source.refusal(front_end)
        ]
        return replace(person, recordings=tuple(recordings))

    speakers, skipped = find_speech([suited(person) for person in people], front_end, cache, progress)
    for skip in skipped:
        progress.note(f"Skipped {skip.item}: {skip.reason}")
    model_input.prepare(speakers, cache, progress)
    return speakers


def _tell_exclusions(
    study: Study, people: Sequence[Participant], speakers: Sequence[Speaker], progress: Progress
) -> None:
    with suppress(Exception):  # this only explains, and must not decide whether the site takes part
        kept = [speaker.participant for speaker in speakers]
        tell_exclusions(excluded_by_label(people, kept, study.task_list), progress)


def _explain_idle_objectives(
    study: Study, people: Sequence[Participant], speakers: Sequence[Speaker], progress: Progress
) -> None:
    with suppress(Exception):  # this only explains, and a plug-in's code may fail on anyone's data
        learner = build_learner(study, study.task_names)
        for missing in missing_inputs(study, learner, people):
            progress.warn(f"Some or all participants add nothing, because they have no {missing}")
        for name, why in idle_objectives(learner, speakers, study.front_end.frames).items():
            progress.warn(f"The objective {name} has nothing to work on: {why}.")


def _tell_fault(error: Exception, progress: Progress) -> None:
    progress.warn(f"A participant cannot be prepared, and adds nothing. {type(error).__name__}: {error}")
