"""Fits the public agitation head to acted speech from several studios, heard near and across a room.

python -m sottovoce.pretraining.agitation EMODB BANGLASER --out FILE
"""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from scipy.optimize import minimize
from scipy.special import expit

from sottovoce.audio.frontend import Floats
from sottovoce.audio.rooms import across_a_room
from sottovoce.models.encoders.base import WIDTH
from sottovoce.models.encoders.registry import SHIPPED_FRONT_END
from sottovoce.models.heads import BIAS_GAIN
from sottovoce.models.inputs import study_input
from sottovoce.models.inputs.mel import EncodedMel
from sottovoce.models.public import PublicWeights, public_weights, write_public_weights
from sottovoce.pretraining.crops import corpus_clips
from sottovoce.pretraining.voices import crop_views
from sottovoce.progress import SILENT
from sottovoce.resolver import load_study
from sottovoce.tasks import AGITATION

_ROW = f"model.state.rows.{AGITATION.name}"
# The emotions that are most often taken for anger count this many times.
_AROUSED = ("happiness", "surprise")
_AROUSED_WEIGHT = 3.0
# A few dozen actors must not settle the weights, so a ridge holds them near whisper-tiny's own head. That
# head is scaled up first, since the noise at the sites moves a larger head relatively less.
_RIDGE = 0.1
_PRIOR_SCALE = 1.4


@dataclass(frozen=True, eq=False)
class Studio:
    """The labelled clips of one corpus."""

    embeddings: Floats  # (clips, 2, 128): near, and across a room
    shares: Floats  # agitation, from 0 to 1
    emotions: list[str | None]


def encoded_studio(corpus: Path) -> Studio:
    """Encode one crop of each labelled clip with the default encoder."""
    model_input = study_input(load_study({"model": {"agitation_head": "emodb"}}))
    assert isinstance(model_input, EncodedMel)
    rng = np.random.default_rng(0)
    clips = [clip for clip in corpus_clips(corpus, SILENT)[1] if AGITATION.name in clip.shares]
    embeddings = []
    for clip in clips:
        near = crop_views(clip, 1.0, False, (), rng)[0]
        embeddings.append(model_input.encode(np.stack([near, across_a_room(near, SHIPPED_FRONT_END, rng)])))
    return Studio(
        embeddings=np.array(embeddings),
        shares=np.array([clip.shares[AGITATION.name] for clip in clips], np.float32),
        emotions=[clip.emotion for clip in clips],
    )


def agitation_head(studios: Sequence[Studio]) -> PublicWeights:
    """Fit a logistic regression in which the studios count equally.

    Each studio has its own intercept, so that the weights need not tell microphones apart.
    """
    prior = _PRIOR_SCALE * public_weights("public", "whisper-tiny").tensors[f"{_ROW}.weight"][0].numpy()
    embeddings = np.concatenate([studio.embeddings.reshape(-1, WIDTH) for studio in studios])
    memberships = np.repeat(np.eye(len(studios)), [2 * len(studio.shares) for studio in studios], axis=0)
    inputs = np.hstack([embeddings, memberships])
    shares = np.concatenate([studio.shares for studio in studios]).repeat(2)
    importance = np.concatenate([_importance(studio) for studio in studios]).repeat(2) / (2 * len(studios))

    def loss_and_gradient(weights: np.ndarray) -> tuple[float, np.ndarray]:
        logits = inputs @ weights
        change = np.append(weights[:WIDTH] - prior, np.zeros(len(studios)))
        loss = importance @ (np.logaddexp(0, logits) - logits * shares) + _RIDGE * change @ change
        return loss, inputs.T @ (importance * (expit(logits) - shares)) + 2 * _RIDGE * change

    fitted = minimize(loss_and_gradient, np.zeros(inputs.shape[1]), jac=True, method="L-BFGS-B").x
    tensors = {
        f"{_ROW}.weight": torch.tensor(fitted[None, :WIDTH]),
        f"{_ROW}.bias": torch.tensor([fitted[WIDTH:].mean() / BIAS_GAIN]),
    }
    provenance = {"backbone": "whisper-tiny", "clips": [len(studio.shares) for studio in studios]}
    return PublicWeights(tensors, SHIPPED_FRONT_END, provenance)


def _importance(studio: Studio) -> np.ndarray:
    """Return each clip's weight. They add up to 1."""
    weights = np.array([_AROUSED_WEIGHT if emotion in _AROUSED else 1.0 for emotion in studio.emotions])
    return weights / weights.sum()


def main() -> None:
    """Fit the head, and write it."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("manifests", type=Path, nargs="+", help="PUBLIC speech, one manifest for each studio")
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()
    studios = [encoded_studio(manifest) for manifest in arguments.manifests]
    write_public_weights(agitation_head(studios), arguments.out)


if __name__ == "__main__":
    main()
