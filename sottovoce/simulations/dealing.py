"""Who is at which simulated site, and who is held out."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from sottovoce.corpora.cohort import Cohort, Participant
from sottovoce.errors import SottovoceError
from sottovoce.study.schema import Study

_DEFAULT_SITES = 5
_DEFAULT_HOLDOUT = 0.2


@dataclass(frozen=True, kw_only=True)
class Silo:
    """One site's people."""

    name: str
    training: tuple[Participant, ...]
    held_out: tuple[Participant, ...]
    simulated: bool  # the site was made up by dealing people


def deal(cohorts: Sequence[Cohort], study: Study) -> list[Silo]:
    """Split corpora into sites, then each site by person. The same people always fall the same way."""
    groups = [
        (cohort, name, people)
        for cohort in cohorts
        for name, people in _sites(cohort, study, alone=len(cohorts) == 1).items()
    ]
    uses = Counter(name for _, name, _ in groups)
    silos = []
    for cohort, name, people in groups:
        held = _held_out(people, study, official=_has_official_split(cohort))
        silos.append(
            Silo(
                name=f"{cohort.name}: {name}" if uses[name] > 1 else name,
                training=tuple(person for person in people if person.id not in held),
                held_out=tuple(person for person in people if person.id in held),
                simulated=cohort.simulated_sites or (len(cohorts) == 1 and _is_dealt(cohort, study)),
            )
        )
    return silos


def _is_dealt(cohort: Cohort, study: Study) -> bool:
    return study.sites is not None or not any(person.site for person in cohort.participants)


def _sites(cohort: Cohort, study: Study, *, alone: bool) -> dict[str, list[Participant]]:
    people = shuffled(cohort.participants, "site", study)
    if not (alone and _is_dealt(cohort, study)):
        named = defaultdict(list)
        for person in people:
            named[person.site or cohort.name].append(person)
        return dict(sorted(named.items()))
    count = study.sites or min(_DEFAULT_SITES, len(people))
    if count > len(people):
        raise SottovoceError(
            f"There are more sites ({count}) than people with usable recordings ({len(people)}). "
            f"Give --sites {len(people)} or fewer."
        )
    return {f"site-{index + 1}": people[index::count] for index in range(count)}


def _has_official_split(cohort: Cohort) -> bool:
    return len({person.split == "test" for person in cohort.participants}) == 2


def _held_out(people: Sequence[Participant], study: Study, *, official: bool) -> set[str]:
    """Use the corpus's official split unless a share was asked for. Someone is always left to train."""
    if study.holdout is None and official:
        return set([person.id for person in people if person.split == "test"][: len(people) - 1])
    share = _DEFAULT_HOLDOUT if study.holdout is None else study.holdout
    count = min(round(share * len(people)), len(people) - 1)
    return {person.id for person in shuffled(people, "holdout", study)[:count]}


def shuffled(people: Sequence[Participant], purpose: str, study: Study) -> list[Participant]:
    """Return people in an order that depends on the purpose, the seed and their ids alone."""

    def place(person: Participant) -> bytes:
        return hashlib.sha256(f"{purpose} {study.seed} {person.id}".encode(errors="surrogatepass")).digest()

    return sorted(people, key=place)
