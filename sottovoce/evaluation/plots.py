"""The report's plots, as SVG and PNG. Matplotlib is loaded only when there is something to draw."""

import base64
import io
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

import numpy as np

from sottovoce.evaluation.formatting import FIGURES, OBSERVATIONS, PREDICTORS, attack_title, figure_of, title
from sottovoce.evaluation.metrics import PRIMARY

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_Data = Mapping[str, Any]
BLUE, GREY, FAINT, ORANGE = "#1f5fa8", "#8b95a3", "#d5dae1", "#c26a1b"
_LINES = {
    "model": (BLUE, "-"),
    "with_text": ("#7a4fb0", "-"),
    "public_start": (GREY, "--"),
    "pooled_no_dp": ("#1b8a6b", "-."),
    "loudness": (ORANGE, ":"),
}
_VERDICTS = {"leaks": ORANGE, "inconclusive": GREY, "none found": "#1b8a6b"}
_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "sottovoce",
    "text.parse_math": False,
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans", "Verdana", "Arial"],
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "legend.fontsize": 8,
}
_STAMPS = {"svg": ("Date", "Creator", "Type", "Format"), "png": ("Software",)}  # left out of each file
_PNG_DPI = 200
_MOST_CELLS_WRITTEN = 12  # classes; a larger confusion matrix is only shaded


@dataclass(frozen=True)
class Plot:
    """A drawing on one pair of axes, of this size in inches."""

    draw: Callable[["Axes"], None]
    caption: str
    size: tuple[float, float] = (3.3, 2.9)

    def files(self, *kinds: str, heading: str = "") -> dict[str, bytes]:
        """Return it as ``svg`` or ``png`` files, by kind."""
        from matplotlib import rc_context
        from matplotlib.figure import Figure

        files = {}
        with rc_context(_STYLE), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")  # a name in a script that the font lacks
            figure = Figure(self.size, layout="constrained")
            self.draw(figure.subplots())
            if heading:
                figure.suptitle(heading, size=9)
            for kind in kinds:
                figure.savefig(
                    file := io.BytesIO(), format=kind, dpi=_PNG_DPI, metadata=dict.fromkeys(_STAMPS[kind])
                )
                figure.set_layout_engine(None)  # laying out takes longer than drawing, so it is done once
                files[kind] = file.getvalue()
        return files

    def address(self) -> str:
        """Return an address that holds the plot itself, for a page."""
        return f"data:image/svg+xml;base64,{base64.b64encode(self.files('svg')['svg']).decode()}"


def figure_files(report: _Data) -> Iterator[tuple[str, bytes]]:
    """Yield the name and content of each file in ``figures/``."""
    mark = " (synthetic data)" if report["data"]["synthetic"] else ""
    found = [(task, task_plots(report, task)) for task in report["results"]]
    if attacks := {
        n: a for n, a in (report.get("leakage") or {}).get("attacks", {}).items() if "observations" in a
    }:
        found.append(
            ("leakage", {"attacks": Plot(partial(_leakage, attacks), "", (5.6, 1.2 + 0.6 * len(attacks)))})
        )
    for subject, plots in found:
        for name, plot in plots.items():
            for kind, file in plot.files("svg", "png", heading=_short(title(subject)) + mark).items():
                yield f"figures/{quote(subject, safe='')}-{name}.{kind}", file


def task_plots(report: _Data, task: str) -> dict[str, Plot]:
    """Return, by name, each of a task's plots that there are enough people for."""
    result, plots = report["results"][task], {}
    about, key = result["task"], PRIMARY[result["task"]["kind"]]
    if result["roc"]:
        captions = {
            "binary": "ROC curves. The dot is the model at its threshold, and the diagonal is chance.",
            "score": "ROC curves for the positive cases. The diagonal is chance.",
            "classes": "The model's ROC curve for each class against the rest. The diagonal is chance.",
        }
        plots["roc"] = Plot(partial(_roc, result), captions[about["kind"]])
    if len(result["calibration"]) > 1:
        plots["calibration"] = Plot(
            partial(_calibration, result),
            "Calibration, with 95% intervals. On the diagonal, a score means what it says.",
        )
    if len(result.get("by_label", ())) > 1:
        caption = (
            "The mean score in each band of labels, with one standard deviation. The diagonal is perfect."
        )
        plots["by-label"] = Plot(partial(_by_label, result), caption)
    if rows := [cell for cell in result.get("by_class", ()) if "confusion" in cell]:
        side = float(np.clip(1.2 + 0.3 * len(about["classes"]), 3.3, 9))
        caption = "Confusion matrix: the share of each class that is taken for each."
        plots["confusion"] = Plot(partial(_confusion, about["classes"], rows), caption, (side, side * 0.88))
    others = {name: figure_of(result, p, key) for p, name in PREDICTORS.items() if p in result["figures"]}
    others |= {f"{_short(site['name'])} alone, no DP": site["figures"][key] for site in result["sites_alone"]}
    others |= {f"{_short(title(a['name']))}, no audio": a["figures"][key] for a in result["attributes_alone"]}
    if others := {name: figure for name, figure in others.items() if figure["value"] is not None}:
        size = (4.6, 0.9 + 0.22 * len(others))
        plots["baselines"] = Plot(partial(_baselines, others, key), "", size)
    if result["average_site"] and result["figures"]["model"][key] is not None:
        size = (4.4, 1.1 + 0.2 * len(result["sites_alone"]))
        plots["joining"] = Plot(partial(_joining, result, key), "", size)
    points = (report.get("curves") or {}).get(task) or [{}]
    for name in points[0]:
        if name != "round" and any(point[name] is not None for point in points):
            caption = f"Held-out {FIGURES[name]} of the coordinator's weights."
            plots[f"training-{name}"] = Plot(partial(_curve, points, name), caption, (3.3, 2.2))
    return plots


def _short(name: str) -> str:
    return name if len(name) <= 24 else f"{name[:23]}…"


def _roc(result: _Data, axes: "Axes") -> None:
    axes.plot([0, 1], [0, 1], color=FAINT, linewidth=1)
    kind, curves = result["task"]["kind"], []
    for name, curve in result["roc"].items():
        points = [0, *np.linspace(0, 1, len(curve))], [0, *curve]
        if kind == "classes":
            curves += axes.plot(*points, lw=1.3)
        else:
            (colour, line), is_model = _LINES[name], name == "model"
            curves += axes.plot(*points, line, color=colour, lw=1.2 + is_model, zorder=2 + is_model)
    if kind == "binary":
        figures = result["figures"]["model"]
        axes.plot(
            1 - figures["specificity"], figures["sensitivity"], "o", color=BLUE, mec="white", ms=8, zorder=4
        )
    axes.set(xlabel="False alarms (1 - specificity)", ylabel="Sensitivity")
    if len(curves) <= 10:  # after that the colours repeat
        names = [_short(name) if kind == "classes" else PREDICTORS[name] for name in result["roc"]]
        axes.legend(curves, names, loc="lower right")


def _calibration(result: _Data, axes: "Axes") -> None:
    ends, bands = result["task"]["range"], result["calibration"]
    axes.plot(ends, ends, color=FAINT, linewidth=1)
    calibration_points(axes, [band["score"] for band in bands], [{"value": b["label"], **b} for b in bands])
    if result["task"]["kind"] == "classes":
        axes.set(xlabel="Probability of the likeliest class", ylabel="Share that is right")
    else:
        axes.set(xlabel="Mean score", ylabel="Mean label")


def calibration_points(axes: "Axes", scores: Sequence[float], labels: Sequence[_Data]) -> None:
    """Draw the mean label at each score, with its interval."""
    axes.plot(scores, [label["value"] for label in labels], "o-", color=BLUE)
    for score, label in zip(scores, labels, strict=True):
        if label["low"] is not None:
            axes.vlines(score, label["low"], label["high"], BLUE, linewidth=0.8)


def _by_label(result: _Data, axes: "Axes") -> None:
    ends = result["task"]["range"]
    label, score, deviation = (
        [band[k] for band in result["by_label"]] for k in ("label", "score", "deviation")
    )
    axes.plot(ends, ends, color=FAINT, linewidth=1)
    axes.errorbar(label, score, deviation, fmt="o-", color=BLUE, elinewidth=0.8)
    axes.set(xlabel="Label", ylabel="Score")


def _confusion(classes: Sequence[str], rows: Sequence[_Data], axes: "Axes") -> None:
    shares = np.array([row["confusion"] for row in rows])
    axes.pcolormesh(shares, cmap="Blues", vmin=0, vmax=1)
    for (y, x), share in np.ndenumerate(shares) if len(classes) <= _MOST_CELLS_WRITTEN else ():
        colour = "white" if share > 0.55 else "black"
        axes.text(x + 0.5, y + 0.5, f"{share:.2f}", ha="center", va="center", size=7, color=colour)
    names = [_short(name) for name in classes]
    slant = {"rotation": 45, "ha": "right"} if len(classes) * max(map(len, names)) > 30 else {}
    axes.set_xticks(np.arange(len(classes)) + 0.5, names, **slant)  # type: ignore[arg-type]
    axes.set_yticks(np.arange(len(rows)) + 0.5, [_short(row["name"]) for row in rows])
    axes.set(xlabel="Predicted", ylabel="Label", ylim=(len(rows), 0))


def _interval(axes: "Axes", row: int, figure: _Data, colour: str) -> None:
    if figure["low"] is not None:
        axes.hlines(row, figure["low"], figure["high"], colour, linewidth=1.2)
    axes.plot(figure["value"], row, "o", color=colour, ms=4)


def _baselines(figures: Mapping[str, _Data], key: str, axes: "Axes") -> None:
    axes.axvline(0.5 if key == "auc" else 0, color=FAINT, linewidth=1)
    for row, (name, figure) in enumerate(figures.items()):
        _interval(axes, row, figure, BLUE if name == PREDICTORS["model"] else GREY)
    axes.set_yticks(range(len(figures)), list(figures))
    axes.set(xlabel=f"{FIGURES[key]}, with its 95% interval", ylim=(len(figures) - 0.5, -0.5))


def _joining(result: _Data, key: str, axes: "Axes") -> None:
    rows = [(f"{_short(site['name'])} alone", site["figures"][key], GREY) for site in result["sites_alone"]]
    rows.append(("Federated", figure_of(result, "model", key), BLUE))
    if "pooled_no_dp" in result["figures"]:
        rows.append(("Pooled, no privacy", figure_of(result, "pooled_no_dp", key), _LINES["pooled_no_dp"][0]))
    rows = [row for row in rows if row[1]["value"] is not None]
    axes.axvline(result["figures"]["model"][key], color=FAINT, linewidth=1)
    for row, (_, figure, colour) in enumerate(rows):
        _interval(axes, row, figure, colour)
    axes.set_yticks(range(len(rows)), [name for name, _, _ in rows])
    axes.set(xlabel=f"{FIGURES[key]} with its 95% interval; higher is better", ylim=(len(rows) - 0.5, -0.5))


def _leakage(attacks: Mapping[str, _Data], axes: "Axes") -> None:
    rows = [(name, attack, when) for name, attack in attacks.items() for when in attack["observations"]]
    axes.axvline(0, color=FAINT, linewidth=1)
    names = []
    for row, (name, attack, when) in enumerate(rows):
        seen, reach = attack["observations"][when], (attack["metric"] != "eer") - attack["chance"]
        figure = {
            end: None if value is None else (value - attack["chance"]) / reach
            for end, value in seen["views"]["code"]["figure"].items()
        }
        _interval(axes, row, figure, _VERDICTS[seen["verdict"]])
        names.append(f"{_short(attack_title(name))}, {OBSERVATIONS[when].lower()}: {seen['verdict']}")
    axes.set_yticks(range(len(rows)), names, size=8)
    axes.set(xlabel="From chance (0) to a perfect attack (1)", ylim=(len(rows) - 0.5, -0.5))
    axes.set_xlim(right=1.03)


def _curve(points: Sequence[_Data], key: str, axes: "Axes") -> None:
    values = np.array([point[key] for point in points], np.float64)
    axes.plot([point["round"] for point in points], values, "o-", color=BLUE, markersize=3)
    axes.set(xlabel="Rounds done", ylabel=FIGURES[key])
    axes.locator_params(axis="x", integer=True)


def frontier(points: Sequence[_Data], x_label: str, y_label: str) -> Plot:
    """Return numbered variants with their intervals.

    A line joins each curve's points in order or, without a curve, those that nothing beats on both axes.
    """
    curves = dict.fromkeys(point["curve"] for point in points if point["curve"])

    def draw(axes: "Axes") -> None:
        for curve in curves:
            own = [point for point in points if point["curve"] == curve]
            places = [(point["x"]["value"], point["y"]["value"]) for point in own]
            axes.plot(*zip(*places, strict=True), color=BLUE if own[0]["private"] else ORANGE, linewidth=1.4)
        if not curves:
            best = sorted((one["x"]["value"], one["y"]["value"]) for one in points if one["on_frontier"])
            axes.plot(*zip(*best, strict=True), color=GREY, linestyle="--", linewidth=1)
        for point in points:
            x, y, colour = point["x"], point["y"], BLUE if point["private"] else ORANGE
            if x["low"] is not None:
                axes.hlines(y["value"], x["low"], x["high"], colour, alpha=0.25)
            if y["low"] is not None:
                axes.vlines(x["value"], y["low"], y["high"], colour, alpha=0.25)
            place = x["value"], y["value"]
            axes.plot(*place, "o" if point["private"] else "s", color=colour, ms=12, mec="white")
            axes.text(*place, point["number"], color="white", ha="center", va="center_baseline", size=7)
        axes.set(xlabel=x_label, ylabel=y_label)

    caption = "Numbers are the rows above. Blue circles have DP and orange squares do not. "
    if curves:
        caption += "A line follows the swept setting."
    else:
        caption += "The dashed line joins the rows that no other beats on both axes."
    return Plot(draw, caption, (5.2, 3.6))
