"""CREMA-D in its own layout. Agitation is 4 times the share of voice-only raters who heard anger."""

import re
from collections import defaultdict
from pathlib import Path

from sottovoce.audio.sources import AudioFile
from sottovoce.corpora.cohort import Cohort, Participant, ReadOptions, Recording, Skipped
from sottovoce.corpora.faults import isolated
from sottovoce.corpora.joins import joined
from sottovoce.corpora.labels import LabelReader, targets_of
from sottovoce.corpora.rows import Row, row_of
from sottovoce.corpora.tables import read_table
from sottovoce.corpora.text import counted, plain
from sottovoce.corpora.tree import Tree
from sottovoce.errors import SottovoceError

NAME = "CREMA-D"
_CLIP = re.compile(
    r"(?P<actor>\d{4})_(?P<sentence>[A-Z]{3})_(?P<emotion>ANG|DIS|FEA|HAP|NEU|SAD)_(?P<intensity>[A-Z]{1,2})",
    re.I,
)
_NAME_PARTS = ("emotion", "intensity", "sentence")
_FIRST_ROW_WITH_VIDEO = 200_000
_LARGEST_POINTER_BYTES = 200
_SENTENCES = {
    "IEO": "It's eleven o'clock",
    "TIE": "That is exactly what happened",
    "IOM": "I'm on my way to the meeting",
    "IWW": "I wonder what this is about",
    "TAI": "The airplane is almost full",
    "MTI": "Maybe tomorrow it will be cold",
    "IWL": "I would like a new alarm clock",
    "ITH": "I think I have a doctor's appointment",
    "DFA": "Don't forget a jacket",
    "ITS": "I think I've seen this before",
    "TSI": "The surface is slick",
    "WSI": "We'll stop in a couple of minutes",
}


def matches(tree: Tree) -> bool:
    """Say whether a folder holds CREMA-D."""
    return bool(tree.audio(_CLIP) or tree.table("tabulatedVotes"))


def read(tree: Tree, options: ReadOptions) -> Cohort:
    """Read the clips, the votes and the actors' demographics."""
    spec = options.spec
    clips = _clips(tree)
    rated = any(plain(task.column) == "agitation" for task in spec.tasks)
    votes = _votes(tree) if rated else {}
    reader = LabelReader()
    people: dict[str, list[Recording]] = defaultdict(list)
    for stem, (match, path) in sorted(clips.items()):
        known = {part: match[part].upper() for part in _NAME_PARTS}
        name = tree.name_of(path)
        row = row_of(name, "the file names and votes", {"agitation": votes.get(stem), **known})
        labels = reader.answer(row, spec.per_recording).values
        recording = Recording(source=AudioFile(path), name=name, transcript=_SENTENCES.get(known["sentence"]))
        people[match["actor"]].append(
            recording.with_labels({task.name: labels.get(task) for task in spec.per_recording})
        )
    columns: tuple[str, ...] = ("agitation", *_NAME_PARTS)
    answers = {}
    if demographics := tree.table("VideoDemographics"):
        table = read_table(demographics, ["ActorID"])
        columns += table.titles
        for actor, rows in table.rows_by_id("ActorID").items():
            answers[actor] = [reader.answer(row, targets_of(spec)) for row in rows if actor in people]
    cohort = Cohort(
        name=NAME,
        layout="crema-d",
        participants=tuple(Participant(id=actor, recordings=tuple(own)) for actor, own in people.items()),
        skipped=tuple(
            Skipped(stem, "it has votes but no audio. Download the corpus again.")
            for stem in sorted(votes.keys() - clips.keys())
        ),
        columns=columns,
        found_columns=columns,
    )
    if rated and (unrated := len(clips.keys() - votes.keys())):
        cohort = cohort.warned(f"{counted(unrated, 'clip has', 'clips have')} no votes, and so no label.")
    return joined(reader.finish(cohort), answers, targets_of(spec))


def _clips(tree: Tree) -> dict[str, tuple[re.Match[str], Path]]:
    """Take one file a clip: the WAV, unless it is only a Git LFS pointer and another format is there."""

    def merit(clip: tuple[re.Match[str], Path]) -> tuple[bool, bool]:
        path = clip[1]
        return path.is_file() and path.stat().st_size > _LARGEST_POINTER_BYTES, path.suffix.lower() == ".wav"

    return {match[0].upper(): (match, path) for match, path in sorted(tree.audio(_CLIP), key=merit)}


def _votes(tree: Tree) -> dict[str, float]:
    path = tree.table("tabulatedVotes")
    if path is None:
        raise SottovoceError(
            f"{tree.root}: holds CREMA-D clips but not their labels, processedResults/tabulatedVotes.csv. "
            "Give the corpus's top folder, or a manifest."
        )
    votes = {}
    for clip, rows in read_table(path, ["fileName", "A", "numResponses"]).rows_by_id("fileName").items():
        for row in rows:
            with isolated():
                if (share := _share_who_heard_anger(row)) is not None:
                    votes[clip.upper()] = 4 * share
    return votes


def _share_who_heard_anger(row: Row) -> float | None:
    """Return ``None`` unless the row is of raters who only listened."""
    if not row.cells[0].isdecimal():
        raise row.error("the first column should be the row id, such as 100001. Restore the original file.")
    if float(row.cells[0]) >= _FIRST_ROW_WITH_VIDEO:
        return None
    raters = row.number("numResponses", 0, 1e6)
    if not raters:
        return None
    angry = row.number("A", 0, raters)
    return None if angry is None else angry / raters
