"""A real site reads its tables through a data dictionary, within its policy."""

import json

import pytest
from typer.testing import CliRunner

from sottovoce.cli.main import app
from sottovoce.client.approval_text import described
from sottovoce.client.folder import create_site_folder
from sottovoce.client.policy import Policy
from sottovoce.client.reading import read_site_corpus, remember_dictionary
from sottovoce.errors import SottovoceError
from sottovoce.privacy.budget import PrivacyFilter
from sottovoce.progress import SILENT, Recorder
from sottovoce.protocol.sites import StudyOffer
from sottovoce.resolver import resolve
from sottovoce.study.schema import Study
from sottovoce.tasks import Binary, DataSpec
from tests.support.corpora import labels

DICTIONARY = (
    "columns:\n  participant: MRN\n  disorder: {column: dx, codes: {1: no, 2: yes}}\n  hiv: Serology\n"
)


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.setenv("SOTTOVOCE_STATE", str(tmp_path / "marks"))
    policy = Policy(cohort="clinic", declared_size=10, minimum_cohort=1, tasks=("disorder",))
    return create_site_folder(tmp_path / "site", policy, holdout=0, privacy_filter=PrivacyFilter())


@pytest.fixture
def corpus(tmp_path):
    (tmp_path / "manifest.csv").write_text("path,MRN,dx,Serology\na.wav,p1,2,1\nb.wav,p2,1,0")
    return tmp_path / "manifest.csv"


def read(site, corpus, progress=SILENT):
    spec = DataSpec(tasks=(Binary(name="disorder", column="disorder"),))
    return labels(read_site_corpus(site, corpus, spec, progress), "disorder")


def test_approval_shows_the_mapping_and_reads_only_what_the_policy_allows(site, corpus):
    corpus.with_name("dictionary.yaml").write_text(DICTIONARY)
    study = resolve(
        Study.model_validate({"tasks": {name: {"kind": "binary"} for name in ("disorder", "hiv")}})
    )
    offer = StudyOffer(study=study.digest(), settings=json.dumps(study.model_dump()), public_weights="")
    text = " ".join(described(site, offer, corpus=corpus).split())
    assert "disorder is read from 'dx'; '1' is 'no'; '2' is 'yes'" in text
    assert "Reads disorder, from dx in manifest.csv 2 read: '2' as 1 (1), '1' as 0 (1) Model" in text


def test_a_dictionary_that_was_given_once_is_used_from_then_on(site, corpus, tmp_path):
    (given := tmp_path / "ours.yaml").write_text(DICTIONARY)
    command = ["site", "people", "--site", site.path, "--corpus", corpus, "--dictionary", given]
    assert CliRunner().invoke(app, list(map(str, command))).exit_code == 0
    assert read(site, corpus) == {"p1": [1], "p2": [0]}
    (draft := tmp_path / "draft.yaml").write_text("draft: true")
    with pytest.raises(SottovoceError, match="still a draft"):
        remember_dictionary(site, draft)
    assert read(site, corpus) == {"p1": [1], "p2": [0]}


def test_the_last_good_reading_keeps_the_dictionary_that_it_was_read_with(site, corpus):
    (dictionary := corpus.with_name("dictionary.yaml")).write_text(DICTIONARY)
    before = read(site, corpus)
    dictionary.write_text("columns: [")
    assert read(site, corpus, log := Recorder(SILENT)) == before
    assert "not valid YAML" in log.warnings[0]
