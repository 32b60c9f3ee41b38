"""How a real site reads its corpus, so that no one person's rows can decide anything for the others.

A fault in a person's rows affects that person alone. A fault that makes a whole table unreadable could come
from one person too, so the site then uses the tables as they were when it last read them.

``last-reading/`` holds those copies, in a folder for each corpus. That folder's ``index.json`` has
``version`` (1), ``sha256``, the ``corpus``, the ``time``, and under ``tables`` the name of each table's copy.
"""

import hashlib
import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from filelock import FileLock

from sottovoce.client.folder import SiteFolder
from sottovoce.client.register import read_register, updating_register
from sottovoce.corpora.cohort import Cohort
from sottovoce.corpora.dictionary import read_dictionary
from sottovoce.corpora.faults import misfits_as_blanks
from sottovoce.corpora.read import manifest_of, read_corpus
from sottovoce.corpora.table_copies import tables_redirected
from sottovoce.corpora.text import counted
from sottovoce.errors import SottovoceError
from sottovoce.progress import Progress
from sottovoce.storage.files import write_atomically
from sottovoce.storage.formats import Format
from sottovoce.tasks import DataSpec

_LAST_READING = "last-reading"
_INDEX = "index.json"
_FORMAT = Format(version=1, cure="Remove its folder.")


def site_corpus(folder: SiteFolder, given: Path | None) -> Path | None:
    """Return the corpus that was given, or else the one that the site last read."""
    return given or read_register(folder.path).corpus


def remember_dictionary(folder: SiteFolder, given: Path | None) -> None:
    """Have every later reading use a data dictionary, so that the site trains as its operator was shown."""
    if given is None:
        return
    with misfits_as_blanks():
        read_dictionary(given).doubts()  # a faulty one, or a draft, must not replace one that works
    with updating_register(folder.path) as register:
        register.dictionary = given.absolute()


def read_site_corpus(folder: SiteFolder, corpus: Path, spec: DataSpec, progress: Progress) -> Cohort:
    """Read a corpus, or its last good reading. Raise only if there is neither."""
    corpus = corpus.absolute()
    copies = _copies_of(folder, corpus)
    dictionary = read_register(folder.path).dictionary
    with _lock(folder):
        try:
            cohort, faults = _read_and_copy(corpus, spec, dictionary, copies)
        except Exception as error:  # whatever its kind, one person's row may have caused it
            try:
                cohort, faults, time = _read_copies(spec, dictionary, copies)
            except (SottovoceError, OSError):
                raise error from None
            progress.warn(f"The corpus cannot be read, so the site uses its tables as of {time}. {error}")
    if faults:
        cells = counted(
            len(set(faults)), "cell or row does not fit, and is", "cells or rows do not fit, and are"
        )
        progress.warn(f"{cells} left out. The first: {faults[0]}")
    for message in cohort.passed_over:
        progress.warn(message)
    return cohort


def forget_other_corpora(folder: SiteFolder, corpus: Path) -> None:
    """Remove the copies of every corpus but this one. They hold patients' rows."""
    kept = _copies_of(folder, corpus.absolute())
    with _lock(folder):
        for copies in kept.parent.glob("*/"):
            if copies != kept:
                shutil.rmtree(copies)


def _copies_of(folder: SiteFolder, corpus: Path) -> Path:
    """Return a corpus's own folder of copies, so that a look at another cannot replace them."""
    return folder.path / _LAST_READING / hashlib.sha256(os.fsencode(corpus)).hexdigest()[:16]


def _lock(folder: SiteFolder) -> FileLock:
    return FileLock(folder.path / f"{_LAST_READING}.lock", mode=0o600)


def _read(corpus: Path, spec: DataSpec, dictionary: Path | None) -> tuple[Cohort, list[str]]:
    with misfits_as_blanks() as faults:
        return read_corpus(corpus, spec=spec, needed=(), dictionary=dictionary), faults


def _read_and_copy(
    corpus: Path, spec: DataSpec, dictionary: Path | None, copies: Path
) -> tuple[Cohort, list[str]]:
    tables: list[Path] = []

    def noted(table: Path) -> Path:
        tables.append(table.absolute())
        return table

    with tables_redirected(noted):
        cohort, faults = _read(corpus, spec, dictionary)
    with suppress(OSError):  # on a full disk, the earlier copies stay
        _store_copies(corpus, tables, copies)
    return cohort, faults


def _store_copies(corpus: Path, tables: Iterable[Path], copies: Path) -> None:
    """Copy these tables. Those that only another study's labels came from keep their earlier copies."""
    names: dict[str, str] = {}
    with suppress(SottovoceError, OSError), _FORMAT.read(copies / _INDEX) as earlier:
        names = {table: name for table, name in earlier["tables"].items() if Path(table).is_file()}
    copies.parent.mkdir(mode=0o700, exist_ok=True)
    copies.mkdir(mode=0o700, exist_ok=True)
    for table in filter(Path.is_file, dict.fromkeys(tables)):
        data = table.read_bytes()
        name = hashlib.sha256(data).hexdigest() + table.suffix
        if not (copies / name).exists():
            write_atomically(copies / name, data, private=True)
        names[str(table)] = name
    index = {
        "corpus": str(manifest_of(corpus) or corpus),
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "tables": names,
    }
    _FORMAT.write(copies / _INDEX, index)
    kept = {_INDEX, *names.values()}
    for file in copies.iterdir():
        if file.name not in kept:
            file.unlink()


def _read_copies(spec: DataSpec, dictionary: Path | None, copies: Path) -> tuple[Cohort, list[str], str]:
    with _FORMAT.read(copies / _INDEX) as index:
        sources = {Path(table): copies / name for table, name in index["tables"].items()}
    with tables_redirected(lambda table: sources.get(table.absolute(), table)):
        cohort, faults = _read(Path(index["corpus"]), spec, dictionary)
    return cohort, faults, index["time"]
