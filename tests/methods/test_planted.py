"""Each method does its job on a problem made for it: the fault is there with it off, and gone with it on.

Those tests weight a method far above the default study. The first test says what the default weights do.
"""

import numpy as np
import pytest
import torch

from sottovoce.methods.window_samples import PersonWindows
from sottovoce.models.encoders.compact import Compact
from sottovoce.study.schema import Study
from tests.support import planted
from tests.support.planted import codes, learner_for, people, sex_accuracy, speaker_accuracy, task_auc, train

STATE_AND_HEADS = {"state": 1, "heads": 1}


def off_and_on(name, weight, pools, blocks, *, methods=None, prepare=lambda model: None, **settings):
    for objectives in ({"task": 1}, {"task": 1, name: weight}):
        learner = learner_for(objectives, methods=methods)
        prepare(learner.model)
        yield train(learner, pools, objectives, STATE_AND_HEADS | blocks, **settings)


@pytest.mark.soak
def test_at_the_default_weights_it_is_the_narrow_code_that_hides_people_and_not_the_objectives():
    group, unseen = (people(seed=seed, sex=2, identity=3, hiss=1) for seed in (0, 1))
    voices = np.zeros((32, 128))
    voices[:, planted.IDENTITY] = group.embeddings[..., planted.IDENTITY].mean(axis=1)
    pools = group.pools({"mine": np.eye(2)[group.male].repeat(3, axis=1), "ussd": voices})
    disentangling, last = Study().stages[1:]
    stage = last.model_dump() | {
        "windows_per_person": planted.RECORDINGS * planted.WINDOWS,
        "objectives": disentangling.objectives,
        "train": disentangling.train | {"heads": 0.2},
    }
    narrow, shared = (
        train(learner_for(stage["objectives"], code=code), pools, **stage) for code in ("narrow", "shared")
    )
    assert min(task_auc(narrow, unseen), task_auc(shared, unseen)) > 0.95
    assert sex_accuracy(narrow, group, unseen) < 0.6 < 0.85 < sex_accuracy(shared, group, unseen)
    assert speaker_accuracy(codes(narrow, unseen)) < 0.1 < 0.25 < speaker_accuracy(codes(shared, unseen))


@pytest.mark.slow
def test_vib_collapses_the_spare_values_that_held_identity():
    group, unseen = people(identity=3), people(seed=1, identity=3)
    off, on = off_and_on("vib", 0.05, group.pools(), {"vib": 1})
    assert speaker_accuracy(codes(off, unseen)) > 0.6
    assert speaker_accuracy(codes(on, unseen)) < 0.15
    assert task_auc(on, unseen) > 0.95


@pytest.mark.slow
@pytest.mark.parametrize("time_aware", [True, pytest.param(False, marks=pytest.mark.soak)])
def test_mine_takes_sex_out_of_the_code(time_aware):
    group, unseen = people(sex=2, hiss=1), people(seed=1, sex=2, hiss=1)
    pools = group.pools({"mine": np.eye(2)[group.male].repeat(3, axis=1)})
    # Unless the critic learns faster than the state, the two chase each other and rounding decides the end.
    methods, blocks = {"mine": {"time_aware": time_aware}}, {"state": 0.1, "mine": 0.5, "mine.core": 0.5}
    off, on = off_and_on("mine", 3, pools, blocks, methods=methods, rounds=200, learning_rate=0.03, tail=0.5)
    assert sex_accuracy(off, group, unseen) > 0.9
    assert sex_accuracy(on, group, unseen) < 0.7
    assert task_auc(on, unseen) > 0.95


@pytest.mark.slow
def test_ussd_takes_the_speaker_models_directions_out_of_the_code():
    group, unseen = people(identity=3, hiss=1), people(seed=1, identity=3, hiss=1)
    voices = np.zeros((32, 128))
    voices[:, planted.IDENTITY] = group.embeddings[..., planted.IDENTITY].mean(axis=1)

    def hear_voices_where_the_speaker_model_does(model):
        model.state.rows["shared"].weight.copy_(torch.eye(32, 128))

    pools = group.pools({"ussd": voices})
    off, on = off_and_on(
        "ussd",
        5,
        pools,
        {},
        prepare=hear_voices_where_the_speaker_model_does,
        optimizer="sgd",
        learning_rate=1,
    )
    assert speaker_accuracy(codes(off, unseen)[..., planted.IDENTITY]) > 0.6
    assert speaker_accuracy(codes(on, unseen)[..., planted.IDENTITY]) < 0.1
    # At right angles is not independent: some identity moves to the other values.
    assert speaker_accuracy(codes(on, unseen)) < 0.7 * speaker_accuracy(codes(off, unseen))
    assert task_auc(on, unseen) > 0.95


@pytest.mark.soak
def test_the_adversary_takes_its_classes_out_of_the_code():
    group, unseen = people(sex=2, hiss=1), people(seed=1, sex=2, hiss=1)
    pools, methods = group.pools({"adversary": group.male[:, None]}), {"adversary": {"classes": 2}}
    plain = {"optimizer": "sgd", "learning_rate": 1, "momentum": 0, "rounds": 300, "tail": 0.7}
    off, on = off_and_on("adversary", 1, pools, {"adversary": 1}, methods=methods, **plain)
    assert sex_accuracy(off, group, unseen) > 0.9
    assert sex_accuracy(on, group, unseen) < 0.7
    assert task_auc(on, unseen) > 0.95


@pytest.mark.slow
def test_opl_takes_what_the_trait_holds_out_of_the_code():
    group, unseen = people(identity=3, hiss=0.3), people(seed=1, identity=3, hiss=0.3)

    def trait_hears_identity_alone(model):
        model.trait.weight[:, planted.STATE] = 0

    methods = {"opl": {"rank": 8}}
    off, on = off_and_on(
        "opl",
        1,
        group.pools(),
        {"opl": 5},
        methods=methods,
        prepare=trait_hears_identity_alone,
        rounds=200,
        learning_rate=0.004,
        tail=0.5,
        momentum=0,
    )
    assert speaker_accuracy(codes(off, unseen)) > 0.45
    assert speaker_accuracy(codes(on, unseen)) < 0.2
    assert task_auc(on, unseen) > 0.95


@pytest.mark.slow
def test_smoothness_takes_out_what_flickers_between_windows():
    group = people(flicker=4)
    off, on = (codes(model, group) for model in off_and_on("smoothness", 0.05, group.pools(), {}))
    flicker_off, flicker_on = (np.square(c[:, ::2] - c[:, 1::2]).sum(axis=-1).mean() for c in (off, on))
    assert flicker_on < flicker_off / 5
    assert np.square(on[:, 0] - on[:, 2]).sum(axis=-1).mean() > 3 * flicker_on  # the state still moves it


@pytest.mark.slow
def test_stability_makes_the_trait_outlast_a_change_of_channel():
    group, unseen = people(identity=1, channel=2), people(seed=1, identity=1, channel=2)

    def likeness_across_visits(model):
        traits = model.trait(torch.from_numpy(unseen.embeddings))
        return float(torch.cosine_similarity(traits[:, 0], traits[:, -1], dim=-1).mean())

    def hears_nothing_else(learner):
        """Strangers are like these people, so the loss is hard unless the channel is ignored."""
        learner.terms["stability"].prototypes.copy_(
            torch.from_numpy(people(64, 2, identity=1).embeddings[:, 0])
        )
        return learner

    off = learner_for(["stability"]).model
    on = train(hears_nothing_else(learner_for(["stability"])), group.pools(), {"stability": 1}, {"trait": 1})
    assert likeness_across_visits(off) < 0.3
    assert likeness_across_visits(on) > 0.8
    traits = on.trait(torch.from_numpy(unseen.embeddings))
    assert torch.cosine_similarity(traits[1:, 0], traits[:-1, -1], dim=-1).mean() < 0.6  # it did not collapse


@pytest.mark.slow
def test_tmae_learns_from_unlabelled_people_to_fill_in_what_is_hidden():
    rng = np.random.default_rng(0)
    stripes = np.float32(np.sin(np.arange(32) / 2) * np.ones((32, 1)))

    def windows(count):
        return np.float32(rng.choice([-1, 1], (count, 1, 1))) * stripes

    rows = {
        "agitation": np.float32([np.nan]),
        "visit": np.zeros(1, int),
        "facts/tmae": np.zeros((1, 0), np.float32),
    }
    pools = [
        PersonWindows(
            id=str(i),
            read=windows(4).__getitem__,
            recording=np.zeros(4, int),
            follows=np.zeros(4, bool),
            rows=rows,
        )
        for i in range(8)
    ]
    learner = learner_for(
        ["tmae"], methods={"tmae": {"layers": 1, "width": 16}}, encoder=Compact(32), shape=(32, 32)
    )
    unseen, noise = torch.from_numpy(windows(32)), torch.randn(32, 4)

    def error():
        return float(learner.terms["tmae"].error(unseen, noise, lambda x: learner.model.encoder(x).steps))

    always_the_mean = float(stripes.var())
    assert error() > always_the_mean
    blocks = {"encoder": 0.1, "tmae.core": 1}
    train(learner, pools, {"tmae": 1}, blocks, rounds=50, windows_per_person=2, learning_rate=0.01)
    assert error() < always_the_mean / 3
