"""How the time and memory of ``simulate`` grow with ten times the people."""

from pathlib import Path
from tempfile import TemporaryDirectory

from sottovoce.bench.federations import Cost, Federation
from sottovoce.bench.measuring import Measured

_SECONDS_A_PERSON = 12  # enough to fill all that is kept of a person between rounds but their embeddings


def measure_growth(*, people: int = 1000, rounds: int = 2) -> Measured:
    """Run the default study, cut to a few rounds, on warm features."""
    costs = {count: _cost(count, rounds) for count in (people, 10 * people)}
    few, many = costs.values()
    return Measured(
        {
            "time_at_10x_people": many.seconds / few.seconds,
            "memory_at_10x_people": many.peak_megabytes / few.peak_megabytes,
        },
        {f"seconds_at_{count}": cost.seconds for count, cost in costs.items()}
        | {f"megabytes_at_{count}": cost.peak_megabytes for count, cost in costs.items()},
    )


def _cost(people: int, rounds: int) -> Cost:
    with TemporaryDirectory(prefix="sottovoce-bench-") as scratch:
        federation = Federation(Path(scratch))
        federation.write(people=people, seconds=_SECONDS_A_PERSON, rounds=rounds)
        return federation.simulate()
