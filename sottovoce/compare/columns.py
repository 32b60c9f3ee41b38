"""The figures that a comparison can show."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from sottovoce.evaluation.estimates import DRAWS, Estimate, Strongest
from sottovoce.evaluation.formatting import FIGURES, title

# Each has a title, and the path to it in an attack's finding or in the voice similarity.
_LEAKS = {
    "speaker_eer": ("Speaker EER", "speaker", "figure"),
    "speaker_top1": ("Top-1", "speaker", "top1"),
    "speaker_top5": ("Top-5", "speaker", "top5"),
    "speaker_bits": ("Speaker bits", "speaker", "information_bits"),
    "membership_auc": ("Membership AUC", "membership", "figure"),
    "deid": ("DeID", "voice similarity", "deid"),
    "deid_control": ("DeID control", "voice control", "deid"),
    "gvd_db": ("G_VD, dB", "voice similarity", "gvd_db"),
}
_UNKNOWN = Estimate(np.full(1 + DRAWS, np.nan))
_SUFFIXES = {"clip": ("", ""), "window": ("_window", ", one window"), "long": ("_long", ", many clips")}
_ERRORS = ("rmse", "calibration_error", "brier")
_SAFER_IF_HIGHER = {
    name + suffix for name in ("speaker_eer", "deid", "deid_control") for suffix, _ in _SUFFIXES.values()
}
_UNBOUNDED = ("rmse", "calibration_slope", "calibration_intercept", "speaker_bits", "deid", "gvd_db")
_NOT_OF_CLASSES = ("spearman", "rmse", "f1", "sensitivity", "specificity", "ppv")


def column_titles(attributes: Iterable[str]) -> dict[str, str]:
    """Return the title of every column, for a study that declares these attributes."""
    leaks = _leaks(["sex", "age", *attributes])
    return FIGURES | {
        name + suffix: leak[0] + more for name, leak in leaks.items() for suffix, more in _SUFFIXES.values()
    }


def shown_columns(columns: Sequence[str], kind: str) -> list[str]:
    """Return the columns to show for a kind of task. A binary one's AUC never stands alone."""
    by_kind: dict[str, dict[str, tuple[str, ...]]] = {
        "binary": {"auc": ("auc", "sensitivity", "specificity")},
        "classes": dict.fromkeys(_NOT_OF_CLASSES, ("balanced_accuracy",)),
    }
    instead = by_kind.get(kind, {})
    return list(dict.fromkeys(name for column in columns for name in instead.get(column, (column,))))


def direction(column: str) -> int:
    """Return 1 where a higher figure is more useful or more private, and else -1."""
    return 1 if column in _SAFER_IF_HIGHER or (column in FIGURES and column not in _ERRORS) else -1


def bounds_of(column: str) -> tuple[float, float]:
    """Return the least and the most that a column's figure can be."""
    if column == "spearman":
        return -1.0, 1.0
    is_share = not column.startswith(_UNBOUNDED)
    return (0.0, 1.0) if is_share else (-np.inf, np.inf)


def attacks_for(columns: Sequence[str], attributes: Iterable[str]) -> tuple[list[str], list[str]]:
    """Return the attacks that these columns need, and for which observations."""
    attacks = set()
    observations = set()
    for name, (_, source, _) in _leaks(attributes).items():
        for observation, (suffix, _) in _SUFFIXES.items():
            if name + suffix in columns:
                attacks |= {"speaker", "similarity"} if source.startswith("voice ") else {source}
                observations.add(observation)
    return sorted(attacks), sorted(observations)


def leakage_columns(leakage: Mapping[str, Any]) -> dict[str, Estimate]:
    """Pick the model's figures out of the attacks' results, with each attacker's as ``column: name``."""
    columns, attacks = {}, {n: a for n, a in leakage.get("attacks", {}).items() if "observations" in a}
    attributes = [name for name in attacks if name not in ("speaker", "membership")]
    for when, (suffix, _) in _SUFFIXES.items():
        findings = {
            name: attack["observations"][when]["views"]["code"]
            for name, attack in attacks.items()
            if when in attack["observations"]
        }
        if similarity := leakage.get("voice_similarity"):
            findings |= {"voice similarity": similarity[when], "voice control": similarity[when]["control"]}
        for name, (_, source, key) in _leaks(attributes).items():
            if (figure := findings.get(source, {}).get(key)) is not None:
                plain = not isinstance(figure, Estimate)
                columns[name + suffix] = (
                    Estimate(np.append(figure, np.full(DRAWS, np.nan))) if plain else figure
                )
            if isinstance(figure, Strongest):
                columns |= {f"{name}{suffix}: {attacker}": found for attacker, found in figure.among.items()}
    return columns


def _leaks(attributes: Iterable[str]) -> dict[str, tuple[str, str, str]]:
    return {f"{name}_accuracy": (f"{title(name)} accuracy", name, "figure") for name in attributes} | _LEAKS


def in_each_fold(column: str, folds: Sequence[Mapping[str, Estimate]]) -> list[Estimate]:
    """Return a column's figures. A leak's are all from the attacker who does best over the folds.

    Picking one anew in each small fold would find a leak in random codes.
    """
    measured = [fold for fold in folds if column in fold]
    means = {
        key: np.mean([fold[key].values[0] for fold in measured])
        for key in (sorted(measured[0]) if measured else ())
        if key.startswith(f"{column}: ") and all(key in fold for fold in measured)
    }
    key = min(means, key=lambda key: direction(column) * means[key], default=column)
    return [fold.get(key, _UNKNOWN) for fold in folds]
