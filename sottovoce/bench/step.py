"""The per-participant step with a trained encoder, beside Opacus and beside training without DP.

A peer's step takes (people, windows, frames, columns), the labels, and how many people share a pass. It
returns one vector in the order of the trained weights.
"""

import warnings
from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from threading import Lock

import numpy as np
import torch
from opacus.grad_sample import wrap_model
from opacus.optimizers import DPOptimizer
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap
from torch.nn.functional import binary_cross_entropy_with_logits

from sottovoce.bench.measuring import Measured, check_same, side_by_side
from sottovoce.methods.batches import batches
from sottovoce.methods.build import build_learner
from sottovoce.methods.window_samples import PersonWindows
from sottovoce.models.voice import VoiceModel
from sottovoce.privacy.layers import LayerGradients
from sottovoce.privacy.randomness import Randomness
from sottovoce.privacy.step import BATCHES_AT_ONCE, clipped_sum
from sottovoce.privacy.threads import thread_pool
from sottovoce.resolver import resolve
from sottovoce.study.schema import Study
from sottovoce.tasks import AGITATION

TASK = AGITATION.name
OPACUS_MODES = ("hooks", "functorch", "ew", "no_op")  # ghost clipping cannot join a person's rows

Step = Callable[[Tensor, Tensor, int], Tensor]


class _Logits(nn.Module):
    """A copy of the model, with its encoder and task head to be trained."""

    def __init__(self, model: VoiceModel) -> None:
        super().__init__()
        self.model = deepcopy(model)
        self.model.encoder.requires_grad_()
        self.model.heads.requires_grad_()

    def forward(self, windows: Tensor) -> Tensor:
        model = self.model
        state = model.unfused_state(model.adapter(model.encoder(windows).embedding))
        return model.heads[TASK](model.code_of(state))

    def trained(self) -> dict[str, nn.Parameter]:
        return {name: weight for name, weight in self.named_parameters() if weight.requires_grad}


@dataclass(frozen=True, kw_only=True)
class Mechanism:
    """The constants of one DP-SGD step."""

    clip_norm: float
    noise_multiplier: float
    declared_size: int


def opacus_step(model: VoiceModel, mode: str, mechanism: Mechanism) -> Step:
    """Opacus gives a gradient a window. Each person's are added up before its optimiser clips them.

    In ``no_op`` mode it leaves the gradients to functorch, which can take one a person directly.
    """
    net = _Logits(model)
    for layer in net.modules():
        if mode != "no_op" and isinstance(layer, nn.Conv1d):
            layer.__class__ = nn.Conv1d  # Opacus has a quick rule for this, and none for our subclass
    weights, wrapped = net.trained(), wrap_model(net, mode, batch_first=True, loss_reduction="sum")
    optimizer = DPOptimizer(
        torch.optim.SGD(weights.values(), lr=0),
        noise_multiplier=mechanism.noise_multiplier,
        max_grad_norm=mechanism.clip_norm,
        expected_batch_size=mechanism.declared_size,
        loss_reduction="sum",
    )

    def by_window(windows: Tensor, labels: Tensor) -> list[Tensor]:
        _summed_loss(wrapped, windows, labels).backward()
        return [w.grad_sample.unflatten(0, labels.shape).sum(dim=1) for w in weights.values()]  # type: ignore[attr-defined]

    def by_person(windows: Tensor, labels: Tensor) -> list[Tensor]:
        def loss(values: dict[str, Tensor], windows: Tensor, labels: Tensor) -> Tensor:
            return binary_cross_entropy_with_logits(functional_call(net, values, windows), labels)

        values = {name: weight.detach() for name, weight in weights.items()}
        return list(vmap(grad(loss), in_dims=(None, 0, 0))(values, windows, labels).values())

    def step(windows: Tensor, labels: Tensor, at_once: int) -> Tensor:
        for first in range(0, len(windows), at_once):
            optimizer.zero_grad(set_to_none=True)
            some = slice(first, first + at_once)
            gradients = (by_person if mode == "no_op" else by_window)(windows[some], labels[some])
            for weight, gradient in zip(weights.values(), gradients, strict=True):
                weight.grad_sample = gradient  # type: ignore[attr-defined]
            optimizer.signal_skip_step(first + at_once < len(windows))
            optimizer.pre_step()
        return _joined([weight.grad for weight in weights.values()]) / mechanism.declared_size

    return step


def torch_step(model: VoiceModel) -> Step:
    """Plain autograd, channels-last."""
    net = _Logits(model).to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def step(windows: Tensor, labels: Tensor, at_once: int) -> Tensor:
        net.zero_grad()
        for some, truth in zip(windows.split(at_once), labels.split(at_once), strict=True):
            _summed_loss(net, some, truth).backward()
        return _joined([weight.grad for weight in net.trained().values()]) / len(windows)

    return step


def tuned_step(model: VoiceModel) -> Step:
    """Our kernels and threads with everyone summed together, so that they do not flatter the private step."""
    net = _Logits(model)
    names = list(net.trained())
    net.requires_grad_(False)
    followed = nn.ModuleDict({"encoder": net.model.encoder, "heads": net.model.heads})
    forward = Lock()

    def summed(batch: tuple[Tensor, Tensor]) -> Tensor:
        layers = LayerGradients(followed, people=1, windows=batch[1].numel())
        with forward, layers.following():
            loss = _summed_loss(net, *batch)
        found = layers.backward([loss], [torch.ones(())])
        return _joined([found[name.removeprefix("model.")] for name in names])

    def step(windows: Tensor, labels: Tensor, at_once: int) -> Tensor:
        with thread_pool(BATCHES_AT_ONCE) as spread:
            totals = list(spread(summed, zip(windows.split(at_once), labels.split(at_once), strict=True)))
        return torch.stack(totals).sum(dim=0) / len(windows)

    return step


def _summed_loss(net: nn.Module, windows: Tensor, labels: Tensor) -> Tensor:
    """The sum over people of each one's mean loss."""
    return binary_cross_entropy_with_logits(net(windows.flatten(0, 1)), labels.flatten()) * len(labels)


def _joined(gradients: list[Tensor | None] | list[Tensor]) -> Tensor:
    return torch.cat([gradient.reshape(-1) for gradient in gradients if gradient is not None])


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
        study = resolve(Study.model_validate({"model": model, "stages": [stage]}))
        self._stage, self.learner = study.stages[0], build_learner(study, [TASK])
        pools = [_pool(number, study) for number in range(people)]
        self._batches = list(batches(pools, self.learner, self._stage, b"", slots=None))
        self.windows, self.labels = (
            torch.cat([b[name] for b in self._batches]) for name in ("windows", TASK)
        )
        self.noised = Mechanism(clip_norm=_CLIP_NORM, noise_multiplier=1, declared_size=people)

    def ours(self, mechanism: Mechanism) -> np.ndarray:
        learner, stage = self.learner, self._stage
        total = clipped_sum(
            learner.person_loss(stage, 0),
            learner.weights([stage]),
            self._batches,
            clip_norm=mechanism.clip_norm,
            scales=learner.scales(stage),
            encoder=learner.batched_encoder(stage),
        )
        noised = total.numpy()
        if mechanism.noise_multiplier:
            noised = noised + Randomness().normal(len(total)) * (
                mechanism.noise_multiplier * mechanism.clip_norm
            )
        return (noised / mechanism.declared_size).astype(np.float32)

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
        {f"{name}_ms_a_person": _each(taken, setting) for name, taken in seconds.items()},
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
