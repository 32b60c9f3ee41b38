"""Transcription on this machine with Whisper. No audio leaves it."""

from collections.abc import Callable
from pathlib import Path

from sottovoce.audio import vad
from sottovoce.audio.frontend import SAMPLE_RATE, Floats, fixed_blocks
from sottovoce.audio.sources import Source
from sottovoce.corpora import transcripts
from sottovoce.corpora.cohort import Cohort
from sottovoce.errors import SottovoceError, UnusableAudioError
from sottovoce.progress import SILENT, Progress

Recogniser = Callable[[Floats], str]  # up to 30 s of samples, to words

_PIECE_SAMPLES = 30 * SAMPLE_RATE


def load_whisper(model: str, language: str | None = None) -> Recogniser:
    """Load a Whisper model from the Hugging Face hub or a folder. With no language, it detects one."""
    try:
        import transformers
    except ImportError as error:
        raise SottovoceError(
            "Transcription needs transformers. Run: pip install 'sottovoce[text]'"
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
    texts = transcripts.load(path)
    before = len(texts)
    transcripts.save(path, texts)  # a folder that cannot be written should fail now, not hours from now
    recordings = [r for person in cohort.participants for r in person.recordings if r.transcript is None]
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
        transcripts.save(path, texts)
    return len(texts) - before


def _words(source: Source, recognise: Recogniser) -> str:
    pieces = filter(_has_speech, fixed_blocks(source.samples(), _PIECE_SAMPLES))  # it invents words in noise
    return " ".join(word for piece in pieces for word in recognise(piece).split())


def _has_speech(piece: Floats) -> bool:
    return any(vad.voiced_chunks(block).any() for block in fixed_blocks([piece], vad.BLOCK_SAMPLES))
