"""``sottovoce bench``."""

import json
from enum import StrEnum
from typing import Annotated, Any

import typer

from sottovoce.cli.console import ConsoleProgress


class Benchmark(StrEnum):
    """What can be measured."""

    STEP = "step"
    TICK = "tick"
    STUDY = "study"
    GROWTH = "growth"
    BACKBONES = "backbones"
    SITE = "site"


def bench(
    only: Annotated[
        list[Benchmark] | None,
        typer.Option(help="Run this one; repeat it. Default: all but backbones."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Measure speed and memory beside Opacus, Flower and the paper's pipeline, in about half an hour."""
    from sottovoce.bench.run import run_benchmarks

    chosen = only or [name for name in Benchmark if name is not Benchmark.BACKBONES]
    with ConsoleProgress(bars=False) as progress:
        found = run_benchmarks([name.value for name in dict.fromkeys(chosen)], progress)
        for name, reason in (found["skipped"] | found["failed"]).items():
            progress.warn(f"The {name} benchmark has no ratio. {reason}")
    typer.echo(json.dumps(found, indent=2) if as_json else _as_text(found))
    raise typer.Exit(1 if found["failed"] else 0)


def _as_text(found: dict[str, Any]) -> str:
    lines = [f"{name:<44}{ratio:>9.2f}" for name, ratio in found["ratios"].items()]
    for benchmark, details in found["details"].items():
        lines += ["", benchmark]
        for name, value in details.items():
            shown = value if isinstance(value, str) else f"{value:.2f}"
            lines.append(f"  {name:<42}{shown:>9}")
    return "\n".join(lines)
