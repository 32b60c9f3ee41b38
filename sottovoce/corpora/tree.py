"""The files of a downloaded corpus, found by name wherever unpacking put them."""

import filecmp
import re
from collections import defaultdict
from pathlib import Path

from sottovoce.audio.decode import AUDIO_SUFFIXES, all_files
from sottovoce.corpora.tables import SPREADSHEET_SUFFIXES
from sottovoce.errors import SottovoceError

SYNTHETIC_MARKER = "SYNTHETIC.txt"


class Tree:
    """Every file under a folder, without litter. Names are matched whole, in any letter case."""

    def __init__(self, root: Path) -> None:
        self.root = root.absolute()
        self.files = all_files(self.root)
        self._by_name: dict[str, list[Path]] = defaultdict(list)
        self._audio = [(path.stem, path) for path in self.files if path.suffix.lower() in AUDIO_SUFFIXES]
        for path in self.files:
            self._by_name[path.name.lower()].append(path)

    def named(self, *names: str) -> list[Path]:
        """Return the files with any of these names."""
        return [path for name in names for path in self._by_name.get(name.lower(), [])]

    def table(self, *stems: str) -> Path | None:
        """Return the table with one of these names, as CSV, TSV or Excel. Two of them are ambiguous."""
        found = self.named(*(stem + suffix for stem in stems for suffix in SPREADSHEET_SUFFIXES))
        if not all(filecmp.cmp(found[0], other, shallow=False) for other in found[1:]):
            raise SottovoceError(
                f"{self.root}: holds differing copies of one table, {self.name_of(found[0])} and "
                f"{self.name_of(found[-1])}. Remove one, or give the folder of a single release."
            )
        return found[0] if found else None

    def audio(self, stem: re.Pattern[str]) -> list[tuple[re.Match[str], Path]]:
        """Return the recordings whose names, without the suffix, match a pattern."""
        return [(match, path) for name, path in self._audio if (match := stem.fullmatch(name))]

    def name_of(self, path: Path) -> str:
        """Return a file's path within the corpus, for messages at the site."""
        return "/".join(path.parts[len(self.root.parts) :])
