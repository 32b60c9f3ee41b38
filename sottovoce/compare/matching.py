"""Refusing a table whose rows differ in people, front end or encoder, unless that is what it compares."""

from collections.abc import Callable, Mapping
from typing import Any

from sottovoce.audio.sources import Source
from sottovoce.compare.file import Comparison, Variant
from sottovoce.errors import SottovoceError
from sottovoce.study.schema import Study

ON_THE_ENCODER = ("linear-head", "beta-vae", "gradient-reversal", "vq", "bottleneck")  # of the baselines


def front_end_of(study: Study) -> dict[str, Any]:
    """Return the settings that decide what a study's encoder is given, by their keys in a study file."""
    return {f"front_end.{key}": value for key, value in study.front_end}


def encoder_of(study: Study) -> dict[str, Any]:
    """Return the settings that decide which encoder a study starts from. A file is named by its hash."""
    model = study.portable().model
    return {f"model.{key}": getattr(model, key) for key in ("backbone", "pretrained", "layer", "weights")}


def encoder_name(variant: Variant, comparison: Comparison) -> str | None:
    """Return the name of a row's encoder, for a reader. A baseline that needs none has none."""
    if not variant.study and variant.entry.baseline not in ON_THE_ENCODER:
        return None
    model = (variant.study or comparison.reference).model
    return f"{model.pretrained}, layer {model.layer}" if model.pretrained else model.backbone


def require_same_settings(comparison: Comparison) -> None:
    """Raise if rows differ in a way that the file does not declare, or if a baseline cannot match them."""
    trained = {variant.name: variant.study for variant in comparison.variants if variant.study}
    baselines = [variant for variant in comparison.variants if not variant.study]
    on_the_encoder = [variant for variant in baselines if variant.entry.baseline in ON_THE_ENCODER]
    parts = (("front_end", front_end_of, baselines), ("encoder", encoder_of, on_the_encoder))
    for part, settings_of, dependants in parts:
        difference = _first_difference(trained, settings_of)
        if difference and part not in comparison.settings.differ_in:
            raise SottovoceError(
                f"The rows would not be comparable: {difference}. Give that setting once, under set. "
                f"If it is what you are comparing, add differ_in: [{part}]."
            )
        if difference and dependants:
            raise SottovoceError(
                f"The baseline {dependants[0].name} cannot match every row: {difference}. "
                "Compare it with each in a file of its own."
            )
    studies = list(trained.values()) or [comparison.reference]
    if on_the_encoder and not all(study.has_frozen_encoder for study in studies):
        raise SottovoceError(
            f"The baseline {on_the_encoder[0].name} is a head on a frozen encoder, but the study trains its "
            "own or starts from none. Use raw-features or shallow-cnn, or a study with public weights."
        )


def require_same_people(used: Mapping[str, frozenset[tuple[str, Source]]]) -> None:
    """Raise unless every row uses the same recordings, given each row's by name, with their people's ids."""
    (first, expected), *others = used.items()
    for name, recordings in others:
        if recordings != expected:
            raise SottovoceError(
                f"The rows would not be of the same people: {first} uses {_size(expected)}, and {name} uses "
                f"{_size(recordings)}. Give them the same front_end.gate, or take the "
                f"{len(recordings ^ expected):,} recordings that only one of them uses out of the corpus."
            )


def _size(recordings: frozenset[tuple[str, Source]]) -> str:
    return f"{len(recordings):,} recordings of {len({person for person, _ in recordings}):,} people"


def _first_difference(
    studies: Mapping[str, Study], settings_of: Callable[[Study], dict[str, Any]]
) -> str | None:
    rows = [(name, settings_of(one)) for name, one in studies.items()]
    for name, settings in rows[1:]:
        first, expected = rows[0]
        for key, value in settings.items():
            if value != expected[key]:
                return f"{key} is {expected[key]} in {first}, and {value} in {name}"
    return None
