"""A federated model's heads, fitted again to one site's people with no noise. The result has no privacy.

The fit is a ridge-penalised correction to the model's own logits. Cross-validation over people chooses the
penalty, from no change at all to nearly the site's own model.
"""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax
from threadpoolctl import threadpool_limits

from sottovoce.evaluation.calibration import cut_for
from sottovoce.evaluation.dataset import Dataset
from sottovoce.evaluation.metadata import Metadata, Rows
from sottovoce.evaluation.metrics import Numbers, shares_of
from sottovoce.runtime import codes
from sottovoce.runtime.heads import Heads, HeadSettings, narrow_slots
from sottovoce.runtime.scorer import Scorer
from sottovoce.tasks import Binary, Calibration, Task, sigmoid

FEWEST_TO_ADAPT = 5  # people with a label
_PENALTIES = (np.inf, 100.0, 10.0, 3.0, 1.0, 0.3, 0.1)  # each person weighs 1, and points have unit variance
_MILD = 1.0  # the penalty on a change of slope and offset
_FOLDS = 5
_SPAN = 3.5  # of the state code's range, either side of zero

Tensors = dict[str, np.ndarray]


@dataclass(frozen=True, eq=False)
class _Adapted:
    tensors: Tensors
    settings: HeadSettings
    penalties: dict[str, float]  # infinity changed only the slope and the offset


def adapted_scorer(
    scorer: Scorer, dataset: Dataset, rows: Rows, target: str = "balanced"
) -> tuple[Scorer, dict[str, float]]:
    """Return a scorer that is fitted to these recordings, and the penalty of each task that could be fitted.

    Args:
        target: The operating point of a binary task, such as ``sensitivity 0.8``.
    """
    fitted, metadata = [], dataset.metadata.take(rows)
    for member in scorer.members:
        fitted.append(
            _adapted(member.heads, scorer.settings, metadata, dataset.embeddings(member.encode, rows), target)
        )
    result = copy(scorer)
    result.settings = fitted[0].settings
    result.members = tuple(
        replace(member, heads=Heads(one.tensors, result.settings))
        for member, one in zip(scorer.members, fitted, strict=True)
    )
    return result, fitted[0].penalties


def _adapted(
    heads: Heads, settings: HeadSettings, metadata: Metadata, embeddings: Sequence[np.ndarray], target: str
) -> _Adapted:
    """Fit each task whose labels vary, and leave the others as they are."""
    tensors, penalties, tasks = dict(heads.stored), {}, []
    # A narrow code read by linear heads gives each task rows of its own. Otherwise the tasks share the code.
    own_rows = narrow_slots(tensors, settings) and not any(
        name.startswith("fusion.") or ".hidden." in name for name in tensors
    )
    for task in settings.task_list:
        known = metadata.labelled(np.arange(len(embeddings)), [task.name])
        labels, people = metadata.labels[task.name][known], metadata.person[known]
        if len(np.unique(people)) < FEWEST_TO_ADAPT or len(np.unique(labels)) < 2:
            tasks.append(task)
            continue
        inputs = heads.adapted if own_rows else heads.code
        points = np.array([inputs(embeddings[row]).mean(axis=0) for row in known], np.float64)
        logits = np.array(
            [heads.logits(task.name, heads.code(embeddings[row])).mean(axis=0) for row in known]
        )
        earlier = task.calibration or Calibration()
        data = _Data(points, earlier.slope * logits + earlier.offset, shares_of(task, labels), people)
        with threadpool_limits(1):
            penalties[task.name], unseen = data.cross_validated()
            change = data.fit(penalties[task.name])
        gain = change.gain * earlier.slope
        offset = change.gain * earlier.offset + change.offset - data.centre @ change.weight
        if own_rows:
            _fold_into_state(tensors, settings, task, gain, change.weight.T, offset, points)
        else:
            _fold_into_head(tensors, task, gain, change.weight.T, offset)
        threshold = task.share(replace(task, calibration=None).threshold)
        if isinstance(task, Binary):
            order, weights = np.argsort(unseen[:, 0]), data.weights
            cut = cut_for(
                (weights * (1 - labels))[order], (weights * labels)[order], unseen[order, 0], target
            )
            threshold = sigmoid(cut)
        tasks.append(replace(task, calibration=Calibration(threshold=float(threshold))))
    if penalties and not own_rows and settings.architecture.code == "narrow":  # each head now reads it all
        shared = replace(settings.architecture, code="shared", code_rank=codes.STATE_VALUES)
        settings = replace(settings, architecture=shared)
    return _Adapted(tensors, replace(settings, task_list=tuple(tasks)), penalties)


@dataclass(frozen=True, eq=False)
class _Change:
    gain: float
    offset: Numbers
    weight: Numbers


class _Data:
    def __init__(self, points: Numbers, logits: Numbers, shares: Numbers, people: Rows) -> None:
        self.centre, self._scale = points.mean(axis=0), np.sqrt(points.var(axis=0).mean()) + 1e-9
        self._points, self._logits = (points - self.centre) / self._scale, logits.astype(np.float64)
        self._shares, self._person = shares.reshape(logits.shape), np.unique(people, return_inverse=True)[1]
        self.weights = 1 / np.bincount(self._person)[self._person]

    def cross_validated(self) -> tuple[float, Numbers]:
        """Return the best penalty, and its out-of-fold logits."""
        unseen = np.zeros((len(_PENALTIES), *self._logits.shape))
        for held in (self._person % _FOLDS == fold for fold in range(_FOLDS)):
            for logits, penalty in zip(unseen, _PENALTIES, strict=True):
                change = self.fit(penalty, self.weights * ~held)
                shift = change.offset + self._points[held] @ change.weight * self._scale
                logits[held] = change.gain * self._logits[held] + shift
        best = int(np.argmin([self.weights @ self._losses(logits)[0] for logits in unseen]))
        return _PENALTIES[best], unseen[best]

    def fit(self, penalty: float, weights: Numbers | None = None) -> _Change:
        weights, outputs = self.weights if weights is None else weights, self._logits.shape[1]
        points = self._points * (_MILD / penalty) ** 0.5  # so that one penalty serves every parameter
        points = np.column_stack([np.ones(len(points)), points])

        def loss(flat: Numbers) -> tuple[float, Numbers]:
            losses, errors = self._losses(
                (1 + flat[0]) * self._logits + points @ flat[1:].reshape(-1, outputs)
            )
            errors *= weights[:, None]
            slope = np.append((errors * self._logits).sum(), points.T @ errors)
            return float(weights @ losses + _MILD * flat @ flat / 2), slope + _MILD * flat

        start = np.zeros(1 + points.shape[1] * outputs)
        flat = minimize(loss, start, jac=True, method="L-BFGS-B", options={"maxiter": 60}).x
        found = flat[1:].reshape(-1, outputs)
        return _Change(1 + flat[0], found[0], found[1:] * (_MILD / penalty) ** 0.5 / self._scale)

    def _losses(self, logits: Numbers) -> tuple[Numbers, Numbers]:
        """Return each recording's cross-entropy, and its slope."""
        if logits.shape[1] > 1:
            logs = log_softmax(logits, axis=1)
            return -(self._shares * logs).sum(axis=1), np.exp(logs) - self._shares
        return (np.logaddexp(0, logits) - logits * self._shares)[:, 0], sigmoid(logits) - self._shares


def _fold_into_head(tensors: Tensors, task: Task, gain: float, weight: Numbers, offset: Numbers) -> None:
    for name in [
        name for name in tensors if name.startswith((f"heads.{task.name}.direct", f"heads.{task.name}.out"))
    ]:
        added = {"direct.weight": weight, "direct.bias": offset}.get(name.split(".", 2)[2], 0)
        tensors[name] = (gain * tensors[name] + added).astype(np.float32)


def _fold_into_state(
    tensors: Tensors,
    settings: HeadSettings,
    task: Task,
    gain: float,
    weight: Numbers,
    offset: Numbers,
    points: Numbers,
) -> None:
    """Put the whole linear map in the task's rows, centred and scaled so that the logits fill the code."""
    head, stored = f"heads.{task.name}.direct", tensors["state.weight"]
    direct, slots = tensors[f"{head}.weight"], np.array(narrow_slots(tensors, settings)[task.name])
    levels = codes.unpack_nibbles(stored) if stored.dtype == np.uint8 else stored.copy()
    weight = gain * direct @ (levels * tensors["state.scale"][:, None]) + weight
    offset = gain * (direct @ tensors["state.bias"] + tensors[f"{head}.bias"]) + offset
    centre = points.mean(axis=0)
    spread = np.quantile(np.abs((points - centre) @ weight.T), 0.98, axis=0) / _SPAN + 1e-6
    rows, scale, bias = weight / spread[:, None], tensors["state.scale"].copy(), tensors["state.bias"].copy()
    if settings.state_bits == codes.FLOAT_BITS:
        levels[slots] = rows
    else:
        scale[slots] = np.abs(rows).max(axis=1).clip(min=1e-12) / (2 ** (settings.state_bits - 1) - 1)
        levels[slots] = np.rint(rows / scale[slots, None])
    bias[slots] -= (
        bias[slots].mean(axis=0) + (levels[slots] * scale[slots, None]) @ centre
    )  # keeps any dither
    tensors["state.weight"] = codes.pack_nibbles(levels) if stored.dtype == np.uint8 else levels
    tensors |= {"state.scale": scale, "state.bias": bias}
    tensors[f"{head}.weight"] = (spread[:, None] * np.eye(codes.STATE_VALUES)[slots].mean(axis=0)).astype(
        np.float32
    )
    tensors[f"{head}.bias"] = (offset + weight @ centre).astype(np.float32)
