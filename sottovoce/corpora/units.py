"""Privacy units: the ids that count as one person.

User-level DP bounds what one unit adds. Someone who trained under two ids would add twice as much, so ids
are merged if they have the same canonical form or share a recording. Only the operator can say otherwise, by
listing ids as distinct.

The guarantee is for adding or removing a whole unit. Two people who are merged by mistake are protected
together, so each alone is protected as if one person were replaced by another.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import combinations
from math import inf
from typing import NamedTuple

from sottovoce.audio.decode import Spans
from sottovoce.audio.sources import AudioFile, Source, file_digest
from sottovoce.corpora.cohort import Participant, Recording
from sottovoce.corpora.ids import canonical_id
from sottovoce.errors import UnusableAudioError

# The turns of two speakers in one file overlap a little. Two listings of one turn overlap by more than this.
_SAME_SPEECH = 0.5
_WHOLE_FILE: Spans = ((0.0, None),)

Link = tuple[int, int]  # the positions of two participants who are one person


class _Listing(NamedTuple):
    """A recording, with the position of the participant who lists it."""

    owner: int
    file: AudioFile


def privacy_units(people: Sequence[Participant], distinct: Collection[str] = ()) -> list[Participant]:
    """Return one participant for each person. No two of the ``distinct`` ids are ever merged."""
    by_id = links_by_key([canonical_id(person.id)] for person in people)
    return merged(people, [*by_id, *_links_by_recording(people)], distinct)


def links_by_key(keys: Iterable[Iterable[Hashable]]) -> Iterator[Link]:
    """Link the participants who have a key in common, given the keys of each."""
    first_with: dict[Hashable, int] = {}
    for index, own in enumerate(keys):
        for key in own:
            yield first_with.setdefault(key, index), index


def merged(
    people: Sequence[Participant], links: Iterable[Link], distinct: Collection[str] = ()
) -> list[Participant]:
    """Merge each set of linked participants into one, in the order of their first appearance."""
    members = {index: [index] for index in range(len(people))}
    leader = list(range(len(people)))

    def is_listed(unit: int) -> bool:
        return any(id_ in distinct for member in members[unit] for id_ in people[member].ids)

    for one, other in links:
        kept, absorbed = sorted((leader[one], leader[other]))
        if kept == absorbed or (is_listed(kept) and is_listed(absorbed)):
            continue
        for member in members.pop(absorbed):
            leader[member] = kept
            members[kept].append(member)
    return [_joined([people[member] for member in unit]) for unit in members.values()]


def has_sound(source: Source) -> bool:
    """Say whether a recording can be read and is not silent.

    An empty file or a placeholder is the same for everyone who has one, so it identifies nobody.
    """
    try:
        if source.has_waveform:
            return any(block.any() for block in source.samples())
        return bool(source.power().size)
    except Exception:  # at a real site, no fault in one person's file may stop the others
        return False


def digest_of(recording: Recording) -> str | None:
    """Return the hash of a recording's content, or ``None`` if it cannot be read."""
    try:
        return recording.source.digest()
    except (UnusableAudioError, OSError):
        return None


def _links_by_recording(people: Sequence[Participant]) -> Iterator[Link]:
    """Link the participants who list the same speech, unless the file is a silent placeholder."""
    is_audible = cache(has_sound)
    for listings in _listings_of_one_file(people):
        for first, second in _pairs_with_the_same_speech(listings):
            if is_audible(first.file):
                yield first.owner, second.owner


def _pairs_with_the_same_speech(listings: Sequence[_Listing]) -> Iterator[tuple[_Listing, _Listing]]:
    """Yield enough pairs of listings, by different participants, to link all who share a part of a file."""
    first_of_part: dict[tuple[Spans, object], _Listing] = {}
    for listing in listings:
        first = first_of_part.setdefault((listing.file.spans, listing.file.channel), listing)
        if first.owner != listing.owner:
            yield first, listing
    for one, other in combinations(first_of_part.values(), 2):
        if one.owner != other.owner and _overlap(one.file, other.file):
            yield one, other


def _listings_of_one_file(people: Sequence[Participant]) -> Iterator[list[_Listing]]:
    """Yield the listings of each file that several participants have, under any name.

    Only files of equal size are hashed, so most are never opened.
    """
    by_size: dict[int, list[_Listing]] = defaultdict(list)
    for owner, person in enumerate(people):
        for recording in person.recordings:
            if isinstance(recording.source, AudioFile):
                with suppress(OSError, ValueError):
                    size = recording.source.path.stat().st_size
                    by_size[size].append(_Listing(owner, recording.source))
    for same_size in filter(_has_several_owners, by_size.values()):
        by_content: dict[str, list[_Listing]] = defaultdict(list)
        for listing in same_size:
            with suppress(UnusableAudioError, OSError):
                by_content[file_digest(listing.file.path)].append(listing)
        yield from filter(_has_several_owners, by_content.values())


def _has_several_owners(listings: list[_Listing]) -> bool:
    return len({listing.owner for listing in listings}) > 1


def _overlap(one: AudioFile, other: AudioFile) -> bool:
    """Say whether two parts of one file are mostly the same speech."""
    if isinstance(one.channel, int) and isinstance(other.channel, int) and one.channel != other.channel:
        return False
    ours = _intervals(one)
    theirs = _intervals(other)
    common = sum(
        max(0.0, min(our_end, their_end) - max(our_start, their_start))
        for our_start, our_end in ours
        for their_start, their_end in theirs
    )
    shorter = min(sum(end - start for start, end in intervals) for intervals in (ours, theirs))
    return common >= _SAME_SPEECH * shorter


def _intervals(file: AudioFile) -> list[tuple[float, float]]:
    return [(start, inf if end is None else end) for start, end in file.spans or _WHOLE_FILE]


def _joined(parts: list[Participant]) -> Participant:
    """Return one participant with every id and recording. Any other fact comes from the first who has it."""
    if len(parts) == 1:
        return parts[0]
    parts = sorted(parts, key=lambda part: (canonical_id(part.id), part.id))
    recordings: dict[object, Recording] = {}
    for part in parts:
        for recording in part.recordings:
            recordings.setdefault(digest_of(recording) or recording.source, recording)
    attributes = {name: value for part in reversed(parts) for name, value in part.attributes}

    def first_known(fact: str) -> object:
        return next((getattr(part, fact) for part in parts if getattr(part, fact) is not None), None)

    return replace(
        parts[0],
        other_ids=tuple(id_ for part in parts for id_ in part.ids)[1:],
        recordings=tuple(recordings.values()),
        attributes=tuple(attributes.items()),
        **{fact: first_known(fact) for fact in ("sex", "age", "site", "split", "fold")},  # type: ignore[arg-type]
    )
