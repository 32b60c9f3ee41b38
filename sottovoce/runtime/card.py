"""The model card that travels in a bundle. It holds public facts and noised figures only."""

import re
from collections.abc import Mapping
from typing import Any

from sottovoce.audio.frontend import Gate
from sottovoce.audio.sound_types import PASSED_BY_GATE, SoundType
from sottovoce.runtime.heads import HeadSettings
from sottovoce.tasks import Task

_Facts = Mapping[str, Any]

_USE = (
    "A research tool and decision aid, **never a diagnosis**. It is not clinically validated. It has not "
    "been shown to work for any language, microphone or group of people: measure it on your own with "
    "`sottovoce evaluate`. Do not use it to decide anyone's care, work or insurance, or on someone who has "
    "not agreed to it."
)
_FIGURES = {"auc": "AUC", "sensitivity": "Sensitivity", "specificity": "Specificity", "macro_f1": "Macro-F1"}
_LEAKAGE = (
    "What a score or state code reveals about whoever is speaking can only be measured, and it grows with "
    "the time that someone is observed. The trait vector is a biometric."
)


def publishable(privacy: _Facts, about: _Facts) -> dict[str, Any]:
    """Return ``about`` without any evaluation that lacks a guarantee.

    In a run with no noise, or with a seed, the sites' histograms are exact or can be made so.
    """
    keep = privacy.get("guarantee") and about.get("private_results")
    return {key: value for key, value in about.items() if key != "private_results" or keep}


def stated_sound_types(about: _Facts, gate: Gate) -> tuple[SoundType, ...]:
    """Return the types of sound that a model was trained on or, if it states none, that its gate is for."""
    stated = about.get("sound_types")
    known = [one for one in SoundType if one in stated] if isinstance(stated, list) else []
    return tuple(known) or PASSED_BY_GATE[gate]


def model_card(privacy: _Facts, about: _Facts, settings: HeadSettings, gate: Gate) -> str:
    """Return the card as Markdown."""
    sections = {
        "Use": [_USE],
        "Model": _model(about, settings, gate),
        "Training": _training(privacy, about),
        "Performance": _performance(publishable(privacy, about).get("private_results", {})),
        "Privacy": [
            markdown_text(privacy.get("summary", "It states no DP guarantee.")),
            *_limits(privacy),
            _LEAKAGE,
        ],
    }
    if credits := about.get("model", {}).get("credits"):
        listed = "\n".join(f"- {markdown_text(source)}" for source in credits)
        sections["Credits"] = ["This backbone's shipped weights were made from:", listed]
    parts = [f"## {title}\n\n" + "\n\n".join(paragraphs) for title, paragraphs in sections.items()]
    return "\n\n".join([f"# Model card: {markdown_text(about.get('study', 'unnamed'))}", *parts]) + "\n"


def _model(about: _Facts, settings: HeadSettings, gate: Gate) -> list[str]:
    model = about.get("model", {})
    facts = {
        **{f"Score of {task.name}": _task(task) for task in settings.task_list},
        "Input": " or ".join(one.described for one in stated_sound_types(about, gate)),
        "Backbone": model.get("backbone"),
        "Weights trained at the sites": model.get("trained_weights"),
        "Objectives": ", ".join(model.get("objectives", ())),
        **{kind.capitalize(): name for kind, name in model.get("sources", {}).items()},
    }
    return ["\n".join(f"- {name}: {markdown_text(value)}" for name, value in facts.items() if value)]


def _task(task: Task) -> str:
    call = "the highest is the call" if len(task.outputs) > 1 else f"positive above {task.threshold:.3g}"
    if task.kind == "binary" and not task.calibration:
        call = "no threshold is stored"
    return f"{task.described()}; {'calibrated' if task.calibration else 'not calibrated'}; {call}"


def _training(privacy: _Facts, about: _Facts) -> list[str]:
    where = "in a simulation on one machine" if about.get("simulation") else "by a federation"
    data = ", on **synthetic data**, so it says nothing about patients" if about.get("synthetic") else ""
    sites = ", ".join(markdown_text(site["name"]) for site in privacy.get("sites", ()))
    earlier = ", then ".join(markdown_text(study["study"]) for study in privacy.get("earlier", ()))
    trained = (
        f"It goes on from {earlier}. Counting what it started from, it was trained" if earlier else "Trained"
    )
    if earlier and (about.get("simulation") or data):
        trained += " at least in part"
    return [f"{trained} {where}{data}." + (f" Sites: {sites}." if sites else "")]


def _performance(results: _Facts) -> list[str]:
    if not results:
        return ["No figure is given. Exact figures on held-out people are not private, so a bundle has none."]
    rows = [
        " | ".join(
            ["", task, str(result["people"]), *(_figure(result["figures"].get(f)) for f in _FIGURES), ""]
        ).strip()
        for task, result in results.items()
    ]
    return [
        "From the sites' noised histograms of held-out people, with 95% intervals.",
        "\n".join(
            [
                f"| Task | People, about | {' | '.join(_FIGURES.values())} |",
                "|---" * (2 + len(_FIGURES)) + "|",
                *rows,
            ]
        ),
    ]


def _figure(figure: _Facts | None) -> str:
    if figure is None:
        return "-"
    return (
        "not measurable"
        if figure["value"] is None
        else "{value:.2f} ({low:.2f} to {high:.2f})".format(**figure)
    )


def _limits(privacy: _Facts) -> list[str]:
    if not privacy.get("guarantee"):
        return []
    return ["Not covered:", "\n".join(f"- {markdown_text(line)}" for line in privacy.get("not_covered", ()))]


def markdown_text(value: object) -> str:
    """Keep a name as text wherever the Markdown is shown."""
    return re.sub(r"[\\`*_\[\]<>|#&]", r"\\\g<0>", " ".join(str(value).split()))
