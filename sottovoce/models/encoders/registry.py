"""Every encoder by name: how it is built and exported, what it takes, and its public weights.

Code is named here and imported only when it is used, so that a study can be checked without loading torch.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from sottovoce.audio.frontend import FrontEnd
from sottovoce.errors import SottovoceError

WAVEFORM_STRIDE = 512  # samples between the filters of an encoder that takes the waveform
_MODELS = Path(__file__).parents[1]


@dataclass(frozen=True)
class ShippedFile:
    """Public weights that come with the package. New weights come under a new encoder's name."""

    name: str
    sha256: str
    credits: tuple[str, ...] = ()  # for the model card

    @property
    def path(self) -> Path:
        """Where it is installed."""
        return _MODELS / self.name


@dataclass(frozen=True, kw_only=True)
class EncoderSpec:
    """One encoder.

    Args:
        builder: As ``module:name`` under ``models``, what makes it from an input's kind and columns.
        inputs: The kinds of input that it takes. A device computes only log-mels.
        shortest: Its shortest window, in frames or, for a waveform, in strides of its filters.
        exporter: Likewise, what writes it into a ``.tflite`` graph. Without one, it cannot go to a device.
        weights: The files that ``weights: public`` means. A later file's tensors replace an earlier one's.
        caches_embeddings: It is costly, so while it is frozen its output is kept in the feature cache.
    """

    builder: str
    inputs: tuple[str, ...] = ("mel",)
    shortest: int = 1
    exporter: str | None = None
    weights: tuple[ShippedFile, ...] = ()
    caches_embeddings: bool = False

    def build(self, kind: str, columns: int) -> Any:
        """Return the ``Backbone``, with random weights."""
        encoder = _imported(self.builder)(kind, columns)
        encoder.spec = self
        return encoder

    def write_graph(self, graph: Any, encoder: Any) -> Any:
        """Add the encoder's operators to a graph, and return the value whose mean is the embedding."""
        return _imported(str(self.exporter))(graph, encoder)


# Every study also takes its speaker model and its sentence bank from this file.
COMPACT = ShippedFile(
    "public.safetensors",
    "22950a26e3cf0ce558a856d726efc7c1a7459f601ddff7a4d1b2b8d126f04a33",
    (
        "Berlin EmoDB, by Burkhardt, Paeschke, Rolfes, Sendlmeier and Weiss (2005), CC0 1.0",
        "Background sounds of ESC-10, by Piczak (2015), CC0 clips of a CC BY 3.0 set",
        "Synthetic speech from Piper's ljspeech and john voices, MIT",
        "Whisper-tiny, by OpenAI, Apache-2.0",
        "Resemblyzer, by Corentin Jemine, Apache-2.0",
        "all-mpnet-base-v2, by Sentence Transformers, Apache-2.0",
    ),
)
_WHISPER_TINY = ShippedFile(
    "whisper-tiny.safetensors",
    "a9b6487703ad346335837f56454ccffa3f5bb0150bf9a2878de0443808dc79e2",
    (
        "LibriSpeech, by Panayotov, Chen, Povey and Khudanpur (2015), CC BY 4.0",
        "speechocean762, by Zhang and colleagues (2021), CC BY 4.0",
        *COMPACT.credits,
    ),
)
_CLINICAL_READOUT = ShippedFile(
    "whisper-clinical.safetensors", "2a11b3e126ea018980dedbc85d246e057d6b8103429f59b9c1f36655be9e191b"
)
# It reads the output of whisper-tiny, in place of the agitation head in that file.
AGITATION_HEAD = ShippedFile(
    "agitation-head.safetensors",
    "4fd02418cbc50b6cdf45530bffed891f120d504ad2c698ba8c1111cee8ff980a",
    ("BanglaSER, by Das, Islam, Ahmed, Islam, Shatabda and Islam (2022), CC BY 4.0",),
)

_FRAMES = ("mel", "wav2vec2", "compare16")
ENCODERS = {
    "whisper-tiny": EncoderSpec(
        builder="encoders.whisper:WhisperTiny.for_input",
        shortest=2,
        exporter="tflite.whisper:whisper_embedding",
        weights=(_WHISPER_TINY,),
        caches_embeddings=True,
    ),
    "whisper-clinical": EncoderSpec(
        builder="encoders.whisper:WhisperClinical.for_input",
        shortest=2,
        exporter="tflite.whisper:whisper_embedding",
        weights=(_WHISPER_TINY, _CLINICAL_READOUT),
        caches_embeddings=True,
    ),
    "compact": EncoderSpec(
        builder="encoders.compact:Compact.for_input",
        shortest=4,
        exporter="tflite.encoder:compact_steps",
        weights=(COMPACT,),
    ),
    "mobilenetv3": EncoderSpec(
        builder="encoders.mobilenet:MobileNetV3.for_input", exporter="tflite.encoder:mobilenet_steps"
    ),
    "transformer": EncoderSpec(builder="encoders.transformer:Transformer.for_input", inputs=_FRAMES),
    "cnn-lstm": EncoderSpec(builder="encoders.recurrent:cnn_lstm", inputs=(*_FRAMES, "raw"), shortest=3),
    "ecapa-tdnn": EncoderSpec(
        builder="encoders.ecapa:EcapaTdnn.for_input", inputs=(*_FRAMES, "raw"), shortest=2
    ),
    "lstm": EncoderSpec(builder="encoders.recurrent:wide_lstm", inputs=_FRAMES, shortest=3),
    # For this one, the log-mels only say where the speech is.
    "pretrained": EncoderSpec(builder="encoders.pooled:Pooled.for_input"),
}
SHIPPED_FRONT_END = FrontEnd()  # every shipped file was trained on it


def build_backbone(name: str, *, input: str, frames: int, columns: int) -> Any:
    """Return an untrained encoder for windows of (frames, columns) of this input."""
    check_encoder(name, input=input, frames=frames, columns=columns)
    return ENCODERS[name].build(input, columns)


def check_encoder(name: str, *, input: str, frames: int, columns: int) -> None:
    """Raise unless there is such an encoder and it can take these windows."""
    if name not in ENCODERS:
        raise SottovoceError(
            f"There is no backbone called {name!r}. Set model.backbone to one of: {', '.join(ENCODERS)}."
        )
    spec = ENCODERS[name]
    if input not in spec.inputs:
        able = [other for other in ENCODERS if input in ENCODERS[other].inputs]
        alternative = f", or model.backbone to {' or '.join(able)}" if able else ""
        raise SottovoceError(
            f"The {name} backbone cannot take the input {input!r}. "
            f"Set front_end.input to {' or '.join(spec.inputs)}{alternative}."
        )
    if columns < 1:
        raise SottovoceError(
            f"A frame of {input} input has {columns} columns. Give the front end at least 1."
        )
    shortest = -(-spec.shortest * WAVEFORM_STRIDE // columns) if input == "raw" else spec.shortest
    if frames < shortest:
        raise SottovoceError(
            f"A window of {frames} frames is too short for the {name} backbone on {input} input. "
            f"Set front_end.window_frames to {shortest} or more."
        )


def shipped_digests(backbone: str) -> str:
    """Return the SHA-256 of every shipped file that a study of this encoder uses, as an offer pins them."""
    own = ENCODERS[backbone].weights if backbone in ENCODERS else ()
    return " ".join(file.sha256 for file in dict.fromkeys((COMPACT, *own)))


def _imported(name: str) -> Callable[..., Any]:
    return resolve_name(f"sottovoce.models.{name}")
