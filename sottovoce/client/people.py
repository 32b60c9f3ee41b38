"""From a corpus to the people whom a site may use: who trains, who is held out, and who has withdrawn."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sottovoce.client.decisions import Decisions
from sottovoce.client.folder import SiteFolder
from sottovoce.client.peers import set_rules
from sottovoce.client.register import (
    Pseudonyms,
    Record,
    Register,
    cache_prefixes,
    has_any_of,
    recording_digests,
    updating_register,
)
from sottovoce.corpora.cohort import Cohort, Participant
from sottovoce.corpora.units import has_sound, links_by_key, merged, privacy_units
from sottovoce.privacy.budget import Group
from sottovoce.progress import Progress
from sottovoce.storage.migrations.ledger import confirmed_as_distinct, possible_spellings


@dataclass(frozen=True, kw_only=True)
class Placement:
    """Where each privacy unit of a corpus belongs.

    ``in_both_groups`` holds people whose ids were once in different groups. They are left out, because
    either group would take them past the cap. ``aliases`` has, by id, what a withdrawal may call each person.
    """

    training: list[Participant] = field(default_factory=list)
    held_out: list[Participant] = field(default_factory=list)
    withdrawn: list[Participant] = field(default_factory=list)
    in_both_groups: list[Participant] = field(default_factory=list)
    aliases: dict[str, list[str]] = field(default_factory=dict)
    is_synthetic: bool = False

    @property
    def everyone(self) -> list[Participant]:
        """Every privacy unit of the corpus."""
        return [*self.training, *self.held_out, *self.withdrawn, *self.in_both_groups]


@dataclass(frozen=True)
class _Identity:
    """One person's aliases in this reading of the corpus, and the records that have any of them."""

    person: Participant
    ids: list[str]
    recordings: dict[str, int]  # each with its position among the person's recordings
    cached: list[str]
    records: list[Record]


def place_people(folder: SiteFolder, cohort: Cohort, corpus: Path | None = None) -> Placement:
    """Merge the ids that are one person's, look each person up in the register, and enter any who are new.

    A ``corpus`` is remembered as the site's own.
    """
    distinct = _distinct_ids(folder, cohort)
    unrecorded = [Participant(id=id_, recordings=()) for id_ in cohort.without_recordings]
    people = privacy_units([*cohort.participants, *unrecorded], distinct)
    digests = {person.id: recording_digests(person) for person in people}  # slow, so outside the lock
    placement = Placement(is_synthetic=cohort.synthetic)
    with updating_register(folder.path) as register:
        identities = _identities(folder, register, people, digests, distinct)
        # Two ids that the register knows as one person's are one unit too, however unlike they look.
        people = merged(people, links_by_key(identity.records for identity in identities), distinct)
        if len(people) < len(identities):
            digests |= {person.id: recording_digests(person) for person in people if person.other_ids}
            identities = _identities(folder, register, people, digests, distinct)
        _split_shared_records(register, identities)
        state = folder.ledger.state()
        held_out_is_spent = any(charge.group is Group.HELD_OUT for charge in state.charges)
        bare = {withdrawal.participant for withdrawal in state.withdrawals if not withdrawal.aliases}
        for identity in identities:
            group = _group(folder, identity, held_out_is_spent)
            if group is not None:
                record = identity.records[0] if identity.records else Record(group)
                register.enter(record, identity.ids, identity.recordings, identity.cached)
            known_as = [*identity.ids, *(alias for record in identity.records for alias in record.ids)]
            known_as += _respelt_withdrawals(folder.pseudonyms, identity.person, bare, distinct)
            placement.aliases[identity.person.id] = known_as
            if _has_withdrawn(folder, identity, known_as, state.withdrawn):
                placement.withdrawn.append(identity.person)
            elif group is None:
                placement.in_both_groups.append(identity.person)
            else:
                members = placement.training if group is Group.TRAINING else placement.held_out
                members.append(identity.person)
        register.corpus = corpus.absolute() if corpus else register.corpus
        register.totals = folder.ledger.totals()
    return placement


def census(placement: Placement, progress: Progress) -> tuple[dict[str, Any], list[Participant]]:
    """Return the counts that ``site people`` prints, and those who have no recording that can be read."""
    active = [*placement.training, *placement.held_out]
    unusable = [
        person
        for person in progress.track(active, "Trying each person's audio", len(active))
        if not any(has_sound(recording.source) for recording in person.recordings)
    ]
    ids = {person.id for person in unusable}
    counts = {
        "version": 1,
        "training": sum(person.id not in ids for person in placement.training),
        "held_out": sum(person.id not in ids for person in placement.held_out),
        "withdrawn": len(placement.withdrawn),
        "unusable": len(unusable) + len(placement.in_both_groups),
        "merged": [sorted(person.ids) for person in placement.everyone if person.other_ids],
    }
    return counts, unusable


def _distinct_ids(folder: SiteFolder, cohort: Cohort) -> set[str]:
    policy = folder.policy()
    code = folder.pseudonyms.of_spelling(ascii(cohort.suspect_ids))
    if confirmed := confirmed_as_distinct(policy.confirmed_ids, code, cohort.suspect_ids):
        set_rules(folder, confirmed_ids=None, distinct_ids=(*policy.distinct_ids, *confirmed))
    return {*folder.policy().distinct_ids, *cohort.distinct_ids}


def _identities(
    folder: SiteFolder,
    register: Register,
    people: Sequence[Participant],
    digests: dict[str, dict[str, int]],
    distinct: Collection[str],
) -> list[_Identity]:
    owners = Counter(digest for person in people for digest in digests[person.id])
    identities = []
    for person in people:
        # What two units have in common is a placeholder, or a joint session that the operator has confirmed.
        own = {digest: position for digest, position in digests[person.id].items() if owners[digest] == 1}
        recordings = {folder.pseudonyms.of_recording(digest): position for digest, position in own.items()}
        ids = folder.pseudonyms.of_ids(person.ids, distinct)
        records = register.records_of(person, ids, recordings)
        identities.append(_Identity(person, ids, recordings, cache_prefixes(digests[person.id]), records))
    return identities


def _split_shared_records(register: Register, identities: Sequence[_Identity]) -> None:
    """Give a record each to people who were merged until the operator listed them as distinct."""
    uses = Counter(record for identity in identities for record in identity.records)
    for identity in identities:
        identity.records[:] = [Record(one.group) if uses[one] > 1 else one for one in identity.records]
    register.people = [record for record in register.people if uses[record] <= 1]


def _group(folder: SiteFolder, identity: _Identity, held_out_is_spent: bool) -> Group | None:
    """Return a person's group, or ``None`` if they have been in both."""
    opening = folder.ledger.opening
    groups = {record.group for record in identity.records}
    if not groups:
        # Each spelling of an id had a group of its own in a ledger that draws from the id as written.
        ids = identity.person.ids[:1] if opening.canonical_ids else identity.person.ids
        groups = {folder.pseudonyms.draw_group(id_, opening) for id_ in ids}
    if len(groups) == 1:
        return groups.pop()
    # An approved study may already hold a registered person ready for its evaluation.
    may_be_evaluated = bool(identity.records) and any(
        one.approved for one in Decisions(folder.path).ever_made()
    )
    if held_out_is_spent or may_be_evaluated:
        return None
    for record in identity.records:
        record.group = Group.TRAINING
    return Group.TRAINING


def _respelt_withdrawals(
    pseudonyms: Pseudonyms, person: Participant, bare: Collection[str], distinct: Collection[str]
) -> list[str]:
    """Return those withdrawals, recorded by one spelling alone, that are of another spelling of this id."""
    if not bare:
        return []
    spellings = [
        spelling for id_ in person.ids if id_ not in distinct for spelling in possible_spellings(id_)
    ]
    aliases = (pseudonyms.of_spelling(spelling) for spelling in spellings if spelling not in distinct)
    return [alias for alias in aliases if alias in bare]


def _has_withdrawn(
    folder: SiteFolder, identity: _Identity, known_as: list[str], withdrawn: frozenset[str]
) -> bool:
    """Say whether a person has left. If so, the ledger learns any alias that is new."""
    if withdrawn.isdisjoint(known_as) and not has_any_of(withdrawn, identity.person, identity.recordings):
        return False
    folder.ledger.withdraw(known_as, list(identity.recordings))
    return True
