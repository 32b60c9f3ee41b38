"""``edge bench``: what a tick costs on this machine."""

import platform
import resource
import sys
import time
from collections.abc import Iterable, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from sottovoce.audio.frontend import Floats, fixed_blocks
from sottovoce.audio.vad import voiced_chunks
from sottovoce.edge.inference import TICK_SAMPLES, TICK_SECONDS, enough_speech, infer
from sottovoce.errors import SottovoceError, UnusableAudioError
from sottovoce.runtime.scorer import Scorer


def measured(scorer: Scorer, inputs: Mapping[str, Iterable[Floats]], ticks: int) -> dict[str, Any]:
    """Score up to ``ticks`` of each named input. Times are CPU milliseconds unless they say otherwise."""
    voiced_chunks(np.ones(1, np.float32))  # loads the gate
    costs = {}
    for name, blocks in inputs.items():
        try:
            costs[name] = _cost(scorer, islice(fixed_blocks(blocks, TICK_SAMPLES), ticks))
        except UnusableAudioError as error:
            raise SottovoceError(f"{name}: {error}") from error
    return {"machine": platform.machine(), "inputs": costs, "peak_resident_mb": round(_peak_megabytes(), 1)}


def in_words(figures: dict[str, Any]) -> str:
    """Write what ``measured`` returns for a person."""
    lines = [
        f"{name}: {cost['tick_ms']:.1f} ms of CPU a tick (gate {cost['gate_ms']:.1f}, samples to score "
        f"{cost['score_ms']:.1f}; the worst {cost['worst_tick_ms']:.1f}; {cost['wall_ms']:.1f} elapsed). "
        f"Duty cycle {cost['duty_cycle']:.2%}. Speech in {cost['speech_ticks']} of {cost['ticks']} ticks."
        for name, cost in figures["inputs"].items()
    ]
    memory = (
        f"Peak memory: {figures['peak_resident_mb']:.0f} MB on {figures['machine']}, with no link to a hub."
    )
    return "\n".join([*lines, memory])


def _cost(scorer: Scorer, ticks: Iterable[Floats]) -> dict[str, float]:
    rows, speech = [], 0
    for samples in ticks:
        wall, began = time.perf_counter(), time.process_time()
        chunks = voiced_chunks(samples, scorer.front_end.gate)
        gated = time.process_time()
        speech += enough_speech(chunks) and infer(scorer, samples, chunks) is not None
        rows.append((gated - began, time.process_time() - gated, time.perf_counter() - wall))
    gate, score, clock = 1000 * np.array(rows).T
    times = {
        "gate_ms": gate.mean(),
        "score_ms": score.mean(),
        "tick_ms": (gate + score).mean(),
        "worst_tick_ms": (gate + score).max(),
        "wall_ms": clock.mean(),
    }
    duty = round(float(times["tick_ms"]) / (1000 * TICK_SECONDS), 5)
    rounded = {name: round(float(value), 2) for name, value in times.items()}
    return {"ticks": len(rows), "speech_ticks": speech, **rounded, "duty_cycle": duty}


def _peak_megabytes() -> float:
    """Linux's own figure for this program; ``getrusage`` there would count the process that started it."""
    if sys.platform == "linux":
        fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
        return int(fields["VmHWM"].split()[0]) * 1024 / 1e6
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
