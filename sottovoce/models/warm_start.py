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
from sottovoce.models.heads import BIAS_GAIN, StateHead
from sottovoce.models.tflite.weights import load_tflite
from sottovoce.models.voice import VoiceModel
from sottovoce.privacy.composition import composed
from sottovoce.runtime.bundle import Packed, is_bundle, unpack
from sottovoce.runtime.codes import FLOAT_BITS, STATE_VALUES, unpack_nibbles
from sottovoce.runtime.heads import Slots, narrow_slots
from sottovoce.study.errors import SettingError, validated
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
def _damage_named() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # flatbuffers, NumPy and torch each fail in ways of their own
        raise SottovoceError(
            "The earlier model that model.weights names is damaged. Copy it again from the run that made it."
        ) from error


def shaped_as_earlier(study: Study) -> Study:
    """Give a study the earlier model's front end and shape where it names none, and refuse any other."""
    earlier = earlier_model(study)
    if not earlier:
        return study
    with _damage_named():
        front_end = {"input": "mel", **asdict(earlier.front_end)}
        model = _shape(earlier)
        composed(_NOTHING, earlier.privacy, study="")  # a damaged statement must not show only at the end
    inherited = {
        "front_end": _inherited(study.front_end, front_end, "front_end"),
        "model": _inherited(study.model, model, "model"),
    }
    study = study.model_copy(update=inherited)
    _check_tasks(study, earlier)
    encoder = earlier.pretrained
    if not encoder:
        return study
    if study.outside_models.get(encoder.name, encoder.sha256) != encoder.sha256:
        raise SettingError(("outside_models", encoder.name), f"the earlier model has {encoder.sha256}.")
    return study.with_outside_models({encoder.name: encoder.sha256})


def _check_tasks(study: Study, earlier: Packed) -> None:
    """Refuse a task that has the name of one of the earlier model's, but another kind, range or classes."""
    earlier_tasks = {task.name: task for task in earlier.settings.task_list}
    for task in study.task_list:
        before = earlier_tasks.get(task.name, task)
        if (task.kind, task.outputs, task.bounds) != (before.kind, before.outputs, before.bounds):
            raise SettingError(
                ("tasks", task.name),
                f"in the earlier model, {task.name} is {before.described()}. "
                f"Declare it so, or give it another name with column: {task.column}.",
            )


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
    shape["pretrained"] = earlier.pretrained.name if earlier.pretrained else None
    shape["layer"] = earlier.pretrained.layer if earlier.pretrained else None
    shape["state_width"] = "fp16" if settings.state_bits == FLOAT_BITS else f"int{settings.state_bits}"
    for name in ("state_norm", "fusion", "dynamic_precision"):
        shape[name] = getattr(settings, name)
    return shape


def load_encoder(encoder: Backbone, flatbuffer: bytes) -> None:
    """Give an encoder the weights of an earlier bundle's."""
    with _damage_named():
        load_tflite(encoder, flatbuffer)


@torch.no_grad()
def start_from(earlier: Packed, model: VoiceModel, member: int) -> None:
    """Give a model the earlier one's encoder, adapter and trait head, and the tasks that both have.

    The weights are those that the earlier bundle runs, so they are rounded. Members are taken in turn.
    """
    stored = earlier.members[member % len(earlier.members)]
    tensors = stored.tensors
    with _damage_named():
        slots = narrow_slots(tensors, earlier.settings)
        if stored.encoder:
            load_tflite(model.encoder, stored.encoder)
        _load(model.adapter, _under(tensors, "adapter."))
        _load(model.trait, _under(tensors, "trait."))
        if model.fusion:
            _load(model.fusion, _under(tensors, "fusion."))
        _load_state(model.state, tensors, slots)
        whole_code = [list(range(STATE_VALUES))]
        for task in set(model.tasks) & set(earlier.settings.tasks):
            head = _under(tensors, f"heads.{task}.")
            for name in head.keys() & {"direct.weight", "hidden.weight"}:  # a bundle's read all 32 values
                head[name] = head[name][:, slots.get(task, whole_code)].sum(axis=1)
            _load(model.heads[task], head)
        if not all(value.isfinite().all() for value in model.state_dict().values()):
            raise ValueError("a weight is not finite")


def _load_state(state: StateHead, tensors: Mapping[str, np.ndarray], slots: Mapping[str, Slots]) -> None:
    """Turn a bundle's 32 rows back into the rows that are trained."""
    packed = tensors["state.weight"]
    levels = unpack_nibbles(packed) if packed.dtype == np.uint8 else packed
    weight = levels * tensors["state.scale"][:, None]
    bias = tensors["state.bias"] / BIAS_GAIN
    if state.mix is not None:
        unmix = np.linalg.pinv(state.mix.numpy())
        weight = unmix @ weight
        bias = unmix @ bias
    for name, copies in (slots or {"shared": [list(range(len(bias)))]}).items():
        if name in state.rows:
            _load(state.rows[name], {"weight": weight[copies[0]], "bias": bias[copies].mean(axis=0)})


def _under(tensors: Mapping[str, np.ndarray], prefix: str) -> dict[str, np.ndarray]:
    return {name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)}


def _load(module: nn.Module, arrays: Mapping[str, np.ndarray]) -> None:
    module.load_state_dict({name: torch.tensor(array, dtype=torch.float32) for name, array in arrays.items()})


def with_earlier(study: Study, privacy: dict[str, Any]) -> dict[str, Any]:
    """Return a study's finished statement, covering any earlier model too."""
    earlier = earlier_model(study)
    if not earlier:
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
    caveats = [f"was {_PASSED_ON[name]}" for name in inherited_facts(study)]
    if earlier.privacy.get("guarantee") is not True:
        caveats.append("has no DP guarantee")
    return [f"The earlier model, {_name(earlier)}, {text}. That passes to the new one." for text in caveats]


def described(study: Study, earlier: Packed) -> str:
    """Say which model a study starts from, and which of its heads."""
    shared = [task for task in study.task_names if task in earlier.settings.tasks]
    heads = f"with its heads for {', '.join(shared)}" if shared else "which has none of these tasks"
    return f"{_name(earlier)}, SHA-256 {earlier.digest[:16]}, {heads}"


def _name(earlier: Packed) -> str:
    return "".join(filter(str.isprintable, str(earlier.about.get("study", "unnamed"))))[:100]
