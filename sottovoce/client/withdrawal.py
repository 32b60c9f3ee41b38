"""Withdrawing a participant, and leaving withdrawn people out of whatever else trains on this machine."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from sottovoce.audio.cache import FeatureCache
from sottovoce.client.folder import SiteFolder
from sottovoce.client.people import Placement, place_people
from sottovoce.client.reading import read_site_corpus
from sottovoce.client.register import (
    Pseudonyms,
    Record,
    Register,
    has_any_of,
    recording_digests,
    updating_register,
)
from sottovoce.corpora import bridge2ai
from sottovoce.corpora.cohort import Cohort, Participant, ReadOptions
from sottovoce.corpora.faults import misfits_as_blanks
from sottovoce.corpora.ids import canonical_id
from sottovoce.corpora.text import counted, same_text, shown
from sottovoce.corpora.tree import Tree
from sottovoce.corpora.units import privacy_units
from sottovoce.errors import SottovoceError
from sottovoce.privacy.high_water_mark import default_marks, read_mark
from sottovoce.progress import Progress
from sottovoce.tasks import DataSpec


@dataclass(frozen=True, kw_only=True)
class WithdrawalResult:
    """What a withdrawal did."""

    ids: tuple[str, ...]  # as the corpus spells them; empty if the person is no longer in it
    is_new: bool  # false if they had withdrawn before
    entries_removed: int  # from the feature cache


def withdraw(
    folder: SiteFolder,
    typed: str,
    corpus: Path | None,
    cache: FeatureCache,
    progress: Progress,
    *,
    files_gone: bool = False,
) -> WithdrawalResult:
    """Leave someone out of every later round, and remove their entries from the feature cache.

    An id that is in neither the corpus nor the register is refused, unless its ``files_gone``.
    """
    typed = same_text(typed.strip())
    placement = _read_everyone(folder, corpus, progress) if corpus else Placement()
    person = _find(typed, placement.everyone)
    with updating_register(folder.path) as register:
        ids = placement.aliases[person.id] if person else _registered_ids(folder.pseudonyms, typed, register)
        records = register.with_alias(ids)
        if not (person or records or files_gone):
            raise SottovoceError(_unknown(typed, corpus, placement))
        ids += [alias for record in records for alias in record.ids]
        is_new = folder.ledger.withdraw(ids, [alias for record in records for alias in record.recordings])
        register.totals = folder.ledger.totals()
    removed = _purge(cache, records, register)
    return WithdrawalResult(ids=person.ids if person else (), is_new=is_new, entries_removed=removed)


def without_withdrawn(cohorts: Sequence[Cohort], progress: Progress) -> list[Cohort]:
    """Leave out everyone who has withdrawn from a site of this machine, as known by their recordings."""
    marks = (read_mark(path) for path in sorted(default_marks().glob("*.json")))
    sites = [mark.totals for mark in marks if mark and mark.totals and mark.totals.state.withdrawn]
    if not sites:
        return list(cohorts)

    def has_withdrawn(person: Participant) -> bool:
        digests = recording_digests(person)
        for site in sites:
            pseudonyms = Pseudonyms(site.key)
            recordings = {pseudonyms.of_recording(digest): position for digest, position in digests.items()}
            if has_any_of(site.state.withdrawn, person, recordings):
                return True
        return False

    kept = []
    for cohort in cohorts:
        gone = list(filter(has_withdrawn, privacy_units(cohort.participants, cohort.distinct_ids)))
        if gone:
            people = counted(len(gone), "person has", "people have")
            progress.warn(f"{people} withdrawn from a site on this machine, and will be left out.")
        ids = {id_ for person in gone for id_ in person.ids}
        kept.append(replace(cohort, participants=tuple(p for p in cohort.participants if p.id not in ids)))
    return kept


def _read_everyone(folder: SiteFolder, corpus: Path, progress: Progress) -> Placement:
    """Register all that any study may have cached: every recorded task, whatever its labels."""
    try:
        cohort = read_site_corpus(folder, corpus, DataSpec(tasks=()), progress)
    except SottovoceError as error:
        progress.warn(f"The id is looked up among those that the site has read before. {error}")
        return Placement()
    if cohort.layout == "bridge2ai-voice":
        # Given any choice of tasks, this layout lists them all and leaves the choosing to its caller.
        options = ReadOptions(DataSpec(tasks=(), recorded_tasks=("any",)), sites=None, time_corrections=False)
        with suppress(SottovoceError), misfits_as_blanks():
            cohort = bridge2ai.read(Tree(corpus), options)
    return place_people(folder, cohort, corpus)


def _find(typed: str, people: Sequence[Participant]) -> Participant | None:
    """Return the person who has this very id, or else the only one who has a respelling of it."""
    exact = [person for person in people if typed in person.ids]
    alike = [person for person in people if canonical_id(typed) in map(canonical_id, person.ids)]
    if not exact and len(alike) > 1:
        ids = " or ".join(shown(person.id) for person in alike)
        raise SottovoceError(f"{shown(typed)} could be {ids}, so nobody was withdrawn. Give one of those.")
    return next(iter(exact or alike), None)


def _registered_ids(pseudonyms: Pseudonyms, typed: str, register: Register) -> list[str]:
    exact = [pseudonyms.of_spelling(typed)]
    return exact if register.with_alias(exact) else pseudonyms.of_ids([typed])


def _unknown(typed: str, corpus: Path | None, placement: Placement) -> str:
    if corpus is None:
        cure = "Give the site's corpus with --corpus."
    else:
        example = "".join(f", such as {shown(person.id)}" for person in placement.everyone[:1])
        cure = f"Write the id as {corpus} does{example}."
    return (
        f"The site knows no participant {shown(typed)}, so nobody was withdrawn. {cure} "
        "If the id is right and their files are already gone, add --files-gone."
    )


def _purge(cache: FeatureCache, leaver: Sequence[Record], register: Register) -> int:
    """Remove the leaver's entries. If nothing is known of their files, remove all that are nobody else's."""
    if leaver:
        theirs = {prefix for record in leaver for prefix in record.cached}
        return cache.purge_families(theirs.__contains__)[0]
    others = {prefix for record in register.people for prefix in record.cached}
    return cache.purge_families(lambda prefix: prefix not in others)[0]
