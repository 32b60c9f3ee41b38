"""``sottovoce score``."""

import csv
import sys
from collections.abc import Iterable, Iterator
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Annotated, NamedTuple

import typer

from sottovoce.cli.console import ConsoleProgress
from sottovoce.cli.options import DictionaryFile
from sottovoce.errors import SottovoceError, UnusableAudioError
from sottovoce.storage.files import csv_text

if TYPE_CHECKING:
    from sottovoce.audio.sources import AudioFile
    from sottovoce.runtime.bundle import Bundle
    from sottovoce.runtime.recordings import EncodedRecording
    from sottovoce.runtime.scorer import Scored

_Item = tuple[str, "AudioFile"]  # a recording, and its name as the user gave it

_RELEASED = ("agitation", "depression")  # always columns, whichever tasks a model has
_TOO_LITTLE = "the VAD passed too little of it to score."
_NOT_SPEECH = (
    "the VAD's gate leaves it out. Held vowels need a model trained with `front_end: {gate: voice}`."
)


Model = Annotated[Path, typer.Argument(help="A model.sottovoce file.")]
Audio = Annotated[list[str], typer.Argument(help="Audio files, folders or a manifest.")]
ChannelName = Annotated[
    str,
    typer.Option(
        help="The channel that holds the voice: left, right, mix or a number from 1. "
        "A manifest's own column comes first.",
        show_default="wherever the voice is",
    ),
]
KeepInCache = Annotated[
    bool,
    typer.Option(
        "--cache",
        help="Add these recordings' features to the feature cache, so that they are quick to use again. "
        "Without it, the cache is only read.",
    ),
]


class By(StrEnum):
    """What a row is for."""

    RECORDING = "recording"
    PARTICIPANT = "participant"


class Speech(NamedTuple):
    """One recording and its speech. ``seconds`` is ``None`` if it could not be read."""

    name: str
    seconds: float | None
    encoded: "EncodedRecording | None"  # if it has speech


def score(
    model: Model,
    audio: Audio,
    windows: Annotated[
        bool, typer.Option("--windows", help="A row for each window, with its state code.")
    ] = False,
    by: Annotated[
        By, typer.Option(help="A row for each recording, or for each participant of a manifest.")
    ] = By.RECORDING,
    channel: ChannelName = "",
    dictionary: DictionaryFile = None,
    keep: KeepInCache = False,
) -> None:
    """Score recordings with a trained model, as CSV."""
    if windows and by is By.PARTICIPANT:
        raise typer.BadParameter("cannot go with --windows. Leave out one of them.", param_hint="--by")
    bundle, items = opened(model, audio, channel, dictionary)
    scorer = bundle.scorer
    people = []
    if by is By.PARTICIPANT:
        people = [person for name in audio for person in _people(name, dictionary)]
    outputs = [name for name in scorer.settings.outputs if name not in _RELEASED]
    first = ["participant", "recordings"] if people else ["path"]
    if windows:
        header = [*first, "start", *_RELEASED, "code", *outputs]
    else:
        header = [*first, "speech_seconds", *_RELEASED, *outputs]
    rows = csv.writer(sys.stdout, lineterminator="\n")
    rows.writerow(map(csv_text, header))
    with ConsoleProgress(bars=not sys.stdout.isatty()) as progress:
        recordings = speech_in(bundle, items, progress, keep=keep)
        each = ((one, one.encoded.scored_by(scorer) if one.encoded else None) for one in recordings)
        if people:
            rows.writerows(_person_rows(zip(people, items, each, strict=True), outputs))
            return
        for (name, seconds, _), scored in each:
            if windows:
                rows.writerows(_window_rows(csv_text(name), scored, outputs) if scored else [])
            else:
                length = "" if seconds is None else f"{seconds:.2f}"
                rows.writerow([csv_text(name), length, *_cells(scored.scores if scored else {}, outputs)])


def opened(
    model: Path, audio: list[str], channel: str, dictionary: Path | None
) -> tuple["Bundle", list[_Item]]:
    """Return the model, and the name and source of each recording that the arguments stand for."""
    from sottovoce.audio.channels import parse_channel
    from sottovoce.models.loading import open_model

    try:
        chosen = parse_channel(channel)
    except SottovoceError as error:
        raise typer.BadParameter(str(error), param_hint="--channel") from error
    bundle = open_model(model)
    items = [item for name in audio for item in _items(name, dictionary)]
    return bundle, [(name, replace(source, channel=source.channel or chosen)) for name, source in items]


def speech_in(
    bundle: "Bundle", items: list[_Item], progress: ConsoleProgress, *, keep: bool
) -> Iterator[Speech]:
    """Yield each recording in order, and tell of its faults. Raise at the end if none could be read."""
    from sottovoce.audio.channels import SEVERAL_VOICES
    from sottovoce.audio.decode import SILENT_AUDIO
    from sottovoce.runtime.recordings import encode_recordings

    for warning in model_warnings(bundle):
        progress.warn(warning)
    skipped = 0
    results = encode_recordings(bundle.scorer, [source for _, source in items], progress, keep=keep)
    for (name, _), result in zip(items, results, strict=True):
        if isinstance(result, UnusableAudioError):
            reason = str(result)
            if reason == SILENT_AUDIO:  # a true answer: there is no speech in it
                progress.note(f"No speech in {name}: {reason}")
                yield Speech(name, 0, None)
                continue
            if reason.startswith(SEVERAL_VOICES):
                reason += " --channel names it too."
            skipped += 1
            progress.note(f"Skipped {name}: {reason}")
            yield Speech(name, None, None)
            continue
        for warning in result.features.warnings:
            progress.warn(f"{name}: {warning}")
        if result.embeddings is None:
            reason = _NOT_SPEECH if bundle.scorer.front_end.gate == "speech" else _TOO_LITTLE
            progress.note(f"No speech in {name}: {reason}")
            yield Speech(name, 0, None)
        else:
            yield Speech(name, result.features.speech_seconds, result)
    if skipped == len(items):
        raise SottovoceError("No recording could be read. Cure the faults above, and run again.")
    if skipped:
        progress.warn(f"Skipped {skipped} of {len(items)} recordings.")


def model_warnings(bundle: "Bundle") -> Iterator[str]:
    """Yield what anyone who uses a model should know of it."""
    if bundle.about.get("synthetic"):
        yield "This model was trained on synthetic data. Its scores say nothing about people."
    if not bundle.privacy.get("guarantee"):
        yield "This model has no DP guarantee."


def _items(name: str, dictionary: Path | None) -> list[_Item]:
    from sottovoce.audio.decode import scan
    from sottovoce.audio.sources import AudioFile
    from sottovoce.corpora.manifest import manifest_items
    from sottovoce.corpora.tables import OTHER_FORMATS, TABLE_SUFFIXES

    path = Path(name)
    if not path.is_dir():
        if path.suffix.lower() in (*TABLE_SUFFIXES, *OTHER_FORMATS):
            return manifest_items(path, ConsoleProgress(bars=False), dictionary)
        return [(name, AudioFile(path))]
    files, passed_over = scan(path)
    if passed_over:
        ConsoleProgress(bars=False).note(passed_over)
    if not files:
        raise SottovoceError(
            f"{path}: holds no audio files. Give a folder of audio or video, or name the files themselves."
        )
    return [(str(file), AudioFile(file)) for file in files]


def _cells(scores: dict[str, float], outputs: list[str], *code: str) -> list[str]:
    """The released columns, with any code, then the other tasks' outputs."""
    cells = [f"{scores[name]:.4f}" if name in scores else "" for name in (*_RELEASED, *outputs)]
    return [*cells[: len(_RELEASED)], *code, *cells[len(_RELEASED) :]]


def _window_rows(name: str, scored: "Scored", outputs: list[str]) -> Iterator[list[str]]:
    from sottovoce.runtime.codes import hex_code

    for index, start in enumerate(scored.starts):
        scores = {task: float(values[index]) for task, values in scored.window_scores.items()}
        yield [name, f"{start:.2f}", *_cells(scores, outputs, hex_code(scored.codes[index]))]


def _people(name: str, dictionary: Path | None) -> list[str]:
    from sottovoce.corpora.manifest import manifest_people
    from sottovoce.corpora.tables import TABLE_SUFFIXES

    if Path(name).is_dir() or Path(name).suffix.lower() not in TABLE_SUFFIXES:
        raise SottovoceError(
            f"{name}: does not say whose recordings it holds. "
            "For --by participant, give a manifest with path and participant columns."
        )
    return manifest_people(Path(name), dictionary)


def _person_rows(
    each: Iterable[tuple[str, _Item, tuple[Speech, "Scored | None"]]], outputs: list[str]
) -> Iterator[list[str]]:
    """A person's score is the mean of their recordings'. One that is listed twice counts once."""
    people: dict[str, dict[AudioFile, tuple[float, dict[str, float]]]] = {}
    for person, (_, source), (speech, scored) in each:
        recordings = people.setdefault(person, {})
        if scored:
            recordings[source] = (speech.seconds or 0, scored.scores)
    for person, recordings in people.items():
        seconds = sum(length for length, _ in recordings.values())
        scores = [own for _, own in recordings.values()]
        means = {name: fmean(one[name] for one in scores) for name in (scores[0] if scores else ())}
        yield [csv_text(person), str(len(scores)), f"{seconds:.2f}", *_cells(means, outputs)]
