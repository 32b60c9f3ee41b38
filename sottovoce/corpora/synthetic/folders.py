"""What every synthetic corpus does with its folder."""

import csv
import io
import secrets
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import soundfile

from sottovoce.audio.frontend import SAMPLE_RATE, Floats
from sottovoce.corpora.tree import SYNTHETIC_MARKER
from sottovoce.errors import SottovoceError
from sottovoce.storage.files import PARTIAL_SUFFIX

LITTER = (
    b"\x00\x05\x16\x07\x00\x02\x00\x00Mac OS X        \x00\x02\xff\xb0"  # how the `._` twin of a file starts
)

_NOTICE = (
    "This corpus is synthetic. Sottovoce generated every voice, label and transcript in it.\n"
    "It describes no real person, and results on it say nothing about real patients.\n"
)


@contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """Give a scratch folder that becomes ``folder`` once it is complete. Nothing is overwritten."""
    target = folder.resolve()
    scratch = target.with_name(f".{target.name}.{secrets.token_hex(4)}{PARTIAL_SUFFIX}")
    try:
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise SottovoceError(f"{folder}: already exists and is not empty. Choose a new folder.")
        scratch.mkdir(parents=True)
        mark_synthetic(scratch)
        yield scratch
        if target.exists():  # it may be somebody's working directory, so it is filled and not replaced
            for path in sorted(scratch.iterdir()):
                path.rename(target / path.name)
        else:
            scratch.rename(target)
    except OSError as error:
        raise SottovoceError(
            f"{folder}: cannot be written ({error.strerror}). Choose another folder."
        ) from error
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def mark_synthetic(folder: Path) -> None:
    """Leave the notice by which readers, and people, know a synthetic corpus."""
    write_file(folder / SYNTHETIC_MARKER, _NOTICE.encode())


def write_file(path: Path, data: bytes) -> None:
    """Write a file, and the folders above it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)


def write_wav(path: Path, samples: Floats, rate: int = SAMPLE_RATE) -> None:
    """Write 16-bit mono audio."""
    data = io.BytesIO()
    soundfile.write(data, samples.clip(-1, 1), rate, "PCM_16", format="WAV")
    write_file(path, data.getvalue())


def write_table(
    path: Path, rows: Iterable[Sequence[object]], delimiter: str = ",", encoding: str = "utf-8"
) -> None:
    """Write rows as CSV, with ``None`` as a blank."""
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows(rows)
    write_file(path, text.getvalue().encode(encoding))
