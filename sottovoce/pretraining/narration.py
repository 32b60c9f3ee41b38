"""Synthetic English speech, so that the encoder hears more words than a small acted corpus holds."""

from collections.abc import Iterator

import numpy as np
import soxr

from sottovoce.audio.frontend import SAMPLE_RATE, Floats
from sottovoce.corpora.cohort import Sex
from sottovoce.models.downloads import fetching, optional_module

# Piper voices, by speaker: the sex of the voice and its file on the model hub.
VOICES: dict[str, tuple[Sex, str]] = {
    "piper-ljspeech": ("female", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
    "piper-john": ("male", "en/en_US/john/medium/en_US-john-medium.onnx"),
}
_WHO = (
    "I|We|My sister|The neighbour|Your uncle|Nobody|A stranger|The children|Our teacher|She|They|That judge"
)
_DID = (
    "painted|measured|hid|borrowed|chose|washed|dropped|will carry|never touched|should weigh|photographed|"
    "quietly moved|couldn't find|just bought|always enjoyed|threw out"
)
_WHAT = (
    "the yellow boat|six old spoons|a huge orange|both violins|this leather book|some fresh cheese|"
    "the wrong key|a thin rope|every toy|the broken window|her usual chair|those garden tools"
)
_WHEN = (
    ".|?|!| again.| on Thursday.| after lunch?| by the river.| last night!| for a while.| in June?| somehow."
)


def narrate(speaker: str, count: int, rng: np.random.Generator) -> Iterator[Floats]:
    """Yield ``count`` made-up sentences, spoken by one of ``VOICES`` at varied paces."""
    piper = optional_module("piper", extra="pretrain")
    hub = optional_module("huggingface_hub", extra="pretrain")
    with fetching(f"the voice {speaker}"):
        hub.hf_hub_download("rhasspy/piper-voices", VOICES[speaker][1] + ".json")
        voice = piper.PiperVoice.load(hub.hf_hub_download("rhasspy/piper-voices", VOICES[speaker][1]))
    for _ in range(count):
        who, did, what, when = (rng.choice(part.split("|")) for part in (_WHO, _DID, _WHAT, _WHEN))
        style = piper.SynthesisConfig(length_scale=rng.uniform(0.8, 1.5), noise_scale=rng.uniform(0.5, 1))
        spoken = list(voice.synthesize(f"{who} {did} {what}{when}", style))
        samples = np.concatenate([part.audio_float_array for part in spoken])
        yield soxr.resample(samples, spoken[0].sample_rate, SAMPLE_RATE)
