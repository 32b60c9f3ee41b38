"""Five synthetic sites in the layout of the Bridge2AI-Voice 3.x feature release, with its quirks."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from sottovoce.audio.frontend import SAMPLE_RATE, Floats, FrontEnd, power_spectrogram
from sottovoce.audio.workers import parallel_map
from sottovoce.corpora.bridge2ai import BRIDGE2AI_SITE_SIZES
from sottovoce.corpora.phenotype import PHQ8_ITEMS, PHQ_ANSWERS
from sottovoce.corpora.synthetic.folders import mark_synthetic, write_file, write_table
from sottovoce.corpora.synthetic.people import microphone, phq8_items, scaled, severity
from sottovoce.corpora.synthetic.voices import State, Voice, random_voice, room_noise, speak
from sottovoce.progress import Progress

Take = tuple[str, str, str, NDArray[np.float16]]  # participant, session, task, spectrogram

_SPEECH_TASKS = ("rainbow-passage", "picture-description")
_TASK_SECONDS = 1.9  # one window of the model, which keeps the demo quick
# A few people speak for longer, so that every site has consecutive windows.
_LONGER_TASK_SECONDS = 2.8
_LONGER_EVERY = 12
_DEPRESSED_SHARE = 0.25
_ROWS_A_GROUP = 100
_SCHEMA = pa.schema(
    [
        *((key, pa.string()) for key in ("participant_id", "session_id", "task_name")),
        ("n_frames", pa.int64()),
        ("spectrogram", pa.list_(pa.list_(pa.float16()))),
    ]
)


@dataclass(frozen=True)
class _Visit:
    id: str
    state: State
    rating: int  # agitation, from 0 to 10
    items: tuple[int, ...]


@dataclass(frozen=True)
class _Person:
    number: int
    site: int
    seed: int
    voice: Voice
    visits: tuple[_Visit, ...]

    @property
    def id(self) -> str:
        return f"{self.number:06}"


def write(folder: Path, seed: int, scale: float, progress: Progress) -> None:
    """Write the spectrograms, the questionnaires, and an operator's mapping of people to sites."""
    sites = [site for site, size in enumerate(BRIDGE2AI_SITE_SIZES) for _ in range(scaled(size, scale))]
    people = [_person(number, site, seed) for number, site in enumerate(sites, 1)]
    mark_synthetic(folder)
    write_table(
        folder / "sites.csv", [("participant", "site"), *((p.id, f"bridge2ai-{p.site + 1}") for p in people)]
    )
    _write_phenotype(folder / "phenotype", people)
    takes = progress.track(parallel_map(_takes, people), "Writing synthetic Bridge2AI-Voice", len(people))
    write_spectrograms(
        folder / "features/torchaudio_spectrogram.parquet", (t for person in takes for t in person)
    )


def released_spectrogram(samples: Floats) -> NDArray[np.float16]:
    """Process audio as the release does: decibels, floored 80 dB under the peak, frequency first."""
    decibels = 10 * np.log10(np.maximum(power_spectrogram(samples, FrontEnd(hop_samples=160)), 1e-10))
    return np.maximum(decibels, decibels.max() - 80)[::2].T.astype(np.float16)


def write_spectrograms(path: Path, takes: Iterable[Take], rows_a_group: int = _ROWS_A_GROUP) -> None:
    """Write a parquet file with the release's schema, a row group at a time."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with pq.ParquetWriter(path, _SCHEMA, compression="zstd", use_dictionary=False) as writer:
        rows = []
        for *key, spectrogram in takes:
            bins, frames = spectrogram.shape
            lists = pa.ListArray.from_arrays(np.arange(bins + 1) * frames, spectrogram.reshape(-1))
            columns = [*([part] for part in key), [frames], pa.ListArray.from_arrays([0, bins], lists)]
            rows.append(pa.record_batch(columns, schema=_SCHEMA))
            if len(rows) == rows_a_group:
                writer.write_table(pa.Table.from_batches(rows))
                rows.clear()
        if rows:
            writer.write_table(pa.Table.from_batches(rows))


def _person(number: int, site: int, seed: int) -> _Person:
    rng = np.random.default_rng([seed, 1, number])
    voice = random_voice(rng, age=91 if number % 200 == 7 else None)
    depressed = rng.random() < _DEPRESSED_SHARE
    visits: list[_Visit] = []
    for _ in range(2 if number % 6 == 0 else 1):
        items = phq8_items(depressed, rng)
        drawn = 4 * rng.beta(0.8, 1.2)
        # The release asks how agitated people generally feel, and they rate themselves loosely.
        agitation = visits[0].state.agitation if visits else drawn
        rating = int(np.clip(round(2.5 * agitation + rng.normal(0, 0.8)), 0, 10))
        state = State(agitation=agitation, depression=severity(sum(items), rng))
        visits.append(_Visit(rng.bytes(4).hex().upper(), state, rating, items))
    return _Person(number, site, seed, voice, tuple(visits))


def _takes(person: _Person) -> list[Take]:
    rng = np.random.default_rng([person.seed, 2, person.number])
    seconds = _LONGER_TASK_SECONDS if person.number % _LONGER_EVERY == 1 else _TASK_SECONDS
    takes = []
    for visit in person.visits:
        sounds = {task: speak(person.voice, visit.state, seconds, rng) for task in _SPEECH_TASKS}
        sounds["Respiration-and-cough-Breath-1"] = 20 * room_noise(SAMPLE_RATE // 4, rng)
        takes += [
            (person.id, visit.id, task, released_spectrogram(microphone(samples, person.site)))
            for task, samples in sounds.items()
        ]
    return takes


def _write_phenotype(folder: Path, people: list[_Person]) -> None:
    tables = {
        "questionnaire/phq9": list(_phq9(people)),
        "questionnaire/custom_affect_scale": list(_affect(people)),
        "demographics/demographics": list(_demographics(people)),
    }
    for name, rows in tables.items():
        write_table(folder / f"{name}.tsv", rows, "\t")
        dictionary = {column: {"description": "Synthetic."} for column in rows[0]}
        write_file(folder / f"{name}.json", json.dumps(dictionary, indent=1).encode())


def _phq9(people: list[_Person]) -> Iterator[tuple[object, ...]]:
    yield ("participant_id", "phq_9_session_id", *PHQ8_ITEMS, "thoughts_death", "hard_to_work")
    for person in people:
        for visit in person.visits if person.number % 80 != 11 else ():  # a few never answered
            answers = [PHQ_ANSWERS[points] for points in visit.items]
            if person.number % 90 == 13:  # and a few left an item blank
                answers[2] = ""
            yield (person.id, visit.id, *answers, PHQ_ANSWERS[min(visit.items)], "Not difficult at all")


def _affect(people: list[_Person]) -> Iterator[tuple[object, ...]]:
    yield ("participant_id", "custom_affect_scale_session_id", "agitated")
    for person in people:
        for visit in person.visits if person.number % 10 != 9 else ():  # not everyone is given this form
            yield (person.id, visit.id, float(visit.rating))


def _demographics(people: list[_Person]) -> Iterator[tuple[object, ...]]:
    yield (
        "participant_id",
        "demographics_session_id",
        "age",
        "sex_at_birth",
        "sex_assigned_at_birth",
        "country",
    )
    for person in people:
        sex, age = person.voice.sex.title(), "90 and above" if person.voice.age >= 90 else person.voice.age
        sexes = {0: (sex, sex), 1: (None, sex)}.get(person.number % 20, (sex, None))
        yield (person.id, person.visits[0].id, age, *sexes, "Canada" if person.site == 4 else "USA")
