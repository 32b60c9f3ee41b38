"""What the report calls things, and how it writes a figure."""

from collections.abc import Mapping, Sequence
from typing import Any

PREDICTORS = {
    "model": "This model",
    "with_text": "With text members",
    "public_start": "Before federation",
    "pooled_no_dp": "Pooled, no DP",
    "loudness": "Loudness meter",
    "constant": "Constant predictor",
}
FIGURES = {
    "auc": "AUC",
    "spearman": "Spearman",
    "rmse": "RMSE",
    "macro_f1": "Macro-F1",
    "f1": "F1",
    "accuracy": "Accuracy",
    "balanced_accuracy": "Balanced accuracy",
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "ppv": "PPV",
    "npv": "NPV",
    "auc_against_others": "AUC against all of the other class",
    "calibration_slope": "Calibration slope",
    "calibration_intercept": "Calibration intercept",
    "calibration_error": "Calibration error",
    "brier": "Brier",
}
MEANINGS = {
    "auc": "How often a positive case outscores a negative one. Higher is better, and 0.5 is chance.",
    "spearman": "How well scores rank the labels. Higher is better, and 0 is chance.",
    "rmse": "The typical error, on the label's scale. Lower is better.",
    "macro_f1": "The mean F1 of the classes. Higher is better.",
    "balanced_accuracy": "The mean share of each class that is recognised (UAR). Higher is better.",
    "sensitivity": "The share of positive cases that are called positive. Higher is better.",
    "specificity": "The share of negative cases that are called negative. Higher is better.",
    "ppv": "The share of positive calls that are right. Higher is better.",
    "npv": "The share of negative calls that are right. Higher is better.",
    "calibration_error": "The mean gap between score and label, over ten bands of scores. Lower is better.",
    "calibration_slope": "1 is best. Under 1, the scores are too extreme.",
    "calibration_intercept": "0 is best. Above 0, the scores are too low on average.",
    "brier": "The mean squared error of the probabilities. Lower is better.",
}
METRICS = {"balanced_accuracy": "balanced accuracy", "eer": "equal error rate", "auc": "AUC"}
OBSERVATIONS = {"window": "One window", "clip": "One clip", "long": "Many clips"}
VIEWS = {"code": "This model", "unprotected": "Unprotected", "raw": "Raw features", "label": "Label alone"}
NOT_MEASURABLE = "not measurable"


_ATTACKS = {"age": "Age band", "speaker": "Who is speaking", "membership": "Who trained the model"}


def title(name: str) -> str:
    """Start a task's or an attribute's name with a capital, and leave the rest as it was declared."""
    return name[:1].upper() + name[1:]


def attack_title(name: str) -> str:
    """Say what an attack is after."""
    return _ATTACKS.get(name, title(name))


def chance(value: float) -> str:
    """Write what guessing gives, with enough digits that it never reads as zero."""
    return f"{value:.2f}" if value >= 0.1 else f"{value:.2g}"


def number(value: float | None, digits: int = 3, sign: str = "") -> str:
    """Write a figure, with no minus sign before a zero."""
    return NOT_MEASURABLE if value is None else f"{value:{sign}z.{digits}f}"


def span(figure: Mapping[str, Any], digits: int = 3, sign: str = "") -> str:
    """Write a figure's interval, or nothing where it has none."""
    if figure["value"] is None or figure["low"] is None:
        return ""
    return f"{number(figure['low'], digits, sign)} to {number(figure['high'], digits, sign)}"


def with_span(figure: Mapping[str, Any], digits: int = 2, sign: str = "") -> str:
    """Write a figure, and its interval in brackets."""
    value, interval = number(figure["value"], digits, sign), span(figure, digits, sign)
    return f"{value} ({interval})" if interval else value


def figure_of(result: Mapping[str, Any], predictor: str, key: str) -> dict[str, float | None]:
    """Join one of a task's figures with its interval."""
    low, high = result["intervals"][predictor][key] or (None, None)
    return {"value": result["figures"][predictor][key], "low": low, "high": high}


def listed(items: Sequence[str]) -> str:
    """Write "a, b and c"."""
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))
