import json
from dataclasses import replace

import numpy as np
import pytest
import soxr
import typer
from typer.testing import CliRunner

from sottovoce.audio.frontend import FrontEnd
from sottovoce.cli.data import check
from sottovoce.corpora.cohort import Cohort, Participant, Recording
from sottovoce.corpora.confounds import label_warnings
from sottovoce.corpora.read import read_corpus
from sottovoce.corpora.summary import summary
from sottovoce.corpora.survey import survey
from sottovoce.errors import SottovoceError
from tests.support.audio import shared, speech, tone, write
from tests.support.corpora import read, save

app = typer.Typer()
app.command()(check)


@pytest.fixture
def corpus(tmp_path):
    write(tmp_path / "a.wav", tone(440, 2))
    write(tmp_path / "b.wav", tone(550, 3, 44_100), 44_100)
    write(tmp_path / "copy.aiff", np.round(tone(660) * 32768).astype(np.int16))
    write(tmp_path / "c.wav", np.round(tone(660) * 32768).astype(np.int16))
    (tmp_path / "empty.wav").touch()
    rows = [
        ["path", "participant", "phq8", "sex", "end"],
        ["a.wav", "1", 12, "F", None],
        ["c.wav", "1", 3, "F", None],
        ["b.wav", "2", 3, "M", 1.5],
        ["copy.aiff", "3", None, None, None],
        ["empty.wav", "4", 20, "M", None],
    ]
    return save(tmp_path / "manifest.csv", rows).parent


def test_json_counts_only_what_can_be_used(corpus):
    result = CliRunner().invoke(app, [str(corpus), "--json"])
    found = json.loads(result.stdout)
    contract = [found[key] for key in ("layout", "participants", "recordings", "seconds", "depressed")]
    assert contract == ["manifest", 3, 4, 5.5, 1]
    assert [(skip["item"], "empty" in skip["reason"]) for skip in found["skipped"]] == [("empty.wav", True)]
    assert found["sex"] == {"female": 1, "male": 1, "unknown": 1}
    assert "under different participants" in " ".join(result.stderr.split())


def test_the_text_gives_the_balance_and_names_faults(corpus):
    text = CliRunner().invoke(app, [str(corpus)]).stdout
    for expected in ("1 of 2 labelled people (50%)", "Same audio: c.wav and copy.aiff", "empty.wav"):
        assert expected in text


def test_nothing_usable_is_an_error_that_gives_a_reason(tmp_path):
    cohort = read_corpus(save(tmp_path / "m.csv", [["path", "participant"], ["gone.wav", "1"]]))
    with pytest.raises(SottovoceError, match=r"gone\.wav: the file does not exist"):
        survey([cohort])


@pytest.mark.parametrize(
    ("depressed", "size", "warned"),
    [((0, 3), 3, True), ((5, 45), 50, True), ((20, 26), 50, False), ((0, 0), 5, False), ((0, 1), 1, False)],
)
def test_a_label_that_the_site_predicts_is_pointed_out(depressed, size, warned):
    people = (
        Participant(
            id=f"{site}-{n}",
            site=str(site),
            recordings=(Recording(source=None, name="", depression=int(n < count)),),
        )
        for site, count in enumerate(depressed)
        for n in range(size)
    )
    assert (
        any(
            "site alone" in text
            for text in label_warnings([Cohort(name="", layout="", participants=tuple(people))])
        )
        == warned
    )


def test_a_channel_column_gives_each_person_their_side_of_a_call(tmp_path):
    write(tmp_path / "call.wav", np.c_[tone(440), tone(880)])
    cohort = read(tmp_path, "path,participant,channel\ncall.wav,patient,Left\ncall.wav,carer,2.0")
    spectra = [
        np.abs(np.fft.rfft(np.concatenate(list(r.source.samples())), 16_000)) for r in cohort.recordings
    ]
    assert [spectrum.argmax() for spectrum in spectra] == [440, 880]
    with pytest.raises(SottovoceError, match=r"line 2: 'telephone' is not a channel"):
        read(tmp_path, "path,participant,channel\ncall.wav,patient,telephone")


def test_poor_sound_is_shown_by_site_and_by_label(tmp_path):
    rows, rng = [["path", "participant", "site", "depression"]], np.random.default_rng(0)
    for person in range(8):
        voice = np.r_[speech(2, person), rng.normal(0, 1e-4, 8000)]
        if person == 0:
            voice = np.clip(10 * voice / np.abs(voice).max(), -1, 1)
        elif person == 1:
            voice = 0.3 * (voice + rng.normal(0, 1.2 * voice.std(), len(voice)))
        rate = 8000 if person >= 4 else 16_000
        write(tmp_path / f"{person}.wav", soxr.resample(voice, 16_000, rate), rate)
        rows.append([f"{person}.wav", f"p{person}", "ab"[person % 2], int(person >= 4)])
    found = survey([read_corpus(save(tmp_path / "m.csv", rows))])
    assert found["quality_by_site"]["a"] == {"recordings": 4, "clipped": 1, "telephone": 2, "noisy": 0}
    assert found["quality_by_label"]["depression"] == {
        "0": {"recordings": 4, "clipped": 1, "telephone": 0, "noisy": 1},
        "1": {"recordings": 4, "clipped": 0, "telephone": 4, "noisy": 0},
    }
    assert "depression is confounded with telephone bandwidth" in " ".join(found["warnings"])
    assert "depression 1 4 0.0% 100.0% 0.0%" in " ".join(summary(found).split())


def test_a_held_vowel_that_the_vad_would_drop_is_pointed_out():
    cohort = read_corpus(shared("voiced"))
    few = [replace(cohort, participants=cohort.participants[:4])]
    assert "gate: voice" in " ".join(survey(few)["warnings"])
    assert "gate: voice" not in " ".join(survey(few, front_end=FrontEnd(gate="voice"))["warnings"])
