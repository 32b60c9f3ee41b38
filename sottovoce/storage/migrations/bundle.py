"""Bundle manifests of versions 1 and 2. A bundle is signed, so it is upgraded only in memory."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

Tensors = Mapping[str, np.ndarray]

_STATE_VALUES = 32
# Release 0.1.0 gave only the names of its two tasks.
_FIRST_TASKS = {
    "agitation": {"kind": "score", "name": "agitation", "column": "agitation", "range": [0.0, 4.0]},
    "depression": {"kind": "binary", "name": "depression", "column": "depression"},
}


def upgrade_manifest(manifest: Mapping[str, Any], tensors: Tensors) -> dict[str, Any]:
    """Return a manifest as version 3 has it.

    ``front_end`` must stay as it is. It is part of the encoder's digest, by which a device finds its wearer's
    onboarding.

    Args:
        tensors: The heads of the bundle's first member.
    """
    upgraded = dict(manifest)
    if manifest["version"] >= 3:
        return upgraded
    heads = dict(manifest["heads"])
    names = heads.pop("tasks")
    del heads["trait_noise"]  # it changed nothing that any command gave out
    upgraded["heads"] = heads
    if "tasks" not in manifest:
        upgraded["tasks"] = [_FIRST_TASKS[name] for name in names]
    upgraded.setdefault("wearer_check", False)
    upgraded["architecture"] = _architecture(manifest, names, tensors)
    return upgraded


def _architecture(manifest: Mapping[str, Any], tasks: Sequence[str], tensors: Tensors) -> dict[str, Any]:
    """Work out from the weights what these versions did not state."""
    backbone = manifest["about"].get("model", {}).get("backbone", "compact")
    hidden_widths = [len(bias) for name, bias in tensors.items() if name.endswith(".hidden.bias")]
    copies = _narrow_copies(tasks, tensors)
    return {
        "backbone": "pretrained" if "pretrained" in manifest else backbone,
        "adapter_rank": len(tensors["adapter.down"]),
        "code": "narrow" if copies else "shared",
        "code_values": copies or 1,
        "code_rank": _STATE_VALUES,  # rounding hides any lower rank
        "head_width": max(hidden_widths, default=0),
    }


def _narrow_copies(tasks: Sequence[str], tensors: Tensors) -> int:
    """Return how many values each score has in a narrow code, or 0 if the code is shared.

    In a narrow code, the copies of a score have the same weights, and no other task's head reads them.
    """
    heads = [tensors[f"heads.{task}.direct.weight"] for task in tasks]
    outputs = sum(len(head) for head in heads)
    live = np.flatnonzero(tensors["state.live"])
    if not outputs or len(live) % outputs:
        return 0
    places = live.reshape(-1, outputs)
    weights = tensors["state.weight"][places]
    if (weights != weights[0]).any():
        return 0
    first = 0
    for head in heads:
        own = places[:, first : first + len(head)]
        if np.delete(head, own.ravel(), axis=1).any():
            return 0
        first += len(head)
    return len(places)
