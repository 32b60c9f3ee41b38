"""Builds the sound classifier of ``audio.sound_types`` from public speech and synthetic sounds.

python -m sottovoce.pretraining.sound_types SOUNDS MANIFEST...
"""

import argparse
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import nn

from sottovoce.audio import vad
from sottovoce.audio.frontend import SAMPLE_RATE, Floats, FrontEnd, log_mel
from sottovoce.audio.sound_types import (
    BANDS,
    FORMAT,
    WEIGHTS,
    SoundClassifier,
    SoundType,
    envelope_change,
    loud_spectra,
    smoothed_bands,
)
from sottovoce.corpora.synthetic.augment import degraded
from sottovoce.corpora.synthetic.voices import State, random_voice, speak
from sottovoce.pretraining import sounds
from sottovoce.pretraining.crops import corpus_clips, noise_clips
from sottovoce.progress import SILENT

_SECONDS = 1.5
_COUNT = int(_SECONDS * SAMPLE_RATE)
_FRONT_ENDS = (  # the default, twice as often as each of the papers'
    FrontEnd(),
    FrontEnd(),
    FrontEnd(hop_samples=160, mels=80),
    FrontEnd(fft_samples=512, hop_samples=160, mels=96),
    FrontEnd(fft_samples=1024, hann_samples=1024, hop_samples=512, mels=40),
)
_SOURCES = {
    "speech": 0.35,
    "synthetic": 0.02,
    "vowel": 0.2,
    "tone": 0.2,
    "music": 0.1,
    "noise": 0.07,
    "clip": 0.06,
}
_CLEAN_SHARE = 0.35
_TELEPHONE_SHARE = 0.3  # of the others
_SPECTRA_AN_EXAMPLE = 12
_HIDDEN = 128
_BATCH = 256
_HELD_OUT_EVERY = 5  # of the speakers; the thresholds are set on them
_VOICES_REFUSED_PERCENT = 1.0  # of held-out speech, and of held-out vowels, at most


@dataclass(frozen=True, eq=False)
class Example:
    """One segment, and what it holds."""

    sound_type: SoundType
    segment: Floats
    front_end: FrontEnd


def random_example(speech: Sequence[Floats], noises: Sequence[Floats], rng: np.random.Generator) -> Example:
    """Draw a sound, and a channel. All types get the same channels, so the network cannot tell by those."""
    sound_type, sound = _random_sound(speech, noises, rng)
    sound = (sound / (np.abs(sound).max() + 1e-12)).astype(np.float32)
    if rng.random() > _CLEAN_SHARE:
        sound = degraded(sound, by_telephone=rng.random() < _TELEPHONE_SHARE, noises=noises, rng=rng)
    front_end = _FRONT_ENDS[rng.integers(len(_FRONT_ENDS))]
    return Example(sound_type, smoothed_bands(log_mel(sound, front_end), front_end), front_end)


def _random_sound(
    speech: Sequence[Floats], noises: Sequence[Floats], rng: np.random.Generator
) -> tuple[SoundType, sounds.Samples]:
    spoken = speech[int(rng.integers(len(speech)))]
    match rng.choice(list(_SOURCES), p=list(_SOURCES.values())):
        case "speech":
            return SoundType.SPEECH, _crop(spoken, rng)
        case "synthetic":
            return SoundType.SPEECH, speak(
                random_voice(rng), State(agitation=rng.uniform(0, 4)), _SECONDS, rng
            )
        case "vowel":
            return SoundType.VOWEL, sounds.held_vowel(spoken, _COUNT, rng)
        case "tone":
            return SoundType.OTHER, sounds.tone(_COUNT, rng)
        case "music":
            return SoundType.OTHER, sounds.music(_COUNT, rng)
        case "noise":
            return SoundType.OTHER, sounds.noise(_COUNT, rng)
    return SoundType.OTHER, _crop(noises[int(rng.integers(len(noises)))], rng)


def _crop(sound: Floats, rng: np.random.Generator) -> Floats:
    start = rng.integers(max(1, len(sound) - _COUNT))
    return sound[start : start + _COUNT]


def trained_network(examples: Sequence[Example], steps: int, rng: np.random.Generator) -> dict[str, Floats]:
    """Fit the network to tell a voice's spectra from any other sound's."""
    spectra = [rng.choice(loud_spectra(example.segment), _SPECTRA_AN_EXAMPLE) for example in examples]
    inputs = torch.from_numpy(np.concatenate(spectra))
    is_voice = torch.tensor([example.sound_type is not SoundType.OTHER for example in examples])
    targets = is_voice.repeat_interleave(_SPECTRA_AN_EXAMPLE).float()
    torch.manual_seed(int(rng.integers(2**31)))
    network = nn.Sequential(
        OrderedDict(
            first=nn.Linear(BANDS, _HIDDEN),
            first_relu=nn.ReLU(),
            second=nn.Linear(_HIDDEN, _HIDDEN),
            second_relu=nn.ReLU(),
            last=nn.Linear(_HIDDEN, 1),
        )
    )
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=steps)
    for _ in range(steps):
        rows = torch.randint(len(inputs), (_BATCH,))
        loss = nn.functional.binary_cross_entropy_with_logits(network(inputs[rows])[:, 0], targets[rows])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    return {name: tensor.numpy() for name, tensor in network.state_dict().items()}


def thresholds(network: dict[str, Floats], held_out: Sequence[Example]) -> dict[str, Floats]:
    """Return the logit that nearly every voice reaches, and the change that best parts speech from vowels."""
    classifier = SoundClassifier(network)
    logits = {}
    changes = {}
    for sound_type in (SoundType.SPEECH, SoundType.VOWEL):
        own = [example for example in held_out if example.sound_type is sound_type]
        logits[sound_type] = [classifier.voice_logit(example.segment) for example in own]
        changes[sound_type] = np.array([envelope_change(one.segment, one.front_end) for one in own])
    least_logit = min(np.percentile(own, _VOICES_REFUSED_PERCENT) for own in logits.values())
    candidates = np.linspace(0, 10, 201)[:, None]
    missed_speech = (changes[SoundType.SPEECH] < candidates).mean(axis=1)
    missed_vowels = (changes[SoundType.VOWEL] >= candidates).mean(axis=1)
    best_cut = candidates[np.argmin(missed_speech + missed_vowels), 0]
    return {
        "least voice logit": np.array(least_logit, np.float32),
        "most vowel change": np.array(best_cut, np.float32),
    }


def least_speech_change(speech: Sequence[Floats]) -> Floats:
    """Return the change that nearly all speech reaches as it was recorded.

    A patient's vowel can be less steady than the synthetic ones, so nothing under this is called speech.
    """
    front_end = FrontEnd()
    segments = [smoothed_bands(log_mel(sound[:_COUNT], front_end), front_end) for sound in speech]
    changes = [envelope_change(segment, front_end) for segment in segments]
    return np.array(np.percentile(changes, _VOICES_REFUSED_PERCENT), np.float32)


def build_classifier(
    manifests: Sequence[Path], noise_folder: Path, *, examples: int, steps: int
) -> dict[str, Floats]:
    """Return the classifier's tensors. The same arguments give the same tensors on one machine."""
    rng = np.random.default_rng(0)
    noises = [_without_silence(sound) for sound in noise_clips(noise_folder, SILENT)]
    training: list[Floats] = []
    held_out: list[Floats] = []
    for manifest in manifests:
        cohort, clips = corpus_clips(manifest, SILENT)
        held_out_ids = {person.id for person in cohort.participants[::_HELD_OUT_EVERY]}
        for clip in clips:
            speech = _speech_in(clip.samples)
            if len(speech) >= _COUNT // 2:
                (held_out if clip.speaker.id in held_out_ids else training).append(speech)
    network = trained_network([random_example(training, noises, rng) for _ in range(examples)], steps, rng)
    tested = [random_example(held_out, noises, rng) for _ in range(examples // _HELD_OUT_EVERY)]
    return network | thresholds(network, tested) | {"least speech change": least_speech_change(held_out)}


def _speech_in(samples: Floats) -> Floats:
    block = samples[: vad.BLOCK_SAMPLES]
    return block[np.repeat(vad.voiced_chunks(block), vad.CHUNK_SAMPLES)[: len(block)]]


def _without_silence(samples: Floats) -> Floats:
    """Drop the zeros with which a short sound is padded, and repeat the sound to fill a segment."""
    sound = samples[np.abs(samples) > 1e-5]
    return np.resize(sound, max(len(sound), _COUNT))


def main() -> None:
    """Build the classifier, and write it into the package."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sounds", type=Path, help="a folder of everyday sounds")
    parser.add_argument("manifests", type=Path, nargs="+", help="PUBLIC speech")
    parser.add_argument("--examples", type=int, default=30_000)
    parser.add_argument("--steps", type=int, default=20_000)
    parser.add_argument("--out", type=Path, default=WEIGHTS)
    arguments = parser.parse_args()
    settings = {"examples": arguments.examples, "steps": arguments.steps}
    tensors = build_classifier(arguments.manifests, arguments.sounds, **settings)
    FORMAT.write_arrays(arguments.out, settings, tensors, private=False)


if __name__ == "__main__":
    main()
