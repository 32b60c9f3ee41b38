"""``adapt`` learns what one site's labels add, and its model says that it must stay there."""

import stat

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from sottovoce.api import Scorer, load_study
from sottovoce.corpora.synthetic.cohort import write_small_cohort
from sottovoce.methods.build import build_learner
from sottovoce.models.export import exported
from tests.support.cli import rewritten, sottovoce

pytestmark = pytest.mark.usefixtures("brief_attackers")


def by_sex(row):
    """A label of this site's own, of which the federation knows nothing."""
    return row | {"depression": int(row["sex"] == "male")}


@pytest.fixture(scope="module")
def run(tmp_path_factory, small_manifest, brief_study):
    out = tmp_path_factory.mktemp("brief") / "run"
    done = sottovoce(
        "simulate", brief_study, "--corpus", small_manifest, "--sites", 1, "--holdout", 0, "--out", out
    )
    assert done.status == 0, done.err
    return out


@pytest.fixture(scope="module")
def unseen(tmp_path_factory):
    return write_small_cohort(tmp_path_factory.mktemp("unseen") / "cohort", people=10, seed=1)


@pytest.mark.parametrize(
    "model", ["{}", "{backbone: compact, code: shared, head_width: 4, state_width: fp16}"]
)
def test_an_adapted_model_learns_the_sites_label_on_other_people(tmp_path, small_manifest, unseen, model):
    (study := tmp_path / "study.yaml").write_text(
        f"model: {model}\nstages: [{{rounds: 1, objectives: {{task: 1}}}}]"
    )
    flags = "--sites", 1, "--holdout", 0, "--epsilon", "inf", "--seed", 0
    assert (
        sottovoce("simulate", study, "--corpus", small_manifest, *flags, "--out", tmp_path / "run").status
        == 0
    )
    site = rewritten(small_manifest, tmp_path / "site.csv", change=by_sex)
    done = sottovoce("adapt", tmp_path / "run/model.sottovoce", "--corpus", site, "--out", tmp_path / "ours")
    assert "depression: fitted again" in done.out and "must stay at that site" in done.out, done.err
    male = np.repeat(np.arange(10) % 2 == 0, 4)
    before, after = (
        [
            float(row["depression"])
            for row in sottovoce("score", tmp_path / name / "model.sottovoce", unseen).rows
        ]
        for name in ("run", "ours")
    )
    assert roc_auc_score(male, after) > max(0.9, roc_auc_score(male, before) + 0.05)
    assert np.mean((np.array(after) > 0.5) == male) > 0.75


def test_a_study_goes_on_from_an_adapted_model_whose_heads_now_read_the_whole_code(tmp_path, small_manifest):
    study = load_study({"model": {"backbone": "compact", "head_width": 2}})
    path = tmp_path / "model.sottovoce"
    path.write_bytes(exported([build_learner(study, study.task_names).model], study, privacy={}, about={}))
    done = sottovoce("adapt", path, "--corpus", small_manifest, "--out", tmp_path / "ours")
    assert done.status == 0, done.err
    model = load_study({"model": {"weights": str(tmp_path / "ours/model.sottovoce")}}).model
    assert (study.model.code, model.code, model.code_rank) == ("narrow", "shared", 32)


def test_an_adapted_model_is_private_and_is_not_sent_on(run, tmp_path, small_manifest):
    assert (
        sottovoce(
            "adapt", run / "model.sottovoce", "--corpus", small_manifest, "--out", tmp_path / "a"
        ).status
        == 0
    )
    ours, hub = tmp_path / "a/model.sottovoce", ("--hub", tmp_path / "hub")
    assert Scorer(run / "model.sottovoce").privacy["guarantee"] and not Scorer(ours).privacy["guarantee"]
    assert stat.S_IMODE(ours.stat().st_mode) == 0o600
    sottovoce("hub", "init", "--host", "127.0.0.1", "--port", 0, *hub)
    assert "--allow-no-dp" in sottovoce("hub", "publish", ours, "--allow-simulation", *hub).err
    (study := tmp_path / "next.yaml").write_text(f"model: {{weights: {ours}}}")
    server = "--server", tmp_path / "server"
    sottovoce("server", "init", "--host", "127.0.0.1", *server)
    sottovoce("server", "invite", "north", *server)
    assert "every site would get a copy" in sottovoce("server", "submit", study, *server).err


def test_it_refuses_labels_that_teach_nothing_and_never_overwrites_its_model(run, tmp_path, small_manifest):
    same = rewritten(
        small_manifest, tmp_path / "same.csv", change=lambda row: row | {"agitation": 1, "depression": 0}
    )
    assert (
        "must differ"
        in sottovoce("adapt", run / "model.sottovoce", "--corpus", same, "--out", tmp_path / "a").err
    )
    assert (
        "would be lost"
        in sottovoce("adapt", run / "model.sottovoce", "--corpus", same, "--out", run, "--overwrite").err
    )
