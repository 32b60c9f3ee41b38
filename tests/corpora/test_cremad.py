import pytest
from hypothesis import given
from hypothesis import strategies as st

from sottovoce.corpora.read import read_corpus
from sottovoce.errors import SottovoceError
from tests.support.audio import quick, shared, tone, write
from tests.support.corpora import reasons, save

CLIP = "1001_DFA_ANG_XX"


def votes(folder, *rows):
    save(folder / "processedResults/tabulatedVotes.csv", [["", "A", "fileName", "numResponses"], *rows])


@pytest.mark.slow
def test_the_real_corpus_agrees_with_its_manifest():
    native, listed = read_corpus(shared("cremad")), read_corpus(shared("cremad") / "agitation.csv")

    def facts(cohort):
        return {
            r.name: (p.id, p.sex, p.age, round(r.agitation, 3), r.transcript)
            for p in cohort.participants
            for r in p.recordings
        }

    assert (native.layout, len(native.participants), len(facts(native))) == ("crema-d", 91, 7442)
    assert facts(native) == facts(listed)


@quick
@given(st.integers(0, 12), st.integers(1, 12))
def test_agitation_comes_from_voice_only_raters(tmp_path, angry, others):
    write(tmp_path / f"AudioWAV/{CLIP}.wav", tone(440))
    votes(tmp_path, [100001, angry, CLIP, angry + others], [200001, 9, CLIP, 9], [300001, 0, CLIP, 9])
    [recording] = read_corpus(tmp_path).participants[0].recordings
    assert recording.agitation == pytest.approx(4 * angry / (angry + others))


def test_wav_is_preferred_unless_it_is_a_pointer(tmp_path):
    wav, mp3 = (
        write(tmp_path / f"AudioWAV/{CLIP}.wav", tone(440)),
        write(tmp_path / f"AudioMP3/{CLIP}.mp3", tone(440)),
    )
    votes(tmp_path, [100001, 1, CLIP, 2], [100002, 1, "1002_DFA_ANG_XX", 2])
    assert [r.source.path for r in read_corpus(tmp_path).participants[0].recordings] == [wav]
    wav.write_text("version https://git-lfs.github.com/spec/v1\n")
    assert [r.source.path for r in read_corpus(tmp_path).participants[0].recordings] == [mp3]
    assert "1002_DFA_ANG_XX: it has votes but no audio" in reasons(read_corpus(tmp_path))


def test_clips_without_votes_name_the_missing_file(tmp_path):
    write(tmp_path / f"{CLIP}.wav", tone(440))
    with pytest.raises(SottovoceError, match="tabulatedVotes"):
        read_corpus(tmp_path)
