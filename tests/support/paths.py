"""Files that tests in several folders read."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SHARED_DATA = ROOT.parent / "shared" / "data"  # real speech, which a checkout may lack
RELEASED = ROOT / "tests" / "migrations"  # what each release stored, in a folder of its own
EARLIEST = RELEASED / "0.1"  # a run, a ledger and a synthetic recording
