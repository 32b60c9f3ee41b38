"""The recordings of a cohort that hold speech, with their cached features."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from sottovoce.audio.cache import CacheEntry, FeatureCache
from sottovoce.audio.frontend import FrontEnd
from sottovoce.audio.windows import window_starts
from sottovoce.corpora.cohort import Cohort, Participant, Skipped
from sottovoce.corpora.confounds import label_warnings
from sottovoce.corpora.exclusions import excluded_from, tell_exclusions
from sottovoce.corpora.text import counted, listed, printable, shown
from sottovoce.corpora.units import privacy_units
from sottovoce.errors import SottovoceError
from sottovoce.progress import Progress

_MOST_NAMED = 500
_MANY_DROPPED = 0.25  # of a corpus's recordings
NO_SPEECH = "the VAD heard no speech in it."


@dataclass(frozen=True)
class Speaker:
    """A participant with at least one usable recording, and an entry for each."""

    participant: Participant
    entries: tuple[CacheEntry, ...]


def find_speech(
    people: Sequence[Participant], front_end: FrontEnd, cache: FeatureCache, progress: Progress
) -> tuple[list[Speaker], list[Skipped]]:
    """Fill the cache, and set aside each recording that cannot be read or holds no speech."""
    results = iter(
        cache.fill([r.source for person in people for r in person.recordings], front_end, progress)
    )
    speakers, skipped = [], []
    for person in people:
        recordings, entries = [], []
        for recording, entry in zip(person.recordings, results, strict=False):
            if not isinstance(entry, CacheEntry):
                skipped.append(Skipped(recording.name, str(entry), recording.source))
            elif not len(window_starts(entry.load().voiced, front_end)):
                skipped.append(Skipped(recording.name, NO_SPEECH, recording.source))
            else:
                recordings.append(recording)
                entries.append(entry)
        if recordings:
            speakers.append(Speaker(replace(person, recordings=tuple(recordings)), tuple(entries)))
    return speakers, skipped


def with_speech(
    cohorts: Sequence[Cohort], front_end: FrontEnd, cache: FeatureCache, progress: Progress
) -> tuple[list[Cohort], dict[Participant, Speaker], list[Skipped]]:
    """Return the corpora less all that holds no speech, each person's features, and all that was skipped."""
    entries: dict[Participant, Speaker] = {}
    heard, skipped = [], [skip for cohort in cohorts for skip in cohort.skipped]
    for cohort in cohorts:
        speakers, unusable = find_speech(_merged(cohort, progress), front_end, cache, progress)
        skipped += unusable
        dropped = sum(skip.reason == NO_SPEECH for skip in unusable)
        if front_end.gate == "speech" and dropped > _MANY_DROPPED * len(cohort.recordings):
            progress.warn(
                f"The VAD heard no speech in {counted(dropped, 'recording')} of the {cohort.name} corpus. "
                "If they are held vowels, set front_end: {gate: voice}."
            )
        if not speakers:
            _name_skipped(skipped, progress)
            raise SottovoceError(
                f"Nothing usable is left of the {cohort.name} corpus: every recording was skipped. "
                "Cure the faults above, and run again."
            )
        heard.append(replace(cohort, participants=tuple(speaker.participant for speaker in speakers)))
        entries |= {speaker.participant: speaker for speaker in speakers}
    _name_skipped(skipped, progress)
    tell_exclusions(excluded_from(cohorts, entries), progress)
    _refuse_shared_audio(heard, entries)
    return heard, entries, skipped


def pass_on_warnings(cohorts: Sequence[Cohort], progress: Progress) -> None:
    """Say what the corpora's readers noticed, and which labels can teach nothing or are confounded."""
    for cohort in cohorts:
        for note in (*cohort.passed_over, *cohort.local_notes)[:_MOST_NAMED]:
            progress.note(note)
        if cohort.passed_over:  # the notes quote the tables, so a report gets only this
            progress.warn("Some of the tables' contents were passed over. sottovoce check names them.")
        if unused := [shown(column.name) for column in cohort.unused_columns]:
            more = ", and more" if len(unused) > 20 else ""
            progress.note(f"Columns that nothing uses: {', '.join(unused[:20])}{more}.")
        for warning in cohort.warnings:
            progress.warn(warning)
    for warning in label_warnings(cohorts):
        progress.warn(warning)


def _merged(cohort: Cohort, progress: Progress) -> list[Participant]:
    """Return one participant for each person, and say which ids were merged."""
    people = privacy_units(cohort.participants, cohort.distinct_ids)
    merged = [person for person in people if person.other_ids]
    for person in merged[:_MOST_NAMED]:
        progress.note(f"The ids {listed(person.ids)} count as one person.")
    if merged:
        progress.warn(
            f"{counted(len(merged), 'person is', 'people are')} listed under ids that look alike or share a "
            "recording, and those count as one. If they are different people, list them under distinct_ids "
            "in the corpus's data dictionary."
        )
    return people


def _refuse_shared_audio(cohorts: Sequence[Cohort], speakers: dict[Participant, Speaker]) -> None:
    """Someone who is in two corpora would train at two sites, each of which promises them its own epsilon."""
    first_listed: dict[str, tuple[Cohort, str]] = {}
    for cohort in cohorts:
        for person in cohort.participants:
            for recording, entry in zip(person.recordings, speakers[person].entries, strict=True):
                other, name = first_listed.setdefault(entry.key, (cohort, recording.name))
                if other is not cohort:
                    raise SottovoceError(
                        f"{shown(name)} of {other.name} and {shown(recording.name)} of {cohort.name} are the "
                        "same recording. A person at two sites would lose more privacy than either site "
                        "reports. Take them out of one corpus."
                    )


def _name_skipped(skipped: Sequence[Skipped], progress: Progress) -> None:
    """These lines name files, so they are shown here and go in no report."""
    named = sorted(skipped, key=lambda skip: skip.reason == NO_SPEECH)[:_MOST_NAMED]  # faults come first
    for skip in named:
        progress.note(printable(f"Skipped {skip.item}: {skip.reason}", 1000))
    if skipped:
        rest = f" The first {_MOST_NAMED} are named above." if len(named) < len(skipped) else ""
        progress.note(f"{counted(len(skipped), 'item was', 'items were')} skipped.{rest}")
