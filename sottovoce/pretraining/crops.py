"""The public speech for pretraining, augmented, with what each teacher makes of it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import soxr
import torch
from torch import Tensor

from sottovoce.audio.decode import audio_files
from sottovoce.audio.frontend import SAMPLE_RATE, Floats, FrontEnd, fixed_blocks, log_mel
from sottovoce.audio.sources import AudioFile, Source
from sottovoce.corpora.audio_paths import AudioFinder
from sottovoce.corpora.cohort import Cohort, Participant, Recording, Sex
from sottovoce.corpora.dictionary import dictionary_for
from sottovoce.corpora.read import read_corpus
from sottovoce.corpora.synthetic.augment import SPEEDS, augmented
from sottovoce.corpora.tables import read_table
from sottovoce.errors import SottovoceError, UnusableAudioError
from sottovoce.models.downloads import fetching, optional_module
from sottovoce.models.speakers import Network
from sottovoce.progress import Progress
from sottovoce.tasks import BUILT_IN, DEPRESSION

# Synthetic speech adds words that a small acted corpus lacks.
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
    with fetching(speaker, "voice"):
        hub.hf_hub_download("rhasspy/piper-voices", VOICES[speaker][1] + ".json")
        voice = piper.PiperVoice.load(hub.hf_hub_download("rhasspy/piper-voices", VOICES[speaker][1]))
    for _ in range(count):
        who, did, what, when = (rng.choice(part.split("|")) for part in (_WHO, _DID, _WHAT, _WHEN))
        style = piper.SynthesisConfig(length_scale=rng.uniform(0.8, 1.5), noise_scale=rng.uniform(0.5, 1))
        spoken = list(voice.synthesize(f"{who} {did} {what}{when}", style))
        samples = np.concatenate([part.audio_float_array for part in spoken])
        yield soxr.resample(samples, spoken[0].sample_rate, SAMPLE_RATE)


CROP_FRAMES = 112
STEP_FRAMES = 4  # the compact encoder's stride
_BATCH = 64
_LONGEST_SECONDS = 30
_LOW_MOOD = ("sad", "sadness")


@dataclass(frozen=True, kw_only=True)
class Clip:
    """One public recording."""

    samples: Floats
    speaker: Participant
    shares: Mapping[str, float] = field(default_factory=dict)  # its known labels by task, from 0 to 1
    emotion: str | None = None


@dataclass(frozen=True, kw_only=True)
class Crops:
    """Augmented crops. Each tensor has a row a crop."""

    clips: Sequence[Clip]
    clip: np.ndarray  # which clip each crop came from
    speed: np.ndarray  # and at which of the speeds
    frames: Tensor  # (crops, 112, mels) in decibels
    taught: Tensor  # (crops, 28, width): the speech teacher
    voices: Tensor  # (crops, width): the speaker teacher


def corpus_clips(path: Path, progress: Progress, dictionary: Path | None = None) -> tuple[Cohort, list[Clip]]:
    """Read a public corpus. Acted sadness in a manifest's ``emotion`` column stands in for low mood."""
    cohort = read_corpus(path, dictionary=dictionary)
    for message in cohort.passed_over:
        progress.note(message)
    manifest = path / "manifest.csv" if path.is_dir() else path
    emotions = _emotions(manifest, dictionary) if cohort.layout == "manifest" else {}
    listed = [(person, recording) for person in cohort.participants for recording in person.recordings]
    clips = []
    for person, recording in progress.track(listed, "Reading public speech", len(listed)):
        if (samples := _samples(recording.source, recording.name, progress)) is not None:
            clips.append(_clip(samples, person, recording, emotions.get(recording.source)))
    if not clips:
        raise SottovoceError(f"{path}: no recording could be read. Give a corpus with audio files.")
    return cohort, clips


def narrated_clips(sentences: int, rng: np.random.Generator, progress: Progress) -> list[Clip]:
    """Return this many synthetic sentences in each voice. They carry no labels."""
    clips = []
    for name, (sex, _) in VOICES.items() if sentences else ():
        speaker = Participant(id=name, recordings=(), sex=sex)
        spoken = progress.track(narrate(name, sentences, rng), "Making synthetic speech", sentences)
        clips += [Clip(samples=samples, speaker=speaker) for samples in spoken]
    return clips


def noise_clips(folder: Path, progress: Progress) -> list[Floats]:
    """Read a folder of background sounds."""
    read = [_samples(AudioFile(path), str(path), progress) for path in audio_files(folder)]
    if not (noises := [samples for samples in read if samples is not None]):
        raise SottovoceError(
            f"{folder}: holds no audio. Give a folder of background sounds, or leave --noise out."
        )
    return noises


def make_crops(
    clips: Sequence[Clip],
    noises: Sequence[Floats],
    teachers: tuple[Network, Network],
    *,
    crops: int,
    rng: np.random.Generator,
    progress: Progress,
) -> Crops:
    """Augment random clips and run the speech teacher and the speaker teacher on each result."""
    front_end, batches = FrontEnd(), -(-crops // _BATCH)
    clip, speed = (rng.integers(count, size=(batches, _BATCH)) for count in (len(clips), len(SPEEDS)))
    length, frames, taught, voices = CROP_FRAMES * front_end.hop_samples, [], [], []
    for batch in progress.track(range(batches), "Running the teachers", batches):
        sounds = [
            augmented(clips[index].samples, speed=SPEEDS[pace], length=length, noises=noises, rng=rng)
            for index, pace in zip(clip[batch], speed[batch], strict=True)
        ]
        samples = torch.from_numpy(np.array(sounds))
        frames.append(
            torch.from_numpy(np.array([log_mel(s, front_end)[:CROP_FRAMES] for s in sounds])).half()
        )
        taught.append(teachers[0](samples).unflatten(1, (-1, STEP_FRAMES)).mean(dim=2).half())
        voices.append(teachers[1](samples))
    joined = {"frames": torch.cat(frames), "taught": torch.cat(taught), "voices": torch.cat(voices)}
    return Crops(clips=clips, clip=clip.ravel(), speed=speed.ravel(), **joined)


def _emotions(manifest: Path, dictionary: Path | None) -> dict[Source, str]:
    if not manifest.is_file():
        return {}
    finder = AudioFinder(manifest.parent)
    rows = read_table(manifest, ["path"], dictionary_for(manifest, dictionary)).rows
    return {
        finder.source(row): emotion for row in rows if row.text("path") and (emotion := row.answer("emotion"))
    }


def _samples(source: Source, name: str, progress: Progress) -> Floats | None:
    try:
        return next(fixed_blocks(source.samples(), _LONGEST_SECONDS * SAMPLE_RATE))
    except UnusableAudioError as error:
        progress.warn(f"Skipped {name}: {error}")
        return None


def _clip(samples: Floats, person: Participant, recording: Recording, emotion: str | None) -> Clip:
    shares = {} if emotion is None else {DEPRESSION.name: float(emotion in _LOW_MOOD)}
    for name, task in BUILT_IN.items():
        if (label := recording.label(name)) is not None:
            shares[name] = task.share(label)
    return Clip(samples=samples, speaker=person, shares=shares, emotion=emotion)
