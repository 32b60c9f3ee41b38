"""From a corpus to the people whom a site may use: who trains, who is held out, and who has withdrawn."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sottovoce.audio.cache import family_of
from sottovoce.client.folder import SiteFolder
from sottovoce.client.peers import set_rules
from sottovoce.client.register import (
    REGISTER,
    RESTORE_REGISTER,
    Aliases,
    Pseudonyms,
    Record,
    Register,
    has_any_of,
    recordings_by_digest,
    updating_register,
)
from sottovoce.corpora.cohort import Cohort, Participant, Recording
from sottovoce.corpora.ids import canonical_id
from sottovoce.corpora.units import has_sound, links_by_key, merged, privacy_units
from sottovoce.errors import SottovoceError
from sottovoce.privacy.budget import Group
from sottovoce.privacy.chain import LedgerState
from sottovoce.progress import Progress
from sottovoce.storage.migrations.ledger import confirmed_as_distinct, possible_spellings


@dataclass(frozen=True, kw_only=True)
class Placement:
    """Where each privacy unit of a corpus belongs.

    Args:
        in_both_groups: People whose ids were once in different groups. They are left out, because either
            group would take them past the cap.
        aliases: By id, every name that each person has now or has had.
    """

    training: list[Participant] = field(default_factory=list)
    held_out: list[Participant] = field(default_factory=list)
    withdrawn: list[Participant] = field(default_factory=list)
    in_both_groups: list[Participant] = field(default_factory=list)
    aliases: dict[str, Aliases] = field(default_factory=dict)
    is_synthetic: bool = False

    @property
    def everyone(self) -> list[Participant]:
        """Every privacy unit of the corpus."""
        return [*self.training, *self.held_out, *self.withdrawn, *self.in_both_groups]


@dataclass(kw_only=True)
class _Identity:
    """One person's aliases in this reading of the corpus, and the records that have any of them."""

    person: Participant
    aliases: Aliases
    recordings: dict[str, Recording]  # by alias
    records: list[Record]

    @property
    def may_be_a_mistake(self) -> bool:
        """Whether this may be several people, whom a wrong row has joined."""
        return len(self.records) > 1 or len(set(map(canonical_id, self.person.ids))) > 1


def place_people(
    folder: SiteFolder, cohort: Cohort, corpus: Path | None = None, *, for_study: bool = False
) -> Placement:
    """Merge the ids that are one person's, look each person up in the register, and enter any who are new.

    Args:
        corpus: It is remembered as the site's own.
        for_study: A study is about to use these people. Until then, a merge that a wrong row may have caused
            is not remembered, so that correcting the row undoes it.
    """
    distinct = _distinct_ids(folder, cohort)
    unrecorded = [Participant(id=id_, recordings=()) for id_ in cohort.without_recordings]
    people = privacy_units([*cohort.participants, *unrecorded], distinct)
    placement = Placement(is_synthetic=cohort.synthetic)
    with updating_register(folder.path) as register:
        state = folder.ledger.state()
        if register.is_behind(state):
            raise SottovoceError(
                f"{folder.path / REGISTER}: is missing or is an older copy, so someone could change groups. "
                f"{RESTORE_REGISTER}"
            )
        for identity in _identified(folder.pseudonyms, register, people, distinct):
            is_lasting = for_study or not identity.may_be_a_mistake
            aliases = _all_aliases(folder.pseudonyms, identity, state, distinct)
            has_withdrawn = _has_withdrawn(identity, aliases, state)
            if has_withdrawn and is_lasting and len(identity.records) <= 1:
                folder.ledger.withdraw(aliases.ids, aliases.recordings)  # it learns any alias that is new
            group = _group(folder, identity, state)
            if group and is_lasting:
                _enter(register, identity, group)
            placement.aliases[identity.person.id] = aliases
            _members(placement, group, has_withdrawn).append(identity.person)
        if corpus:
            register.corpus = corpus.absolute()
        register.totals = folder.ledger.totals()
    if for_study:
        folder.ledger.note_register_use(register.revision)
    return placement


def census(placement: Placement, progress: Progress) -> tuple[dict[str, Any], list[Participant]]:
    """Return the counts that ``site people`` prints, and those who have no recording that can be read."""
    active = [*placement.training, *placement.held_out]
    unusable = [
        person
        for person in progress.track(active, "Trying each person's audio", len(active))
        if not any(has_sound(recording.source) for recording in person.recordings)
    ]
    unusable_ids = {person.id for person in unusable}
    counts = {
        "version": 1,
        "training": sum(person.id not in unusable_ids for person in placement.training),
        "held_out": sum(person.id not in unusable_ids for person in placement.held_out),
        "withdrawn": len(placement.withdrawn),
        "unusable": len(unusable) + len(placement.in_both_groups),
        "merged": [sorted(person.ids) for person in placement.everyone if person.other_ids],
    }
    return counts, unusable


def _distinct_ids(folder: SiteFolder, cohort: Cohort) -> set[str]:
    """Return the ids that the policy or the data dictionary lists as different people's."""
    policy = folder.policy()
    code = folder.pseudonyms.of_spelling(ascii(cohort.suspect_ids))
    confirmed = confirmed_as_distinct(policy.confirmed_ids, code, cohort.suspect_ids)
    if confirmed:
        set_rules(folder, confirmed_ids=None, distinct_ids=(*policy.distinct_ids, *confirmed))
    return {*policy.distinct_ids, *confirmed, *cohort.distinct_ids}


def _identified(
    pseudonyms: Pseudonyms, register: Register, people: Sequence[Participant], distinct: Collection[str]
) -> list[_Identity]:
    """Find each person's records. Ids that share a record are one unit too, however unlike they look."""
    identities = _looked_up(pseudonyms, register, people, distinct)
    units = merged(people, links_by_key(identity.records for identity in identities), distinct)
    if len(units) < len(people):
        identities = _looked_up(pseudonyms, register, units, distinct)
    _split_shared_records(register, identities)
    return identities


def _looked_up(
    pseudonyms: Pseudonyms, register: Register, people: Sequence[Participant], distinct: Collection[str]
) -> list[_Identity]:
    recordings_of = {person.id: recordings_by_digest(person) for person in people}
    owners = Counter(digest for recordings in recordings_of.values() for digest in recordings)
    identities = []
    for person in people:
        by_digest = recordings_of[person.id]
        # What two units have in common is a placeholder, or a joint session that the operator has confirmed.
        unshared = {digest: recording for digest, recording in by_digest.items() if owners[digest] == 1}
        recordings = pseudonyms.of_recordings(unshared)
        aliases = Aliases(
            ids=pseudonyms.of_ids(person.ids, distinct),
            recordings=list(recordings),
            cached=[family_of(digest) for digest in by_digest],
        )
        records = register.records_of(aliases.ids, recordings)
        identities.append(_Identity(person=person, aliases=aliases, recordings=recordings, records=records))
    return identities


def _split_shared_records(register: Register, identities: Sequence[_Identity]) -> None:
    """Give a record each to people who were merged until the operator listed them as distinct."""
    uses = Counter(record for identity in identities for record in identity.records)
    for record, count in uses.items():
        if count > 1:
            register.remove(record)
    for identity in identities:
        unshared = [record for record in identity.records if uses[record] == 1]
        if identity.records and not unshared:
            unshared = [register.new_record(identity.records[0].group, identity.aliases)]
        identity.records = unshared


def _all_aliases(
    pseudonyms: Pseudonyms, identity: _Identity, state: LedgerState, distinct: Collection[str]
) -> Aliases:
    """Return a person's aliases in the corpus and in the register, and any under which they withdrew."""
    aliases = Aliases()
    aliases.add(identity.aliases, *identity.records)
    # Releases 0.1 and 0.2 recorded a withdrawal under one spelling, so the others have to be tried.
    bare = {withdrawal.participant for withdrawal in state.withdrawals if not withdrawal.aliases}
    if bare:
        ids = [id_ for id_ in identity.person.ids if id_ not in distinct]
        spellings = {spelling for id_ in ids for spelling in possible_spellings(id_)}
        tried = {pseudonyms.of_spelling(spelling) for spelling in spellings.difference(distinct)}
        aliases.add(Aliases(ids=sorted(tried & bare)))
    return aliases


def _has_withdrawn(identity: _Identity, aliases: Aliases, state: LedgerState) -> bool:
    return not state.withdrawn.isdisjoint(aliases.ids) or has_any_of(state.withdrawn, identity.recordings)


def _group(folder: SiteFolder, identity: _Identity, state: LedgerState) -> Group | None:
    """Return a person's group, or ``None`` if they may have been used in both."""
    opening = folder.ledger.opening
    groups = {record.group for record in identity.records}
    if not groups:
        # Each spelling of an id had a group of its own in a ledger that draws from the id as written.
        ids = identity.person.ids[:1] if opening.canonical_ids else identity.person.ids
        groups = {folder.pseudonyms.draw_group(id_, opening) for id_ in ids}
    if len(groups) == 1:
        return groups.pop()
    held_out_is_spent = any(charge.group is Group.HELD_OUT for charge in state.charges)
    # A study that has been prepared may hold a registered person ready for its evaluation.
    may_be_evaluated = bool(identity.records) and state.register_revision is not None
    return None if held_out_is_spent or may_be_evaluated else Group.TRAINING


def _enter(register: Register, identity: _Identity, group: Group) -> None:
    """Record a person's group and their present aliases."""
    if not identity.records:
        register.new_record(group, identity.aliases)
        return
    for record in identity.records:
        record.group = group
    if len(identity.records) > 1 and not identity.person.other_ids:
        # A spreadsheet may have made one id of several. They come apart again when the ids are restored.
        register.extend(identity.records[0], Aliases(cached=identity.aliases.cached))
    else:
        register.extend(identity.records[0], identity.aliases)


def _members(placement: Placement, group: Group | None, has_withdrawn: bool) -> list[Participant]:
    """Return the list in which a person belongs."""
    if has_withdrawn:
        return placement.withdrawn
    if group is None:
        return placement.in_both_groups
    return placement.training if group is Group.TRAINING else placement.held_out
