"""The closed form gives what autograd gives, and at a real site nobody changes a bit of another's part."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from sottovoce.methods.build import build_learner
from sottovoce.methods.closed_form import closed_form_sum, has_closed_form, person_gradients
from sottovoce.methods.window_samples import PersonWindows
from sottovoce.privacy.step import clipped_sum
from sottovoce.resolver import load_study

OWN_TASKS = {
    "disorder": {"kind": "binary"},
    "vhi": {"kind": "score", "range": [0, 120]},
    "emotion": {"kind": "classes", "classes": ["a", "b", "c"]},
}
STAGES = [{"train": {"state": 0.7}, "objectives": {"task": 2}}]
STUDIES = {
    "built in": {},
    "own tasks": {"tasks": OWN_TASKS},
    "shared code": {"model": {"code": "shared", "code_rank": 4}},
}


def learner_and_stage(settings):
    study = load_study(settings | {"stages": STAGES})
    learner = build_learner(study, study.task_names)
    generator = torch.Generator().manual_seed(0)
    for weight in learner.weights(study.stages).values():
        weight += 0.05 * torch.randn(weight.shape, generator=generator)
    learner.model.centre.mean.normal_(generator=generator)
    learner.model.centre.gain.uniform_(0.5, 1.5, generator=generator)
    return learner, study.stages[0]


def person(number, tasks):
    """Someone with three recordings of unequal length, of which one may lack its labels."""
    rng = np.random.default_rng(number)
    recording = np.repeat(np.arange(3), rng.integers(1, 6, 3))
    embeddings = rng.normal(size=(len(recording), 128)).astype(np.float32)
    windows = PersonWindows(
        id=str(number),
        read=None,
        recording=recording,
        follows=np.zeros(len(recording), bool),
        rows={task: rng.choice([0, 1, np.nan], 3).astype(np.float32) for task in tasks},
        embeddings=lambda: embeddings,
        needs_steps=False,
    )
    windows.encode(None)
    return windows


def batch_of_one(windows, learner, stage):
    unused = ["windows", "recording", "visit", "facts/task"]
    unused += [f"noise/{name}" for name in learner.noise_sizes(stage)]
    data = {name: np.zeros(0, np.float32) for name in unused}
    data |= {task: labels[windows.recording] for task, labels in windows.rows.items()}
    data |= {"embedding": windows.all_embeddings(), "follows": windows.follows}
    data["steps"] = np.zeros((0, 1, 128), np.float32)
    return {name: torch.from_numpy(values)[None] for name, values in data.items()}


@pytest.mark.parametrize("name", STUDIES)
def test_it_equals_the_general_path_on_the_same_windows(name):
    learner, stage = learner_and_stage(STUDIES[name])
    tasks = learner.model.tasks
    people = [person(number, tasks) for number in range(6)]
    assert has_closed_form(learner, stage)
    for clip_norm in (0.01, 1000):
        stage = stage.model_copy(update={"clip_norm": clip_norm})
        expected = clipped_sum(
            learner.person_loss(stage, 0),
            learner.weights([stage]),
            [batch_of_one(one, learner, stage) for one in people],
            clip_norm=clip_norm,
            scales=learner.scales(stage),
            stateless_loss=True,
        )
        assert expected.norm() > 0
        for alone in (False, True):
            found = closed_form_sum(learner, stage, tasks, people, alone=alone)
            assert (found - expected).norm() < 1e-5 * expected.norm()


def test_a_real_site_computes_each_person_by_themselves(monkeypatch):
    learner, stage = learner_and_stage({})
    people = [person(number, learner.model.tasks) for number in range(4)]
    batches = []

    def watched(learner, stage, batch):
        batches.append([one.id for one in batch])
        return person_gradients(learner, stage, batch)

    monkeypatch.setattr("sottovoce.methods.closed_form.person_gradients", watched)
    closed_form_sum(learner, stage, learner.model.tasks, people, alone=True)
    assert batches == [["0"], ["1"], ["2"], ["3"]]


@pytest.mark.parametrize("alone", [False, True])
def test_someone_whose_embeddings_are_not_finite_adds_zero(alone):
    learner, stage = learner_and_stage({})
    tasks = learner.model.tasks
    *people, last = [person(number, tasks) for number in range(4)]
    broken = replace(last, embeddings=lambda: np.full((len(last), 128), np.nan, np.float32))
    broken.encode(None)
    without = closed_form_sum(learner, stage, tasks, people, alone=alone)
    beside = closed_form_sum(learner, stage, tasks, [*people, broken], alone=alone)
    torch.testing.assert_close(beside, without)
