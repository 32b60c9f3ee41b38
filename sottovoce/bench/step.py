"""The per-participant step with a trained encoder, beside Opacus and beside training without DP."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from sottovoce.bench.measuring import Measured, check_same, side_by_side
from sottovoce.bench.step_peers import (
    OPACUS_MODES,
    TASK,
    Step,
    opacus_step,
    torch_step,
    tuned_step,
)
from sottovoce.methods.build import build_learner, resolve_study
from sottovoce.methods.window_samples import PersonWindows, batches
from sottovoce.privacy.randomness import Randomness
from sottovoce.privacy.step import Mechanism, clipped_sum
from sottovoce.study.schema import Study

_WINDOWS = 16
_CLIP_NORM = 0.1  # under most people's norm, so that the clip is at work
_UNCLIPPED = 1e9
_TOLERANCE = 5e-3  # float32 sums can flip a ReLU: Opacus has been 2e-3 from a float64 result


class _Setting:
    """One backbone, and people whose windows are random numbers: their values do not affect the time."""

    def __init__(self, backbone: str, people: int) -> None:
        stage = {
            "windows_per_person": _WINDOWS,
            "train": {"encoder": 1, "heads": 1},
            "objectives": {"task": 1},
        }
        model = {"backbone": backbone, "weights": "none", "code": "shared", "state_quantization": "ptq"}
        study = resolve_study(Study.model_validate({"model": model, "stages": [stage]}))
        self._stage, self.learner = study.stages[0], build_learner(study, [TASK])
        pools = [_pool(number, study) for number in range(people)]
        self._batches = list(batches(pools, self.learner, self._stage, b""))
        self.windows, self.labels = (
            torch.cat([b[name] for b in self._batches]) for name in ("windows", TASK)
        )
        self.noised = Mechanism(clip_norm=_CLIP_NORM, noise_multiplier=1, sample_rate=1, declared_size=people)

    def ours(self, mechanism: Mechanism) -> np.ndarray:
        learner, stage = self.learner, self._stage
        total = clipped_sum(
            learner.person_loss(stage, 0),
            learner.weights([stage]),
            self._batches,
            clip_norm=mechanism.clip_norm,
            scales=learner.scales(stage),
            trunk=learner.trunk(stage),
        )
        return mechanism.release(total, Randomness())

    def whole(self, step: Step, at_once: int) -> Callable[[], Tensor]:
        return partial(step, self.windows, self.labels, at_once)

    def quickest(self, steps: Mapping[str, Step], sizes: tuple[int, ...]) -> tuple[str, int]:
        """Return the step, and the number of people in a pass, that is quickest on a few people."""
        sizes = tuple(size for size in sizes if 2 * size <= len(self.windows)) or sizes[:1]
        few = self.windows[: 2 * max(sizes)], self.labels[: 2 * max(sizes)]
        trials = {(name, size): partial(step, *few, size) for name, step in steps.items() for size in sizes}
        seconds = {
            key: min(side_by_side({"": trial}, turns=1)[""] for _ in range(2))
            for key, trial in trials.items()
        }
        return min(seconds, key=seconds.__getitem__)


def measure_step(
    backbone: str = "mobilenetv3", *, people: int = 64, site: int = 192, turns: int = 3
) -> Measured:
    """Time one noised step: over ``people`` beside Opacus, and over a whole ``site`` beside no DP.

    Each peer runs at the batch size that suits it best.
    """
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Full backward hook is firing")
        opacus = _against_opacus(_Setting(backbone, people), turns)
    plain = _against_no_dp(_Setting(backbone, site), 2 * turns + 1)
    return Measured(opacus.ratios | plain.ratios, opacus.details | plain.details)


def _against_opacus(setting: _Setting, turns: int) -> Measured:
    model, exact = setting.learner.model, replace(setting.noised, noise_multiplier=0)
    modes = {mode: opacus_step(model, mode, setting.noised) for mode in OPACUS_MODES}
    modes = {mode: step for mode, step in modes.items() if _runs(setting, step)}
    chosen = {"default": setting.quickest({"hooks": modes.pop("hooks")}, (1, 4))} if "hooks" in modes else {}
    chosen["best"] = setting.quickest(modes, (2, 8))
    sides, ours = {}, setting.ours(exact)
    for role, (mode, at_once) in chosen.items():
        theirs = setting.whole(opacus_step(model, mode, exact), at_once)()
        check_same(f"Opacus's {mode} mode", ours, theirs, tolerance=_TOLERANCE)
        sides[role] = setting.whole(opacus_step(model, mode, setting.noised), at_once)
    seconds = side_by_side({"ours": partial(setting.ours, setting.noised), **sides}, turns=turns)
    seconds["best"] = min(seconds[role] for role in chosen)
    return Measured(
        {f"step_vs_opacus_{role}": seconds[role] / seconds["ours"] for role in chosen},
        {"opacus_best_mode": chosen["best"][0]}
        | {f"opacus_{role}_ms_a_person": _each(seconds[role], setting) for role in chosen},
    )


def _against_no_dp(setting: _Setting, turns: int) -> Measured:
    steps = {"torch": torch_step(setting.learner.model), "tuned": tuned_step(setting.learner.model)}
    ours, sides = setting.ours(replace(setting.noised, noise_multiplier=0, clip_norm=_UNCLIPPED)), {}
    for name, step in steps.items():
        sides[name] = setting.whole(step, setting.quickest({name: step}, (2, 8, 12, 16))[1])
        check_same("The step without DP", ours, sides[name](), tolerance=_TOLERANCE)
    seconds = side_by_side({"ours": partial(setting.ours, setting.noised), **sides}, turns=turns)
    return Measured(
        {
            "step_overhead": seconds["ours"] / min(seconds[name] for name in steps),
            "step_overhead_over_stock_torch": seconds["ours"] / seconds["torch"],
        },
        {f"{name}_ms_a_person": _each(own, setting) for name, own in seconds.items()},
    )


def _runs(setting: _Setting, step: Step) -> bool:
    try:
        step(setting.windows[:1], setting.labels[:1], 1)
    except (RuntimeError, ValueError, AttributeError):  # not every mode knows every layer
        return False
    return True


def _each(seconds: float, setting: _Setting) -> float:
    return 1000 * seconds / len(setting.windows)


def _pool(number: int, study: Study) -> PersonWindows:
    rng, front_end = np.random.default_rng(number), study.front_end
    windows = rng.standard_normal((_WINDOWS, front_end.window_frames, front_end.mels), np.float32)
    rows: dict[str, np.ndarray] = {
        TASK: rng.random(_WINDOWS, np.float32),
        "visit": np.zeros(_WINDOWS, np.int64),
    }
    return PersonWindows(
        id=str(number),
        read=windows.__getitem__,
        recording=np.arange(_WINDOWS),
        follows=np.zeros(_WINDOWS, bool),
        rows=rows | {"facts/task": np.empty((_WINDOWS, 0), np.float32)},
    )
