import json

import numpy as np
import pytest
import typer
from typer.testing import CliRunner

from sottovoce.cli.data import check
from sottovoce.corpora.cohort import Cohort, Participant, Recording
from sottovoce.corpora.confounds import label_warnings
from sottovoce.corpora.read import read_corpus
from sottovoce.corpora.survey import survey
from sottovoce.errors import SottovoceError
from tests.audio.helpers import tone, write
from tests.corpora.helpers import save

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
