"""Builds the device's speaker model from Resemblyzer's weights and public speech.

python -m sottovoce.pretraining.speaker SOUNDS EMODB SPEECHOCEAN LIBRISPEECH
"""

import argparse
import csv
import json
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors import numpy as safetensors
from scipy.linalg import eigh
from scipy.ndimage import gaussian_filter1d, maximum_filter1d

from sottovoce.audio.decode import audio_files, decode
from sottovoce.audio.frontend import SAMPLE_RATE, Floats
from sottovoce.audio.vad import voiced_chunks
from sottovoce.edge.inference import TICK_SAMPLES
from sottovoce.edge.speaker import (
    FRAMING,
    LAYERS,
    WEIGHTS,
    WIDTH,
    SpeakerEncoder,
    input_power,
    reverberant,
    spans,
    unit,
)
from sottovoce.models.speakers import Resemblyzer
from sottovoce.models.tflite.graph import Graph, Value, options
from sottovoce.models.tflite.operators import arithmetic
from sottovoce.storage.files import write_atomically

_ADULT_YEARS = 18
_SEGMENTS_A_SPEAKER = 6  # of one who acts no emotions
_SHORTEST_SAMPLES = SAMPLE_RATE
_AXES, _SHRINKAGE = 40, 10
_CREDIT = (
    "The network is Resemblyzer's (Resemble AI, Apache-2.0), with its weights rounded to INT8. The rest was "
    "fitted on EmoDB (CC0), speechocean762 and LibriSpeech (CC BY 4.0), with sounds from ESC-10 (CC0 clips)."
)


@dataclass(frozen=True, eq=False)
class PublicSegment:
    """Resemblyzer's embeddings of one public segment."""

    corpus: int
    speaker: str
    sex: str
    emotion: str  # empty unless the corpus is acted
    ways: Floats  # (ways, 256): as recorded; in a room; and, if there are four, each with a raised voice


def network_tensors() -> dict[str, np.ndarray]:
    """Return all of the model but its projection."""
    network = Resemblyzer()
    weights = {name: values.numpy() for name, values in network.state_dict().items()}
    return {
        "step": np.frombuffer(_lstm_step(weights), np.uint8),
        "bank": network.bank.contiguous().numpy(),
        "weight": weights["linear.weight"],
        "bias": weights["linear.bias"],
    }


def _lstm_step(weights: Mapping[str, Floats]) -> bytes:
    """Return a graph from a frame and the state to the next state: each layer's cell, then its output."""
    graph = Graph((1, FRAMING.mels + 2 * LAYERS * WIDTH))

    def part(value: Value, first: int, size: int = WIDTH) -> Value:
        return graph.apply("SLICE", [value, graph.integers([0, first]), graph.integers([1, size])], (1, size))

    def joined(*values: Value) -> Value:
        shape = 1, sum(value.shape[1] for value in values)
        return graph.apply("CONCATENATION", values, shape, options("Concatenation", axis=1))

    def dense(value: Value, weight: Value, bias: Floats) -> Value:
        table = options("FullyConnected", asymmetricQuantizeInputs=True)
        return graph.apply("FULLY_CONNECTED", [value, weight, graph.floats(bias)], (1, len(bias)), table)

    below, states = part(graph.input, 0, FRAMING.mels), []
    for layer in range(LAYERS):
        cell, hidden = (part(graph.input, FRAMING.mels + (2 * layer + n) * WIDTH) for n in (0, 1))
        inward, onward, *biases = (
            weights[f"lstm.{name}_l{layer}"] for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
        )
        # INT8 weights make the runtime round the input too, which mel powers span too much for.
        driven = dense(below, graph.int8(inward, (0, 1)) if layer else graph.floats(inward), biases[0])
        gates = arithmetic(graph, "Add", driven, dense(hidden, graph.int8(onward, (0, 1)), biases[1]))
        admit, keep, news, show = (
            graph.apply(name, [part(gates, at * WIDTH)], (1, WIDTH))
            for at, name in enumerate(("LOGISTIC", "LOGISTIC", "TANH", "LOGISTIC"))
        )
        kept, admitted = arithmetic(graph, "Mul", keep, cell), arithmetic(graph, "Mul", admit, news)
        cell = arithmetic(graph, "Add", kept, admitted)
        below = arithmetic(graph, "Mul", show, graph.apply("TANH", [cell], cell.shape))
        states.append(joined(cell, below))
    return graph.to_bytes(joined(*states))


def public_segments(
    manifests: Sequence[Path], sounds: Path, model: SpeakerEncoder
) -> Iterator[PublicSegment]:
    """Embed adults' speech in each of four ways."""
    rng, taken = np.random.default_rng(0), Counter[str]()
    noises = [np.concatenate(list(decode(path))) for path in audio_files(sounds)]
    for corpus, manifest in enumerate(manifests):
        for row in csv.DictReader(manifest.read_text().splitlines()):
            speaker, emotion = row["participant"], row.get("emotion", "")
            if float(row.get("age") or _ADULT_YEARS) < _ADULT_YEARS:
                continue
            for samples in _segments_of(manifest.parent / row["path"]):
                if taken[speaker] >= _SEGMENTS_A_SPEAKER and not emotion:
                    break
                taken[speaker] += 1
                plain, far, also_far = map(
                    input_power, (samples, *(_in_a_room(samples, noises, rng) for _ in range(2)))
                )
                powers = plain, far, _raised(plain, rng), _raised(also_far, rng)
                yield PublicSegment(
                    corpus, speaker, row["sex"], emotion, np.array(list(map(model.raw, powers)))
                )


def acted_segments(
    manifests: Sequence[Path], sounds: Path, model: SpeakerEncoder, emotions: Collection[str]
) -> Iterator[PublicSegment]:
    """Embed the speech of some emotions, as recorded and in a room."""
    rng = np.random.default_rng(0)
    noises = [np.concatenate(list(decode(path))) for path in audio_files(sounds)]
    for corpus, manifest in enumerate(manifests):
        for row in csv.DictReader(manifest.read_text().splitlines()):
            if row["emotion"] not in emotions:
                continue
            for samples in _segments_of(manifest.parent / row["path"]):
                ways = [model.raw(input_power(way)) for way in (samples, _in_a_room(samples, noises, rng))]
                yield PublicSegment(corpus, row["participant"], row["sex"], row["emotion"], np.array(ways))


def _segments_of(path: Path) -> Iterator[Floats]:
    samples = np.concatenate(list(decode(path)))
    for at in range(0, len(samples), TICK_SAMPLES):
        tick = samples[at : at + TICK_SAMPLES]
        found = spans(voiced_chunks(tick), len(tick))
        yield from (tick[first:end] for first, end in found if end - first >= _SHORTEST_SAMPLES)


def _in_a_room(sound: Floats, noises: Sequence[Floats], rng: np.random.Generator) -> Floats:
    """Add a synthetic echo, an everyday sound and a microphone's uneven response."""
    degraded = reverberant(sound, rng)
    noise = np.resize(np.roll(noises[int(rng.integers(len(noises)))], rng.integers(TICK_SAMPLES)), len(sound))
    degraded += noise * (degraded.std() / (noise.std() + 1e-9) * 10 ** (-rng.uniform(7, 30) / 20))
    octaves = np.log2(np.fft.rfftfreq(len(sound), 1 / SAMPLE_RATE).clip(min=50) / 1000)
    decibels = np.interp(octaves, np.linspace(-4.3, 3, 8), rng.normal(0, 2, 8)) + rng.normal() * octaves
    return np.fft.irfft(np.fft.rfft(degraded) * 10 ** (decibels / 20), len(sound)).astype(np.float32)


def _raised(power: Floats, rng: np.random.Generator) -> Floats:
    """Move the harmonics up under the same formants, and weaken the lowest, as vocal effort does."""
    effort, bins, level = rng.uniform(0.2, 1), np.arange(power.shape[1]), np.log(power + power.max() * 1e-9)
    formants = gaussian_filter1d(maximum_filter1d(level, 5, axis=1), 2.5, axis=1)
    place = bins / (1 + effort * rng.uniform(0.3, 0.9))
    lower, share = place.astype(int), place % 1
    harmonics = (level - formants)[:, lower] * (1 - share) + (level - formants)[:, lower + 1] * share
    tilt = effort * rng.uniform(1, 3.5) * np.interp(bins, (5, 20, 70, 200), (-1, -0.2, 0.2, 0))
    return np.exp(formants + harmonics + tilt).astype(np.float32)


def fitted(segments: Sequence[PublicSegment]) -> dict[str, Floats]:
    """Return the projection, by linear discriminant analysis, and the cohort for score normalisation.

    It keeps what tells the speakers of one corpus apart, and not what a room or a raised voice changes.
    """
    people: dict[tuple[int, str], list[Floats]] = {}
    for one in segments:
        people.setdefault((one.corpus, one.speaker), []).append(one.ways)
    corpus, ways = np.array([key[0] for key in people]), [np.array(rows) for rows in people.values()]
    means = np.array([rows.mean(axis=0) for rows in ways])
    centres = np.array([means[corpus == one].mean(axis=(0, 1)) for one in np.unique(corpus)])
    between = np.cov((means.mean(axis=1) - centres[corpus]).T)
    within = np.cov(np.concatenate([(rows - rows.mean(axis=(0, 1))).reshape(-1, WIDTH) for rows in ways]).T)
    axes = eigh(between, within + _SHRINKAGE * np.eye(WIDTH) * within.diagonal().mean())[1][:, -_AXES:]
    cohort = unit((means[:, :2].reshape(-1, WIDTH) - centres.mean(axis=0)) @ axes)
    tensors = {"mean": centres.mean(axis=0), "projection": axes, "cohort": cohort}
    return {name: np.ascontiguousarray(values, np.float32) for name, values in tensors.items()}


def write(tensors: dict[str, np.ndarray], out: Path, credit: str = _CREDIT) -> None:
    """Store the model, with its credits."""
    write_atomically(
        out, safetensors.save(tensors, {"sottovoce": json.dumps({"version": 1, "credit": credit})})
    )


def main() -> None:
    """Build the model, and write it into the package."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sounds", type=Path, help="a folder of everyday sounds")
    parser.add_argument("manifests", type=Path, nargs="+", help="PUBLIC speech")
    parser.add_argument("--out", type=Path, default=WEIGHTS)
    arguments, network = parser.parse_args(), network_tensors()
    segments = list(public_segments(arguments.manifests, arguments.sounds, SpeakerEncoder(network)))
    write(network | fitted(segments), arguments.out)


if __name__ == "__main__":
    main()
