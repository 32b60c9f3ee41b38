"""How long jobs report what they are doing, without knowing who listens."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


class Progress:
    """A listener that ignores everything. The command line has one that draws bars."""

    def track(self, items: Iterable[T], label: str, total: int) -> Iterator[T]:
        """Yield the items, counting each as one of ``total`` steps."""
        yield from items

    def note(self, text: str) -> None:
        """Tell the user something that needs no action."""

    def warn(self, text: str) -> None:
        """Tell the user something that may change how they read the result."""


SILENT = Progress()


class Recorder(Progress):
    """Keeps the warnings for the report. Whatever names a file or a person must be a note instead."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self.warnings: list[str] = []

    def track(self, items: Iterable[T], label: str, total: int) -> Iterator[T]:
        """Pass it on."""
        return self._progress.track(items, label, total)

    def note(self, text: str) -> None:
        """Pass it on."""
        self._progress.note(text)

    def warn(self, text: str) -> None:
        """Keep it and pass it on, unless it has been said."""
        if text not in self.warnings:
            self.warnings.append(text)
            self._progress.warn(text)
