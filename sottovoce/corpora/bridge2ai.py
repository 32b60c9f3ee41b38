"""Bridge2AI-Voice 2.x and later: the feature release, the raw-audio release, or both."""

import hashlib
import re
from bisect import bisect
from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path

from sottovoce.audio.frontend import SAMPLE_RATE, Framer, FrontEnd, fixed_blocks
from sottovoce.audio.sources import AudioFile, Source
from sottovoce.corpora.cohort import Cohort, Participant, ReadOptions, Recording, Skipped
from sottovoce.corpora.faults import misfit
from sottovoce.corpora.ids import person_key
from sottovoce.corpora.phenotype import visit_key, with_phenotype
from sottovoce.corpora.recorded_tasks import skipped_tasks
from sottovoce.corpora.tree import Tree
from sottovoce.errors import SottovoceError

NAME = "Bridge2AI-Voice"
BRIDGE2AI_SITE_SIZES = (198, 167, 156, 152, 160)  # as the MP-IB paper reports them
_AUDIO = re.compile(r"sub-([^_]+)_ses-([^_]+)_task-(.+)", re.I)
_SPECTROGRAMS = [f"{tool}spectrogram{plural}.parquet" for tool in ("torchaudio_", "") for plural in ("", "s")]
# Tasks made of words. The rest are breaths, coughs, vowels, glides and syllable drills.
_SPEECH_TASKS = (
    "animal-fluency",
    "cape-v-sentences",
    "caterpillar-passage",
    "cinderella-story",
    "free-speech",
    "harvard-sentences",
    "open-response",
    "picture-description",
    "productive-vocabulary",
    "rainbow-passage",
    "random-item-generation",
    "story-recall",
    "word-color-stroop",
)


@dataclass(frozen=True)
class ReleaseAudio(AudioFile):
    """A raw recording, floored as the feature release floors it, so that both give the same frames."""

    def digest(self) -> str:
        """Return a hash that differs from the plain file's, as the features do."""
        return f"{super().digest()}-floored"

    def power_floor(self) -> float:
        """Return 80 dB under the loudest bin of any 10 ms frame, at the cost of decoding twice."""
        framer = Framer(FrontEnd(hop_samples=160))
        peaks = [framer.add(block).max(initial=0) for block in fixed_blocks(self.samples(), 5 * SAMPLE_RATE)]
        return max(float(max(*peaks, framer.finish().max(initial=0))) * 1e-8, 1e-10)


@dataclass(frozen=True)
class _Take:
    person: str
    visit: str
    task: str
    source: Source
    name: str


def matches(tree: Tree) -> bool:
    """Say whether a folder holds Bridge2AI-Voice."""
    has_tables = bool(tree.named("phenotype.tsv", "phq9.tsv", "custom_affect_scale.tsv"))
    tasks = {_task_key(name[3]) for name, _ in tree.audio(_AUDIO)}
    is_raw = any(task.startswith(_SPEECH_TASKS) or (tree.root / "phenotype").is_dir() for task in tasks)
    return has_tables or is_raw or bool(tree.named(*_SPECTROGRAMS))


def read(tree: Tree, options: ReadOptions) -> Cohort:
    """Read the speech tasks, or all if the study chooses among them, with their labels."""
    takes, skipped = _usable_takes(_all_takes(tree), speech_only=not options.spec.recorded_tasks)
    people = defaultdict(list)
    for take in sorted(takes, key=lambda take: (take.person, take.visit, take.task)):
        recording = Recording(source=take.source, name=take.name, session=take.visit or None, task=take.task)
        people[take.person].append(recording)
    cohort = Cohort(
        name=NAME,
        layout="bridge2ai-voice",
        participants=tuple(Participant(id=who, recordings=tuple(own)) for who, own in people.items()),
        skipped=tuple(skipped),
        has_recorded_tasks=True,
    )
    cohort = with_phenotype(cohort, tree, options.spec, options.dictionary)
    return cohort if options.sites else with_simulated_sites(cohort)


def _all_takes(tree: Tree) -> list[_Take]:
    """List audio files, then the spectrograms of recordings that have no audio file."""
    takes = [
        _take(*match.groups(), source=ReleaseAudio(path), name=tree.name_of(path))
        for match, path in tree.audio(_AUDIO)
    ]
    files = tree.named(*_SPECTROGRAMS)
    if len(files) > 1:
        raise SottovoceError(
            f"{tree.root}: holds both {tree.name_of(files[0])} and {tree.name_of(files[1])}. "
            "Releases of Bridge2AI-Voice share people under different ids, so give the folder of just one."
        )
    if not takes and not files:
        fault = "has Bridge2AI-Voice tables, but neither features/torchaudio_spectrogram.parquet nor"
        cure = "Download one of them; the mel and MFCC files cannot stand in."
        misfit(SottovoceError(f"{tree.root}: {fault} sub-*/ses-*/audio. {cure}"))
    heard = {(take.person, take.visit, take.task) for take in takes}
    stored = _stored_takes(files[0], tree.name_of(files[0])) if files else []
    return takes + [take for take in stored if (take.person, take.visit, take.task) not in heard]


def _stored_takes(path: Path, name: str) -> list[_Take]:
    from sottovoce.corpora.spectrograms import SpectrogramRow, read_keys  # pyarrow is slow to import

    return [
        _take(*key, source=SpectrogramRow(path, row), name=f"{name}, row {row + 1} ({' '.join(key)})")
        for row, key in enumerate(read_keys(path))
    ]


def _take(*key: str, source: Source, name: str) -> _Take:
    person, visit, task = key
    return _Take(person_key(person), visit_key(visit), _task_key(task), source, name)


def _task_key(task: str) -> str:
    return re.sub(r"[\W_]+", "-", task.lower()).strip("-")


def _usable_takes(takes: list[_Take], *, speech_only: bool) -> tuple[list[_Take], list[Skipped]]:
    kept: dict[tuple[str, str, str], _Take] = {}
    other_tasks, skipped = [], []
    for take in takes:
        if speech_only and not take.task.startswith(_SPEECH_TASKS):
            other_tasks.append(take.task)
        elif not take.person:
            skipped.append(Skipped(take.name, "it has no participant id. Download the release again."))
        elif (first := kept.setdefault((take.person, take.visit, take.task), take)) is not take:
            skipped.append(Skipped(take.name, f"it repeats the person, visit and task of {first.name}."))
    return list(kept.values()), skipped + skipped_tasks(other_tasks, "it is not a speech task.")


def with_simulated_sites(cohort: Cohort) -> Cohort:
    """Partition people into five sites with the paper's proportions as the odds.

    A person's site depends on their own id alone. Exact sizes would let one person's presence move others
    between sites, which the privacy accounting does not allow for.
    """
    bounds = list(accumulate(BRIDGE2AI_SITE_SIZES))

    def site(person: str) -> str:
        draw = int.from_bytes(hashlib.sha256(f"site {person}".encode()).digest()) % bounds[-1]
        return f"simulated-{bisect(bounds, draw) + 1}"

    warning = "The release names no sites, so these are simulated. Give real ones in a sites.csv."
    people = tuple(replace(person, site=site(person.id)) for person in cohort.participants)
    return replace(cohort, participants=people, simulated_sites=True).warned(warning)
