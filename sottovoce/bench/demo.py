"""What ``make demo`` runs once it is installed, beside the same in an earlier release's checkout."""

from pathlib import Path
from tempfile import TemporaryDirectory

from sottovoce.bench.measuring import Measured, NoPeerError
from sottovoce.bench.study import Cost, cost_of


def measure_demo(release: Path | None = None) -> Measured:
    """Run each with an empty feature cache. Their models differ, so their results are not compared."""
    if not (release and (release / "sottovoce/__main__.py").is_file()):
        raise NoPeerError("Give a checkout of version 0.1 with --release.")
    ours, theirs = _demo(Path(__file__).parents[2], "--aggregation", "secure"), _demo(release)
    return Measured(
        {
            "demo_time_over_release": ours.seconds / theirs.seconds,
            "demo_cpu_over_release": ours.cpu_seconds / theirs.cpu_seconds,
        },
        {
            f"{name}_{key}": value
            for name, cost in (("ours", ours), ("release", theirs))
            for key, value in vars(cost).items()
        },
    )


def _demo(checkout: Path, *flags: str) -> Cost:
    with TemporaryDirectory(prefix="sottovoce-bench-") as scratch:
        return cost_of(["simulate", *flags], Path(scratch), PYTHONPATH=str(checkout.resolve()))
