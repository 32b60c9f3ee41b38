from types import SimpleNamespace

import numpy as np
import pytest
import torch

from sottovoce.audio.frontend import FrontEnd, mel_bank
from sottovoce.errors import SottovoceError
from sottovoce.models.encoders.whisper import HIDDEN, MODEL
from sottovoce.models.quantize import rounded_weight, weight_levels
from sottovoce.pretraining.readout import Spread, _whitening
from sottovoce.pretraining.whisper import _bands, _gptq, converted
from tests.support.tiny_models import WHISPER_TINY, save_tiny

transformers = pytest.importorskip("transformers", reason="the pretrain extra is not installed")


@torch.no_grad()
def test_the_converted_first_layer_gives_what_whispers_own_does(tmp_path):
    model = save_tiny("whisper", tmp_path, **WHISPER_TINY)
    published, heard = model.model.encoder, []
    for norm in (layer for layer in published.modules() if isinstance(layer, torch.nn.LayerNorm)):
        norm.weight.uniform_(0.5, 1.5), norm.bias.normal_(0, 0.2)
    model.save_pretrained(tmp_path)
    published.layers[0].fc2.register_forward_pre_hook(lambda _, inputs: heard.append(inputs[0]))
    windows = torch.randn(1, 96, 64)
    bands, offsets = _bands(transformers.WhisperFeatureExtractor().mel_filters, mel_bank(400, 64))
    frames = torch.nn.functional.pad(windows, (0, 0, 0, 1)).mT
    published(
        bands @ torch.nn.functional.interpolate(frames, 193, mode="linear", align_corners=True)[..., :192]
        + offsets[:, None]
    )
    ours = converted(str(tmp_path), FrontEnd()).activations(windows).values[0, :, MODEL : MODEL + HIDDEN]
    theirs = heard[0][0].unflatten(0, (-1, 2)).mean(dim=1)
    assert (ours - theirs)[1:].norm() < 0.03 * theirs[1:].norm()  # the two pad the first frame differently


def test_a_teacher_of_another_size_is_refused(tmp_path):
    save_tiny("whisper", tmp_path)
    with pytest.raises(SottovoceError, match="not of Whisper-tiny's size"):
        converted(str(tmp_path), FrontEnd())


def test_gptq_beats_plain_rounding_on_a_grid_that_the_export_keeps():
    torch.manual_seed(0)
    weight, inputs = (
        torch.randn(16, 64),
        torch.randn(500, 8) @ torch.randn(8, 64) + 0.1 * torch.randn(500, 64),
    )
    rounded = _gptq(weight, (inputs.T @ inputs).double())
    levels, scale = weight_levels(rounded, 8)
    plain = (weight / scale / 4).round() * 4 * scale
    assert (inputs @ (rounded - weight).T).norm() < 0.6 * (inputs @ (plain - weight).T).norm()
    np.testing.assert_allclose(rounded_weight(rounded, 8), rounded, atol=1e-6)
    assert ((levels % 4 == 0) | (levels.abs() == 127)).all()


def test_the_whitening_shrinks_what_tells_voices_and_channels_apart_and_stretches_emotions():
    torch.manual_seed(0)
    clips = [
        SimpleNamespace(speaker=SimpleNamespace(sex="f"), emotion=name) for name in ("calm", "angry") * 4
    ]
    values = torch.randn(200, len(clips), 1, 88).repeat(1, 1, 2, 1)  # voices, crops, views, values
    values[..., 0] += 3 * torch.randn(200, 1, 1)
    values[:, :, 1, 1] += torch.randn(200, len(clips))
    values[:, 1::2, :, 2] += 1
    values[..., 3] *= 5  # varies from crop to crop, and so seems to between voices with few crops
    gains = _whitening(Spread(values.flatten(0, 1), [SimpleNamespace(clips=clips)] * 200)).diag()
    voice, channel, emotion, crop = (gains[:4] / gains[4:].mean()).tolist()
    assert voice < 0.2 and channel < 0.3 and emotion > 2 and crop > 2 * voice
