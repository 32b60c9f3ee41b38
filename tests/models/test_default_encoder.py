import io
import zipfile

import numpy as np
import pytest
import soundfile
import torch

from sottovoce.audio.cache import FeatureCache
from sottovoce.audio.features import extract
from sottovoce.audio.frontend import FrontEnd
from sottovoce.audio.sources import AudioFile
from sottovoce.audio.windows import window_starts
from sottovoce.corpora.speech import find_speech
from sottovoce.errors import SottovoceError
from sottovoce.evaluation.conditions import Degraded
from sottovoce.methods.batches import drawn, stacked
from sottovoce.methods.build import build_learner, untrained_blocks
from sottovoce.methods.window_samples import speech_windows
from sottovoce.models.encoders.registry import ENCODERS
from sottovoce.models.export import device_scorer, exported
from sottovoce.models.head_tensors import head_settings, head_tensors
from sottovoce.models.inputs import study_input
from sottovoce.progress import SILENT
from sottovoce.resolver import load_study
from sottovoce.runtime.bundle import read_bundle
from sottovoce.runtime.heads import Heads
from sottovoce.server.results import model_facts
from sottovoce.tasks import TASKS
from tests.support.paths import SHARED_DATA

pytestmark = pytest.mark.slow

FRONT_END = FrontEnd()
SHIPPED_FILES = {name: spec.weights[-1].path for name, spec in ENCODERS.items() if spec.weights}
EMBEDDINGS = np.random.default_rng(0).normal(size=(500, 128)).astype(np.float32)


def study_of(**settings):
    return load_study(settings)


def heads_of(study):
    model = build_learner(study, TASKS).model
    return Heads(head_tensors(model, lambda: EMBEDDINGS), head_settings(model, study.voting))


@pytest.fixture(scope="module")
def bundle():
    learner = build_learner(study := study_of(), TASKS)
    about = {"model": model_facts(study, learner)}
    return exported([learner.model], study, privacy={"guarantee": False}, about=about)


@pytest.fixture(scope="module")
def scorer(bundle):
    return read_bundle(io.BytesIO(bundle), "default").scorer


@pytest.fixture(scope="module")
def speaker(small_cohort):
    return find_speech(small_cohort.participants[:1], FRONT_END, FeatureCache(), SILENT)[0][0]


def test_the_bundle_is_under_three_megabytes_and_credits_its_sources(bundle):
    card = zipfile.ZipFile(io.BytesIO(bundle)).read("MODEL_CARD.md").decode()
    assert len(bundle) < 3_000_000
    assert all(name in card for name in ("LibriSpeech", "speechocean762", "EmoDB", "ESC-10", "Whisper-tiny"))


def test_all_shipped_weights_stay_under_twelve_megabytes():
    package = SHIPPED_FILES["compact"].parents[1]
    assert sum(path.stat().st_size for path in package.rglob("*.safetensors")) < 12_000_000


@pytest.mark.parametrize(
    ("settings", "backbone"),
    [
        ({}, "whisper-tiny"),
        ({"model": {"code": "shared"}}, "whisper-tiny"),
        ({"model": {"backbone": "compact"}}, "compact"),
        ({"tasks": {"case": {"kind": "binary"}}}, "whisper-clinical"),
        ({"model": {"weights": "none"}}, "compact"),
        ({"stages": [{"train": {"encoder": 1, "state": 1}}]}, "compact"),
        *(({"model": {"weights": str(path)}}, name) for name, path in SHIPPED_FILES.items()),
    ],
)
def test_a_study_that_names_no_backbone_gets_the_one_that_it_means(settings, backbone):
    assert study_of(**settings).model.backbone == backbone


def test_weights_for_another_backbone_are_refused():
    with pytest.raises(SottovoceError, match="these weights are for compact"):
        study_of(model={"backbone": "whisper-tiny", "weights": str(SHIPPED_FILES["compact"])})


@pytest.mark.parametrize("code", ["narrow", "shared"])
def test_no_block_starts_at_random(code):
    study = study_of(model={"code": code})
    assert not untrained_blocks(study, build_learner(study, TASKS))


def test_a_centred_models_bundle_needs_no_centre():
    study = study_of(tasks={"case": {"kind": "binary"}})
    learner = build_learner(study, ["case"])
    model, generator = learner.model, torch.Generator().manual_seed(0)
    model.centre.mean.normal_(0, 3, generator=generator)
    model.centre.gain.uniform_(0.5, 2, generator=generator)
    model.state.rows["case"].weight.normal_(0, 0.1, generator=generator)
    heard = torch.from_numpy(EMBEDDINGS) + model.centre.mean
    stored = Heads(head_tensors(model, lambda: EMBEDDINGS), head_settings(model, study.voting))
    np.testing.assert_allclose(stored._state(heard.numpy()), model.state_of(heard, None), atol=1e-4)


def test_dithered_copies_round_a_score_by_under_a_tenth():
    def scores(**model):
        return heads_of(study_of(model={"state_quantization": "ptq", **model}))

    def error(heads):
        state = heads._state(EMBEDDINGS)
        exact = 4 / (1 + np.exp(-heads.logits("agitation", state)[:, 0]))
        return np.abs(heads.read(EMBEDDINGS).scores["agitation"] - exact)[np.abs(state).max(axis=1) < 3].max()

    assert error(scores()) < 0.07 < 0.2 < error(scores(code_values=1))


def test_copies_differ_by_at_most_a_step_and_spare_values_stay_zero():
    codes = heads_of(study_of()).read(EMBEDDINGS).codes
    assert np.ptp(codes[:, 0:8:2], axis=1).max() == 1 and not codes[:, 8:].any()


def test_a_shared_code_uses_every_value_and_spans_its_rank():
    study = study_of(model={"code": "shared"})
    assert (heads_of(study).read(EMBEDDINGS).codes.std(axis=0) > 0.5).all()
    assert torch.linalg.matrix_rank(build_learner(study, TASKS).model.state.affine()[0]) == 8


@pytest.mark.parametrize(
    ("code", "changes", "tolerance"),
    [
        ("narrow", {}, 1e-4),
        ("shared", {"code_rank": 32}, 1e-4),
        ("shared", {}, 0.05),  # rounded weights are brought back to their rank, and rounded again
    ],
)
def test_a_study_goes_on_from_its_bundle(tmp_path, speaker, code, changes, tolerance):
    first = study_of(model={"code": code})
    model, features = build_learner(first, TASKS).model, speaker.entries[0].load()
    privacy = {
        "guarantee": False,
        "delta": 1e-5,
        "ledger": "site",
        "sites": [],
        "not_covered": [],
        "summary": "",
    }
    (path := tmp_path / "m.sottovoce").write_bytes(exported([model], first, privacy=privacy, about={}))
    second = study_of(model={"weights": str(path), **changes})
    assert second.model.code_rank == changes.get("code_rank", 8)
    before, after = (
        device_scorer(study, [build_learner(study, TASKS).model]).score(features.frames, features.voiced)
        for study in (first, second)
    )
    assert after.scores == pytest.approx(before.scores, abs=tolerance)


def test_training_hears_what_the_bundle_does_and_encodes_it_once(scorer, speaker, monkeypatch):
    learner, heard = build_learner(study := study_of(), TASKS), study_input(study)
    pool = speech_windows(speaker, learner, heard, FRONT_END, FeatureCache())
    each = [entry.load() for entry in speaker.entries]
    expected = np.concatenate([scorer.embed(f.frames, window_starts(f.voiced, FRONT_END))[0] for f in each])
    np.testing.assert_array_equal(pool.embeddings(), expected)
    in_torch = learner.model.encoder(torch.from_numpy(pool.read(np.arange(2)))).embedding
    np.testing.assert_allclose(in_torch, expected[:2], atol=0.05)
    monkeypatch.setattr(heard, "encode", None)
    np.testing.assert_array_equal(pool.embeddings(), expected)


def test_a_full_disk_costs_nobody_their_embeddings(small_cohort, tmp_path, monkeypatch):
    def full(*_, **__):
        raise OSError(28, "No space left on device")

    cache, heard = FeatureCache(tmp_path), study_input(study_of())
    (entry,) = cache.fill([small_cohort.recordings[0].source], FRONT_END)
    with monkeypatch.context() as patch:
        patch.setattr("sottovoce.audio.cache.atomic_writer", full)
        unkept = heard.embeddings(entry, cache)
    assert len(unkept) and np.array_equal(unkept, heard.embeddings(entry, cache))


def test_tmae_on_a_fixed_mask_is_tmae(speaker):
    learner = build_learner(study := study_of(stages=[{"objectives": {"tmae": 1}}]), TASKS)
    pool = speech_windows(speaker, learner, study_input(study), FRONT_END, FeatureCache())
    pool.encode(learner.model.encoder)
    data = {name: rows[0] for name, rows in stacked([drawn(pool, learner, study.stages[0], b"")]).items()}
    window, mask = torch.from_numpy(pool.read(np.arange(1))), torch.from_numpy(pool.mask)
    expected = learner.terms["tmae"].error_of(learner.model.encoder(window * (1 - mask)).steps, window, mask)
    assert mask.float().mean() == 0.75
    assert float(learner(data, study.stages[0], 0)) == pytest.approx(float(expected), rel=1e-4)
    assert expected < (window * mask).square().sum() / mask.sum()


def test_silence_round_a_clip_and_a_telephone_move_calm_speech_little(scorer, tmp_path):
    if not (clips := sorted((SHARED_DATA / "cremad").rglob("100[1-4]_*_NEU_*.mp3"))):
        pytest.skip("CREMA-D is not beside this checkout")

    def score(source):
        features = extract(source, FRONT_END)
        return scorer.score(features.frames, features.voiced).scores.get("agitation", np.nan)

    def padded(clip):
        samples = np.concatenate(list(AudioFile(clip).samples()))
        soundfile.write(path := tmp_path / f"{clip.stem}.wav", np.pad(samples, 12_345), 16_000, "FLOAT")
        return AudioFile(path)

    clean = np.array([score(AudioFile(clip)) for clip in clips])
    assert np.nanmean(np.abs([score(padded(clip)) for clip in clips] - clean)) < 0.15
    assert abs(np.nanmean([score(Degraded(AudioFile(clip), None)) for clip in clips] - clean)) < 0.25
