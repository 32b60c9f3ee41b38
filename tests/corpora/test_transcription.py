import shutil
import stat
import sys

import pytest

from sottovoce.audio.sources import AudioFile
from sottovoce.corpora.read import read_corpus
from sottovoce.corpora.transcripts import load_whisper, transcribe, transcripts_path
from sottovoce.errors import SottovoceError
from tests.support.audio import heard, shared, speech, tone, write
from tests.support.corpora import save


@pytest.fixture
def corpus(tmp_path):
    for name, samples in {"a": speech(1), "b": speech(1, 1), "c": speech(1, 2), "tone": tone(440)}.items():
        write(tmp_path / f"{name}.wav", samples)
    rows = [
        [f"{name}.wav", "1", "given" if name == "c" else None] for name in ("a", "b", "c", "tone", "missing")
    ]
    return save(tmp_path / "manifest.csv", [["path", "participant", "transcript"], *rows]).parent


def texts(corpus):
    return [recording.transcript for recording in read_corpus(corpus).participants[0].recordings]


def test_only_speech_without_a_transcript_is_transcribed_and_later_reads_use_it(corpus):
    transcribe(read_corpus(corpus), transcripts_path(corpus), lambda _: ' Well,\n"yes" ')
    assert texts(corpus) == ['Well, "yes"', 'Well, "yes"', "given", None, None]
    assert stat.S_IMODE(transcripts_path(corpus).stat().st_mode) == 0o600
    shutil.copy(corpus / "c.wav", corpus / "a.wav")
    assert texts(corpus)[0] is None


def test_an_interrupted_run_carries_on(corpus):
    answers = ["first"]

    def recognise(_):
        if not answers:
            raise KeyboardInterrupt
        return answers.pop()

    with pytest.raises(KeyboardInterrupt):
        transcribe(read_corpus(corpus), transcripts_path(corpus), recognise)
    transcribe(read_corpus(corpus), transcripts_path(corpus), lambda _: "second")
    assert texts(corpus)[:2] == ["first", "second"]


def test_without_transformers_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(SottovoceError, match=r"\.\[text\]"):
        load_whisper("openai/whisper-tiny")


@pytest.mark.soak
def test_whisper_hears_a_real_sentence():
    pytest.importorskip("transformers")
    samples = heard(AudioFile(shared("cremad") / "AudioMP3/1001_DFA_NEU_XX.mp3"))
    assert "jacket" in load_whisper("openai/whisper-tiny", "en")(samples).lower()


def test_damage_is_noticed_and_a_file_without_checksums_opens(corpus):
    path = transcripts_path(corpus)
    transcribe(read_corpus(corpus), path, lambda _: "good")
    written = path.read_text()
    for changed, message in [
        (written.replace("good", "mood"), "line 2: is damaged"),
        (written[:-70], "line 4: is damaged"),
        (written.replace("digest_v1", "digest_v2"), "newer Sottovoce"),
    ]:
        path.write_text(changed)
        with pytest.raises(SottovoceError, match=message):
            texts(corpus)
    path.write_text("\n".join(line.rsplit(",", 1)[0] for line in written.replace("good", "mood").split("\n")))
    assert texts(corpus)[0] == "mood"
