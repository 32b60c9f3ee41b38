"""The synthetic seven-site federation: five Bridge2AI-Voice sites, Androids and DAIC-WOZ."""

from pathlib import Path

from sottovoce.corpora.synthetic import androids, bridge2ai, daic
from sottovoce.corpora.synthetic.folders import new_folder
from sottovoce.errors import SottovoceError
from sottovoce.progress import SILENT, Progress

_WRITERS = {"bridge2ai-voice": bridge2ai.write, "androids": androids.write, "daic-woz": daic.write}


def write_federation(
    folder: Path, progress: Progress = SILENT, seed: int = 0, scale: float = 1.0
) -> list[Path]:
    """Write three corpora in their native layouts into a new or empty folder, and return their roots.

    At ``scale`` 1 the sites have 198, 167, 156, 152, 160, 118 and 189 people; none has fewer than 4.
    The same seed gives the same files.
    """
    if not 0 < scale <= 1:
        raise SottovoceError(f"The scale is {scale:g}. Give a share of the full size, above 0 and at most 1.")
    if seed < 0:
        raise SottovoceError(f"The seed is {seed}. Give a whole number from 0.")
    with new_folder(folder) as scratch:
        for name, write in _WRITERS.items():
            write(scratch / name, seed, scale, progress)
    return [folder / name for name in _WRITERS]
