"""The report's plots, as SVG. Matplotlib is loaded only when there is something to draw."""

import base64
import io
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec

import numpy as np

from sottovoce.evaluation.formatting import FIGURES, PREDICTORS
from sottovoce.tasks import TASK_RANGES

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_P = ParamSpec("_P")
_Data = Mapping[str, Any]
_BLUE, _GREY = "#1f5fa8", "#8b95a3"
_LINES = {
    "model": (_BLUE, "-"),
    "with_text": ("#7a4fb0", "-"),
    "public_start": (_GREY, "--"),
    "pooled_no_dp": ("#1b8a6b", "-."),
    "loudness": ("#c26a1b", ":"),
}
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "sottovoce",
    "text.parse_math": False,
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans", "Verdana", "Arial"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "legend.fontsize": 8,
}


def _plot(
    width: float, height: float
) -> Callable[[Callable[Concatenate["Axes", _P], None]], Callable[_P, bytes]]:
    """Turn a function that draws on axes into one that returns an SVG file of this many inches."""

    def decorate(draw: Callable[Concatenate["Axes", _P], None]) -> Callable[_P, bytes]:
        @wraps(draw)
        def svg(*data: _P.args, **options: _P.kwargs) -> bytes:
            from matplotlib import rc_context
            from matplotlib.figure import Figure

            with rc_context(_STYLE), io.BytesIO() as file:  # type: ignore[arg-type]
                figure = Figure((width, height), layout="constrained")
                draw(figure.subplots(), *data, **options)
                figure.savefig(
                    file, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Type", "Format"))
                )
                return file.getvalue()

        return svg

    return decorate


def embedded(svg: bytes) -> str:
    """Return a plot as an address that holds the plot itself."""
    return f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"


@_plot(3.3, 2.9)
def roc(axes: "Axes", curves: Mapping[str, Sequence[float]]) -> None:
    """Draw each predictor's sensitivity against its false alarms."""
    axes.plot([0, 1], [0, 1], color="#d5dae1", linewidth=1)
    for name, curve in curves.items():
        colour, line = _LINES[name]
        rates, is_model = np.linspace(0, 1, len(curve)), name == "model"
        axes.plot(
            [0, *rates],
            [0, *curve],
            line,
            color=colour,
            label=PREDICTORS[name],
            lw=1.2 + is_model,
            zorder=2 + is_model,
        )
    axes.set(xlabel="False alarms (1 - specificity)", ylabel="Sensitivity")
    axes.legend(loc="lower right")


@_plot(3.3, 2.9)
def calibration(axes: "Axes", task: str, bands: Sequence[_Data]) -> None:
    """Draw the mean label against the mean score."""
    top = TASK_RANGES[task]
    axes.plot([0, top], [0, top], color="#d5dae1", linewidth=1)
    axes.plot([band["score"] for band in bands], [band["label"] for band in bands], "o-", color=_BLUE)
    axes.set(xlabel="Mean score", ylabel="Mean label")


@_plot(3.3, 2.2)
def curve(axes: "Axes", points: Sequence[_Data], key: str) -> None:
    """Draw one held-out figure against the rounds done."""
    values = np.array([point[key] for point in points], np.float64)
    axes.plot([point["round"] for point in points], values, "o-", color=_BLUE, markersize=3)
    axes.set(xlabel="Rounds done", ylabel=FIGURES[key])
    axes.locator_params(axis="x", integer=True)


@_plot(5.2, 3.6)
def frontier(axes: "Axes", points: Sequence[_Data], x_label: str, y_label: str) -> None:
    """Draw numbered variants with their intervals, and join those that nothing beats on both axes."""
    best = sorted((point["x"]["value"], point["y"]["value"]) for point in points if point["on_frontier"])
    axes.plot(*zip(*best, strict=True), color=_GREY, linestyle="--", linewidth=1)
    for point in points:
        x, y, colour = point["x"], point["y"], _BLUE if point["private"] else "#c26a1b"
        if x["low"] is not None:
            axes.hlines(y["value"], x["low"], x["high"], colour, alpha=0.25)
        if y["low"] is not None:
            axes.vlines(x["value"], y["low"], y["high"], colour, alpha=0.25)
        axes.plot(x["value"], y["value"], "o" if point["private"] else "s", color=colour, ms=12, mec="white")
        axes.text(
            x["value"], y["value"], point["number"], color="white", ha="center", va="center_baseline", size=7
        )
    axes.set(xlabel=x_label, ylabel=y_label)
