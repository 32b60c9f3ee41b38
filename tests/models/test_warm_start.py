"""A study that starts from an earlier bundle: its weights, and a statement that covers both."""

import io
import json
import math
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

from sottovoce.api import SottovoceError, load_study, simulate
from sottovoce.methods.build import build_learner, build_learners
from sottovoce.models import warm_start
from sottovoce.models.export import exported
from sottovoce.privacy.accounting import Release, epsilon_of, gaussian_epsilon
from sottovoce.privacy.budget import Charge, Group
from sottovoce.privacy.composition import composed
from sottovoce.privacy.statement import DEPLOYMENT, SIMULATION, statement
from sottovoce.protocol.sites import sha256
from sottovoce.runtime.bundle import read_bundle, unpack
from sottovoce.strategies.federation import for_real_sites
from tests.support.bundles import members
from tests.support.cli import sottovoce
from tests.support.offers import approve, joined_site, offer_of

RELEASED = Path(__file__).parents[1] / "migrations" / "0.1" / "run" / "model.sottovoce"
DELTA = 1e-5
VHI = {"vhi": {"kind": "score", "range": [0, 120]}}
MOOD = {"mood": {"kind": "classes", "classes": ["low", "high"]}}


@pytest.fixture
def site(tmp_path, monkeypatch):
    return joined_site(tmp_path, monkeypatch)


def spent(noise, *, held_out=None, sites=("a",), setting=DEPLOYMENT, attended=1, seeded=False, secure=None):
    """The statement of one Gaussian release by each site, and perhaps one by its held-out people."""
    noises = {Group.TRAINING: noise} | ({Group.HELD_OUT: held_out} if held_out else {})
    tally = {
        Charge(
            study="s",
            name="s",
            group=group,
            part=0,
            noise_multiplier=n,
            sample_rate=1,
            seeded=False,
            **secure or {},
        ): 1
        for group, n in noises.items()
    }
    every = dict.fromkeys(sites, tally)
    return statement(setting, every, delta=DELTA, seeded=seeded, sites_per_participant=attended)


def exactly(*noises):
    return pytest.approx(gaussian_epsilon(sum(noise**-2 for noise in noises) ** -0.5, DELTA))


def after(current, before):
    return json.loads(json.dumps(composed(current, before, study="first")))


def test_both_studies_are_composed_though_their_sites_differ_and_anyone_can_recompute_it():
    whole = after(spent(3), spent(2, sites=("b", "c")))
    (row,) = whole["sites"]
    assert whole["epsilon"] == exactly(2, 3) and row["epsilon"] == exactly(2, 3)
    assert epsilon_of([Release(**release) for release in row["releases"]], DELTA) == exactly(2, 3)
    assert whole["this_study"]["epsilon"] == exactly(3)
    assert f"epsilon {math.ceil(whole['epsilon'] * 100) / 100:g}," in whole["summary"]
    assert (whole["ledger"], "simulation" in whole["summary"]) == ("site", False)


def test_a_chain_counts_each_study_once():
    assert after(spent(4), after(spent(3), spent(2)))["epsilon"] == exactly(2, 3, 4)


def test_someone_may_be_held_out_in_one_study_and_at_several_sites():
    assert after(spent(3, held_out=9), spent(5, held_out=2))["epsilon"] == exactly(2, 3)
    assert after(spent(3), spent(2, sites="abc", attended=2))["epsilon"] == exactly(2, 2, 3)


def test_a_long_chain_is_never_understated():
    whole = spent(9, held_out=8)
    for _ in range(11):
        whole = after(spent(9, held_out=8), whole)
    assert whole["epsilon"] >= exactly(*[8] * 12).expected


@pytest.mark.parametrize(
    "before",
    [
        spent(0),
        spent(2, seeded=True),
        {},
        after(spent(2), spent(0)),
        after(spent(2), spent(2)) | {"guarantee": False},
    ],
)
def test_no_guarantee_is_passed_on(before):
    whole = after(spent(3), before)
    assert (whole["guarantee"], whole["epsilon"], whole["sites"][0]["guarantee"]) == (False, None, False)
    assert "no DP guarantee" in whole["summary"]


def test_a_simulations_limits_are_passed_on():
    whole = after(spent(3), after(spent(3), spent(2, setting=SIMULATION)))
    assert whole["ledger"] == "throwaway" and "these runs only" in whole["summary"]


def shared(alone, trusted, colluders=1, **options):
    """The statement of a study with secure aggregation."""
    return spent(alone, secure={"trusted_noise_multiplier": trusted, "colluders": colluders}, **options)


def test_a_trusted_figure_counts_an_earlier_study_as_trusted_only_with_its_assumption():
    assert after(shared(1, 3), spent(2))["trusted_epsilon"] == exactly(2, 3)
    both = after(shared(1, 3), shared(2, 5, colluders=2))
    assert (both["epsilon"], both["trusted_epsilon"]) == (exactly(1, 2), exactly(3, 5))
    assert both["sites"][0]["trusted_epsilon"] == exactly(3, 5)
    assert "at most 1 other" in both["summary"] and "at most 2 other" in both["summary"]
    plain = after(spent(3), shared(2, 5))
    assert plain["epsilon"] == exactly(2, 3) and "trusted_epsilon" not in plain
    assert after(shared(1, 3), shared(2, 5, sites="ab", attended=2))["trusted_epsilon"] == exactly(2, 2, 3)


def stored(folder, settings, tasks=None, **facts):
    """Write the bundle of a model in which every weight has moved."""
    study, generator = load_study(settings), torch.Generator().manual_seed(0)
    models = [learner.model for learner in build_learners(study, tasks or study.task_names)]
    for weight in (weight for model in models for weight in model.parameters()):
        weight.add_(0.02 * torch.randn(weight.shape, generator=generator))
    path = folder / "model.sottovoce"
    path.write_bytes(exported(models, study, **{"privacy": {}, "about": {}} | facts))
    return path


def continued(path, **settings):
    study = load_study(settings | {"model": {"weights": str(path)} | settings.get("model", {})})
    models = [learner.model for learner in build_learners(study, study.task_names)]
    return exported(models, study, privacy={}, about={})


def assert_same_weights(path, again):
    first, second = (unpack(io.BytesIO(data), "model") for data in (path.read_bytes(), again))
    assert first.encoder_digest == second.encoder_digest  # so a device's wearer need not be onboarded again
    for old, new in zip(first.members, second.members, strict=True):
        assert old.tensors.keys() == new.tensors.keys()
        for name, values in old.tensors.items():
            np.testing.assert_allclose(new.tensors[name], values, rtol=1e-5, err_msg=name)


def test_a_released_bundle_is_taken_whole():
    assert_same_weights(RELEASED, continued(RELEASED))


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"model": {"code": "shared", "code_rank": 32}},
        {"model": {"code_values": 2}},
        {"voting": {"seeds": 2}, "model": {"state_width": "fp16", "adapter_rank": 2, "head_width": 3}},
        {
            "front_end": {"mels": 32, "window_frames": 32},
            "model": {"backbone": "mobilenetv3", "weights": "none", "code": "shared", "fusion": True},
        },
    ],
)
def test_the_earlier_models_shape_need_not_be_written_again(tmp_path, settings):
    path = stored(tmp_path, settings)
    assert_same_weights(path, continued(path, voting=settings.get("voting", {})))


@pytest.mark.slow
def test_a_shared_task_scores_as_before_wherever_it_now_stands_and_a_new_one_starts_blank(tmp_path):
    path = stored(tmp_path, {"tasks": {"depression": {}, **VHI, **MOOD}}, ["vhi", "mood"])
    again = continued(path, tasks=MOOD | {"agitation": {}})
    embeddings = np.random.default_rng(0).normal(0, 3, (20, 128)).astype(np.float32)
    old, new = (
        read_bundle(io.BytesIO(data), "model").scorer.members[0].heads.read(embeddings).scores
        for data in (path.read_bytes(), again)
    )
    np.testing.assert_allclose(new["mood.low"], old["mood.low"], rtol=1e-5)
    assert old["mood.low"].std() > 0.05 and (new["agitation"] == 2).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"model": {"adapter_rank": 8}}, "the earlier model has adapter_rank: 4"),
        ({"front_end": {"mels": 80}}, "the earlier model has mels: 64"),
        ({"tasks": {"vhi": {"kind": "score", "range": [0, 40]}}}, "in the earlier model, vhi is 0 to 120"),
    ],
)
def test_a_study_that_does_not_fit_the_earlier_model_is_refused(tmp_path, settings, said):
    with pytest.raises(SottovoceError, match=said):
        continued(stored(tmp_path, {"tasks": VHI}), **settings)


@pytest.mark.parametrize("part", ["encoder-0.tflite", "heads-0.safetensors", "manifest.json"])
def test_a_damaged_one_is_refused_before_anything_is_spent(tmp_path, part):
    files = members(RELEASED.read_bytes())
    files[part] = files[part].replace(b'"releases"', b'"lost"') if "json" in part else files[part][:999]
    with zipfile.ZipFile(path := tmp_path / "model.sottovoce", "w") as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    with pytest.raises(SottovoceError, match="is damaged"):
        load_study({"model": {"weights": str(path)}})


@pytest.mark.slow
def test_a_simulation_reports_both_studies(tmp_path, small_manifest):
    about = {"study": "first", "simulation": True, "synthetic": True}
    path = stored(
        tmp_path, {"model": {"backbone": "compact"}}, privacy=spent(2, setting=SIMULATION), about=about
    )
    brief = {"sites": 2, "holdout": 0, "stages": [{"rounds": 2}], "privacy": {"aggregation": "local"}}
    study = load_study({"model": {"weights": str(path)}} | brief)
    run = simulate(study, small_manifest)
    folder, privacy = run.save(tmp_path / "run"), run.report["privacy"]
    assert privacy["this_study"]["epsilon"] <= 3 and 3.5 < privacy["epsilon"] < 5
    assert privacy["earlier"][0]["sha256"] == sha256(path.read_bytes())
    assert any("first, was trained on synthetic data" in warning for warning in run.report["warnings"])
    card = members((folder / "model.sottovoce").read_bytes())["MODEL_CARD.md"].decode()
    assert "It goes on from first" in card and privacy["summary"] in card
    assert "include the earlier first" in (folder / "report.html").read_text()
    assert load_study(folder / "study.yaml").digest() == study.digest()


def test_a_deployments_model_is_no_fitter_for_devices_than_what_it_started_from(tmp_path):
    study = load_study({"model": {"weights": str(RELEASED)}})
    model, about = build_learner(study, study.task_names).model, {"simulation": False, "synthetic": False}
    data = exported([model], study, privacy=warm_start.with_earlier(study, spent(3)), about=about)
    bundle = read_bundle(io.BytesIO(data), "model")
    assert bundle.about["synthetic"]
    (tmp_path / "model.sottovoce").write_bytes(data)
    sottovoce("hub", "init", "--host", "127.0.0.1", "--hub", tmp_path / "hub")
    done = sottovoce("hub", "publish", tmp_path / "model.sottovoce", "--hub", tmp_path / "hub")
    assert done.status == 1 and "--allow-simulation" in done.err


def test_a_site_fetches_it_by_hash_and_never_runs_its_graph(site, monkeypatch):
    study = for_real_sites(
        load_study({"model": {"weights": str(RELEASED)}, "privacy": {"aggregation": "local"}})
    )
    site.served.append(RELEASED.read_bytes())
    monkeypatch.setattr("sottovoce.runtime.bundle.LiteEncoder", None)
    here = approve(site, offer_of(study.portable()))
    ours, theirs = (build_learner(one, ["depression"]).state_dict() for one in (here, study))
    assert Path(here.model.weights).is_relative_to(site.path)
    assert all(torch.equal(ours[name], theirs[name]) for name in theirs)
