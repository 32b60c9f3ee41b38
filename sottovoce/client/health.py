"""Whether a site could answer a round now. One that cannot stays out of rosters, so no peer pays for it.

The checks are of the machine, and read no participant's data.
"""

import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from sottovoce.audio.cache import FeatureCache
from sottovoce.client.connection import site_events
from sottovoce.client.folder import SiteFolder
from sottovoce.errors import SottovoceError
from sottovoce.protocol.checkup import Check

_SPARE_BYTES = 2_000_000
_PROBE_BYTES = 4096


def health_checks(folder: SiteFolder, corpus: Path | None) -> Iterator[Check]:
    """Check the places that a round writes to, the files that it reads, and the corpus's own folder."""
    yield _disk_check(folder)
    try:
        entries = folder.ledger.state().entries
        folder.policy()
        yield Check("ledger", True, f"Its {entries:,} entries are verified.")
    except SottovoceError as error:
        yield Check("ledger", False, str(error))
    if corpus is not None:
        yield _corpus_check(corpus)


def health_fault(folder: SiteFolder, corpus: Path | None) -> str | None:
    """Say why the site could not answer a round now, or return ``None``."""
    for check in health_checks(folder, corpus):
        if not check.passed:
            return check.detail
    try:
        site_events(folder.path).check_appendable()
    except (SottovoceError, OSError) as error:
        return str(error)
    return None


def _disk_check(folder: SiteFolder) -> Check:
    ledger = folder.ledger
    # The ledger holds the latest replies, so its size is more than the next one and its journal need.
    ledger_bytes = ledger.path.stat().st_size if ledger.path.exists() else 0
    needed = {
        FeatureCache().root: _SPARE_BYTES,
        ledger.mark.folder: _SPARE_BYTES,
        folder.path: _SPARE_BYTES + ledger_bytes,
    }
    for place, least_bytes in reversed(needed.items()):
        fault = _disk_fault(place, least_bytes)
        if fault:
            return Check("disk", False, fault)
    return Check("disk", True, "The site's folder, its marks and its cache can be written.")


def _disk_fault(place: Path, least_bytes: int) -> str | None:
    existing = next(path for path in (place, *place.absolute().parents) if path.exists())
    try:
        free_bytes = shutil.disk_usage(existing).free
        if free_bytes < least_bytes:
            return (
                f"The disk that holds {place} is full: it has {free_bytes / 1e6:.1f} MB free, and the site "
                f"needs {least_bytes / 1e6:.1f} MB. Free some space."
            )
        with tempfile.TemporaryFile(dir=existing, buffering=0) as probe:  # this also finds a full quota
            probe.write(bytes(_PROBE_BYTES))
    except OSError as error:
        return f"{place} cannot be written ({error.strerror}). Check its disk and its permissions."
    return None


def _corpus_check(corpus: Path) -> Check:
    """Check only that its folder is there, since whatever a participant's files hold must decide nothing."""
    home = corpus.parent if corpus.suffix and not corpus.is_dir() else corpus
    try:
        is_there = home.is_file() or any(home.iterdir())
    except OSError:
        is_there = False
    if is_there:
        return Check("corpus", True, f"{home} is there.")
    return Check(
        "corpus", False, f"The corpus's folder {home} is missing or empty. Check that it is mounted."
    )
