"""Bridge2AI-Voice 2.x and later: the feature release, the raw-audio release, or both."""

import hashlib
import re
from bisect import bisect
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path

from sottovoce.audio.frontend import SAMPLE_RATE, Framer, FrontEnd, fixed_blocks
from sottovoce.audio.sources import AudioFile, Source
from sottovoce.corpora.cohort import Cohort, Participant, ReadOptions, Recording, Sex, Skipped
from sottovoce.corpora.labels import age_of, counted, depressed, settled, sex_of
from sottovoce.corpora.tables import Row, Table, read_table
from sottovoce.corpora.tree import Tree
from sottovoce.errors import SottovoceError

NAME = "Bridge2AI-Voice"
BRIDGE2AI_SITE_SIZES = (198, 167, 156, 152, 160)  # as the MP-IB paper reports them
# PHQ-9 without its last item, on thoughts of death, is PHQ-8.
PHQ8_ITEMS = (
    "no_interest",
    "feeling_depressed",
    "trouble_sleeping",
    "no_energy",
    "no_appetite",
    "feeling_bad_self",
    "trouble_concentrate",
    "move_speak_slow",
)
PHQ_ANSWERS = ("Not at all", "Several days", "More than half the days", "Nearly every day")

_POINTS = {
    written: points
    for points, answer in enumerate(PHQ_ANSWERS)
    for written in (answer.lower(), f"{points}", f"{points}.0", f"{points},0")
}
_DECLINED = "prefer not to answer"
_ANY_VISIT = "*"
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


def person_key(written: str) -> str:
    """Return a participant's id as tables, parquet rows and folder names all give it."""
    return written.casefold().removeprefix("sub-")


def visit_key(written: str) -> str:
    """Return a session's id as tables, parquet rows and folder names all give it."""
    return written.casefold().removeprefix("ses-")


@dataclass(frozen=True)
class Answers:
    """One label, by participant and visit. ``None`` marks rows that contradict each other."""

    values: dict[tuple[str, str], float | None]
    conflicts: tuple[Skipped, ...] = ()

    def key_for(self, person: str, visit: str, *, only_visit: bool) -> tuple[str, str] | None:
        """Find a visit's answer. One that names no visit counts only where there can be no doubt."""
        visits = (visit, _ANY_VISIT, "") if only_visit else (visit, _ANY_VISIT)
        return next(((person, named) for named in visits if (person, named) in self.values), None)


class Phenotype:
    """What a release's tables say. Release 2.x has one wide table; later ones have a table a form."""

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        wide = tree.table("phenotype")
        self._wide = read_table(wide, ["participant_id"]) if wide else None
        self.agitation = _answers(
            self._table("custom_affect_scale", ("agitated",)), "custom_affect_scale_session_id", _agitation
        )
        self.depression = _answers(self._table("phq9", PHQ8_ITEMS), "phq_9_session_id", _depression)
        self._demographics: dict[str, list[Row]] = defaultdict(list)
        for table in filter(None, (self._table("demographics", ()), self._table("participant", ()))):
            for row in table.rows:
                self._demographics[person_key(row.text("participant_id") or "")].append(row)

    def sex(self, person: str) -> Sex | None:
        """Return sex at birth from the better-filled column that has it; unknown where rows disagree."""
        for column in ("sex_at_birth", "sex_assigned_at_birth"):
            if sexes := {sex for row in self._demographics[person] if (sex := sex_of(row, column))}:
                return sexes.pop() if len(sexes) == 1 else None
        return None

    def age(self, person: str) -> float | None:
        """Return the age at the first visit."""
        return min(
            (age for row in self._demographics[person] if (age := age_of(row)) is not None), default=None
        )

    def _table(self, name: str, columns: tuple[str, ...]) -> Table | None:
        if path := self._tree.table(name):
            return read_table(path, ["participant_id", *columns])
        return self._wide if self._wide and all(map(self._wide.has, columns)) else None


def _answers(table: Table | None, visit_column: str, value_of: Callable[[Row], float | None]) -> Answers:
    if table is None:
        return Answers({})
    has_visits = table.has(visit_column) or table.has("session_id")
    given: dict[tuple[str, str], list[tuple[Row, float]]] = defaultdict(list)
    for row in table.rows:
        if (value := value_of(row)) is not None:
            visit = visit_key(row.text(visit_column, "session_id") or "") if has_visits else _ANY_VISIT
            given[person_key(row.text("participant_id") or ""), visit].append((row, value))
    agreed = {key: settled(rows, "visit's label") for key, rows in given.items()}
    return Answers(
        {key: None if isinstance(value, Skipped) else value for key, value in agreed.items()},
        tuple(value for value in agreed.values() if isinstance(value, Skipped)),
    )


def _agitation(row: Row) -> float | None:
    rating = None if row.answer("agitated") == _DECLINED else row.number("agitated", 0, 10)
    return None if rating is None else rating * 4 / 10


def _depression(row: Row) -> float | None:
    answers = {item: answer for item in PHQ8_ITEMS if (answer := row.answer(item)) not in (None, _DECLINED)}
    for item, answer in answers.items():
        if answer not in _POINTS:
            raise row.error(
                f"{item} is {row.text(item)!r}. Write 0 to 3, or one of: {', '.join(PHQ_ANSWERS)}."
            )
    return depressed(sum(_POINTS[str(answer)] for answer in answers.values())) if len(answers) == 8 else None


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
    tasks = (_task_key(name[3]) for name, _ in tree.audio(_AUDIO))
    return has_tables or bool(tree.named(*_SPECTROGRAMS)) or any(t.startswith(_SPEECH_TASKS) for t in tasks)


def read(tree: Tree, options: ReadOptions) -> Cohort:
    """Read the speech tasks, each with the labels given at the same visit."""
    takes, skipped = _speech_takes(_all_takes(tree))
    phenotype = Phenotype(tree)
    people: dict[str, list[_Take]] = defaultdict(list)
    for take in sorted(takes, key=lambda take: (take.person, take.visit, take.task)):
        people[take.person].append(take)
    cohort = Cohort(
        name=NAME,
        layout="bridge2ai-voice",
        participants=tuple(_participant(person, recorded, phenotype) for person, recorded in people.items()),
        skipped=(*skipped, *phenotype.agitation.conflicts, *phenotype.depression.conflicts),
        warnings=(
            *_label_warnings("agitation", phenotype.agitation, people),
            *_label_warnings("PHQ-8", phenotype.depression, people),
        ),
    )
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
        raise SottovoceError(
            f"{tree.root}: has Bridge2AI-Voice tables, "
            "but neither features/torchaudio_spectrogram.parquet nor "
            "sub-*/ses-*/audio. Download one of them; the mel and MFCC files cannot stand in."
        )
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


def _speech_takes(takes: list[_Take]) -> tuple[list[_Take], list[Skipped]]:
    kept: dict[tuple[str, str, str], _Take] = {}
    other_tasks: Counter[str] = Counter()
    skipped = []
    for take in takes:
        if not take.task.startswith(_SPEECH_TASKS):
            other_tasks[take.task] += 1
        elif not take.person:
            skipped.append(Skipped(take.name, "it has no participant id. Download the release again."))
        elif (first := kept.setdefault((take.person, take.visit, take.task), take)) is not take:
            skipped.append(Skipped(take.name, f"it repeats the person, visit and task of {first.name}."))
    skipped += [
        Skipped(f"task {task or '(blank)'} ({counted(count, 'recording')})", "it is not a speech task.")
        for task, count in sorted(other_tasks.items())
    ]
    return list(kept.values()), skipped


def _answer_keys(answers: Answers, takes: list[_Take]) -> list[tuple[str, str] | None]:
    only_visit = len({take.visit for take in takes}) == 1
    return [answers.key_for(take.person, take.visit, only_visit=only_visit) for take in takes]


def _participant(person: str, takes: list[_Take], phenotype: Phenotype) -> Participant:
    agitations, depressions = (
        [answers.values[key] if key else None for key in _answer_keys(answers, takes)]
        for answers in (phenotype.agitation, phenotype.depression)
    )
    recordings = (
        Recording(
            source=take.source,
            name=take.name,
            session=take.visit or None,
            agitation=agitation,
            depression=None if depression is None else int(depression),
        )
        for take, agitation, depression in zip(takes, agitations, depressions, strict=True)
    )
    return Participant(
        id=person, recordings=tuple(recordings), sex=phenotype.sex(person), age=phenotype.age(person)
    )


def _label_warnings(label: str, answers: Answers, people: dict[str, list[_Take]]) -> list[str]:
    if not answers.values:
        return [f"No {label} answers were found. They belong in the phenotype tables, beside the recordings."]
    used = {key for takes in people.values() for key in _answer_keys(answers, takes)}
    if unused := len(answers.values.keys() - used):
        return [
            f"{counted(unused, f'{label} answer matches', f'{label} answers match')} no visit with speech. "
            "If that is most of them, check that the ids have kept their leading zeros."
        ]
    return []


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
