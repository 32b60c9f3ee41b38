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
from numpy.typing import NDArray

from sottovoce.audio.frontend import Floats, fixed_blocks
from sottovoce.audio.vad import voiced_chunks
from sottovoce.edge.inference import TICK_SAMPLES, TICK_SECONDS, TickSpeech, enough_speech
from sottovoce.edge.memory import return_freed_memory
from sottovoce.edge.recognition import Recogniser
from sottovoce.edge.speaker import speaker_model
from sottovoce.errors import SottovoceError, UnusableAudioError
from sottovoce.runtime.bundle import Bundle


def measured(model: Bundle, inputs: Mapping[str, Iterable[Floats]], ticks: int) -> dict[str, Any]:
    """Score up to ``ticks`` of each named input. Times are CPU milliseconds unless they say otherwise."""
    return_freed_memory()
    voiced_chunks(np.ones(1, np.float32))  # loads the VAD
    if model.wearer_check:
        speaker_model()
    costs = {}
    for name, blocks in inputs.items():
        try:
            costs[name] = _cost(model, islice(fixed_blocks(blocks, TICK_SAMPLES), ticks))
        except UnusableAudioError as error:
            raise SottovoceError(f"{name}: {error}") from error
    return {
        "machine": platform.machine(),
        "wearer_check": model.wearer_check,
        "inputs": costs,
        "peak_resident_mb": round(_peak_megabytes(), 1),
    }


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


def _cost(model: Bundle, ticks: Iterable[Floats]) -> dict[str, float]:
    rows, speech = [], 0
    for samples in ticks:
        wall, began = time.perf_counter(), time.process_time()
        chunks = voiced_chunks(samples, model.scorer.front_end.gate)
        gated = time.process_time()
        speech += enough_speech(chunks) and _scored(model, samples, chunks)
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


def _scored(model: Bundle, samples: Floats, chunks: NDArray[np.bool_]) -> bool:
    """Any speaker filter does all its work, and then every segment is scored, which costs the most."""
    speech = TickSpeech.of(samples, chunks, model.scorer.front_end)
    if model.wearer_check and speech.talk:
        recogniser = Recogniser(speaker_model(), speech.talk[0].voice[None])
        recogniser.own_segments(0, speech.talk, speech.modulation_db)
    kept = speech.only(tuple(speech.segments)) if model.wearer_check else speech
    return kept is not None and kept.scored(model.scorer) is not None


def _peak_megabytes() -> float:
    """Linux's own figure for this program; ``getrusage`` there would count the process that started it."""
    if sys.platform == "linux":
        fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
        return int(fields["VmHWM"].split()[0]) * 1024 / 1e6
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
