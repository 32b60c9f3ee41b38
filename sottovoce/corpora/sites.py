"""One site for each person: at two, each would promise them its own epsilon."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import combinations
from pathlib import Path

from sottovoce.audio.sources import AudioFile
from sottovoce.corpora.cohort import Cohort, Participant, Skipped
from sottovoce.corpora.columns import passed_over
from sottovoce.corpora.dictionary import Dictionary
from sottovoce.corpora.faults import isolated, misfit
from sottovoce.corpora.ids import lenient_id
from sottovoce.corpora.joins import rows_of
from sottovoce.corpora.rows import Row
from sottovoce.corpora.tables import read_table
from sottovoce.corpora.text import counted, same_text, shown
from sottovoce.errors import SottovoceError, UnusableAudioError


def with_mapped_sites(cohort: Cohort, mapping: Path, dictionary: Dictionary) -> Cohort:
    """Place people by an operator's table of ``participant`` and ``site``. Anyone not in it is left out."""
    dictionary = dictionary.with_titles("participant", "participant", "participant_id")
    table = read_table(mapping, ["site", "participant"], dictionary)
    rows = rows_of((person.id for person in cohort.participants), table)
    cohort = replace(cohort, columns=(*cohort.columns, *table.titles)).passing_over(*passed_over(table, ()))
    people = []
    skipped = []
    for person in cohort.participants:
        site = None
        with isolated():
            site = _only_site(rows.get(person.id, []))
        people.append(replace(person, site=site, recordings=person.recordings if site else ()))
        if person.recordings and not site:
            reason = f"{mapping.name} gives no site. Add a row for them."
            skipped.append(Skipped(f"participant {person.id[:100]}", reason))
    if not any(person.site for person in people):
        cure = "Check that the ids have kept their leading zeros."
        misfit(SottovoceError(f"{mapping}: names nobody in the corpus. {cure}"))
    if skipped:
        cohort = cohort.warned(f"The site mapping leaves out {counted(len(skipped), 'person', 'people')}.")
    return replace(cohort, participants=tuple(people), skipped=(*cohort.skipped, *skipped))


def _only_site(rows: Sequence[Row]) -> str | None:
    sites = {same_text(row.name("site") or ""): row for row in rows if row.name("site")}
    if len(sites) > 1:
        first, second, *_ = sites.values()
        raise SottovoceError(
            f"{first.place} and {second.position}: one person is at two sites, "
            "and would spend the privacy budget of both. Keep one of the rows."
        )
    return next(iter(sites), None)


def site_warnings(cohort: Cohort) -> list[str]:
    """Name the sites that may be one, typed in two ways."""
    spellings: dict[str, list[str]] = defaultdict(list)
    for site in sorted({person.site for person in cohort.participants if person.site}):
        spellings[lenient_id(site.rstrip("."))].append(site)
    return [
        f"The sites {' and '.join(map(shown, alike[:10]))} are spelled almost alike, and count as separate "
        "sites. If they are one, spell it one way."
        for alike in spellings.values()
        if len(alike) > 1
    ]


_WHY = "A person at two sites would lose more privacy than either site reports."


def kept_apart(corpora: Sequence[tuple[Path, Cohort]]) -> list[Cohort]:
    """Refuse corpora that are known to share people, and warn of those that might."""
    cohorts = [cohort for _, cohort in corpora]
    for (_, (first_path, first)), (index, (path, cohort)) in combinations(enumerate(corpora), 2):
        if fault := _shared_by_design(first, cohort) or _shared_audio(first, cohort):
            raise SottovoceError(f"{first_path} and {path}: {fault} {_WHY} Use only one of them.")
        if shared := len(_same_ids(first, cohort)):
            warning = (
                f"{counted(shared, 'participant id is', 'participant ids are')} also used in another corpus. "
                f"They count as different people, so check that they are. {_WHY}"
            )
            cohorts[index] = cohorts[index].warned(warning)
    return cohorts


def _shared_by_design(first: Cohort, second: Cohort) -> str | None:
    layouts = {first.layout, second.layout}
    if layouts == {"daic-woz", "e-daic"}:
        return "E-DAIC contains the DAIC-WOZ interviews."
    if layouts == {"bridge2ai-voice"}:
        return "each release of Bridge2AI-Voice contains the people of earlier ones, sometimes under new ids."
    if len(layouts) == 1 and first.layout != "manifest":
        return f"both are {first.name}."
    return None


def _shared_audio(first: Cohort, second: Cohort) -> str | None:
    ours, theirs = (
        {
            (r.source.path.resolve(), r.source.spans, r.source.channel)
            for r in c.recordings
            if isinstance(r.source, AudioFile)
        }
        for c in (first, second)
    )
    copied = any(_digests(one) & _digests(other) for one, other in _same_ids(first, second))
    return "they hold some of the same recordings." if copied or ours & theirs else None


def _same_ids(first: Cohort, second: Cohort) -> list[tuple[Participant, Participant]]:
    people = {lenient_id(person.id): person for person in first.participants}
    return [
        (people[key], person) for person in second.participants if (key := lenient_id(person.id)) in people
    ]


def _digests(person: Participant) -> set[str]:
    digests = set()
    for recording in person.recordings:
        with suppress(UnusableAudioError):
            digests.add(recording.source.digest())
    return digests
