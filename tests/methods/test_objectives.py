from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.func import grad

from sottovoce.audio.cache import FeatureCache
from sottovoce.corpora.cohort import Participant
from sottovoce.corpora.speech import find_speech
from sottovoce.errors import SottovoceError
from sottovoce.methods import Objective, ParticipantAudio
from sottovoce.methods.batches import batches
from sottovoce.methods.build import build_learner, untrained_blocks
from sottovoce.methods.sentences import ATTRIBUTE_SENTENCES, fitting_sentences
from sottovoce.methods.site_data import Preparer
from sottovoce.methods.site_gradients import SiteGradients
from sottovoce.privacy.budget import Group
from sottovoce.progress import SILENT
from sottovoce.protocol.messages import SiteCard
from sottovoce.resolver import load_study
from sottovoce.study.schema import Stage
from sottovoce.tasks import TASKS
from tests.support.planted import learner_for, people


def test_tmae_hides_three_quarters_of_the_patches_whole():
    tmae = learner_for(["tmae"], shape=(96, 64)).terms["tmae"]
    masks = tmae.mask(torch.randn(5, tmae.noise_size(1)))
    patches = masks.reshape(5, 6, 16, 4, 16).mean(dim=(2, 4))
    assert set(patches.unique().tolist()) == {0, 1}
    assert patches.sum(dim=(1, 2)).tolist() == [18] * 5
    assert len(patches.unique(dim=0)) == 5


def test_tmae_shows_the_encoder_only_visible_cells_and_is_judged_only_on_hidden_ones():
    tmae = learner_for(["tmae"], shape=(40, 40)).terms["tmae"]
    windows, noise, shown = torch.randn(1, 40, 40, requires_grad=True), torch.randn(1, 9), []

    def encode(masked):
        shown.append(masked)
        return torch.zeros(1, 4, 128)

    tmae.error(windows, noise, encode).backward()
    hidden = tmae.mask(noise).bool()
    assert torch.equal(shown[0] == 0, hidden)
    assert torch.equal(windows.grad != 0, hidden)


@pytest.mark.parametrize(
    ("sex", "age", "fitting"),
    [
        ("female", 30.5, [0]),
        ("male", 31, [4]),
        ("male", 46, [5]),
        ("female", None, [0, 1, 2]),
        (None, 20, [0, 3]),
    ],
)
def test_the_less_is_known_the_more_sentences_fit(sex, age, fitting):
    mask = fitting_sentences(Participant(id="a", recordings=(), sex=sex, age=age))
    assert len(mask) == len(ATTRIBUTE_SENTENCES)
    assert np.flatnonzero(mask).tolist() == fitting


def _gradients(learner, stage, pool, progress=0.5):
    pool.encode(learner.model.encoder)
    data = {name: rows[0] for name, rows in next(batches([pool], learner, stage, b"")).items()}
    return grad(learner.person_loss(stage, progress))(learner.weights([stage]), data)


def test_mines_weight_ramps_up_for_the_model_and_not_for_the_critic():
    learner, stage = learner_for(["mine"]), Stage(objectives={"mine": 1}, train={"state": 1})
    torch.nn.init.normal_(learner.terms["mine"].critic.last)
    pools = people(6, sex=3).pools({"mine": np.eye(6)})
    each = [[_gradients(learner, stage, pool, progress) for progress in (0, 0.25, 1)] for pool in pools]
    state = [[g["model.state.rows.shared.weight"].norm().item() for g in rounds] for rounds in each]
    assert any(full == 0 for _, full, _ in state)  # an estimate under zero is floored
    first, full, last = max(state)
    assert first == pytest.approx(full / 10, rel=1e-3)
    assert last == full > 0
    assert torch.equal(*(g["objectives.mine.critic.last"] for g in each[0][:2]))


def test_a_person_without_labels_adds_nothing_to_the_task():
    pool = people(1).pools()[0]
    learner, stage = learner_for(["task"]), Stage()
    assert any(g.any() for g in _gradients(learner, stage, pool).values())
    pool.rows["agitation"][:] = np.nan
    assert not any(g.any() for g in _gradients(learner, stage, pool).values())


def test_the_default_study_trains_a_few_thousand_weights_from_a_public_start():
    study = load_study(None)
    learner = build_learner(study, TASKS)
    assert {"tmae", "vib", "mine", "ussd", "opl", "stability", "smoothness"} < set(learner.terms)
    assert sum(weight.numel() for weight in learner.weights(study.stages).values()) < 3000
    assert untrained_blocks(study, learner) == []


@pytest.mark.parametrize("task", [{"kind": "binary"}, {"kind": "classes", "classes": ["a", "b", "c"]}])
def test_a_study_of_its_own_tasks_leaves_no_block_random(task):
    study = load_study({"tasks": {"own": task}})
    assert untrained_blocks(study, build_learner(study, ["own"])) == []


def test_a_block_left_random_is_pointed_out():
    study = load_study({"methods": {"tmae": {"layers": 3}}})
    assert untrained_blocks(study, build_learner(study, TASKS)) == ["tmae.core"]


def test_a_site_trains_only_its_own_tasks_blocks():
    learner = build_learner(load_study(None), TASKS)
    own = learner.scales(Stage(), ["depression"])
    assert "model.state.rows.depression.weight" in own
    assert not [name for name in own if "agitation" in name]


@pytest.mark.parametrize("name", ["task", "state", "Two words", "keys"])
def test_an_objective_cannot_take_a_name_that_means_something_else(name):
    with pytest.raises(SottovoceError, match="another"):
        type("Mine", (Objective,), {"name": name})


@pytest.mark.parametrize("model", ["shipped", "resemblyzer"])
def test_a_speaker_model_tells_synthetic_voices_apart(model, small_cohort):
    if model == "resemblyzer":
        pytest.importorskip("transformers", reason="the text extra is not installed")
    try:
        ussd = learner_for(["ussd"], methods={"ussd": {"speaker_model": model}}).terms["ussd"]
    except SottovoceError as error:
        pytest.skip(str(error))
    voices = [
        ussd.describe(ParticipantAudio(replace(p, recordings=p.recordings[:2]), FeatureCache()))
        for p in small_cohort.participants
    ]
    first, second = torch.nn.functional.normalize(torch.tensor(np.array(voices)), dim=-1).unbind(dim=1)
    likeness = first @ second.T
    assert likeness.diag().mean() > likeness.mean() + 0.05
    assert model in ussd.sources()["speaker model"]


def test_features_that_are_purged_in_mid_study_are_computed_again(small_cohort, tmp_path):
    study = load_study({"stages": [{"windows_per_person": 2, "train": {"encoder": 1, "state": 1}}]})
    cache = FeatureCache(tmp_path)
    speakers, _ = find_speech(small_cohort.participants[:2], study.front_end.frames, cache, SILENT)
    people = [Preparer(study, TASKS, cache).prepared(speaker, Group.TRAINING) for speaker in speakers]
    card = SiteCard(name="a", size=2, tasks=TASKS)
    gradients = SiteGradients(study, TASKS, card, cache, shared_batches=True)
    weights = build_learner(study, TASKS).arrays(study.stages)
    before = gradients.clipped_sum(study.stage_runs()[0], 0, weights, people, b"")
    cache.purge()
    assert before.any()
    np.testing.assert_array_equal(
        gradients.clipped_sum(study.stage_runs()[0], 0, weights, people, b""), before
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["core", "mask", "unmasked", "masked_steps", "weight", "task", "tmae"])
def test_a_task_that_shares_its_name_with_a_part_of_the_model_trains_like_any_other(small_cohort, name):
    def total(task):
        stage = {"objectives": {"task": 1, "tmae": 0.1}, "windows_per_person": 4}
        study = load_study({"tasks": {task: {"kind": "binary"}}, "stages": [stage]})
        cache = FeatureCache()
        person = small_cohort.participants[0]
        person = replace(person, recordings=(person.recordings[0].with_labels({task: 1.0}),))
        (speaker,), _ = find_speech([person], study.front_end.frames, cache, SILENT)
        prepared = Preparer(study, [task], cache).prepared(speaker, Group.TRAINING)
        card = SiteCard(name="a", size=1, tasks=(task,))
        gradients = SiteGradients(study, [task], card, cache, shared_batches=True)
        weights = build_learner(study, [task]).arrays(study.stages)
        return gradients.clipped_sum(study.stage_runs()[0], 0, weights, [prepared], b"")

    np.testing.assert_array_equal(total(name), total("disorder"))
