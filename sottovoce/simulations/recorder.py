"""The warnings of a run, kept for its report."""

from collections.abc import Iterable, Iterator, Sequence

from sottovoce.corpora.cohort import Cohort
from sottovoce.corpora.survey import site_warnings
from sottovoce.progress import Progress, T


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


def pass_on_warnings(cohorts: Sequence[Cohort], progress: Progress) -> None:
    """Say what the corpora's readers noticed, and whether the site alone predicts a label."""
    for cohort in cohorts:
        for note in cohort.local_notes:
            progress.note(note)
        for warning in cohort.warnings:
            progress.warn(warning)
    for warning in site_warnings(cohorts):
        progress.warn(warning)
