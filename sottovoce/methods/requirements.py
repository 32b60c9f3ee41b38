"""What a study needs of a site's people, and which objectives find nothing to work on."""

from collections.abc import Sequence

from sottovoce.audio.frontend import FrontEnd
from sottovoce.audio.windows import window_starts
from sottovoce.corpora.cohort import Participant
from sottovoce.corpora.speech import Speaker
from sottovoce.methods.learner import Learner
from sottovoce.methods.mine import has_transcripts
from sottovoce.models.inputs import study_input
from sottovoce.study.schema import Study


def missing_inputs(study: Study, learner: Learner, people: Sequence[Participant]) -> list[str]:
    """Name each input that the study asks for and these people lack, and how to correct that."""
    missing = [_missing_audio(study, people), _missing_text(study, people)]
    missing += [objective.lacks(people) for objective in learner.terms.values()]
    return [text for text in missing if text]


def idle_objectives(learner: Learner, speakers: Sequence[Speaker], front_end: FrontEnd) -> dict[str, str]:
    """Return each objective that has nothing to work on among these people, and why."""
    people = [speaker.participant for speaker in speakers]
    reasons = {name: objective.idle(people) for name, objective in learner.terms.items()}
    needing_neighbours = [name for name, objective in learner.terms.items() if objective.needs_neighbours]
    if needing_neighbours and not _has_neighbouring_windows(speakers, front_end):
        reasons |= dict.fromkeys(needing_neighbours, "no recording has more speech than one window holds")
    return {name: reason for name, reason in reasons.items() if reason}


def _has_neighbouring_windows(speakers: Sequence[Speaker], front_end: FrontEnd) -> bool:
    entries = (entry for speaker in speakers for entry in speaker.entries)
    return any(len(window_starts(entry.load().voiced, front_end)) > 1 for entry in entries)


def _missing_audio(study: Study, people: Sequence[Participant]) -> str | None:
    sources = [recording.source for person in people for recording in person.recordings]
    if study_input(study).needs_waveform and not all(source.has_waveform for source in sources):
        if study.model.pretrained:
            return "waveforms, which a pretrained encoder needs. Use the raw audio, or the default backbone."
        return f"waveforms, which the input {study.front_end.input} needs. Set front_end.input to mel."
    front_end = study.front_end.frames
    for source in sources:
        if reason := source.refusal(front_end):
            return f"recordings that suit this front end. {reason}"
    return None


def _missing_text(study: Study, people: Sequence[Participant]) -> str | None:
    if study.voting.text_model and not has_transcripts(people):
        return "transcripts, which text members need. Add a transcript column, or remove voting.text_model."
    return None
