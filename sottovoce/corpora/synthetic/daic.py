"""A synthetic corpus in the layout of DAIC-WOZ, with its known faults under their real session numbers."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from sottovoce.audio.frontend import SAMPLE_RATE
from sottovoce.audio.workers import parallel_map
from sottovoce.corpora.daic import INTERRUPTIONS, OFFSETS, PHQ8_ITEMS
from sottovoce.corpora.synthetic.folders import LITTER, mark_synthetic, write_file, write_table, write_wav
from sottovoce.corpora.synthetic.people import (
    Tape,
    interviewer,
    microphone,
    phq8_items,
    scaled,
    sentence,
    severity,
)
from sottovoce.corpora.synthetic.voices import State, Voice, random_voice, speak
from sottovoce.progress import Progress

_SESSIONS = [session for session in range(300, 493) if session not in (342, 394, 398, 460)]
_SPLIT_ENDS = {"train": 107, "dev": 142, "test": 189}
_WRONG_LABEL, _BLANK_ITEM, _WITH_LITTER = 409, 319, 487
_WITHOUT_ELLIE = (451, 458, 480)
_QUIRKY = (_WRONG_LABEL, _BLANK_ITEM, _WITH_LITTER, *_WITHOUT_ELLIE, *OFFSETS, *INTERRUPTIONS)
_DEPRESSED_SHARE = 0.3
_SITE = 6
_TURNS = 3
_TURN_SECONDS = 1.6


@dataclass(frozen=True)
class _Interview:
    session: int
    split: str
    voice: Voice
    state: State
    items: tuple[int, ...]


def write(folder: Path, seed: int, scale: float, progress: Progress) -> None:
    """Write the sessions and the split files. A smaller corpus keeps the sessions with known faults first."""
    sessions = sorted(_SESSIONS, key=lambda session: (*_QUIRKY, session).index(session))[: scaled(189, scale)]
    interviews = [_interview(s, rank * 189 / len(sessions), seed) for rank, s in enumerate(sessions)]
    interviews.sort(key=lambda interview: interview.session)
    mark_synthetic(folder)
    _write_splits(folder, interviews)
    written = parallel_map(partial(_write_session, folder=folder, seed=seed), interviews)
    list(progress.track(written, "Writing synthetic DAIC-WOZ", len(interviews)))


def _interview(session: int, rank: float, seed: int) -> _Interview:
    rng = np.random.default_rng([seed, 6, session])
    items = (2, 2, *[1] * 6) if session == _WRONG_LABEL else phq8_items(rng.random() < _DEPRESSED_SHARE, rng)
    state = State(agitation=2 * rng.beta(1, 2), depression=severity(sum(items), rng))
    split = next(split for split, end in _SPLIT_ENDS.items() if rank < end)
    return _Interview(session, split, random_voice(rng), state, items)


def _write_session(interview: _Interview, folder: Path, seed: int) -> None:
    session, rng = interview.session, np.random.default_rng([seed, 7, interview.session])
    tape, question = Tape(rng, SAMPLE_RATE), interviewer(1.0, rng)
    tape.wait(OFFSETS.get(session, 0) + 0.2)
    rows = [(*tape.add(question), "Participant", "<sync>")]  # the researcher, setting up
    for turn in range(_TURNS):
        if turn == _TURNS - 1 and session in INTERRUPTIONS:
            start, end = INTERRUPTIONS[session]
            tape.wait(start + 1 - tape.seconds)
            rows.append((*tape.add(question), "Participant", "sorry to interrupt"))
            tape.wait(end - tape.seconds)
        asked = tape.add(question)
        rows += [] if session in _WITHOUT_ELLIE else [(*asked, "Ellie", "how have you been feeling lately")]
        answer = speak(interview.voice, interview.state, _TURN_SECONDS, rng)
        rows.append(
            (*tape.add(answer), "Participant", sentence(interview.state, rng) + " <sigh>" * (turn == 1))
        )
    early = OFFSETS.get(session, 0)
    lines = [
        f"{start - early:.3f}\t{end - early:.3f}\t{speaker}\t{words}" for start, end, speaker, words in rows
    ]
    session_folder = folder / f"{session}_P"
    write_wav(session_folder / f"{session}_AUDIO.wav", microphone(tape.samples(), _SITE))
    write_file(
        session_folder / f"{session}_TRANSCRIPT.csv",
        "\r\n".join(["start_time\tstop_time\tspeaker\tvalue", *lines, "", ""]).encode(),
    )
    if session == _WITH_LITTER:
        write_file(session_folder / f"._{session}_TRANSCRIPT.csv", LITTER)


def _write_splits(folder: Path, interviews: list[_Interview]) -> None:
    rows = {split: [_label_row(i) for i in interviews if i.split == split] for split in _SPLIT_ENDS}
    header = (
        "Participant_ID",
        "PHQ8_Binary",
        "PHQ8_Score",
        "Gender",
        *(f"PHQ8_{item}" for item in PHQ8_ITEMS),
    )
    for split in ("train", "dev"):
        write_table(folder / f"{split}_split_Depression_AVEC2017.csv", [header, *rows[split]])
    unlabelled = [("participant_ID", "Gender"), *((row[0], row[3]) for row in rows["test"])]
    write_table(folder / "test_split_Depression_AVEC2017.csv", unlabelled)
    labelled = [("Participant_ID", "PHQ_Binary", "PHQ_Score", "Gender"), *(row[:4] for row in rows["test"])]
    write_table(folder / "full_test_split.csv", labelled)


def _label_row(interview: _Interview) -> list[int | None]:
    total, items = sum(interview.items), list[int | None](interview.items)
    if interview.session == _BLANK_ITEM:
        items[PHQ8_ITEMS.index("Sleep")] = None
    stated = total >= 10 and interview.session != _WRONG_LABEL
    return [interview.session, int(stated), total, int(interview.voice.sex == "male"), *items]
