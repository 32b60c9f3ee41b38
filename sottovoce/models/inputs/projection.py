"""From a pretrained encoder's width to the 128 values that the heads take.

The axes are fitted on synthetic voices, so they say nothing about anyone. They are centred, ordered by
variance and half-whitened, as the compact encoder's are. A fit differs in its last bits from machine to
machine, so one party makes it, and the others get it as the study's weights file.
"""

import hashlib
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np

from sottovoce.audio.frontend import SAMPLE_RATE, Floats
from sottovoce.corpora.synthetic.augment import augmented
from sottovoce.corpora.synthetic.voices import State, random_voice, speak
from sottovoce.errors import SottovoceError
from sottovoce.models.encoders.base import WIDTH
from sottovoce.models.inputs.networks import Description, PretrainedNetwork, load_network, pooled_states
from sottovoce.storage.formats import Format

Projection = dict[str, np.ndarray]  # ``mean``, ``matrix``, and ``known``: the network's answer to a chirp

_FORMAT = Format(
    version=1, cure="For the pretrained backbone, model.weights is a hub name, a folder or an earlier model."
)
_RECIPE = 1  # raise it whenever a fit would give other axes
_VOICES, _PARTS, _AT_ONCE = 256, 4, 8
_POWER = 0.25  # of an axis's variance, by which it is divided; 0.5 would whiten
_TOLERANCE = 0.01


def projection_file(model: Description, layer: int, samples: int, folder: Path) -> Path:
    """Return the file in ``folder`` with the axes for windows of this length. The first call fits them."""
    key = hashlib.sha256(f"{_RECIPE} {_VOICES} {model.identity} {layer} {samples}".encode()).hexdigest()
    if not (path := folder / f"projection-{key[:32]}.safetensors").exists():
        projection = _fitted(load_network(model, layer), samples)
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        _FORMAT.write_arrays(path, {"fitted_on": "synthetic voices"}, projection)
    return path


def read_projection(path: Path) -> Projection:
    """Return what ``projection_file`` stored."""
    with _FORMAT.read_arrays(path) as (_, arrays):
        return {name: arrays[name] for name in ("mean", "matrix", "known")}


def refuse_if_unsuited(projection: Projection, network: PretrainedNetwork, name: str) -> None:
    """Raise unless this network gives what the one that the axes were fitted to gave.

    The hash covers the weights. This covers the layer, the configuration and the library too.
    """
    shapes = {"mean": (network.width,), "matrix": (network.width, WIDTH), "known": (network.width,)}
    if not (
        {part: array.shape for part, array in projection.items()} == shapes
        and np.linalg.norm(_known(network) - projection["known"])
        <= _TOLERANCE * np.linalg.norm(projection["known"])
    ):
        raise SottovoceError(
            f"{name} does not give its known output for its known input here, so scores would be wrong. "
            "Check that its config.json and model.layer are those that the study began with."
        )


def _known(network: PretrainedNetwork) -> Floats:
    time = np.arange(SAMPLE_RATE // 4) / SAMPLE_RATE
    chirp = ((120 * time + 200 * time**2) % 1 - 0.5).astype(np.float32)
    return pooled_states(network, chirp[None], 1)[0, 0]


def _fitted(network: PretrainedNetwork, samples: int) -> Projection:
    voices, parts = _voices(samples), []
    while some := list(islice(voices, _AT_ONCE)):
        parts.append(pooled_states(network, np.array(some), _PARTS))
    states = np.concatenate(parts, dtype=np.float64)
    mean = states.mean(axis=(0, 1))
    # Parts of windows give more rows than whole ones, and vary in more of the ways that real speech does.
    axes = np.linalg.eigh(np.cov(states.reshape(-1, len(mean)).T))[1][:, ::-1][:, :WIDTH]
    centred = states.mean(axis=1) - mean
    variances = (centred @ axes).var(axis=0)
    order = np.argsort(-variances)[: np.count_nonzero(variances > 1e-8 * variances.max())]
    matrix = np.pad(axes[:, order] / variances[order] ** _POWER, ((0, 0), (0, WIDTH - len(order))))
    matrix *= np.where(matrix.max(axis=0) > -matrix.min(axis=0), 1, -1)  # the same signs on any machine
    fitted = {
        "mean": mean,
        "matrix": matrix / (centred @ matrix).std(),
        "known": _known(network),
    }
    return {name: array.astype(np.float32) for name, array in fitted.items()}


def _voices(samples: int) -> Iterator[Floats]:
    """Yield one window of each synthetic voice, in its own state, room and microphone."""
    rng = np.random.default_rng(0)
    for _ in range(_VOICES):
        agitation, depression = rng.uniform(0, (4, 1)) * (rng.random(2) < (0.6, 0.5))
        seconds = max(samples / SAMPLE_RATE * rng.uniform(0.6, 1.35), 1)
        clip = speak(random_voice(rng), State(agitation=agitation, depression=depression), seconds, rng)
        yield augmented(clip, speed=rng.uniform(0.85, 1.2), length=samples, noises=(), rng=rng)
