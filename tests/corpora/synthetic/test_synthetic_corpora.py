import json

import pytest
import typer
from typer.testing import CliRunner

from sottovoce.audio.features import extract_many
from sottovoce.audio.frontend import FrontEnd
from sottovoce.cli.data import check, synth
from sottovoce.corpora.read import read_corpora, read_corpus
from sottovoce.corpora.synthetic import cohort as small
from sottovoce.corpora.synthetic.cohort import write_small_cohort
from sottovoce.corpora.synthetic.federation import write_federation
from sottovoce.corpora.synthetic.people import scaled
from sottovoce.errors import SottovoceError

pytestmark = pytest.mark.slow

app = typer.Typer()
app.command()(check)
app.command()(synth)


@pytest.fixture(scope="module")
def federation(tmp_path_factory):
    folder = tmp_path_factory.mktemp("federation")
    result = CliRunner().invoke(app, ["synth", str(folder), "--scale", "0.065"])
    assert "synthetic" in result.stdout
    return folder


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_small_cohort_has_everything_and_is_marked_synthetic(tmp_path):
    cohort = read_corpus(write_small_cohort(tmp_path / "a", people=5))
    recordings = [recording for person in cohort.participants for recording in person.recordings]
    assert (cohort.synthetic, len(cohort.participants), cohort.warnings) == (True, 5, ())
    assert all(person.sex and person.age for person in cohort.participants)
    assert all(r.session and r.transcript and 0 <= r.agitation <= 4 for r in recordings)
    assert {recording.depression for recording in recordings} == {0, 1}


def test_the_seed_decides_the_files(tmp_path):
    first, same, other = (
        write_small_cohort(tmp_path / name, 1, seed) for name, seed in zip("abc", (0, 0, 1), strict=True)
    )
    assert contents(first.parent) == contents(same.parent) != contents(other.parent)


def test_nothing_is_overwritten_and_an_interruption_leaves_nothing(tmp_path, monkeypatch):
    (tmp_path / "mine.txt").touch()
    with pytest.raises(SottovoceError, match="not empty"):
        write_federation(tmp_path)

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(small, "write_table", interrupt)
    with pytest.raises(KeyboardInterrupt):
        write_small_cohort(tmp_path / "new", people=1)
    assert [path.name for path in tmp_path.iterdir()] == ["mine.txt"]


@pytest.mark.parametrize("options", [{"scale": 0}, {"scale": 2}, {"scale": float("nan")}, {"seed": -1}])
def test_impossible_options_are_refused(tmp_path, options):
    with pytest.raises(SottovoceError, match="Give"):
        write_federation(tmp_path, **options)


def test_check_finds_seven_synthetic_sites(federation):
    found = json.loads(CliRunner().invoke(app, ["check", str(federation), "--json"]).stdout)
    sizes = [scaled(size, 0.065) for size in (118, 198, 167, 156, 152, 160, 189)]
    assert [site["participants"] for site in found["sites"]] == sizes
    layouts = [(corpus["layout"], corpus["synthetic"]) for corpus in found["corpora"]]
    assert layouts == [("androids", True), ("bridge2ai-voice", True), ("daic-woz", True)]
    assert [skip["reason"] for skip in found["skipped"]] == ["it is not a speech task."]
    assert CliRunner().invoke(app, ["check", str(federation)]).stdout.count("synthetic data") == 3


def test_the_readers_undo_the_quirks(federation):
    androids, bridge2ai, daic = read_corpora([federation])
    assert len(daic.local_notes) == 7  # four offsets, two interruptions and one wrong label
    assert all(person.fold for person in androids.participants)
    assert all(person.sex and person.age for person in bridge2ai.participants)
    for person in daic.participants:
        assert sum(end - start for r in person.recordings for start, end in r.source.spans) == pytest.approx(
            4.8, abs=0.01
        )
    people = [*androids.participants[:2], *bridge2ai.participants[:3], *daic.participants]
    for features in extract_many([person.recordings[-1].source for person in people], FrontEnd()):
        assert features.speech_seconds > 0.45 * features.seconds


@pytest.mark.soak
def test_the_full_federation_has_the_stated_sizes_and_is_repeatable(tmp_path):
    bridge2ai, androids, daic = read_corpora(write_federation(tmp_path / "a"))
    sites = [person.site for person in bridge2ai.participants]
    assert [sites.count(site) for site in sorted(set(sites))] == [198, 167, 156, 152, 160]
    assert (len(androids.participants), len(daic.participants)) == (118, 189)
    write_federation(tmp_path / "b")
    assert contents(tmp_path / "a") == contents(tmp_path / "b")
