"""A study that starts from an earlier study's bundle: the weights that it takes, and what it inherits.

At a site the bundle comes from the coordinator, so it is only read. Its graph is never run.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from sottovoce.errors import SottovoceError
from sottovoce.models.encoders.base import Backbone
from sottovoce.models.heads import BIAS_GAIN
from sottovoce.models.tflite.weights import load_tflite
from sottovoce.models.voice import VoiceModel
from sottovoce.privacy.composition import composed
from sottovoce.runtime.bundle import Packed, is_bundle, unpack
from sottovoce.runtime.codes import FLOAT_BITS, STATE_VALUES, unpack_nibbles
from sottovoce.runtime.heads import Slots, narrow_slots
from sottovoce.study.faults import SettingError, validated
from sottovoce.study.schema import Study
from sottovoce.study.section import Section

_PLACE = ("model", "weights")
_MAY_CHANGE = (
    "window_frames",
    "gate",
    "code_values",
    "code_rank",
    "state_width",
    "state_norm",
    "dynamic_precision",
)
_PASSED_ON = {
    "synthetic": "trained on synthetic data",
    "simulation": "trained in a simulation",
    "adapted_from": "adapted to one site's people",
}


def earlier_model(study: Study) -> Packed | None:
    """Return the bundle that ``model.weights`` names, if it names one."""
    path = Path(study.model.weights)
    if study.model.weights in ("public", "none") or not is_bundle(path):
        return None
    return _read(path, path.stat().st_mtime_ns)


@lru_cache(maxsize=2)
def _read(path: Path, _modified: int) -> Packed:
    with path.open("rb") as file:
        return unpack(file, str(path))


@contextmanager
def _whole() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # flatbuffers, NumPy and torch each fail in ways of their own
        raise SottovoceError(
            "The earlier model that model.weights names is damaged. Copy it again from the run that made it."
        ) from error


def shaped_as_earlier(study: Study) -> Study:
    """Give a study the earlier model's front end and shape where it names none, and refuse any other."""
    if not (earlier := earlier_model(study)):
        return study
    with _whole():
        wanted = {"front_end": {"input": "mel", **asdict(earlier.front_end)}, "model": _shape(earlier)}
        composed(
            _NOTHING, earlier.privacy, study=""
        )  # a fault in its statement must not show only at the end
    study = study.model_copy(update={k: _inherited(getattr(study, k), v, k) for k, v in wanted.items()})
    for task in earlier.settings.task_list:
        for again in (one for one in study.task_list if one.name == task.name):
            if (again.kind, again.outputs, again.bounds) != (task.kind, task.outputs, task.bounds):
                raise SettingError(
                    ("tasks", task.name),
                    f"in the earlier model, {task.name} is {task.described()}. "
                    f"Declare it so, or give it another name with column: {again.column}.",
                )
    if outside := earlier.outside:
        if study.outside_models.get(outside.name, outside.sha256) != outside.sha256:
            raise SettingError(("outside_models", outside.name), f"the earlier model has {outside.sha256}.")
        return study.with_outside_models({outside.name: outside.sha256})
    return study


_NOTHING = {"guarantee": True, "delta": 1e-5, "ledger": "site", "sites": [], "not_covered": [], "summary": ""}


def _inherited(section: Section, wanted: dict[str, Any], place: str) -> Section:
    """Fill in what a section leaves out, and refuse what it gives otherwise unless that may change."""
    given = {name: getattr(section, name) for name in section.model_fields_set}
    section = validated(type(section), wanted | given, (place,))
    for name, value in wanted.items():
        if name not in _MAY_CHANGE and getattr(section, name) != value:
            raise SettingError(
                (place, name), f"the earlier model has {name}: {value}. Set it so, or leave it out."
            )
    return section


def _shape(earlier: Packed) -> dict[str, Any]:
    """Return the earlier model's shape, as a study's ``model`` settings."""
    settings = earlier.settings
    shape = asdict(settings.architecture)
    shape["pretrained"] = earlier.outside.name if earlier.outside else None
    shape["layer"] = earlier.outside.layer if earlier.outside else None
    shape["state_width"] = "fp16" if settings.state_bits == FLOAT_BITS else f"int{settings.state_bits}"
    for name in ("state_norm", "fusion", "dynamic_precision"):
        shape[name] = getattr(settings, name)
    return shape


def _slots(earlier: Packed) -> dict[str, Slots]:
    return narrow_slots(earlier.members[0].tensors, earlier.settings)


def load_encoder(encoder: Backbone, flatbuffer: bytes) -> None:
    """Give an encoder the weights of an earlier bundle's."""
    with _whole():
        load_tflite(encoder, flatbuffer)


@torch.no_grad()
def start_from(earlier: Packed, model: VoiceModel, member: int) -> None:
    """Give a model the earlier one's encoder, adapter and trait head, and the tasks that both have.

    The weights are those that the earlier bundle runs, so they are rounded. Members are taken in turn.
    """
    stored, slots = earlier.members[member % len(earlier.members)], _slots(earlier)
    tensors = stored.tensors

    def under(prefix: str) -> dict[str, np.ndarray]:
        return {name.removeprefix(prefix): t for name, t in tensors.items() if name.startswith(prefix)}

    with _whole():
        if stored.encoder:
            load_tflite(model.encoder, stored.encoder)
        for name in ("adapter", "trait", *(["fusion"] if earlier.settings.fusion else [])):
            _load(getattr(model, name), under(f"{name}."))
        packed = tensors["state.weight"]
        levels = unpack_nibbles(packed) if packed.dtype == np.uint8 else packed
        weight, bias = levels * tensors["state.scale"][:, None], tensors["state.bias"] / BIAS_GAIN
        everything = [list(range(STATE_VALUES))]
        if (mix := model.state.mix) is not None:
            weight, bias = (np.linalg.pinv(mix.numpy()) @ part for part in (weight, bias))
        for name, taken in (slots or {"shared": [list(range(len(bias)))]}).items():
            if name in model.state.rows:
                _load(model.state.rows[name], {"weight": weight[taken[0]], "bias": bias[taken].mean(axis=0)})
        for task in set(model.tasks) & set(earlier.settings.tasks):
            head = under(f"heads.{task}.")
            for name in head.keys() & {"direct.weight", "hidden.weight"}:
                head[name] = head[name][:, slots.get(task, everything)].sum(axis=1)
            _load(model.heads[task], head)
        if not all(value.isfinite().all() for value in model.state_dict().values()):
            raise ValueError("a weight is not finite")


def _load(module: nn.Module, arrays: Mapping[str, np.ndarray]) -> None:
    module.load_state_dict({name: torch.tensor(array, dtype=torch.float32) for name, array in arrays.items()})


def with_earlier(study: Study, privacy: dict[str, Any]) -> dict[str, Any]:
    """Return a study's finished statement, covering any earlier model too."""
    if not (earlier := earlier_model(study)):
        return privacy
    return composed(privacy, earlier.privacy, study=_name(earlier), sha256=earlier.digest)


def inherited_facts(study: Study) -> dict[str, Any]:
    """Return what any earlier model passes on to a bundle's ``about``.

    If the earlier bundle omits ``simulation``, assume that it is true.
    """
    earlier = earlier_model(study)
    if not earlier:
        return {}
    facts = {name: earlier.about.get(name) for name in ("synthetic", "adapted_from")}
    facts["simulation"] = earlier.about.get("simulation", True)
    return {name: value for name, value in facts.items() if value}


def study_warnings(study: Study) -> list[str]:
    """Return what a report must say of the model that a study starts from."""
    earlier = earlier_model(study)
    if not earlier:
        return []
    faults = [f"was {_PASSED_ON[name]}" for name in inherited_facts(study)]
    if earlier.privacy.get("guarantee") is not True:
        faults.append("has no DP guarantee")
    return [f"The earlier model, {_name(earlier)}, {fault}. That passes to the new one." for fault in faults]


def described(study: Study, earlier: Packed) -> str:
    """Say which model a study starts from, and which of its heads."""
    shared = [task for task in study.task_names if task in earlier.settings.tasks]
    heads = f"with its heads for {', '.join(shared)}" if shared else "which has none of these tasks"
    return f"{_name(earlier)}, SHA-256 {earlier.digest[:16]}, {heads}"


def _name(earlier: Packed) -> str:
    return "".join(filter(str.isprintable, str(earlier.about.get("study", "unnamed"))))[:100]
