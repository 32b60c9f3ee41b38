"""What a release wrote still opens. Each folder holds one release's files, made from synthetic speech."""

import json
import shutil
from pathlib import Path

import pytest

from sottovoce.methods.build import resolve_study
from sottovoce.study.load import load_study
from tests.cli.conftest import sottovoce

FIRST = Path(__file__).parent / "0.1"


def test_the_first_bundle_gives_the_scores_that_it_gave():
    done = sottovoce("score", FIRST / "run/model.sottovoce", FIRST / "synthetic.flac", "--windows")
    assert [float(row["agitation"]) for row in done.rows] == pytest.approx([2.9189, 2.4885, 2.4885], abs=1e-3)
    assert [row["code"][:2] for row in done.rows] == ["20", "10", "10"]


def test_the_first_study_has_the_digest_that_its_ledger_holds():
    study = load_study(str(FIRST / "run/study.yaml"), {}, resolve_study)
    assert study.digest() == json.loads((FIRST / "ledger.json").read_text())["studies"][0]["digest"]


def test_the_first_ledger_opens_whole(tmp_path, monkeypatch):
    copy = shutil.copytree(FIRST, tmp_path / "copy")
    monkeypatch.setenv("SOTTOVOCE_STATE", str(copy / "state"))
    done = sottovoce("site", "ledger", "--site", copy / "site", "--export", tmp_path / "now.json")
    assert done.status == 0, done.err
    then, now = (json.loads(path.read_text()) for path in (FIRST / "ledger.json", tmp_path / "now.json"))
    assert now["chain"] == then["chain"] and now["withdrawn"] == 1
    assert now["total"]["training"] == pytest.approx(then["total"]["training"])
