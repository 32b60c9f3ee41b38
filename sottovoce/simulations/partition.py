"""From corpora to simulated sites: who is at which, and who is held out."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from sottovoce.audio.cache import FeatureCache
from sottovoce.client.prepare import idle_terms, refuse_if_lacking
from sottovoce.corpora.cohort import Cohort, Participant
from sottovoce.corpora.speech import Speaker, with_speech
from sottovoce.errors import SottovoceError
from sottovoce.methods.learner import Learner
from sottovoce.methods.task import labelled_tasks
from sottovoce.progress import Progress
from sottovoce.protocol.messages import SiteCard
from sottovoce.study.schema import Study

_DEFAULT_SITES = 5
_DEFAULT_HOLDOUT = 0.2


@dataclass(frozen=True, kw_only=True)
class Silo:
    """One site's people."""

    name: str
    training: tuple[Participant, ...]
    held_out: tuple[Participant, ...]
    simulated: bool  # the site was made up by partitioning a corpus


def partition(cohorts: Sequence[Cohort], study: Study) -> list[Silo]:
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
                simulated=cohort.simulated_sites or (len(cohorts) == 1 and _is_partitioned(cohort, study)),
            )
        )
    return silos


def _is_partitioned(cohort: Cohort, study: Study) -> bool:
    return study.sites is not None or not any(person.site for person in cohort.participants)


def _sites(cohort: Cohort, study: Study, *, alone: bool) -> dict[str, list[Participant]]:
    people = shuffled(cohort.participants, "site", study)
    if not (alone and _is_partitioned(cohort, study)):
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


@dataclass(frozen=True, kw_only=True)
class Enrolled:
    """One simulated site, ready to train."""

    card: SiteCard
    simulated: bool
    training: list[Speaker]
    held_out: list[Speaker]

    @classmethod
    def of(
        cls,
        study: Study,
        name: str,
        training: list[Speaker],
        held_out: list[Speaker],
        *,
        simulated: bool = True,
    ) -> "Enrolled":
        """Return a site that declares the size and the tasks of its training people."""
        tasks = labelled_tasks([speaker.participant for speaker in training], study.task_names)
        card = SiteCard(name=name, size=len(training), tasks=tasks)
        return cls(card=card, simulated=simulated, training=training, held_out=held_out)


def enrol(
    cohorts: Sequence[Cohort], study: Study, learner: Learner, cache: FeatureCache, progress: Progress
) -> tuple[list[Enrolled], int]:
    """Return the sites, and how many items were skipped."""
    refuse_unfit(partition(cohorts, study), study, learner)  # at once, and again when the audio has been read
    heard, entries, skipped = with_speech(cohorts, study.front_end.frames, cache, progress)
    silos = partition(heard, study)
    refuse_unfit(silos, study, learner)
    sites = [
        Enrolled.of(
            study,
            silo.name,
            [entries[person] for person in silo.training],
            [entries[person] for person in silo.held_out],
            simulated=silo.simulated,
        )
        for silo in silos
    ]
    return sites, skipped


def pooled(study: Study, sites: Sequence[Enrolled]) -> Enrolled:
    """Return one site with every site's training people. Two sites may use one id for different people."""
    everyone = [
        replace(speaker, participant=replace(speaker.participant, id=f"{index} {speaker.participant.id}"))
        for index, site in enumerate(sites)
        for speaker in site.training
    ]
    return Enrolled.of(study, "the pooled sites", everyone, [])


def idle_warnings(sites: Sequence[Enrolled], study: Study, learner: Learner) -> list[str]:
    """Say which terms have nothing to work on, and where."""
    places = defaultdict(list)
    for site in sites:
        for idle in idle_terms(learner, site.training, study.front_end.frames).items():
            places[idle].append(site.card.name)
    return [
        f"The objective {name} has nothing to work on at "
        f"{'any site' if len(at) == len(sites) else ', '.join(at)}: {why}."
        for (name, why), at in places.items()
    ]


def refuse_unfit(silos: Sequence[Silo], study: Study, learner: Learner) -> None:
    """Raise if the study needs something that these people lack."""
    for silo in silos:
        refuse_if_lacking(study, learner, silo.name, silo.training)
    if not any(labelled_tasks(silo.training, study.task_names) for silo in silos):
        columns = " or ".join(task.column for task in study.task_list)
        usual = "Add a column named agitation (0-4), depression (0 or 1) or phq8, or a study's tasks."
        raise SottovoceError(
            "No training recording has a label, so there is no task to learn. "
            + (f"Fill in {columns}." if study.tasks else usual)
        )
