"""Where a simulation runs. None of it is part of the study, since none of it changes the result."""

import importlib.util
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sottovoce.errors import SottovoceError


@dataclass(frozen=True, kw_only=True)
class Engine:
    """``plugins`` are the files of objectives that Ray's processes must run for themselves.

    ``federate`` takes the place of ``federate_on_ray`` where Flower has already started Ray.
    """

    ray: bool = False
    device: str = "cpu"
    plugins: tuple[Path, ...] = ()
    federate: Callable[..., Any] | None = None


LOCAL = Engine()


def choose_engine(name: str, device: str, plugins: tuple[Path, ...]) -> Engine:
    """Refuse, before any work is done, what this machine cannot do."""
    import torch

    if name not in ("local", "ray"):
        raise SottovoceError(f"The engine must be local or ray, not {name}.")
    if device not in ("cpu", "cuda", "auto"):
        raise SottovoceError(f"The device must be cpu, cuda or auto, not {device}.")
    has_cuda = device != "cpu" and torch.cuda.is_available()
    if device == "cuda" and not has_cuda:
        raise SottovoceError(
            "--device cuda: torch finds no CUDA device. Check its driver, or use --device auto."
        )
    if name == "ray":
        _refuse_without_ray()
    return Engine(
        ray=name == "ray", device="cuda" if has_cuda else "cpu", plugins=tuple(p.absolute() for p in plugins)
    )


def on_a_cluster() -> bool:
    """Say whether the user has named a running Ray cluster."""
    return os.environ.get("RAY_ADDRESS", "local") not in ("", "local")


def _refuse_without_ray() -> None:
    if importlib.util.find_spec("ray") is None:
        raise SottovoceError('--engine ray: Ray is not installed. In the checkout, run: pip install ".[ray]"')
    if not on_a_cluster():
        from sottovoce.simulations.network_namespace import require_network_namespace

        require_network_namespace()
