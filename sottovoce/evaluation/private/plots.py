"""The plots of private evaluation."""

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from sottovoce.evaluation.plots import BLUE, FAINT, Plot, calibration_points

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_Data = Mapping[str, Any]


def private_plots(result: _Data) -> list[Plot]:
    """Return those of a task's plots that there are enough people for."""
    plots = []
    if "roc" in result:
        caption = "The ROC curve, with a 95% interval at each point. The diagonal is chance."
        plots.append(Plot(partial(_roc, result["roc"]), caption))
    if len(result.get("calibration", ())) > 1:
        caption = "Calibration, with 95% intervals. On the diagonal, a score means what it says."
        plots.append(Plot(partial(_calibration, result["calibration"]), caption))
    return plots


def _roc(curves: _Data, axes: "Axes") -> None:
    false_alarms = np.linspace(0, 1, len(curves["value"]))
    axes.plot([0, 1], [0, 1], color=FAINT, linewidth=1)
    axes.fill_between(false_alarms, curves["low"], curves["high"], color=BLUE, alpha=0.15, linewidth=0)
    axes.plot([0, *false_alarms], [0, *curves["value"]], color=BLUE, linewidth=2)
    axes.set(xlabel="False alarms (1 - specificity)", ylabel="Sensitivity")


def _calibration(points: list[_Data], axes: "Axes") -> None:
    calibration_points(axes, [point["score"] for point in points], [point["label"] for point in points])
    axes.plot([0, 1], [0, 1], color=FAINT, linewidth=1, zorder=0)
    axes.set(xlabel="Score", ylabel="Share that is positive")
