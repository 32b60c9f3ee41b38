"""Every architecture at a small size, and a loss that reaches all of its weights."""

import pytest
import torch

from sottovoce.models.encoders.registry import build_backbone

COLUMNS = {"mel": 40, "raw": 320, "wav2vec2": 48, "compare16": 130}
FRAMES = 13
every_architecture = pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("whisper-tiny", "mel"),
        ("whisper-clinical", "mel"),
        ("compact", "mel"),
        ("mobilenetv3", "mel"),
        ("transformer", "mel"),
        ("cnn-lstm", "mel"),
        ("cnn-lstm", "raw"),
        ("ecapa-tdnn", "mel"),
        ("ecapa-tdnn", "raw"),
        ("lstm", "compare16"),
        ("lstm", "wav2vec2"),
    ],
)


def build(name, kind, frames=FRAMES):
    return build_backbone(name, input=kind, frames=frames, columns=COLUMNS[kind])


def loss(encoded):
    return encoded.embedding.sin().mean() + encoded.steps.sin().mean()


def flat(gradients):
    return torch.cat([gradient.flatten() for gradient in gradients])
