"""All the benchmarks, and what they found."""

import os
import platform
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from sottovoce.bench.measuring import Measured, NoPeerError
from sottovoce.bench.site import measure_site
from sottovoce.bench.step import measure_step
from sottovoce.bench.study import measure_growth, measure_study
from sottovoce.bench.tick import measure_tick
from sottovoce.errors import SottovoceError
from sottovoce.progress import Progress

_OTHER_BACKBONES = ("compact", "transformer", "cnn-lstm", "ecapa-tdnn", "lstm")


def _other_backbones() -> Measured:
    ratios: dict[str, float] = {}
    details: dict[str, Any] = {}
    for backbone in _OTHER_BACKBONES:
        measured = measure_step(backbone, people=8, site=16, turns=1)
        ratios |= {f"{backbone}:{name}": ratio for name, ratio in measured.ratios.items()}
        details |= {f"{backbone}:{name}": value for name, value in measured.details.items()}
    return Measured(ratios, details)


BENCHMARKS: Mapping[str, Callable[[], Measured]] = {
    "step": measure_step,
    "tick": measure_tick,
    "study": measure_study,
    "growth": measure_growth,
    "backbones": _other_backbones,
    "site": measure_site,
}


def run_benchmarks(names: Sequence[str], progress: Progress) -> dict[str, Any]:
    """Return the ratios. One whose peer is absent is ``skipped``; one that goes wrong has ``failed``."""
    machine = {"processor": platform.machine(), "cores": os.cpu_count(), "threads": torch.get_num_threads()}
    found: dict[str, Any] = {"ratios": {}, "details": {}, "skipped": {}, "failed": {}, "machine": machine}
    for name in names:
        progress.note(f"Measuring: {name}")
        try:
            measured = BENCHMARKS[name]()
        except SottovoceError as error:
            found["skipped" if isinstance(error, NoPeerError) else "failed"][name] = str(error)
        else:
            found["ratios"] |= measured.ratios
            found["details"][name] = measured.details
    return found
