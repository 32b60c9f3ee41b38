"""Gathering the onboarding's recordings, from files or guided at the microphone."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from sottovoce.audio.decode import audio_files, decode
from sottovoce.audio.frontend import Floats
from sottovoce.edge.onboarding import RECORDINGS, Take, agitated, take_of
from sottovoce.errors import SottovoceError, UnusableAudioError
from sottovoce.runtime.bundle import Bundle

Say = Callable[[str], None]

_MOST_ATTEMPTS = 9
_TOPICS = ("what you did this morning", "a meal that you like", "the way from your home to here")


def from_files(paths: Sequence[Path], models: Sequence[Bundle], say: Say, *, any_score: bool) -> list[Take]:
    """Return the usable recordings among files and folders, saying why any is not. Raise with too few."""
    takes: dict[Path, Take] = {}
    files = [file for path in paths for file in (audio_files(path) if path.is_dir() else [path])]
    for file in files:
        try:
            if file in takes:
                raise UnusableAudioError("it is given twice. Give different recordings.")
            takes[file] = take_of(decode(file), models)
        except UnusableAudioError as error:
            say(f"Rejected {file}: {error}")
    heard = list(takes.values())
    for file, take in list(takes.items()):
        if not any_score and (reason := agitated(take, heard, models[0])):
            say(f"Rejected {file}: {reason}")
            del takes[file]
    if len(takes) < RECORDINGS:
        raise SottovoceError(
            f"onboarding needs {RECORDINGS} calm recordings, and has {len(takes)} usable of {len(files)}. "
            "Nothing was changed. Add or replace recordings, and run it again."
        )
    return list(takes.values())


def guided(
    record: Callable[[str], Iterable[Floats]], models: Sequence[Bundle], say: Say, *, any_score: bool
) -> list[Take]:
    """Ask for recordings until three are usable. ``record`` shows a prompt and gives what it then hears."""
    takes: list[Take] = []
    for attempt in range(_MOST_ATTEMPTS):
        prompt = f"Recording {len(takes) + 1} of {RECORDINGS}: talk calmly about {_TOPICS[attempt % 3]}."
        try:
            takes.append(take_of(record(prompt), models))
        except UnusableAudioError as error:
            say(f"Rejected that recording: {error}")
            continue
        heard = list(takes)
        for number, take in enumerate(heard, 1):
            if not any_score and (reason := agitated(take, heard, models[0])):
                say(f"Rejected recording {number}: {reason}")
                takes.remove(take)
        if len(takes) == RECORDINGS:
            return takes
    raise SottovoceError(
        f"{_MOST_ATTEMPTS} recordings gave only {len(takes)} that could be used. Nothing was changed. "
        "Check the microphone, and try again at a calmer time."
    )
