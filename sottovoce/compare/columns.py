"""The figures that a comparison can show."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from sottovoce.evaluation.estimates import DRAWS, Estimate, Strongest
from sottovoce.evaluation.formatting import FIGURES

# Each has a title, and the path to it in an attack's finding or in the voice similarity.
_LEAKS = {
    "sex_accuracy": ("Sex accuracy", "sex", "figure"),
    "age_accuracy": ("Age accuracy", "age", "figure"),
    "speaker_eer": ("Speaker EER", "speaker", "figure"),
    "speaker_top1": ("Top-1", "speaker", "top1"),
    "speaker_top5": ("Top-5", "speaker", "top5"),
    "speaker_bits": ("Speaker bits", "speaker", "information_bits"),
    "membership_auc": ("Membership AUC", "membership", "figure"),
    "deid": ("DeID", "similarity", "deid"),
    "deid_control": ("DeID control", "control", "deid"),
    "gvd_db": ("G_VD, dB", "similarity", "gvd_db"),
}
_UNKNOWN = Estimate(np.full(1 + DRAWS, np.nan))
_SUFFIXES = {"clip": ("", ""), "window": ("_window", ", one window"), "long": ("_long", ", many clips")}

LEAKAGE = {
    name + suffix: title + more
    for name, (title, _, _) in _LEAKS.items()
    for suffix, more in _SUFFIXES.values()
}
COLUMNS = FIGURES | LEAKAGE
_LOWER_IS_BETTER = (
    "rmse",
    "calibration_error",
    "brier",
    "sex_",
    "age_",
    "speaker_top",
    "speaker_bits",
    "membership",
    "gvd",
)


def direction(column: str) -> int:
    """Return 1 where a higher figure is more useful or more private, and else -1."""
    return -1 if column.startswith(_LOWER_IS_BETTER) else 1


def leakage_columns(leakage: Mapping[str, Any]) -> dict[str, Estimate]:
    """Pick the model's own figures out of the attacks' results, with each attacker's as ``column: name``."""
    columns = {}
    for observation, (suffix, _) in _SUFFIXES.items():
        findings = {
            name: attack["observations"][observation]["views"]["code"]
            for name, attack in leakage.get("attacks", {}).items()
            if "observations" in attack
        }
        if similarity := leakage.get("voice_similarity"):
            findings |= {"similarity": similarity[observation], "control": similarity[observation]["control"]}
        for name, (_, source, key) in _LEAKS.items():
            if (figure := findings.get(source, {}).get(key)) is not None:
                plain = not isinstance(figure, Estimate)
                columns[name + suffix] = (
                    Estimate(np.append(figure, np.full(DRAWS, np.nan))) if plain else figure
                )
            if isinstance(figure, Strongest):
                columns |= {
                    f"{name}{suffix}: {attacker}": estimate for attacker, estimate in figure.among.items()
                }
    return columns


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
