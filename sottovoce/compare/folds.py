"""Which recordings each fold tests. Every variant gets the same folds."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from sottovoce.audio.sources import Source
from sottovoce.compare.file import Comparison
from sottovoce.corpora.cohort import Participant
from sottovoce.corpora.speech import Speaker
from sottovoce.errors import SottovoceError
from sottovoce.evaluation.roster import visits_of
from sottovoce.simulations.partition import Enrolled, Silo, shuffled

Fold = frozenset[tuple[str, Source]]  # the id and the source of each recording that is tested


def folds_of(comparison: Comparison, silos: Sequence[Silo]) -> list[Fold]:
    """Return the folds that the comparison asks for."""
    people, count = [person for silo in silos for person in silo.training], comparison.settings.folds
    if comparison.settings.split == "official":
        return _official(people)
    if comparison.settings.split == "visits":
        return [_later_visits(people)]
    if count > len(people):
        raise SottovoceError(
            f"There are more folds ({count}) than people ({len(people)}). Give fewer --folds, or more people."
        )
    dealt = [
        p for silo in silos for p in sorted(shuffled(silo.training, "fold", comparison.base), key=_stratum)
    ]
    return [_whole(dealt[fold::count]) for fold in range(count)]


def training_sites(sites: Sequence[Enrolled], fold: Fold) -> list[Enrolled]:
    """Return the sites without the fold's recordings. A site with nobody left takes no part."""
    left = [(site, [kept for own in site.training if (kept := _less(own, fold)).entries]) for site in sites]
    return [Enrolled.of(site.card.name, own, [], simulated=site.simulated) for site, own in left if own]


def _less(speaker: Speaker, fold: Fold) -> Speaker:
    person = speaker.participant
    kept = [at for at, recording in enumerate(person.recordings) if (person.id, recording.source) not in fold]
    recordings = tuple(person.recordings[at] for at in kept)
    return Speaker(replace(person, recordings=recordings), tuple(speaker.entries[at] for at in kept))


def _stratum(person: Participant) -> tuple[bool, str]:
    return any(recording.depression for recording in person.recordings), person.sex or ""


def _whole(people: Iterable[Participant]) -> Fold:
    return frozenset((person.id, recording.source) for person in people for recording in person.recordings)


def _official(people: Sequence[Participant]) -> list[Fold]:
    numbers = sorted({person.fold for person in people if person.fold})
    if len(numbers) > 1:
        return [_whole(person for person in people if person.fold == number) for number in numbers]
    tested = [person for person in people if person.split == "test"]
    if not 0 < len(tested) < len(people):
        raise SottovoceError("This corpus has no official folds or test split. Give --split people.")
    return [_whole(tested)]


def _later_visits(people: Sequence[Participant]) -> Fold:
    later = frozenset(
        (person.id, recording.source)
        for person in people
        for recording, visit in zip(person.recordings, visits_of(person), strict=True)
        if visit == "later"
    )
    if not later:
        raise SottovoceError("Nobody has a second visit. Add a session column, or give --split people.")
    return later
