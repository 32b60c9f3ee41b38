"""The Androids corpus: both tasks, and only the participant's turns of the interview.

A file's name gives the speaker's diagnosis, sex, age and education. So an id here is a hash, and a message
shows a name as a pattern such as ``07_*``, which a patient and a control can share.
"""

import hashlib
import re
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path

from sottovoce.audio.sources import AudioFile
from sottovoce.corpora.cohort import Cohort, Participant, ReadOptions, Recording, Skipped
from sottovoce.corpora.delimited import DELIMITERS, read_lines, records
from sottovoce.corpora.faults import at_a_real_site, misfit, misfits_as_blanks
from sottovoce.corpora.joins import joined
from sottovoce.corpora.labels import LabelReader, targets_of
from sottovoce.corpora.rows import Header, Row, row_of
from sottovoce.corpora.table_copies import table_source
from sottovoce.corpora.tables import LARGEST_TABLE_BYTES, MOST_CELLS, Table, read_table, sheets_of
from sottovoce.corpora.text import counted, letters_and_digits
from sottovoce.corpora.tree import Tree
from sottovoce.corpora.workbooks import is_workbook
from sottovoce.errors import SottovoceError

NAME = "Androids"
_STEM = re.compile(
    r"(?<!\d)(?P<number>\d{1,3})_(?P<group>[PC])(?P<sex>[MF])(?P<age>\d\d)_(?P<education>[\dx])(_(?P<turn>\d+))?",
    re.I,
)
_COLUMNS = ("depression", "education")
_TEST_FOLD = 1  # the one interview fold with as many patients as controls
_LATEST_SECONDS = 86_400


@dataclass
class _Speaker:
    name: re.Match[str]
    reading: Path | None = None
    interview: Path | None = None
    clips: dict[int, Path] = field(default_factory=dict)


def matches(tree: Tree) -> bool:
    """Say whether a folder holds the Androids corpus."""
    return any(_task(path) for _, path in tree.audio(_STEM)) or bool(tree.table("interview_timedata"))


def read(tree: Tree, options: ReadOptions) -> Cohort:
    """Read every speaker, with one official fold a person."""
    speakers, times = _speakers(tree), _turn_times(tree)
    folds, repeated = _folds(tree)
    people, skipped = [], []
    for key, speaker in speakers.items():
        reading = [(AudioFile(speaker.reading), _masked(tree, speaker.reading))] if speaker.reading else []
        audio = {"reading": reading}
        try:
            audio["interview"] = _interview(tree, speaker, times.get(key))
        except SottovoceError as error:
            skipped.append(
                Skipped(_masked(tree, speaker.interview or tree.root), _STEM.sub(r"\g<number>_*", str(error)))
            )
        people.append(_participant(key, speaker.name, audio, folds.get(key)))
    skipped += [
        Skipped(
            f"speaker {key[:-1]}_*",
            "the fold list has this speaker, but there is no audio. Download it again.",
        )
        for key in sorted(folds.keys() - speakers.keys())
    ]
    faults = {
        "in no official fold (fold-lists.csv)": sum(person.fold is None for person in people),
        "in two splits of one task; the first fold is used": repeated,
    }
    cohort = Cohort(
        name=NAME,
        layout="androids",
        participants=tuple(sorted(people, key=lambda person: person.id)),
        skipped=tuple(skipped),
        warnings=tuple(
            f"{counted(n, 'person is', 'people are')} {fault}." for fault, n in faults.items() if n
        ),
        has_recorded_tasks=True,
        columns=_COLUMNS,
        found_columns=_COLUMNS,
    )
    reader = LabelReader()
    targets = targets_of(options.spec)
    answers = {
        _id(key): [
            reader.answer(row_of(f"speaker {key[:-1]}_*", "the file names", _known(one.name)), targets)
        ]
        for key, one in speakers.items()
    }
    return joined(reader.finish(cohort), answers, targets)


def _key(name: re.Match[str]) -> str:
    """Numbers start again in each group, so a speaker is a number and a group."""
    return f"{int(name['number']):02}{name['group'].upper()}"


def _task(path: Path) -> str | None:
    folders = (letters_and_digits(part) for part in reversed(path.parts[:-1]))
    return next((folder for folder in folders if folder in ("readingtask", "interviewtask")), None)


def _masked(tree: Tree, path: Path) -> str:
    return re.sub(r"\b(HC|PT)/", "*/", _STEM.sub(_masked_stem, tree.name_of(path)), flags=re.I)


def _masked_stem(name: re.Match[str]) -> str:
    return f"{name['number']}_*" + (f"_{name['turn']}" if name["turn"] else "")


def _speakers(tree: Tree) -> dict[str, _Speaker]:
    speakers: dict[str, _Speaker] = {}
    for name, path in tree.audio(_STEM):
        if task := _task(path):
            speaker = speakers.setdefault(_key(name), _Speaker(name))
            if task == "readingtask":
                speaker.reading = path
            elif name["turn"]:
                speaker.clips[int(name["turn"])] = path
            else:
                speaker.interview = path
    return speakers


def _interview(tree: Tree, speaker: _Speaker, times: Row | None) -> list[tuple[AudioFile, str]]:
    """Take the clips, or else cut the turns. A whole interview holds the interviewer, and is never used."""
    if speaker.clips or speaker.interview is None:
        return [(AudioFile(path), _masked(tree, path)) for _, path in sorted(speaker.clips.items())]
    if times is None or len(times.cells) < 2:
        raise SottovoceError(
            "it has no clips and no turn times, so the interviewer cannot be left out. "
            "Restore audio_clip/ or interview_timedata.csv."
        )
    columns = range(2, len(times.cells) + 1)
    edges = [
        edge for column in columns if (edge := times.number(str(column), 0, _LATEST_SECONDS)) is not None
    ]
    turns = list(zip(edges[::2], edges[1::2], strict=False))
    if len(edges) % 2 or any(end <= start for start, end in turns):
        raise times.error("the times are not pairs of a start and a later end. Restore the original file.")
    name = _masked(tree, speaker.interview)
    return [(AudioFile(speaker.interview, (turn,)), f"{name}, turn {n}") for n, turn in enumerate(turns, 1)]


def _id(key: str) -> str:
    return "androids-" + hashlib.sha256(key.encode()).hexdigest()[:10]


def _known(name: re.Match[str]) -> dict[str, str | float | None]:
    return {"depression": int(name["group"].upper() == "P"), "education": name["education"].strip("xX")}


def _participant(
    key: str, name: re.Match[str], audio: dict[str, list[tuple[AudioFile, str]]], fold: int | None
) -> Participant:
    return Participant(
        id=_id(key),
        recordings=tuple(
            Recording(source=source, name=shown, task=task) for task in audio for source, shown in audio[task]
        ),
        sex="female" if name["sex"].upper() == "F" else "male",
        age=float(name["age"]),
        fold=fold,
        split=None if fold is None else "test" if fold == _TEST_FOLD else "train",
    )


def _turn_times(tree: Tree) -> dict[str, Row]:
    """Return each speaker's filled cells, numbered from "1". With no header, each line stands alone."""
    path = tree.table("interview_timedata")
    if path is None:
        return {}
    source = table_source(path)
    if is_workbook(source):
        lines = [record for sheet in sheets_of(source) for record in (*sheet.top, *sheet.rest)]
    else:
        lines = []
        for number, text in enumerate(read_lines(source, LARGEST_TABLE_BYTES, MOST_CELLS), 1):
            delimiter = next((mark for mark in "\t;|" if mark in text), ",")
            lines.append(next(records([text], delimiter))._replace(line=number))
    times = {}
    for record in lines:
        cells = [cell.strip() for cell in record.cells if cell.strip()]
        if record.fault:
            misfit(SottovoceError(f"{path}, line {record.line}: {record.fault}"))
        elif cells and (name := _STEM.search(cells[0])):
            mark = "," if any("," in cell for cell in cells) else "."
            titles = [str(number + 1) for number in range(len(cells))]
            header = Header(str(path), path.name, titles, decimal_mark=mark)
            times[_key(name)] = Row(header, record.line, cells)
    return times


def _folds(tree: Tree) -> tuple[dict[str, int], int]:
    """Return each speaker's fold, and how many speakers one task lists in two folds.

    Most speakers have different folds in the two tasks, so pooling the tasks by fold number would train on
    test speakers. The interview's folds serve for both; the reading folds place those with no interview.
    """
    path = tree.table("fold-lists", "fold-list")
    if path is None:
        return {}, 0
    # A row lists several people, so even a real site cannot skip a damaged one, or read a shifted one.
    with misfits_as_blanks() as faults:
        table = read_table(path, ["fold1"], unquoted=DELIMITERS)
    if at_a_real_site():
        faults += [
            f"{row.place}: is ragged." for row in table.rows if len(row.cells) != len(row.header.titles)
        ]
    if faults:
        raise SottovoceError(f"{faults[0]} Restore the original file, or remove it.")
    found: dict[tuple[bool, str], set[int]] = defaultdict(set)
    columns = _fold_columns(table)
    for row in table.rows:
        for column, cell in enumerate(row.cells):
            name = _STEM.search(cell)
            if name and column in columns:
                is_interview, fold = columns[column]
                found[is_interview, _key(name)].add(fold)
    repeated = {key for (_, key), folds in found.items() if len(folds) > 1}
    return {key: min(folds) for (_, key), folds in sorted(found.items())}, len(repeated)


def _fold_columns(table: Table) -> dict[int, tuple[bool, int]]:
    """Read the two header rows: the task above the first of its folds, then fold1 to fold5 for each."""
    columns = {}
    is_interview = False
    for column, (task, name) in enumerate(zip_longest(table.above, table.headers[0].titles, fillvalue="")):
        if task:
            is_interview = letters_and_digits(task).startswith("interview")
        if re.fullmatch(r"fold\d", letters_and_digits(name)):
            columns[column] = (is_interview, int(letters_and_digits(name)[-1]))
    return columns
