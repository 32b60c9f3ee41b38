"""From corpora to simulated sites: who is at which, and who is held out.

A person's site and group come from a hash of their own id, so adding or removing someone moves nobody else.
"""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from sottovoce.audio.cache import FeatureCache
from sottovoce.corpora.cohort import Cohort, Participant, Skipped
from sottovoce.corpora.ids import canonical_id
from sottovoce.corpora.labels import columns_of
from sottovoce.corpora.speech import Speaker, with_speech
from sottovoce.corpora.text import plain
from sottovoce.errors import SottovoceError
from sottovoce.methods.learner import Learner
from sottovoce.methods.requirements import idle_objectives, missing_inputs
from sottovoce.methods.task import labelled_tasks
from sottovoce.models.text import text_model
from sottovoce.progress import Progress
from sottovoce.study.schema import Study

_DEFAULT_SITES = 5
_DEFAULT_HOLDOUT = 0.2


@dataclass(frozen=True, kw_only=True)
class Silo:
    """One site's people."""

    name: str
    tasks: tuple[str, ...]  # those for which its corpus has a column
    training: tuple[Participant, ...]
    held_out: tuple[Participant, ...]
    simulated: bool  # the site was made up by partitioning a corpus


def partition(cohorts: Sequence[Cohort], study: Study) -> list[Silo]:
    """Split corpora into sites, and each site into its two groups."""
    is_alone = len(cohorts) == 1
    sites = [
        (cohort, name, people)
        for cohort in cohorts
        for name, people in _sites(cohort, study, is_alone).items()
    ]
    uses = Counter(name for _, name, _ in sites)
    return [
        Silo(
            name=f"{cohort.name}: {name}" if uses[name] > 1 else name,
            tasks=_tasks_with_a_column(cohort, study),
            training=tuple(person for person in people if not _is_held_out(person, study)),
            held_out=tuple(person for person in people if _is_held_out(person, study)),
            simulated=cohort.simulated_sites or (is_alone and _is_partitioned(cohort, study)),
        )
        for cohort, name, people in sites
    ]


def draw(person: Participant, purpose: str, study: Study) -> float:
    """Return a number from 0 to 1 that depends on the purpose, the seed and the person's id alone."""
    text = f"{purpose} {study.seed} {canonical_id(person.id)}"
    return int.from_bytes(hashlib.sha256(text.encode(errors="surrogatepass")).digest()[:6]) / 2**48


def shuffled(people: Sequence[Participant], purpose: str, study: Study) -> list[Participant]:
    """Return people in the order of their draws."""
    return sorted(people, key=lambda person: draw(person, purpose, study))


def _is_partitioned(cohort: Cohort, study: Study) -> bool:
    return study.sites is not None or not any(person.site for person in cohort.participants)


def _sites(cohort: Cohort, study: Study, is_alone: bool) -> dict[str, list[Participant]]:
    people = shuffled(cohort.participants, "site", study)
    if not (is_alone and _is_partitioned(cohort, study)):
        named = defaultdict(list)
        for person in people:
            named[person.site or cohort.name].append(person)
        return dict(sorted(named.items()))
    count = study.sites or _DEFAULT_SITES
    if study.sites and count > len(people):
        raise SottovoceError(
            f"There are more sites ({count}) than people with usable recordings ({len(people)}). "
            f"Give --sites {len(people)} or fewer."
        )
    dealt: dict[str, list[Participant]] = {f"site-{index + 1}": [] for index in range(count)}
    for person in people:
        dealt[f"site-{int(draw(person, 'site', study) * count) + 1}"].append(person)
    return dealt


def _is_held_out(person: Participant, study: Study) -> bool:
    """Use the person's place in their corpus's official split, unless the study asks for a share."""
    if study.holdout is None and person.split is not None:
        return person.split == "test"
    share = _DEFAULT_HOLDOUT if study.holdout is None else study.holdout
    return draw(person, "holdout", study) < share


def _tasks_with_a_column(cohort: Cohort, study: Study) -> tuple[str, ...]:
    """A table's header is the same whoever is in it, so it can decide which heads the model has."""
    columns = set(map(plain, cohort.found_columns))
    return tuple(
        task.name for task in study.task_list if not columns.isdisjoint(map(plain, columns_of(task)))
    )


@dataclass(frozen=True, kw_only=True)
class Enrolled:
    """One simulated site, ready to train. ``tasks`` are those for which its corpus has a column."""

    name: str
    tasks: tuple[str, ...]
    training: list[Speaker]
    held_out: list[Speaker]
    simulated: bool = True


def enrol(
    cohorts: Sequence[Cohort], study: Study, learner: Learner, cache: FeatureCache, progress: Progress
) -> tuple[list[Enrolled], list[Skipped]]:
    """Return the sites, and all that was skipped."""
    refuse_unfit(partition(cohorts, study), study, learner)  # at once, and again when the audio has been read
    usable, speakers, skipped = with_speech(cohorts, study.front_end.frames, cache, progress)
    silos = partition(usable, study)
    refuse_unfit(silos, study, learner)
    return [enrolled(silo, speakers) for silo in silos], skipped


def enrolled(silo: Silo, speakers: dict[Participant, Speaker]) -> Enrolled:
    """Return a site, given the features of each of its people."""
    return Enrolled(
        name=silo.name,
        tasks=silo.tasks,
        training=[speakers[person] for person in silo.training],
        held_out=[speakers[person] for person in silo.held_out],
        simulated=silo.simulated,
    )


def with_holdout(sites: Sequence[Enrolled], study: Study) -> list[Enrolled]:
    """Hold some people out of sites at which everyone trains, as ``partition`` would have."""
    return [
        replace(
            site,
            training=[one for one in site.training if not _is_held_out(one.participant, study)],
            held_out=[one for one in site.training if _is_held_out(one.participant, study)],
        )
        for site in sites
    ]


def pooled(study: Study, sites: Sequence[Enrolled]) -> Enrolled:
    """Return one site with every site's training people."""
    tasks = tuple(task for task in study.task_names if any(task in site.tasks for site in sites))
    return as_one_site("the pooled sites", tasks, [speaker for site in sites for speaker in site.training])


def as_one_site(name: str, tasks: Sequence[str], speakers: Sequence[Speaker]) -> Enrolled:
    """Return a site that trains on these people. They get new ids if two sites have used the same one."""
    if len({speaker.participant.id for speaker in speakers}) == len(speakers):
        return Enrolled(name=name, tasks=tuple(tasks), training=list(speakers), held_out=[])
    renamed = [
        replace(speaker, participant=replace(speaker.participant, id=f"{number} {speaker.participant.id}"))
        for number, speaker in enumerate(speakers)
    ]
    return Enrolled(name=name, tasks=tuple(tasks), training=renamed, held_out=[])


def idle_warnings(sites: Sequence[Enrolled], study: Study, learner: Learner) -> list[str]:
    """Say which objectives have nothing to work on, and where."""
    occupied = [site for site in sites if site.training]
    places = defaultdict(list)
    for site in occupied:
        for idle in idle_objectives(learner, site.training, study.front_end.frames).items():
            places[idle].append(site.name)
    warnings = []
    for (name, why), names in places.items():
        where = "any site" if len(names) == len(occupied) else ", ".join(names)
        warnings.append(f"The objective {name} has nothing to work on at {where}: {why}.")
    return warnings


def refuse_unfit(silos: Sequence[Silo], study: Study, learner: Learner) -> None:
    """Raise, with the cure, if the study needs something that a site's people all lack."""
    for silo in silos:
        missing = missing_inputs(study, learner, silo.training) if silo.training else []
        if missing:
            raise SottovoceError(f"No budget was spent, because {silo.name} has no {missing[0]}")
    if study.voting.text_model:
        text_model(study.voting.text_model)
    if not any(labelled_tasks(silo.training, study.task_names) for silo in silos):
        columns = " or ".join(task.column for task in study.task_list)
        usual = "Add a column named agitation (0-4), depression (0 or 1) or phq8, or a study's tasks."
        raise SottovoceError(
            "No training recording has a label, so there is no task to learn. "
            + (f"Fill in {columns}." if study.tasks else usual)
        )
