"""The papers' presets and every option, from the command line to the report."""

import re
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import yaml

from sottovoce.client.site import Site
from sottovoce.corpora.synthetic.federation import write_federation
from sottovoce.methods.objective import OBJECTIVES
from sottovoce.study.load import presets
from sottovoce.study.objectives import KNOWN_OBJECTIVES
from tests.support.cli import report_of, rewritten, sottovoce

pytestmark = pytest.mark.usefixtures("brief_attackers")

DOCS = Path(__file__).parents[2] / "docs"


@pytest.fixture(scope="module")
def few_people(small_manifest, tmp_path_factory):
    """The small cohort with two recordings a person, since the papers' encoders are slow."""
    path = rewritten(small_manifest, tmp_path_factory.mktemp("few") / "manifest.csv")
    header, *rows = path.read_text().splitlines(keepends=True)
    path.write_text("".join([header, *rows[::2]]))
    return path


@pytest.fixture
def simulate(tmp_path, few_people):
    def simulate(study, *flags, corpus=few_people):
        (tmp_path / "s.yaml").write_text(study if isinstance(study, str) else yaml.safe_dump(study))
        done = sottovoce(
            "simulate",
            tmp_path / "s.yaml",
            "--corpus",
            corpus,
            "--sites",
            1,
            "--out",
            tmp_path / "run",
            *flags,
        )
        return SimpleNamespace(**done._asdict(), report=None if done.status else report_of(tmp_path / "run"))

    return simulate


def briefly(preset, **changes):
    stages = yaml.safe_load(presets()[preset].read_text())["stages"]
    return {
        "preset": preset,
        "privacy": {"calibration": 0, "private_evaluation": False},
        "stages": [stage | {"rounds": 2, "sample_rate": 0.3, "windows_per_person": 2} for stage in stages],
        **changes,
    }


def test_mp_ib_trains_in_two_stages_and_runs_from_its_bundle(simulate, tmp_path, few_people, monkeypatch):
    monkeypatch.setattr("sottovoce.models.export._SYNTHETIC_PEOPLE", 2)
    report = simulate(briefly("mp-ib"), "--holdout", 0).report
    (site,) = report["privacy"]["sites"]
    assert sum(release["steps"] for release in site["releases"] if release["sample_rate"] < 1) == 4
    assert site["epsilon"] <= 3
    assert report["bundle"]["bytes"] < 617_000
    (warning,) = [text for text in report["warnings"] if "threshold" not in text]
    assert "is for use without DP" in warning
    codes = [
        row["code"]
        for row in sottovoce("score", tmp_path / "run" / "model.sottovoce", few_people, "--windows").rows
    ]
    assert all(set(code[2:]) != {"0"} for code in codes)


@pytest.mark.soak
def test_infoshield_says_first_that_it_cannot_go_to_a_device_and_still_reports(
    simulate, tmp_path, text_model
):
    done = simulate(briefly("infoshield", methods={"mine": {"text_model": text_model}}), "--holdout", 0.6)
    assert "cannot go to a device" in done.report["warnings"][1]
    assert done.report["results"]["agitation"]["figures"]["model"]["rmse"] > 0
    assert not (tmp_path / "run" / "model.sottovoce").exists()


@pytest.mark.soak
def test_ussd_charges_every_speech_and_text_voter(simulate, text_model):
    voting = {"seeds": 2, "rule": "mean", "text_model": text_model}  # text members need not move a median
    report = simulate(briefly("ussd", voting=voting), "--holdout", 0.6).report
    (site,) = report["privacy"]["sites"]
    assert sum(release["steps"] for release in site["releases"]) > 2 * 2 + 2 * 10
    assert 2.95 < site["epsilon"] <= 3
    figures = report["results"]["agitation"]["figures"]
    assert figures["with_text"]["rmse"] != figures["model"]["rmse"]


@pytest.mark.parametrize(("backbone", "heard"), [("ecapa-tdnn", "raw"), ("lstm", "compare16")])
def test_other_inputs_train_against_the_adversary(simulate, backbone, heard):
    if heard == "compare16":
        pytest.importorskip("opensmile", reason="the compare16 extra is not installed")
    stage = {
        "rounds": 1,
        "windows_per_person": 2,
        "train": {"encoder": 1, "state": 1},
        "objectives": {"task": 1, "adversary": 0.1},
    }
    done = simulate(
        {
            "front_end": {"input": heard},
            "model": {"backbone": backbone, "weights": "none"},
            "stages": [stage],
        },
        "--holdout",
        0,
    )
    assert done.report["model"]["trained_weights"] > 400_000


def test_an_encoder_trained_with_rounding_then_frozen_exports_faithfully(simulate):
    stages = [
        {"rounds": 2, "windows_per_person": 2, "train": {"encoder": 0.02}, "objectives": {"tmae": 1}},
        {"rounds": 2},
    ]
    report = simulate(
        {"model": {"encoder_quantization": "qat"}, "stages": stages},
        "--epsilon",
        "inf",
        "--seed",
        0,
        "--holdout",
        0,
    ).report
    assert report["bundle"]["correlation_with_torch"] > 0.9


@pytest.fixture
def nothing_is_spent(monkeypatch):
    monkeypatch.setattr(Site, "answer", lambda *_: pytest.fail("a round was run"))


@pytest.mark.usefixtures("nothing_is_spent")
class TestRefusedBeforeAnyRound:
    def test_no_transcripts(self, simulate, small_manifest, tmp_path, text_model):
        bare = rewritten(small_manifest, tmp_path / "m.csv", ["path", "participant", "agitation"])
        for study in (
            {"methods": {"mine": {"source": "transcripts", "text_model": text_model}}},
            {"voting": {"text_model": text_model}},
        ):
            done = simulate(study, corpus=bare)
            assert (
                done.status,
                "site-1 has no transcripts" in done.err,
                "Add a transcript column" in done.err,
            ) == (1, True, True)

    def test_no_waveforms(self, simulate, tmp_path):
        spectrograms = write_federation(tmp_path / "synthetic", scale=0.01)[0]
        done = simulate(
            {"front_end": {"input": "raw"}, "model": {"backbone": "cnn-lstm", "weights": "none"}},
            corpus=spectrograms,
        )
        assert (done.status, "has no waveforms" in done.err, "Set front_end.input to mel" in done.err) == (
            1,
            True,
            True,
        )

    def test_no_model(self, simulate, tmp_path):
        (tmp_path / "empty").mkdir()
        done = simulate({"methods": {"mine": {"text_model": str(tmp_path / "empty")}}})
        assert done.status == 1
        assert re.search("Cannot load the text model|pip install", done.err)


@pytest.fixture
def plugins_are_forgotten():
    with patch.dict(OBJECTIVES), patch.dict(KNOWN_OBJECTIVES):
        yield


@pytest.mark.usefixtures("plugins_are_forgotten")
def test_the_objective_in_the_docs_works_as_shown(simulate, tmp_path):
    page = (DOCS / "methods.md").read_text().split("## Add an objective")[1]
    code, study = (re.search(rf"```{kind}\n(.*?)```", page, re.DOTALL)[1] for kind in ("python", "yaml"))
    (tmp_path / "calm.py").write_text(code)
    assert "there is no objective named calm" in simulate(study).err
    done = simulate(study, "--plugin", tmp_path / "calm.py", "--epsilon", "inf", "--holdout", 0)
    assert done.report["model"]["objectives"] == ["task", "calm"]


@pytest.mark.usefixtures("plugins_are_forgotten")
def test_a_fault_in_a_plugin_is_shown_with_its_line(simulate, tmp_path):
    (tmp_path / "bad.py").write_text(
        "from sottovoce.methods import Objective\n"
        "class Bad(Objective):\n"
        "    name = 'bad'\n"
        "    def loss(self, person):\n"
        "        return person.nothing\n"
    )
    done = simulate({"stages": [{"objectives": {"bad": 1}}]}, "--plugin", tmp_path / "bad.py")
    assert (done.status, "bad.py, line 5" in done.err) == (1, True)
