"""From corpora to simulated sites whose people have features, with all that could go wrong said early."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from sottovoce.audio.cache import FeatureCache
from sottovoce.audio.frontend import FrontEnd
from sottovoce.client.preflight import idle_terms, refuse_if_lacking
from sottovoce.client.speech import NO_SPEECH, Speaker, find_speech
from sottovoce.corpora.cohort import Cohort, Participant, Skipped
from sottovoce.corpora.labels import counted
from sottovoce.errors import SottovoceError
from sottovoce.methods.learner import Learner
from sottovoce.methods.task import labelled_tasks
from sottovoce.progress import Progress
from sottovoce.simulations.dealing import Silo, deal
from sottovoce.study.schema import Study
from sottovoce.wire.messages import SiteCard

_MOST_NAMED = 500


@dataclass(frozen=True, kw_only=True)
class Enrolled:
    """One simulated site, ready to train."""

    card: SiteCard
    simulated: bool
    training: list[Speaker]
    held_out: list[Speaker]

    @classmethod
    def of(
        cls, name: str, training: list[Speaker], held_out: list[Speaker], *, simulated: bool = True
    ) -> "Enrolled":
        """Return a site that declares the size and the tasks of its training people."""
        tasks = labelled_tasks([speaker.participant for speaker in training])
        card = SiteCard(name=name, size=len(training), tasks=tasks)
        return cls(card=card, simulated=simulated, training=training, held_out=held_out)


def enrol(
    cohorts: Sequence[Cohort], study: Study, learner: Learner, cache: FeatureCache, progress: Progress
) -> tuple[list[Enrolled], int]:
    """Return the sites, and how many items were skipped."""
    refuse_unfit(deal(cohorts, study), study, learner)  # at once, and again when the audio has been read
    heard, entries, skipped = with_speech(cohorts, study.front_end.frames, cache, progress)
    silos = deal(heard, study)
    refuse_unfit(silos, study, learner)
    sites = [
        Enrolled.of(
            silo.name,
            [entries[person] for person in silo.training],
            [entries[person] for person in silo.held_out],
            simulated=silo.simulated,
        )
        for silo in silos
    ]
    return sites, skipped


def with_speech(
    cohorts: Sequence[Cohort], front_end: FrontEnd, cache: FeatureCache, progress: Progress
) -> tuple[list[Cohort], dict[Participant, Speaker], int]:
    """Return the corpora less all that holds no speech, each person's features, and how much was skipped."""
    entries: dict[Participant, Speaker] = {}
    heard, skipped = [], [skip for cohort in cohorts for skip in cohort.skipped]
    for cohort in cohorts:
        speakers, unusable = find_speech(cohort.participants, front_end, cache, progress)
        skipped += unusable
        if not speakers:
            _name_skipped(skipped, progress)
            raise SottovoceError(
                f"Nothing usable is left of the {cohort.name} corpus: every recording was skipped. "
                "Cure the faults above, and run again."
            )
        heard.append(replace(cohort, participants=tuple(speaker.participant for speaker in speakers)))
        entries |= {speaker.participant: speaker for speaker in speakers}
    _name_skipped(skipped, progress)
    _warn_of_shared_audio(entries.values(), progress)
    return heard, entries, len(skipped)


def pooled(sites: Sequence[Enrolled]) -> Enrolled:
    """Return one site with every site's training people. Two sites may use one id for different people."""
    everyone = [
        replace(speaker, participant=replace(speaker.participant, id=f"{index} {speaker.participant.id}"))
        for index, site in enumerate(sites)
        for speaker in site.training
    ]
    return Enrolled.of("the pooled sites", everyone, [])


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
    if not any(labelled_tasks(silo.training) for silo in silos):
        raise SottovoceError(
            "No training recording has a label, so there is no task to learn. "
            "Add a column named agitation (0-4), depression (0 or 1) or phq8."
        )


def _warn_of_shared_audio(speakers: Iterable[Speaker], progress: Progress) -> None:
    owners = Counter(key for speaker in speakers for key in {entry.key for entry in speaker.entries})
    if shared := sum(count > 1 for count in owners.values()):
        progress.warn(
            f"{counted(shared, 'recording is', 'recordings are')} under more than one participant. If that "
            "is one person with two ids, the stated epsilon does not hold for them, and they may be tested "
            "on what they trained on. Run sottovoce check to name the files, and give each person one id."
        )


def _name_skipped(skipped: Sequence[Skipped], progress: Progress) -> None:
    """These lines name files, so they are shown here and go in no report."""
    named = sorted(skipped, key=lambda skip: skip.reason == NO_SPEECH)[:_MOST_NAMED]  # faults come first
    for skip in named:
        progress.note(f"Skipped {skip.item}: {skip.reason}")
    if skipped:
        rest = f" The first {_MOST_NAMED} are named above." if len(named) < len(skipped) else ""
        progress.note(f"{counted(len(skipped), 'item was', 'items were')} skipped.{rest}")
