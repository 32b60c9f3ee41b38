"""The audio that a manifest's row points to: its file, its times and its channel."""

import math
import os
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from sottovoce.audio.channels import parse_channel
from sottovoce.audio.decode import AUDIO_SUFFIXES, open_recording, stated_seconds
from sottovoce.audio.sources import AudioFile
from sottovoce.corpora.faults import NotIsolatedError
from sottovoce.corpora.rows import Row
from sottovoce.corpora.text import same_text, shown
from sottovoce.errors import SottovoceError, UnusableAudioError

_DEEPEST_SEARCH = 100
_LATEST_SECONDS = 1_000_000
_SLACK_SECONDS = 30  # an end is far past a file's end beyond twice its length and this


class AudioFinder:
    """Finds a manifest's files as Windows and macOS would: in any letter case and Unicode form."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder.absolute()
        self._listings: dict[Path, dict[str, list[Path]]] = {}
        self._seconds: dict[Path, float] = {}

    def has_audio(self, row: Row) -> bool:
        """Say whether a row's path could be a recording's."""
        path = self._folder / (row.text("path") or "")
        return path.suffix.lower() in AUDIO_SUFFIXES or (os.path.lexists(path) and path.is_file())

    def source(self, row: Row) -> AudioFile:
        """Return a row's audio, or raise if its times or its channel cannot be used."""
        path = self._found(row, self._folder / (row.name("path") or "").replace("\\", "/"))
        start, end = row.seconds("start", _LATEST_SECONDS), row.seconds("end", _LATEST_SECONDS)
        if end is not None and end <= (start or 0):
            raise row.error(
                f"end ({end:g}) is not after start ({start or 0:g}). "
                "Give both in seconds from the file's start."
            )
        self._refuse_far_past_the_end(row, path, "end" if end else "start", end or start or 0)
        try:
            channel = parse_channel(row.answer("channel") or "")
        except SottovoceError as error:
            raise row.error(
                f"{error} If the column means something else, list it under ignore in a data dictionary."
            ) from error
        return AudioFile(path, ((start or 0.0, end),) if start or end else (), channel)

    def _found(self, row: Row, written: Path) -> Path:
        if os.path.lexists(written) or len(written.parts) > _DEEPEST_SEARCH:
            return written
        start = self._folder if written.is_relative_to(self._folder) else Path(written.anchor)
        alike = [start]
        for name in written.relative_to(start).parts:
            alike = [path for folder in alike for path in self._named(folder, name)]
        if len(alike) > 1:  # the second may be someone else's
            names = " or ".join(ascii(str(path.relative_to(start))) for path in alike[:2])
            fault = row.fault("path", f"That could be {names}. Write the name as it is on the disk.")
            raise NotIsolatedError(str(fault))
        return alike[0] if alike else written

    def _named(self, folder: Path, name: str) -> list[Path]:
        unlisted = [folder / name] if os.path.lexists(folder / name) else []  # such as ..
        return self._listing(folder).get(_file_key(name), unlisted)

    def _listing(self, folder: Path) -> dict[str, list[Path]]:
        if folder not in self._listings:
            self._listings[folder] = defaultdict(list)
            with suppress(OSError):
                for path in sorted(folder.iterdir()):
                    self._listings[folder][_file_key(path.name)].append(path)
        return self._listings[folder]

    def _refuse_far_past_the_end(self, row: Row, path: Path, column: str, time: float) -> None:
        from sottovoce.audio.media import open_track

        least = (time - _SLACK_SECONDS) / 2  # the length that the file must have
        if least <= self._seconds.get(path, 0):
            return
        try:
            open_recording(path).close()
            with open_track(path, 0, set()) as track:
                stated = track.stated_seconds or 0  # which is quick, but may be too little
            self._seconds[path] = stated if stated >= least else stated_seconds(path)
        except UnusableAudioError:
            self._seconds[path] = math.inf  # it is skipped, with the reason, when it is read
        if self._seconds[path] < least:
            raise row.fault(
                column,
                f"That is far past the end of {shown(row.text('path'))}, which lasts "
                f"{self._seconds[path]:,.1f} s. Give start and end in seconds, not milliseconds or samples.",
            )


def _file_key(name: str) -> str:
    return same_text(name).casefold()
