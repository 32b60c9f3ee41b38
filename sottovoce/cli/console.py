"""A command's progress, notes and warnings, on standard error."""

import sys

from sottovoce.progress import ProgressBars


class ConsoleProgress(ProgressBars):
    """Prints notes and warnings above the bars."""

    def note(self, text: str) -> None:
        """Print a line."""
        print(text, file=sys.stderr, flush=True)

    def warn(self, text: str) -> None:
        """Print a warning."""
        self.note(f"Warning: {text}")
