"""``sottovoce bench``."""

import json
from enum import StrEnum
from pathlib import Path
from typing import Annotated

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
    DEMO = "demo"


def bench(
    only: Annotated[
        list[Benchmark] | None,
        typer.Option(help="Run this one; repeat it. Default: all but backbones and demo."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    release: Annotated[Path | None, typer.Option(help="For demo: a checkout of version 0.1.")] = None,
) -> None:
    """Measure speed and memory beside Opacus, Flower and the paper's pipeline, in several minutes."""
    from sottovoce.bench.run import run_benchmarks

    names = dict.fromkeys(
        only or [name for name in Benchmark if name not in (Benchmark.BACKBONES, Benchmark.DEMO)]
    )
    with ConsoleProgress(bars=False) as progress:
        found = run_benchmarks([name.value for name in names], progress, release)
        for name, reason in (found["skipped"] | found["failed"]).items():
            progress.warn(f"The {name} benchmark has no ratio. {reason}")
    if as_json:
        typer.echo(json.dumps(found, indent=2))
    else:
        lines = [f"{key:<44}{ratio:>9.2f}" for key, ratio in found["ratios"].items()]
        for name, details in found["details"].items():
            lines += ["", name]
            lines += [
                f"  {key:<42}{value:>9{'' if isinstance(value, str) else '.2f'}}"
                for key, value in details.items()
            ]
        typer.echo("\n".join(lines))
    raise typer.Exit(1 if found["failed"] else 0)
