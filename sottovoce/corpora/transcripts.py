"""Transcripts for a corpus that came without any: made by Whisper on this machine, and kept beside it."""

import csv
import hashlib
import io
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from sottovoce.audio import vad
from sottovoce.audio.frontend import SAMPLE_RATE, Floats, fixed_blocks
from sottovoce.audio.sources import Source
from sottovoce.corpora.cohort import Cohort, Recording
from sottovoce.corpora.faults import isolated
from sottovoce.corpora.tables import read_table
from sottovoce.errors import SottovoceError, UnusableAudioError
from sottovoce.progress import SILENT, Progress
from sottovoce.storage.files import atomic_writer
from sottovoce.storage.formats import DamagedError, require_version

_DIGEST = "digest_v1"  # the format's version is in this column's name
Recogniser = Callable[[Floats], str]  # up to 30 s of samples, to words
_PIECE_SAMPLES = 30 * SAMPLE_RATE


def transcripts_path(corpus: Path) -> Path:
    """Return where the readers look for a corpus's added transcripts."""
    return (corpus if corpus.is_dir() else corpus.parent) / "sottovoce-transcripts.csv"


def load(path: Path) -> dict[str, str]:
    """Return the text for each digest; nothing if the file is not there."""
    if not path.exists():
        return {}
    table = read_table(path, ["transcript"])
    for version in re.findall(r"digest_v(\d{1,9})", " ".join(table.titles)):
        require_version(version, 1, path)
    texts = {}
    for row in table.rows:
        if any(re.fullmatch("[0-9a-f]{64}.*", cells[0]) for cells in row.lines_alone[1:]):
            raise DamagedError(f"{row.place}: a quotation mark joins several rows. Close it or remove it.")
        with isolated():
            digest = row.text(_DIGEST) or ""
            text = row.text("transcript") or ""
            if not digest or (table.has("checksum") and row.text("checksum") != _checksum(digest, text)):
                raise DamagedError(
                    f"{row.place}: is damaged. Delete the row and transcribe again. "
                    "If you corrected it by hand, delete the checksum column."
                )
            texts[digest] = text
    return texts


def _checksum(digest: str, text: str) -> str:
    return hashlib.sha256(re.sub(r"[\s\ufeff\u200b]", "", digest + text).encode()).hexdigest()


def save(path: Path, texts: Mapping[str, str]) -> None:
    """Write transcripts, for their owner's eyes alone."""
    table = io.StringIO()
    # The space keeps a spreadsheet from taking "- Hello" for a formula, and reading removes it.
    rows = [(key, re.sub("^(?=[=+@-])", " ", text), _checksum(key, text)) for key, text in texts.items()]
    csv.writer(table, lineterminator="\n").writerows([(_DIGEST, "transcript", "checksum"), *rows])
    try:
        with atomic_writer(path, private=True) as file:
            file.write(table.getvalue().encode())
    except OSError as error:
        raise SottovoceError(
            f"{path}: cannot be written ({error.strerror}). If the corpus is read-only, make a folder of "
            "symbolic links to its contents, and use that as the corpus."
        ) from error


def with_transcripts(cohort: Cohort, corpus: Path) -> Cohort:
    """Give a transcript to each recording that lacks one and has one beside the corpus."""
    texts = load(transcripts_path(corpus))

    def filled(recording: Recording) -> Recording:
        with suppress(UnusableAudioError):
            if texts and recording.transcript is None and recording.source.has_waveform:
                return replace(recording, transcript=texts.get(recording.source.digest()) or None)
        return recording

    people = (
        replace(person, recordings=tuple(map(filled, person.recordings))) for person in cohort.participants
    )
    return replace(cohort, participants=tuple(people))


def load_whisper(model: str, language: str | None = None) -> Recogniser:
    """Load a Whisper model from the Hugging Face hub or a folder. With no language, it detects one."""
    try:
        import transformers
    except ImportError as error:
        raise SottovoceError(
            'Transcription needs transformers. Run pip install ".[text]" in the Sottovoce folder.'
        ) from error
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        processor = transformers.WhisperProcessor.from_pretrained(model)
        network = transformers.WhisperForConditionalGeneration.from_pretrained(model, use_safetensors=True)
    except (OSError, ValueError) as error:
        raise SottovoceError(
            f"The Whisper model {model!r} cannot be loaded. Check its name and the network, or give a folder "
            "that holds it as safetensors."
        ) from error
    multilingual = getattr(network.generation_config, "is_multilingual", False)
    options = {"language": language, "task": "transcribe"} if multilingual else {}

    def recognise(samples: Floats) -> str:
        heard = processor(samples, sampling_rate=SAMPLE_RATE, return_tensors="pt").input_features
        try:
            tokens = network.generate(heard.to(network.dtype), **options)
        except ValueError as error:
            raise SottovoceError(
                f"Whisper refused the language {language!r}. Give a code such as en or it."
            ) from error
        return str(processor.batch_decode(tokens, skip_special_tokens=True)[0])

    return recognise


def transcribe(cohort: Cohort, path: Path, recognise: Recogniser, progress: Progress = SILENT) -> int:
    """Add to the file at ``path`` a transcript for each recording that needs one, and return how many.

    What was done before an interruption is kept, so a second run carries on.
    """
    texts = load(path)
    before = len(texts)
    save(path, texts)  # a folder that cannot be written should fail now, not hours from now
    recordings = [r for r in cohort.recordings if r.transcript is None]
    waveforms = [recording for recording in recordings if recording.source.has_waveform]
    if len(waveforms) < len(recordings):
        progress.warn("Spectrograms cannot be transcribed; only the raw-audio release can.")
    try:
        for recording in progress.track(waveforms, "Transcribing", len(waveforms)):
            try:
                if (digest := recording.source.digest()) not in texts:
                    texts[digest] = _words(recording.source, recognise)
            except UnusableAudioError as error:
                progress.warn(f"Skipped {recording.name}: {error}")
    finally:
        save(path, texts)
    return len(texts) - before


def _words(source: Source, recognise: Recogniser) -> str:
    pieces = filter(_has_speech, fixed_blocks(source.samples(), _PIECE_SAMPLES))  # it invents words in noise
    return " ".join(word for piece in pieces for word in recognise(piece).split())


def _has_speech(piece: Floats) -> bool:
    return any(vad.voiced_chunks(block).any() for block in fixed_blocks([piece], vad.BLOCK_SAMPLES))
