from pathlib import Path

import numpy as np
import pytest

from sottovoce.audio.frontend import FrontEnd, log_mel
from sottovoce.corpora.synthetic.bridge2ai import released_spectrogram

VECTORS = np.load(Path(__file__).with_name("torchaudio_vectors.npz"))
SAMPLES = VECTORS["samples"] / np.float32(32_768)


@pytest.mark.parametrize(("fft", "hop", "mels"), [(400, 320, 64), (512, 160, 80), (512, 160, 96)])
def test_log_mel_matches_torchaudio(fft, hop, mels):
    expected = 10 * np.log10(np.maximum(VECTORS[f"mel_power_{fft}_{hop}_{mels}"], 1e-24))
    ours = log_mel(SAMPLES, FrontEnd(fft_samples=fft, hop_samples=hop, mels=mels))
    np.testing.assert_allclose(ours, expected, atol=0.005)


def test_synthetic_spectrograms_follow_torchaudios_chain():
    np.testing.assert_allclose(released_spectrogram(SAMPLES), VECTORS["released"], atol=0.03)
