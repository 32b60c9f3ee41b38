"""DAIC-WOZ and E-DAIC, which share a layout and many of their people."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from sottovoce.audio.decode import stated_seconds
from sottovoce.audio.sources import AudioFile
from sottovoce.corpora.cohort import Cohort, Participant, ReadOptions, Recording, Skipped
from sottovoce.corpora.faults import isolated, misfit
from sottovoce.corpora.joins import joined, settled
from sottovoce.corpora.labels import LabelReader, depressed, targets_of
from sottovoce.corpora.rows import Row, row_of
from sottovoce.corpora.tables import SPREADSHEET_SUFFIXES, Table, read_table
from sottovoce.corpora.text import counted
from sottovoce.corpora.tree import Tree
from sottovoce.corpora.values import PHQ8
from sottovoce.errors import SottovoceError

NAME = "DAIC-WOZ, E-DAIC"
# Faults that users of DAIC-WOZ have published, in seconds: how far a transcript runs ahead of its
# audio, and when somebody else was in the room.
OFFSETS = {318: 34.319917, 321: 3.8379167, 341: 6.1892, 362: 16.8582}
INTERRUPTIONS = {373: (395.0, 428.0), 444: (286.0, 387.0)}

PHQ8_ITEMS = ("NoInterest", "Depressed", "Sleep", "Tired", "Appetite", "Failure", "Concentrating", "Moving")
_WOZ_FILES = {f"{split}_split_Depression_AVEC2017": split for split in ("train", "dev", "test")} | {
    "full_test_split": "test"
}
_EXTENDED_FILES = {f"{split}_split": split for split in ("train", "dev", "test")}
_NOT_INTERVIEW = re.compile(r"[<\[]\s*sync(h|ing|hing)?\b|scrubbed_entry", re.I)
_NOT_WORDS = re.compile(r"<[^<>]*>|\[[^\[\]]*\]|\bxxx+\b", re.I)
_LATEST_SECONDS = 1e9
_SLACK_SECONDS = 0.5  # a last turn may run a little past the audio
_SHORTEST_PIECE_SECONDS = 0.1
_SEX_CODES: dict[str | None, str] = {"0": "female", "0.0": "female", "1": "male", "1.0": "male"}
_AUDIO = re.compile(r"(\d{3})_AUDIO", re.I)
_SESSION = re.compile(r"(\d{1,3})([.,]0+)?")
_FIRST_EXTENDED_SESSION = 600
_RECORDING_SECONDS = 5.0  # most turns are a word or two, too short to stand alone
_WARNINGS = {
    "offset": "Known time offsets were added to the transcripts of {}.",
    "interrupted": "A known interruption was cut from {}.",
    "no speakers": "The transcripts of {} do not say who speaks, so the interviewer's speech may remain. "
    "Put DAIC-WOZ transcripts in the folder where you have them.",
    "bad times": "Rows with impossible times were dropped from the transcripts of {}.",
    "corrected": "The stated label disagrees with the PHQ-8 score in {}; the score is used.",
    "two splits": "The person is in two splits in {}, and is held out.",
    "unlabelled": "There is no label for {}.",
}

Span = tuple[float, float]
Faults = dict[str, str | None]  # keys of _WARNINGS, each with any detail for the site


@dataclass
class _Labels:
    """Everything that the split files say about one person."""

    splits: set[str] = field(default_factory=set)
    sex: str | None = None  # as it is written, or as its code means
    rows: list[Row] = field(default_factory=list)
    totals: list[tuple[Row, float]] = field(default_factory=list)  # of PHQ-8
    stated: list[tuple[Row, int]] = field(default_factory=list)

    @property
    def split(self) -> Literal["train", "test"] | None:
        """Hold out both the development and the test split, since test labels are often withheld."""
        return None if not self.splits else "train" if self.splits == {"train"} else "test"

    @property
    def depression(self) -> float | Skipped | None:
        """Derive the label from the score. The stated label has known errors, and serves only without one."""
        derived = [(row.place, depressed(total) or 0) for row, total in self.totals]
        labels = derived or [(row.place, label) for row, label in self.stated]
        return settled(labels, "person's label") if labels else None

    def faults(self) -> Faults:
        """Say what is amiss in the split files."""
        faults: Faults = {}
        if len(self.splits) > 1:
            faults["two splits"] = f"listed in {' and '.join(sorted(self.splits))}"
        if not isinstance(label := self.depression, int):
            faults["unlabelled"] = None
        elif overruled := [row for row, stated in self.stated if stated != label]:
            faults["corrected"] = f"the score overrules the stated label ({overruled[0].place})"
        return faults


@dataclass(frozen=True)
class _Turn:
    """What the participant said, and when. Cutting something out can leave it several spans."""

    spans: tuple[Span, ...]
    text: str

    @property
    def seconds(self) -> float:
        """The time that the spans cover."""
        return sum(end - start for start, end in self.spans)


def matches(tree: Tree) -> bool:
    """Say whether a folder holds DAIC-WOZ or E-DAIC."""
    return (
        bool(tree.audio(_AUDIO)) or any(map(tree.table, _WOZ_FILES)) or all(map(tree.table, _EXTENDED_FILES))
    )


def read(tree: Tree, options: ReadOptions) -> Cohort:
    """Read each interview as several recordings of the participant alone."""
    audio = {int(name[1]): path for name, path in tree.audio(_AUDIO)}
    if not audio:
        cure = "Unpack the session archives there."
        misfit(SottovoceError(f"{tree.root}: has DAIC split files but no <id>_AUDIO.wav. {cure}"))
    extended = any(map(tree.table, _EXTENDED_FILES)) or max(audio, default=0) >= _FIRST_EXTENDED_SESSION
    labels, columns = _read_labels(tree, extended=extended)
    people, skipped, notes, counts = [], [], [], Counter[str]()
    reader = LabelReader()
    targets = targets_of(options.spec)
    answers = {}
    for session, path in sorted(audio.items()):
        known, name = labels.get(session, _Labels()), tree.name_of(path)
        label, faults = known.depression, known.faults()
        if isinstance(label, Skipped):
            skipped.append(label)
            label = None
        derived = [row_of(name, "the split files", {"depression": label, "sex": known.sex})]
        if label is not None:
            derived += [row_of(row.place, "the split files", {"phq8": total}) for row, total in known.totals]
        answers[str(session)] = [reader.answer(row, targets) for row in (*derived, *known.rows)]
        groups = []
        with isolated():
            try:
                groups = _turn_groups(tree, session, path, options, faults)
            except SottovoceError as error:
                skipped.append(Skipped(name, str(error)))
        recordings = tuple(
            Recording(
                source=AudioFile(path, group.spans),
                name=f"{name}, from {group.spans[0][0]:.1f} s",
                transcript=group.text or None,
            )
            for group in groups
        )
        people.append(Participant(id=str(session), recordings=recordings, split=known.split))
        counts.update(list(faults))
        notes += [f"Session {session}: {detail}." for detail in faults.values() if detail]
    skipped += [
        Skipped(f"{session}_P", f"it is in a split file, but has no {session}_AUDIO.wav. Unpack its archive.")
        for session in sorted(labels.keys() - audio.keys())
    ]
    cohort = Cohort(
        name="E-DAIC" if extended else "DAIC-WOZ",
        layout="e-daic" if extended else "daic-woz",
        participants=tuple(people),
        skipped=tuple(skipped),
        warnings=tuple(_WARNINGS[kind].format(counted(n, "interview")) for kind, n in counts.items()),
        local_notes=tuple(notes),
        columns=("depression", "phq8", *columns),
        found_columns=("depression", "phq8", *columns),
    )
    return joined(reader.finish(cohort), answers, targets)


def _turn_groups(tree: Tree, session: int, audio: Path, options: ReadOptions, faults: Faults) -> list[_Turn]:
    """Return the turns, a recording's worth at a time, and add to ``faults`` what had to be corrected."""
    table = _transcript(tree, session)
    # A recogniser's times come from the audio itself, so they need no offset.
    offset = OFFSETS.get(session, 0.0) if options.time_corrections and table.has("speaker") else 0.0
    cuts = [INTERRUPTIONS[session]] if session in INTERRUPTIONS else []
    turns, dropped = _participant_turns(table, offset=offset, cuts=cuts, audio_seconds=stated_seconds(audio))
    if not turns:
        raise SottovoceError("its transcript has no participant turn within the audio. Check the two files.")
    if offset:
        faults["offset"] = f"{offset} s was added to the transcript's times"
    for start, end in cuts:
        faults["interrupted"] = f"{start:g} to {end:g} s was cut"
    if dropped:
        faults["bad times"] = f"{counted(dropped, 'transcript row')} dropped for impossible times"
    if not table.has("speaker"):
        faults["no speakers"] = None
    return _grouped(turns, _RECORDING_SECONDS)


def _transcript(tree: Tree, session: int) -> Table:
    """Prefer a transcript that names the speakers, where a site has both kinds."""
    paths = tree.named(*(f"{session}_transcript{suffix}" for suffix in SPREADSHEET_SUFFIXES))
    if not paths:
        raise SottovoceError(
            f"it has no {session}_TRANSCRIPT.csv, so the participant's speech cannot be told from the "
            "interviewer's. Unpack its archive again."
        )
    tables = [read_table(path, ["start_time"], unquoted="\t") for path in paths]
    table = max(tables, key=lambda table: table.has("speaker"))
    if not table.has("speaker") and not table.has("end_time"):
        raise SottovoceError(f"{table.path}: has no column 'speaker'. Restore the original file.")
    return table


def _read_labels(tree: Tree, *, extended: bool) -> tuple[dict[int, _Labels], list[str]]:
    """Return the labels and the files' columns. E-DAIC moves people between splits, so its files decide."""
    people: dict[int, _Labels] = defaultdict(_Labels)
    columns: list[str] = []
    splits = _EXTENDED_FILES if extended and any(map(tree.table, _EXTENDED_FILES)) else _WOZ_FILES
    for stem in (*_WOZ_FILES, *_EXTENDED_FILES, "Detailed_PHQ8_Labels"):
        if not (path := tree.table(stem)):
            continue
        table = read_table(path, ["Participant_ID"])
        columns += table.titles
        for written, rows in table.rows_by_id("Participant_ID").items():
            session = _SESSION.fullmatch(written)
            if session is None:
                misfit(rows[0].fault("Participant_ID", "Write the session's number, such as 300."))
                continue
            labels = people[int(session[1])]
            labels.splits |= {splits[stem]} if stem in splits else set()
            for row in rows:
                with isolated():
                    coded = _SEX_CODES.get(row.answer("Gender")) if stem in _WOZ_FILES else None
                    labels.sex = labels.sex or coded or row.answer("Gender")
                with isolated():
                    _add_label(labels, row)
    return dict(people), columns


def _add_label(labels: _Labels, row: Row) -> None:
    totals = [row.number(column, *PHQ8.range) for column in ("PHQ8_Score", "PHQ_Score", "PHQ_8Total")]
    total = next((value for value in totals if value is not None), None)
    if total is None:
        prefix = "PHQ8_" if row.header.column("PHQ8_Sleep") else "PHQ_8"
        items = [row.number(prefix + item, 0, 3) for item in PHQ8_ITEMS]
        total = None if None in items else sum(filter(None, items))
    if total is not None:
        labels.totals.append((row, total))
    labels.rows.append(row)
    stated = (row.yes_no(column) for column in ("PHQ8_Binary", "PHQ_Binary"))
    labels.stated += [(row, value) for value in stated if value is not None]


def _participant_turns(
    table: Table, *, offset: float, cuts: Iterable[Span], audio_seconds: float | None
) -> tuple[list[_Turn], int]:
    """Return the turns in order, and the number of rows dropped for impossible times.

    ``offset`` is added to every time. ``cuts``, and whatever the interviewer says over the participant,
    are cut out. A recogniser's transcript has no speakers, so all of its rows count as the participant's.
    """
    has_speakers, removed = table.has("speaker"), list(cuts)
    timed: list[tuple[Span, str]] = []
    dropped = 0
    for row in table.rows:
        span, text = _span(row, offset), row.text("value") or row.text("text") or ""
        if _NOT_INTERVIEW.search(text) or (has_speakers and row.answer("speaker") != "participant"):
            removed += [span] if span else []
        elif (
            span is None
            or (audio_seconds is not None and span[1] > audio_seconds + _SLACK_SECONDS)
            or (not has_speakers and timed and span[0] < timed[-1][0][1])
        ):
            dropped += 1
        else:
            timed.append((span, " ".join(_NOT_WORDS.sub(" ", text).split())))
    turns = (_Turn(_without(span, removed), text) for span, text in sorted(timed))
    return [turn for turn in turns if turn.spans], dropped


def _grouped(turns: list[_Turn], seconds: float) -> list[_Turn]:
    """Join successive turns until each group has this much speech. The gaps between them stay out."""
    groups: list[_Turn] = []
    for turn in turns:
        groups.append(_joined(groups.pop(), turn) if groups and groups[-1].seconds < seconds else turn)
    if len(groups) > 1 and groups[-1].seconds < seconds:
        groups[-2:] = [_joined(*groups[-2:])]
    return groups


def _joined(first: _Turn, second: _Turn) -> _Turn:
    return _Turn(first.spans + second.spans, f"{first.text} {second.text}".strip())


def _span(row: Row, offset: float) -> Span | None:
    try:
        start = row.number("start_time", 0, _LATEST_SECONDS)
        end = row.number("stop_time" if row.text("stop_time") else "end_time", 0, _LATEST_SECONDS)
    except SottovoceError:
        return None
    return None if start is None or end is None or end <= start else (start + offset, end + offset)


def _without(span: Span, cuts: list[Span]) -> tuple[Span, ...]:
    start, end = span
    pieces = []
    for first, last in sorted(cut for cut in cuts if cut[0] < span[1] and cut[1] > span[0]):
        pieces.append((start, first))
        start = max(start, last)
    return tuple(piece for piece in (*pieces, (start, end)) if piece[1] - piece[0] >= _SHORTEST_PIECE_SECONDS)
