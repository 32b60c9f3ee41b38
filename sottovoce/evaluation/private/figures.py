"""The figures of private evaluation, from a task's noised tables. All of it is post-processing.

Each 95% interval holds both the noise and the chance of who was held out. It comes from drawing both again,
which is a parametric bootstrap.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from scipy.optimize import nnls

from sottovoce.evaluation.estimates import FEWEST_PEOPLE
from sottovoce.evaluation.private.tables import BANDS, SUBGROUPS, Design, weight_of_a_person
from sottovoce.tasks import Binary, Classes, Numbers, Task

_DRAWS = 4000
_TAIL = 0.025
_DEVIATIONS_TO_MEASURE = 3  # a class whose total is within this of zero may not be there at all
_WIDEST_SUBGROUP_AUC = 0.45  # a wider interval says next to nothing
_FALSE_ALARMS = np.linspace(0, 1, 51)
_BANDS_A_CALIBRATION_POINT = 2
_UNKNOWN = {"value": None, "low": 0.0, "high": 1.0}
_TOO_FEW = "there are too few people for the noise"

Figure = Callable[[Numbers], Numbers]  # from (..., rows, columns) counts


@dataclass(frozen=True, eq=False)
class Counts:
    """One table of counts, with a row for each label.

    Args:
        likeliest: The likeliest counts that are not negative, which every figure is worked out from.
        draws: Tables that might have been seen instead. They may be negative, since clipping would bias them.
    """

    likeliest: Numbers
    draws: Numbers
    is_measurable: bool

    def figure(self, figure: Figure) -> dict[str, float | None]:
        """Return a figure from 0 to 1, with its interval."""
        with np.errstate(divide="ignore", invalid="ignore"):
            value = float(figure(self.likeliest))
            drawn = figure(self.draws)
        if not self.is_measurable or not np.isfinite(value):
            return dict(_UNKNOWN)
        # A draw that has no figure counts against both ends.
        is_sound = (self.draws.sum(axis=-1) > 0).all(axis=-1) & np.isfinite(drawn)
        low = np.quantile(np.where(is_sound, drawn, 0), _TAIL)
        high = np.quantile(np.where(is_sound, drawn, 1), 1 - _TAIL)
        return {"value": value, "low": float(np.clip(low, 0, value)), "high": float(np.clip(high, value, 1))}


def decoded(encoded: Numbers, noise: float, encoder: Numbers) -> Counts:
    """Return the counts that a table stands for, given the deviation of the noise in each of its values."""
    decoder = np.linalg.inv(encoder)
    likeliest = np.array([nnls(encoder, row)[0] for row in encoded])
    unbiased = encoded @ decoder
    sampling, noises = np.random.default_rng(0).standard_normal((2, _DRAWS, *encoded.shape))
    # Half a person in each row keeps an empty band from looking certain.
    spread = np.sqrt(likeliest + 0.5 / encoded.shape[1])
    draws = unbiased + spread * sampling + noise * noises @ decoder
    noise_in_total = noise * np.linalg.norm(decoder.sum(axis=1))
    fewest = max(FEWEST_PEOPLE - 0.5, _DEVIATIONS_TO_MEASURE * noise_in_total)
    return Counts(likeliest, draws, is_measurable=bool((unbiased.sum(axis=1) > fewest).all()))


def private_figures(
    task: Task, design: Design, tables: Mapping[str, Numbers], noise: float, band_middles: Numbers | None
) -> dict[str, Any]:
    """Return a task's results as JSON data, from its summed tables and the deviation of their noise.

    Args:
        band_middles: The typical score in each band, if the scores were calibrated.
    """
    result: dict[str, Any] = {"kind": task.kind, "noise": noise, "figures": {}}
    if design.share("all"):
        everyone, its_noise = _everyone(design, tables, noise)
        counts = decoded(everyone, its_noise, design.encoder)
        result |= _of_bands(task, counts, everyone, design)
        result["counts"] = counts.likeliest.round(3).tolist()
        if counts.is_measurable:
            result["roc"] = _roc(counts)
        if counts.is_measurable and isinstance(task, Binary) and band_middles is not None:
            result["calibration"] = _calibration(counts, band_middles)
    if design.share("confusion"):
        scale = np.sqrt(design.share("confusion"))
        counts = decoded(tables["confusion"] / scale, noise / scale, np.eye(len(tables["confusion"])))
        result.setdefault("people", max(0, round(float(tables["confusion"].sum() / scale))))
        result["counts"] = counts.likeliest.round(3).tolist()
        result["figures"] |= {"accuracy": counts.figure(_accuracy), "macro_f1": counts.figure(_macro_f1)}
    result["groups"] = {
        name: _subgroups(task, design, name, tables[name], noise) for name in SUBGROUPS if design.share(name)
    }
    return result


def _everyone(design: Design, tables: Mapping[str, Numbers], noise: float) -> tuple[Numbers, float]:
    """Each table's levels add up to everyone. Average those sums by their precision, and give its noise."""
    weighted = np.zeros((2, BANDS))
    precision = 0.0
    for name in ("all", *SUBGROUPS):
        if design.share(name):
            levels = len(tables[name])
            weighted += tables[name].sum(axis=0) * np.sqrt(design.share(name)) / levels
            precision += design.share(name) / levels
    return weighted / precision, noise / precision**0.5


def _of_bands(task: Task, counts: Counts, encoded: Numbers, design: Design) -> dict[str, Any]:
    figures: dict[str, Figure] = {"auc": _auc}
    if not isinstance(task, Classes):
        figures["sensitivity"] = partial(_recall, 1)
        figures["specificity"] = partial(_recall, 0)
        figures["macro_f1"] = lambda bands: _macro_f1(_calls(bands))
    people = (encoded @ np.linalg.inv(design.encoder)).sum() / weight_of_a_person(task)
    return {
        "people": max(0, round(float(people))),
        "figures": {name: counts.figure(figure) for name, figure in figures.items()},
    }


def _subgroups(task: Task, design: Design, name: str, table: Numbers, noise: float) -> list[dict[str, Any]]:
    scale = np.sqrt(design.share(name))
    cells = []
    for level, encoded in zip(SUBGROUPS[name], table / scale, strict=False):  # unknown is left out
        found = _of_bands(task, decoded(encoded, noise / scale, design.encoder), encoded, design)
        auc = found["figures"]["auc"]
        if auc["high"] - auc["low"] > _WIDEST_SUBGROUP_AUC:
            found = {"people": found["people"], "not_measurable": _TOO_FEW}
        cells.append({"name": level, **found})
    return cells


def _roc(counts: Counts) -> dict[str, list[float]]:
    """Return the sensitivity at evenly spaced false-alarm rates, with a 95% interval at each."""

    def curve(bands: Numbers) -> Numbers:
        above = np.pad(bands[:, ::-1].cumsum(axis=1), [(0, 0), (1, 0)])
        false_alarms, sensitivity = np.maximum.accumulate(above / above[:, -1:], axis=1).clip(0, 1)
        return np.interp(_FALSE_ALARMS, false_alarms, sensitivity)

    value = curve(counts.likeliest)
    drawn = [curve(draw) for draw in counts.draws[:1000] if (draw.sum(axis=1) > 0).all()]
    low, high = np.quantile(drawn, [_TAIL, 1 - _TAIL], axis=0)
    curves = {"value": value, "low": np.minimum(low, value), "high": np.maximum(high, value)}
    return {name: values.round(4).tolist() for name, values in curves.items()}


def _calibration(counts: Counts, band_middles: Numbers) -> list[dict[str, Any]]:
    """Return the share of positive cases beside the typical score, in each fifth of the scores."""
    points = []
    for bands in np.arange(BANDS).reshape(-1, _BANDS_A_CALIBRATION_POINT):
        label = counts.figure(partial(_share_positive, bands))
        people = float(counts.likeliest[:, bands].sum())
        if label["value"] is not None and people >= FEWEST_PEOPLE:
            points.append(
                {"score": float(band_middles[bands].mean()), "label": label, "people": round(people)}
            )
    return points


def _share_positive(bands: np.ndarray, counts: Numbers) -> Numbers:
    by_label = counts[..., bands].sum(axis=-1)
    people = by_label.sum(axis=-1)
    return np.where(people > 0, by_label[..., 1] / people, np.nan)


def _auc(counts: Numbers) -> Numbers:
    """Two scores in one band count as a tie."""
    negative, positive = counts[..., 0, :], counts[..., 1, :]
    beaten = negative.cumsum(axis=-1) - negative / 2
    return (positive * beaten).sum(axis=-1) / (positive.sum(axis=-1) * negative.sum(axis=-1))


def _calls(counts: Numbers) -> Numbers:
    """Return the confusion matrix at the threshold."""
    return np.stack([half.sum(axis=-1) for half in np.split(counts, 2, axis=-1)], axis=-1)


def _recall(row: int, counts: Numbers) -> Numbers:
    return _calls(counts)[..., row, row] / counts[..., row, :].sum(axis=-1)


def _accuracy(confusion: Numbers) -> Numbers:
    return np.einsum("...ii", confusion) / confusion.sum(axis=(-1, -2))


def _macro_f1(confusion: Numbers) -> Numbers:
    labelled_and_called = np.maximum(confusion.sum(axis=-1) + confusion.sum(axis=-2), 1e-9)
    return (2 * np.einsum("...ii->...i", confusion) / labelled_and_called).mean(axis=-1)
