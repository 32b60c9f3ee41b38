"""A synthetic corpus in the layout of Androids, with its quirks."""

from dataclasses import dataclass
from functools import partial
from itertools import zip_longest
from pathlib import Path

import numpy as np
import soxr

from sottovoce.audio.frontend import SAMPLE_RATE, Floats
from sottovoce.audio.workers import parallel_map
from sottovoce.corpora.synthetic.folders import LITTER, mark_synthetic, write_file, write_table, write_wav
from sottovoce.corpora.synthetic.people import Tape, interviewer, microphone, phq8_items, scaled, severity
from sottovoce.corpora.synthetic.voices import State, Voice, random_voice, speak
from sottovoce.progress import Progress

_PEOPLE = 118
_PATIENTS = 64
_RATE = 44_100
_SITE = 5
_READING_SECONDS = 2.8
_TURN_SECONDS = (1.9, 1.5)


@dataclass(frozen=True)
class _Speaker:
    index: int
    stem: str
    group: str
    voice: Voice
    state: State
    reads: bool
    talks: bool


def write(folder: Path, seed: int, scale: float, progress: Progress) -> None:
    """Write both tasks, the clips, the turn times, and folds that differ between the tasks."""
    root = folder / "Androids-Corpus"  # unpacking leaves the corpus one folder down
    people = scaled(_PEOPLE, scale)
    patients = round(people * _PATIENTS / _PEOPLE)
    speakers = [_speaker(index, patients, seed) for index in range(people)]
    written = parallel_map(partial(_write_speaker, root=root, seed=seed), speakers)
    times = [row for row in progress.track(written, "Writing synthetic Androids", people) if row]
    write_table(root / "interview_timedata.csv", [[*row, None, None] for row in times], encoding="utf-8-sig")
    write_table(root / "fold-lists.csv", _fold_rows(speakers, seed), encoding="utf-8-sig")
    for litter in (f"__MACOSX/Reading-Task/audio/PT/._{speakers[0].stem}.wav", "Androids-Corpus/.DS_Store"):
        write_file(folder / litter, LITTER)
    mark_synthetic(root)


def _speaker(index: int, patients: int, seed: int) -> _Speaker:
    rng = np.random.default_rng([seed, 3, index])
    voice = random_voice(rng, "female" if rng.random() < 0.72 else "male", float(rng.integers(19, 72)))
    patient = index < patients
    number = 1 + (index if patient else index - patients)  # numbers start again for the controls
    education = "x" if index % 60 == 2 else rng.integers(1, 5)
    return _Speaker(
        index=index,
        stem=f"{number:02}_{'P' if patient else 'C'}{voice.sex[0].upper()}{voice.age:.0f}_{education}",
        group="PT" if patient else "HC",
        voice=voice,
        state=State(agitation=2 * rng.beta(1, 2), depression=severity(sum(phq8_items(patient, rng)), rng)),
        reads=not (patient and number % 10 == 0),
        talks=patient or number % 25 != 0,
    )


def _write_speaker(speaker: _Speaker, root: Path, seed: int) -> list[str]:
    """Write one speaker's files, and return their row of turn times."""
    rng = np.random.default_rng([seed, 4, speaker.index])

    def recorded(samples: Floats) -> Floats:
        return soxr.resample(microphone(samples, _SITE), SAMPLE_RATE, _RATE)

    name = f"audio/{speaker.group}/{speaker.stem}.wav"
    if speaker.reads:
        reading = recorded(speak(speaker.voice, speaker.state, _READING_SECONDS, rng))
        write_wav(root / "Reading-Task" / name, reading, _RATE)
    if not speaker.talks:
        return []
    tape, question, row = Tape(rng, _RATE), recorded(interviewer(1.0, rng)), [speaker.stem]
    for turn, seconds in enumerate(_TURN_SECONDS, 1):
        tape.add(question)
        answer = recorded(speak(speaker.voice, speaker.state, seconds, rng))
        row += [f"{time:.2f}" for time in tape.add(answer)]
        write_wav(root / f"Interview-Task/audio_clip/{speaker.stem}/{speaker.stem}_{turn}.wav", answer, _RATE)
    write_wav(root / "Interview-Task" / name, tape.samples(), _RATE)
    return row


def _fold_rows(speakers: list[_Speaker], seed: int) -> list[tuple[str | None, ...]]:
    rng = np.random.default_rng([seed, 5])

    def folds(members: list[_Speaker]) -> list[list[str]]:
        shuffled = sorted(members, key=lambda speaker: (speaker.group, rng.random()))
        return [
            [f"fold{fold + 1}", *(f"'{speaker.stem}'" for speaker in shuffled[fold::5])] for fold in range(5)
        ]

    reading, interview = folds([s for s in speakers if s.reads]), folds([s for s in speakers if s.talks])
    gap: list[str] = []
    return [("Read", *[None] * 6, "Interview", *[None] * 4), *zip_longest(*reading, gap, gap, *interview)]
