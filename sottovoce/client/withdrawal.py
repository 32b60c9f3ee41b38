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
    Aliases,
    Pseudonyms,
    Register,
    has_any_of,
    recordings_by_digest,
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
from sottovoce.privacy.high_water_mark import Totals, default_marks, read_mark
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
        leaver = (
            placement.aliases[person.id] if person else registered_aliases(folder.pseudonyms, typed, register)
        )
        is_known = bool(person or register.with_alias(leaver.ids))
        if not (is_known or (files_gone and typed)):
            raise SottovoceError(_unknown(typed, corpus, placement))
        is_new = folder.ledger.withdraw(leaver.ids, leaver.recordings)
        register.totals = folder.ledger.totals()
    if is_known:
        theirs = set(leaver.cached)
        removed, _ = cache.purge_families(lambda prefix: prefix in theirs)
    else:  # nothing is known of their files, so all entries go that are nobody else's
        others = {prefix for record in register.people for prefix in record.cached}
        removed, _ = cache.purge_families(lambda prefix: prefix not in others)
    return WithdrawalResult(ids=person.ids if person else (), is_new=is_new, entries_removed=removed)


def registered_aliases(pseudonyms: Pseudonyms, typed: str, register: Register) -> Aliases:
    """Return the aliases of an id that an operator typed, and all others of any person who has had it."""
    ids = [pseudonyms.of_spelling(typed)]
    if not register.with_alias(ids):
        ids = pseudonyms.of_ids([typed])
    aliases = Aliases(ids=ids)
    aliases.add(*register.with_alias(ids))
    return aliases


def without_withdrawn(cohorts: Sequence[Cohort], progress: Progress, *, by_id: bool = False) -> list[Cohort]:
    """Leave out everyone who has withdrawn from a site of this machine, as known by their recordings.

    Args:
        by_id: Know them by their ids too. That suits only a site's own corpus, since another may give the
            same id to someone else.
    """
    marks = [read_mark(path) for path in sorted(default_marks().glob("*.json"))]
    if by_id and any(mark and not mark.totals for mark in marks):
        progress.warn(
            "A site on this machine has not been opened since the upgrade, so its withdrawals are not known. "
            "If these are its people, give its folder with --site."
        )
    sites = [mark.totals for mark in marks if mark and mark.totals and mark.totals.state.withdrawn]
    if not sites:
        return list(cohorts)
    kept = []
    for cohort in cohorts:
        people = privacy_units(cohort.participants, cohort.distinct_ids)
        gone = [person for person in people if _has_left(person, sites, by_id)]
        if gone:
            count = counted(len(gone), "person has", "people have")
            progress.warn(f"{count} withdrawn from a site on this machine, and will be left out.")
        gone_ids = {id_ for person in gone for id_ in person.ids}
        staying = tuple(person for person in cohort.participants if person.id not in gone_ids)
        kept.append(replace(cohort, participants=staying))
    return kept


def _has_left(person: Participant, sites: Sequence[Totals], by_id: bool) -> bool:
    recordings = recordings_by_digest(person)
    for site in sites:
        pseudonyms = Pseudonyms(site.key)
        withdrawn = site.state.withdrawn
        if by_id and not withdrawn.isdisjoint(pseudonyms.of_ids(person.ids)):
            return True
        if has_any_of(withdrawn, pseudonyms.of_recordings(recordings)):
            return True
    return False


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
    if exact:
        return exact[0]
    alike = [person for person in people if canonical_id(typed) in map(canonical_id, person.ids)]
    if len(alike) > 1:
        ids = " or ".join(shown(person.id) for person in alike)
        raise SottovoceError(f"{shown(typed)} could be {ids}, so nobody was withdrawn. Give one of those.")
    return alike[0] if alike else None


def _unknown(typed: str, corpus: Path | None, placement: Placement) -> str:
    if corpus is None:
        cure = "Give the site's corpus with --corpus."
    else:
        example = f", such as {shown(placement.everyone[0].id)}" if placement.everyone else ""
        cure = f"Write the id as {corpus} does{example}."
    return (
        f"The site knows no participant {shown(typed)}, so nobody was withdrawn. {cure} "
        "If the id is right and their files are already gone, add --files-gone."
    )
