"""The default study on real voices, in small."""

import csv

import pytest

from tests.support.cli import report_of, sottovoce
from tests.support.paths import SHARED_DATA

CREMA_D = SHARED_DATA / "cremad"


@pytest.mark.soak
@pytest.mark.skipif(not CREMA_D.is_dir(), reason="CREMA-D is not here")
def test_the_default_study_learns_what_its_public_start_does_not_know(tmp_path):
    """Acted fear against neutral speech: the public weights have no such head, so any gain is the sites'."""
    with (CREMA_D / "agitation.csv").open() as file:
        rows = [
            (CREMA_D / row["path"], row["participant"], int(row["emotion"] == "FEA"))
            for row in csv.DictReader(file)
            if int(row["participant"]) <= 1040
            and row["emotion"] in ("FEA", "NEU")
            and row["path"].split("_")[1] in ("DFA", "IOM", "ITH", "TIE")
        ]
    with (tmp_path / "m.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("path", "participant", "fear"), *rows])
    (study := tmp_path / "fear.yaml").write_text("tasks: {fear: {kind: binary, per: recording}}")
    flags = [study, "--sites", 2, "--holdout", 0.3, "--seed", 0, "--out", tmp_path / "run"]
    assert sottovoce("simulate", "--corpus", tmp_path / "m.csv", *flags).status == 0
    result = report_of(tmp_path / "run")["results"]["fear"]
    assert result["intervals"]["model"]["auc"][0] > 0.6
    assert result["differences"]["public_start"]["auc"]["low"] > 0
