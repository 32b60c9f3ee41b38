"""What the ledger adds to a round, and how it copes with 100,000 entries.

Run ``python benchmarks/ledger.py [FOLDER]``. The ledgers go in FOLDER: choose the disk that a site uses.
"""

import sqlite3
import statistics
import sys
import time
from contextlib import closing
from functools import wraps
from pathlib import Path
from tempfile import TemporaryDirectory

from sottovoce.audio.cache import FeatureCache
from sottovoce.audit.rig import Probe, nudged_weights, repeated
from sottovoce.client.folder import SiteFolder, create_site_folder
from sottovoce.client.policy import Policy
from sottovoce.client.prepare import People
from sottovoce.client.site import Site
from sottovoce.corpora.read import read_corpus
from sottovoce.corpora.speech import find_speech
from sottovoce.corpora.synthetic.cohort import write_small_cohort
from sottovoce.privacy.budget import Charge, Group, PrivacyFilter
from sottovoce.privacy.ledger import Ledger
from sottovoce.progress import SILENT
from sottovoce.resolver import resolve
from sottovoce.study.schema import Study
from sottovoce.tasks import TASKS

ENTRIES, STUDIES = 100_000, 100


def new_folder(scratch: Path, name: str, size: int) -> SiteFolder:
    """Make a site with the default policy."""
    policy = Policy(cohort=name, declared_size=size)
    return create_site_folder(
        scratch / name, policy, holdout=0, privacy_filter=PrivacyFilter(), marks=scratch / "marks"
    )


def timed(function, seconds: list[float]):
    """Wrap a function so that each call's time is added to the last item of ``seconds``."""

    @wraps(function)
    def wrapper(*args, **kwargs):
        started = time.perf_counter()
        result = function(*args, **kwargs)
        seconds[-1] += time.perf_counter() - started
        return result

    return wrapper


def rounds(scratch: Path, speakers: list, cache: FeatureCache, size: int) -> None:
    """Time the default study's rounds at one site of synthetic people, through the ClientApp."""
    study, folder = resolve(Study()), new_folder(scratch, f"site of {size}", size)
    people = People(
        training=[repeated(speakers[i % len(speakers)], str(i), 4) for i in range(size)], cache=cache
    )
    probe, weights = (
        Probe(study, Site(study, TASKS, people, folder)),
        nudged_weights(study),
    )
    whole, own = [], []
    for name in ("charge", "store"):
        setattr(folder.ledger, name, timed(getattr(folder.ledger, name), own))
    for number in range(study.stages[0].rounds):
        whole.append(0.0)
        own.append(0.0)
        timed(probe.train, whole)(weights, number)
    whole, own = whole[1:], own[1:]  # the first round also runs the encoder, which would flatter the ledger
    print(
        f"{size} people: a round takes {statistics.mean(whole) * 1000:.0f} ms, of which the ledger "
        f"{statistics.mean(own) * 1000:.1f} ms; it adds {sum(own) / (sum(whole) - sum(own)):.1%}"
    )


def long_ledger(scratch: Path) -> None:
    """Write a long chain in one transaction, then time opening it and charging to it."""

    def step(study: int) -> Charge:
        terms = {"part": 0, "noise_multiplier": 1000.0, "sample_rate": 1.0, "seeded": False}
        return Charge(study=f"{study:064x}", name=f"study {study}", group=Group.TRAINING, **terms)

    folder = new_folder(scratch, "long", 150)
    book = folder.ledger.state()
    with closing(sqlite3.connect(folder.ledger.path)) as database, database:
        for number in range(ENTRIES):
            entry = book.following(
                step(number * STUDIES // ENTRIES), "2026-01-01T00:00:00+00:00", f"{number:064x}"
            )
            book.read_on([entry])
            database.execute("INSERT INTO entries VALUES (?, ?, ?, ?, ?)", entry)
    folder.ledger.mark.write(book.entries, book.head)
    opening, charging = [0.0], []
    ledger = timed(Ledger, opening)(folder.ledger.path, scratch / "marks")
    for number in range(50):
        charging.append(0.0)
        timed(ledger.charge, charging)(str(number), step(STUDIES), planned=50, cap=folder.policy().cap)
    print(
        f"{ENTRIES:,} entries: opened and verified in {opening[0]:.2f} s; "
        f"a charge takes {statistics.median(charging) * 1000:.1f} ms"
    )


def main() -> None:
    """Print each figure."""
    with TemporaryDirectory(dir=sys.argv[1] if sys.argv[1:] else None) as name:
        scratch = Path(name)
        cache, cohort = (
            FeatureCache(scratch / "cache"),
            read_corpus(write_small_cohort(scratch / "synthetic", 12)),
        )
        speakers, _ = find_speech(cohort.participants, Study().front_end.frames, cache, SILENT)
        for size in (150, 50, 15):
            rounds(scratch, speakers, cache, size)
        long_ledger(scratch)


if __name__ == "__main__":
    main()
