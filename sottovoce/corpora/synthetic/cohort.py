"""A small synthetic cohort with both labels, described by a manifest."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from sottovoce.corpora.synthetic.folders import new_folder, write_table, write_wav
from sottovoce.corpora.synthetic.people import sentence
from sottovoce.corpora.synthetic.voices import State, random_voice, speak
from sottovoce.errors import SottovoceError

_COLUMNS = ("path", "participant", "session", "agitation", "depression", "sex", "age", "transcript")
_SESSIONS = 2
_CLIPS_A_SESSION = 2
_CLIP_SECONDS = 2.5


def write_small_cohort(folder: Path, people: int = 60, seed: int = 0) -> Path:
    """Write 10 s of speech a person into a new or empty folder, and return the manifest's path.

    Two people in five are depressed. Agitation changes from one session to the next.
    """
    if people < 1:
        raise SottovoceError(f"A synthetic cohort of {people} people cannot be made. Ask for at least 1.")
    if seed < 0:
        raise SottovoceError(f"The seed is {seed}. Give a whole number from 0.")
    with new_folder(folder) as scratch:
        rows = [row for person in range(people) for row in _write_person(scratch, person, seed)]
        write_table(scratch / "manifest.csv", [_COLUMNS, *rows])
    return folder / "manifest.csv"


def _write_person(folder: Path, person: int, seed: int) -> Iterator[tuple[object, ...]]:
    rng = np.random.default_rng([seed, person])
    voice = random_voice(rng, sex="female" if person % 2 else "male")
    depressed = person % 5 in (1, 3)
    severity = rng.uniform(0.6, 1) if depressed else rng.uniform(0, 0.2)
    name = f"synthetic-{person + 1:03}"
    for session in range(1, _SESSIONS + 1):
        state = State(agitation=float(rng.choice(5, p=(0.3, 0.2, 0.15, 0.2, 0.15))), depression=severity)
        for clip in range(1, _CLIPS_A_SESSION + 1):
            path = f"audio/{name}-{session}-{clip}.wav"
            write_wav(folder / path, speak(voice, state, _CLIP_SECONDS, rng))
            labels = (f"{state.agitation:g}", int(depressed))
            yield (path, name, session, *labels, voice.sex, f"{voice.age:g}", sentence(state, rng))
