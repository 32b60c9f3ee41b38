"""Studies of version 1, as releases 0.1.0 and 0.2.0 resolved them.

Such a study keeps its meaning and its digest for good. Approvals, ledgers and checkpoints know it by that
digest, so with a new one it could spend its budget again. Nothing in this file may ever change, except that
each new setting needs a line in ``_LATER``, with the value that means what version 1 did.
"""

import hashlib
import math
from collections.abc import Mapping
from typing import Any

_ALWAYS = object()  # the setting was always written

# Each section's settings in the order in which they were hashed, with the value at which one was left out.
_TASK = {
    **dict.fromkeys(("kind", "column", "per", "range", "cutoff", "classes")),
    "weight": 1.0,
    "class_weights": None,
    "target": "balanced",
}
_ATTRIBUTE = {"column": None, "classes": _ALWAYS}
_STAGE: dict[str, Any] = {
    "name": "adapt",
    "share": 1.0,
    "rounds": 40,
    "sample_rate": 1.0,
    "windows_per_person": 64,
    "clip_norm": 0.15,
    "optimizer": "sgd",
    "learning_rate": 0.3,
    "noise_drift": 0.07,
    "momentum": 0.5,
    "tail": 0.5,
    "train": {"adapter": 0.1, "state": 1.0, "heads": 0.2},
    "objectives": {
        "task": 1.0,
        "tmae": 0.1,
        "vib": 0.001,
        "mine": 0.003,
        "ussd": 0.01,
        "opl": 0.001,
        "stability": 0.01,
        "smoothness": 0.003,
    },
}
_SECTIONS: dict[str, dict[str, Any]] = {
    "front_end": {
        **dict.fromkeys(("input", "fft_samples", "hann_samples", "hop_samples", "mels"), _ALWAYS),
        **dict.fromkeys(("floor_db", "window_frames", "wav2vec2_model"), _ALWAYS),
        "gate": "speech",
    },
    "model": {
        **dict.fromkeys(("backbone", "weights"), _ALWAYS),
        **dict.fromkeys(("pretrained", "layer")),
        **dict.fromkeys(("adapter_rank", "code"), _ALWAYS),
        "code_values": 1,
        "code_rank": 32,
        **dict.fromkeys(("state_width", "state_norm", "state_dropout", "head_width"), _ALWAYS),
        **dict.fromkeys(("state_quantization", "encoder_quantization", "fusion"), _ALWAYS),
        **dict.fromkeys(("dynamic_precision", "trait_noise"), _ALWAYS),
    },
    "privacy": {
        **dict.fromkeys(("epsilon", "delta", "max_sites_per_participant", "private_evaluation"), _ALWAYS),
        "calibration": 0.0,
        "aggregation": "local",
        "colluders": 1,
        "largest_roster": None,
    },
    "voting": dict.fromkeys(("seeds", "rule", "text_model"), _ALWAYS),
}
_STUDY: dict[str, Any] = {
    **dict.fromkeys(("version", "name", "front_end", "model", "privacy", "stages", "methods"), _ALWAYS),
    "voting": _ALWAYS,
    "tasks": {},
    "attributes": {},
    "recorded_tasks": None,
    "outside_models": {},
    **dict.fromkeys(("sites", "holdout", "seed"), _ALWAYS),
}
# The settings that came after version 1, by section, each with the value that means what version 1 did.
_LATER: dict[str, dict[str, Any]] = {
    "study": {"report_by": (), "hiding": 1, "rooms": 0},
    "model": {"head_gain": 1, "agitation_head": "emodb", "init_seed": 0},
    "methods.task": {"per_person": 0.11, "pooled": False},
    "methods.vib": {"shrinkage": 0},
    "methods.mine": {"decay": 0, "segments": None},
    "methods.ussd": {"centred": False},
    "methods.adversary": {"decay": 0},
    "privacy": {
        "no_trust_epsilon": math.inf,
        "shared_releases": "gradients",
        "centring": 0,
        "cohort_table": 0,
        "site_counts": 0,
        "sound_types": 0,
    },
}


def is_resolved_version_1(settings: Mapping[str, Any]) -> bool:
    """Say whether a run or a coordinator wrote these settings in version 1, rather than a person."""
    required = {name for name, omitted_at in _STUDY.items() if omitted_at is _ALWAYS}
    is_whole = settings.keys() >= required and settings.keys().isdisjoint(("preset", "extends"))
    return is_whole and str(settings["version"]) == "1"


def upgrade_study(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return a study's settings in today's terms. A resolved one of version 1 gains all that it left out."""
    upgraded = dict(settings)
    model = upgraded.get("model")
    trait_noise = None
    if isinstance(model, dict) and "trait_noise" in model:  # it changed nothing that any command gave out
        upgraded["model"] = model = dict(model)
        trait_noise = model.pop("trait_noise")
    if not is_resolved_version_1(settings):
        return upgraded | {"version": 2} if str(upgraded.get("version")) == "1" else upgraded
    if trait_noise is not None:
        upgraded["dropped"] = {"trait_noise": trait_noise}
    for section, keys in _SECTIONS.items():
        if isinstance(upgraded[section], dict):
            omitted = {name: value for name, value in keys.items() if value is not _ALWAYS}
            upgraded[section] = _LATER.get(section, {}) | omitted | upgraded[section]
    if isinstance(upgraded["stages"], list | tuple):
        defaults = _LATER.get("stages", {}) | _STAGE
        upgraded["stages"] = [defaults | one if isinstance(one, dict) else one for one in upgraded["stages"]]
    if isinstance(upgraded["methods"], dict):
        upgraded["methods"] = {
            name: _LATER.get(f"methods.{name}", {}) | own if isinstance(own, dict) else own
            for name, own in upgraded["methods"].items()
        }
    omitted = {name: value for name, value in _STUDY.items() if value is not _ALWAYS}
    return _LATER["study"] | omitted | {"dropped": {}} | upgraded


def version_1_digest(settings: Mapping[str, Any]) -> str:
    """Return the digest that a study had in version 1, from a dump of its validated settings."""
    dump = dict(settings)
    dropped = dict(dump.pop("dropped"))
    dump["model"] = {**dump["model"], "trait_noise": dropped.pop("trait_noise", 0.0), **dropped}
    for section, keys in _SECTIONS.items():
        dump[section] = _as_hashed(dump[section], keys, section)
    dump["stages"] = tuple(
        _as_hashed(one, dict.fromkeys(_STAGE, _ALWAYS), "stages") for one in dump["stages"]
    )
    dump["methods"] = {name: _as_hashed(own, {}, f"methods.{name}") for name, own in dump["methods"].items()}
    dump["tasks"] = {name: _as_hashed(task, _TASK, "tasks") for name, task in dump["tasks"].items()}
    dump["attributes"] = {
        name: _as_hashed(attribute, _ATTRIBUTE, "attributes")
        for name, attribute in dump["attributes"].items()
    }
    return hashlib.sha256(repr(_as_hashed(dump, _STUDY, "study")).encode()).hexdigest()


def _as_hashed(values: Mapping[str, Any], keys: Mapping[str, Any], section: str) -> dict[str, Any]:
    """Order a section as version 1 did. A later setting is hashed too, unless it means what version 1 did."""
    later = _LATER.get(section, {})
    known = {name: values[name] for name, omitted_at in keys.items() if values[name] != omitted_at}
    others = {name: value for name, value in values.items() if name not in keys}
    changed = {name: value for name, value in others.items() if name not in later or value != later[name]}
    return known | changed


_COMPACT_SHA256 = "22950a26e3cf0ce558a856d726efc7c1a7459f601ddff7a4d1b2b8d126f04a33"
_WHISPER_TINY_SHA256 = "a9b6487703ad346335837f56454ccffa3f5bb0150bf9a2878de0443808dc79e2"


def upgrade_pinned_weights(pinned: str, settings: Mapping[str, Any]) -> str:
    """Return what an offer should pin. One of version 1 pinned the compact weights, whatever its encoder."""
    is_whisper = settings.get("model", {}).get("backbone") == "whisper-tiny"
    if settings.get("version") == 1 and is_whisper and pinned == _COMPACT_SHA256:
        return f"{_COMPACT_SHA256} {_WHISPER_TINY_SHA256}"
    return pinned
