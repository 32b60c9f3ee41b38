import shutil

import pytest

from sottovoce.corpora.read import read_corpora, read_corpus
from sottovoce.corpora.synthetic.bridge2ai import released_spectrogram, write_spectrograms
from sottovoce.errors import SottovoceError
from tests.support.audio import tone, write
from tests.support.corpora import save


def manifest(folder, person, hertz):
    write(folder / "a.wav", tone(hertz))
    return save(folder / "manifest.csv", [["path", "participant"], ["a.wav", person]])


def daic(folder, number):
    write(folder / f"{number}_AUDIO.wav", tone(440))
    save(folder / f"{number}_TRANSCRIPT.csv", [["start_time", "stop_time", "speaker"], [0, 1, "Participant"]])
    return folder


def bridge2ai(folder, person):
    write_spectrograms(
        folder / "spectrogram.parquet", [(person, "A", "story-recall", released_spectrogram(tone(440)))]
    )
    return folder


def test_corpora_that_share_people_are_refused(tmp_path):
    woz, listed = daic(tmp_path / "woz", 300), manifest(tmp_path / "m", "1", 440)
    renamed = save(tmp_path / "other.csv", [["path", "participant"], ["woz/../m/a.wav", "someone else"]])
    for pair, message in [
        ((woz, daic(tmp_path / "extended", 600)), "E-DAIC contains the DAIC-WOZ"),
        ((bridge2ai(tmp_path / "2", "0a1b2c3d"), bridge2ai(tmp_path / "3", "000123")), "each release"),
        ((woz, woz), "both are DAIC-WOZ"),
        ((listed, listed.parent), "same recordings"),
        ((listed, shutil.copytree(listed.parent, tmp_path / "copy")), "same recordings"),
        ((listed, renamed), "same recordings"),
    ]:
        with pytest.raises(SottovoceError, match=message):
            read_corpora(pair)


def test_two_manifests_get_distinct_names_and_a_shared_id_is_pointed_out(tmp_path):
    first, second = read_corpora([manifest(tmp_path / "a", "1", 440), manifest(tmp_path / "b", "1", 550)])
    assert (first.name, second.name, first.warnings) == ("manifest 1", "manifest 2", ())
    assert "also used in another corpus" in second.warnings[0]


def test_a_folder_of_corpora_stands_for_each_of_them(tmp_path):
    daic(tmp_path / "one", 300)
    bridge2ai(tmp_path / "two", "1")
    save(tmp_path / "unrelated/notes.csv", [["a"]])
    assert [cohort.layout for cohort in read_corpora([tmp_path])] == ["daic-woz", "bridge2ai-voice"]
    with pytest.raises(SottovoceError, match="several corpora"):
        read_corpus(tmp_path)


@pytest.mark.parametrize(
    ("content", "given", "message"),
    [
        ("a.wav", "missing", "does not exist"),
        ("a.wav", ".", "Describe it in a manifest.csv"),
        ("a.wav", "a.wav", "is not a manifest"),
        ("300_P.zip", ".", "Unpack its archives"),
        ("deep/manifest.csv", ".", "Give the manifest itself"),
        ("300_AUDIO.wav", ".", "no usable recording.*300_TRANSCRIPT"),
    ],
)
def test_a_path_that_is_no_corpus_gets_the_next_step(tmp_path, content, given, message):
    save(tmp_path / content, [])
    with pytest.raises(SottovoceError, match=message):
        read_corpus(tmp_path / given)
