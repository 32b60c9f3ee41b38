"""One site for each person: at two, each would promise them its own epsilon."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import combinations
from pathlib import Path

from sottovoce.audio.sources import AudioFile
from sottovoce.corpora.cohort import Cohort, Participant, Skipped
from sottovoce.corpora.ids import lenient_id, person_key
from sottovoce.corpora.labels import counted
from sottovoce.corpora.tables import Row, read_table, same_text, shown
from sottovoce.errors import SottovoceError, UnusableAudioError


def with_mapped_sites(cohort: Cohort, mapping: Path) -> Cohort:
    """Place people by an operator's table of ``participant`` and ``site``. Anyone not in it is left out."""
    sites = _read_mapping(mapping)
    placed, skipped = [], []
    for person in cohort.participants:
        if site := sites.get(person_key(person.id)):
            placed.append(replace(person, site=site))
        else:
            skipped.append(
                Skipped(
                    f"participant {person.id[:100]}", f"{mapping.name} gives no site. Add a row for them."
                )
            )
    if not placed:
        raise SottovoceError(
            f"{mapping}: names nobody in the corpus. Check that the ids have kept their leading zeros."
        )
    if skipped:
        cohort = cohort.warned(f"The site mapping leaves out {counted(len(skipped), 'person', 'people')}.")
    return replace(cohort, participants=tuple(placed), skipped=(*cohort.skipped, *skipped))


def _read_mapping(path: Path) -> dict[str, str]:
    table = read_table(path, ["site", ("participant", "participant_id")])
    rows: dict[str, Row] = {}
    for row in table.rows:
        if (person := row.name("participant", "participant_id")) and row.name("site"):
            first = rows.setdefault(person_key(person), row)
            if first.text("site") != row.text("site"):
                raise SottovoceError(
                    f"{first.place} and line {row.line}: one person is at two sites, "
                    "and would spend the privacy budget of both. Keep one of the rows."
                )
    return {person: same_text(row.text("site") or "") for person, row in rows.items()}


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
