"""A whole seven-site study beside a script that joins Flower's simulation engine to Opacus."""

import subprocess
import time
import zipfile
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from safetensors import numpy as safetensors

from sottovoce.bench.federations import SITES, Federation
from sottovoce.bench.measuring import Measured, NoPeerError, check_same, require
from sottovoce.errors import SottovoceError
from sottovoce.simulations.network_namespace import ray_process, require_network_namespace

_SECONDS_A_PERSON = 70  # about the 64 windows that a round takes from each
_COMPARED = ("adapter.down", "state.bias")  # what a bundle holds unrounded
_TOLERANCE = 0.02  # a last-bit difference can flip a rounded code in some round
_PEERS = {"study_vs_flower_opacus": "features", "study_vs_flower_opacus_cached_encoder": "embeddings"}


def measure_study(*, people_a_site: int = 20, rounds: int = 40) -> Measured:
    """Time the default study from each program's start to its end, on warm features."""
    require("ray", "Ray")
    try:
        require_network_namespace()
    except SottovoceError as error:
        raise NoPeerError(str(error)) from error
    with TemporaryDirectory(prefix="ray-", dir="/tmp", ignore_cleanup_errors=True) as scratch:
        federation = Federation(Path(scratch))
        federation.write(people=SITES * people_a_site, seconds=_SECONDS_A_PERSON, rounds=rounds)
        ours = federation.simulate().seconds
        with zipfile.ZipFile(federation.folder / "run/model.sottovoce") as bundle:
            learnt = safetensors.load(bundle.read("heads-0.safetensors"))
        theirs = {cached: _peer(federation, cached, learnt) for cached in _PEERS.values()}
    return Measured(
        {key: theirs[cached] / ours for key, cached in _PEERS.items()},
        {"ours_seconds": ours} | {f"caching_{cached}_seconds": seconds for cached, seconds in theirs.items()},
    )


def _peer(federation: Federation, cached: str, learnt: dict[str, np.ndarray]) -> float:
    folder, started = federation.folder, time.perf_counter()
    with (folder / "peer.log").open("w+") as log:
        streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        with ray_process("sottovoce.bench.study_peer", str(folder), cached, **streams) as process:
            status, seconds = process.wait(), time.perf_counter() - started
    if status:
        raise SottovoceError(
            f"The Flower and Opacus script failed: {(folder / 'peer.log').read_text()[-1500:]}"
        )
    start, end = (safetensors.load_file(folder / f"{name}.safetensors") for name in ("start", "end"))
    for name in _COMPARED:  # the public start is the same on both sides, so only the change counts
        changes = learnt[name] - start[name], end[name] - start[name]
        check_same(f"The script's {name}", *changes, tolerance=_TOLERANCE)
    return seconds
