"""How long jobs report what they are doing, without knowing who listens."""

import sys
import time
from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import TYPE_CHECKING, Self, TypeVar

if TYPE_CHECKING:
    from rich.progress import Progress as RichProgress

T = TypeVar("T")

_SECONDS_BETWEEN_LINES = 10
_SECONDS_BETWEEN_REDRAWS = 1  # in a notebook
_BAR_WIDTH = 20


class Progress:
    """A listener that ignores everything."""

    def track(self, items: Iterable[T], label: str, total: int) -> Iterator[T]:
        """Yield the items, counting each as one of ``total`` steps."""
        yield from items

    def note(self, text: str) -> None:
        """Tell the user something that needs no action."""

    def warn(self, text: str) -> None:
        """Tell the user something that may change how they read the result."""


SILENT = Progress()


class ProgressBars(Progress):
    """Shows each job and its time left on standard error, and nothing else.

    A terminal gets bars, a notebook gets one line that is redrawn, and a log gets a line every few seconds.
    Use it in a ``with`` block, so that the terminal is tidied whatever happens.
    """

    def __init__(self, *, bars: bool = True) -> None:
        self._on_terminal = bars and sys.stderr.isatty()
        self._bars: RichProgress | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self._bars is not None:
            self._bars.stop()

    def track(self, items: Iterable[T], label: str, total: int) -> Iterator[T]:
        """Yield the items, and show how far along they are."""
        if total <= 1:  # there is no time left to tell
            return iter(items)
        show = self._with_bar if self._on_terminal else _with_lines
        return show(items, label, total)

    def _with_bar(self, items: Iterable[T], label: str, total: int) -> Iterator[T]:
        if self._bars is None:
            self._bars = _rich_bars()
            self._bars.start()
        bar = self._bars.add_task(label, total=total)
        try:
            for item in items:
                yield item
                self._bars.advance(bar)
        finally:
            self._bars.remove_task(bar)


def _rich_bars() -> "RichProgress":
    from rich import progress
    from rich.console import Console

    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        progress.TextColumn("left"),
        console=Console(stderr=True),
        redirect_stdout=False,
        transient=True,
    )


def _with_lines(items: Iterable[T], label: str, total: int) -> Iterator[T]:
    in_notebook = "ipykernel" in sys.modules
    interval = _SECONDS_BETWEEN_REDRAWS if in_notebook else _SECONDS_BETWEEN_LINES
    started = time.monotonic()
    last_shown = started
    drawn = ""
    for done, item in enumerate(items, 1):
        yield item
        now = time.monotonic()
        if now - last_shown < interval or done >= total:
            continue
        last_shown = now
        left = timedelta(seconds=round((now - started) / done * (total - done)))
        line = f"{label}: {done:,} of {total:,}, {left} left"
        if in_notebook:
            filled = "#" * (_BAR_WIDTH * done // total)
            drawn = f"[{filled:<{_BAR_WIDTH}}] {line}".ljust(len(drawn))
            print(drawn, end="\r", file=sys.stderr, flush=True)
        else:
            print(line, file=sys.stderr, flush=True)
    if drawn:
        print(" " * len(drawn), end="\r", file=sys.stderr, flush=True)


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
