"""Synthetic people whose embeddings hold a known state, sex, identity, channel and flicker."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from sottovoce.methods.batches import batches
from sottovoce.methods.learner import Learner
from sottovoce.methods.objective import OBJECTIVES, Setup
from sottovoce.methods.window_samples import PersonWindows
from sottovoce.models.public import public_weights
from sottovoce.models.voice import Unchanged, VoiceModel
from sottovoce.privacy.step import clipped_sum
from sottovoce.strategies.releases.base import NoisedSum
from sottovoce.strategies.releases.optimizer import ServerOptimizer
from sottovoce.study.schema import ModelSettings, Stage

STATE, SEX, FLICKER, IDENTITY, CHANNEL = 0, 1, 2, slice(3, 7), slice(7, 23)
RECORDINGS, WINDOWS = 8, 2


@dataclass
class People:
    embeddings: np.ndarray  # (people, windows, 128)
    agitated: np.ndarray  # (people, windows)
    male: np.ndarray

    def pools(self, facts=None):
        return [self._pool(person, facts or {}) for person in range(len(self.male))]

    def _pool(self, person, facts):
        rows = {f"facts/{name}": np.zeros((RECORDINGS, 0), np.float32) for name in OBJECTIVES}
        rows |= {
            f"facts/{name}": np.tile(np.float32(own[person]), (RECORDINGS, 1)) for name, own in facts.items()
        }
        rows |= {"agitation": np.float32(self.agitated[person, ::WINDOWS]), "visit": np.arange(RECORDINGS)}
        windows = np.arange(RECORDINGS * WINDOWS)
        return PersonWindows(
            id=str(person),
            read=lambda picked: self.embeddings[person, picked, None],
            recording=windows // WINDOWS,
            follows=windows % WINDOWS > 0,
            rows=rows,
        )


def people(count=32, seed=0, *, sex=0.0, identity=0.0, channel=0.0, flicker=0.0, hiss=0.0):
    rng = np.random.default_rng(seed)
    shape = (count, RECORDINGS * WINDOWS)
    agitated, male = np.tile(np.arange(shape[1]) // WINDOWS % 2, (count, 1)), np.arange(count) % 2
    embeddings = np.zeros((*shape, 128), np.float32)
    embeddings[..., STATE] = 4 * agitated - 2 + rng.normal(0, 1, shape)
    embeddings[..., SEX] = sex * (2 * male[:, None] - 1)
    embeddings[..., FLICKER] = flicker * rng.normal(size=shape)
    embeddings[..., IDENTITY] = identity * rng.normal(size=(count, 1, 4))
    embeddings[..., CHANNEL] = channel * rng.normal(size=(count, RECORDINGS, 16)).repeat(WINDOWS, axis=1)
    embeddings[..., :32] += hiss * rng.normal(size=(*shape, 32))
    return People(embeddings, agitated, male)


def learner_for(names, *, methods=None, encoder=None, shape=(1, 128), **model):
    torch.manual_seed(0)
    settings = ModelSettings(**{"code": "shared", "code_rank": 32, "code_values": 1} | model)
    setup = Setup(model=settings, frames=shape[0], columns=shape[1], public=public_weights("public"))
    own = {name: OBJECTIVES[name].settings_type(**(methods or {}).get(name, {})) for name in names}
    terms = {name: OBJECTIVES[name](own[name], setup) for name in names}
    return Learner(VoiceModel(encoder or Unchanged(), settings, ["agitation"]), terms)


def train(learner, pools, objectives, train, **settings):
    """The sites' own step and the coordinator's own optimiser, without noise."""
    defaults = {"rounds": 80, "windows_per_person": 12, "clip_norm": 10, "learning_rate": 0.02}
    stage = Stage(objectives=objectives, train=train, **{"optimizer": "adam"} | defaults | settings)
    if "encoder" not in train:
        for pool in pools:
            pool.encode(learner.model.encoder)
    scales = learner.scales(stage)
    optimizer = ServerOptimizer(
        {n: w.numpy().copy() for n, w in learner.weights([stage]).items()}, stage, scales
    )
    for number in range(stage.rounds):
        weights = {name: torch.tensor(optimizer.weights[name]) for name in scales}
        loss, data = (
            learner.person_loss(stage, number / stage.rounds),
            batches(pools, learner, stage, bytes([number % 256]), slots=None),
        )
        total = clipped_sum(loss, weights, data, clip_norm=stage.clip_norm, scales=scales)
        parts = zip(weights.items(), total.split([w.numel() for w in weights.values()]), strict=True)
        sums = {name: NoisedSum(part.reshape(w.shape).numpy(), 0.0, len(pools)) for (name, w), part in parts}
        optimizer.step(sums, partial(learner.proximal_step, stage))
    learner.load_state_dict({name: torch.tensor(w) for name, w in optimizer.result().items()}, strict=False)
    return learner.model


def codes(model, group):
    return model.code_of(model.unfused_state(model.adapter(torch.from_numpy(group.embeddings)))).numpy()


def task_auc(model, group):
    scores = model.heads["agitation"](torch.from_numpy(codes(model, group)))
    return roc_auc_score(group.agitated.ravel(), scores.ravel())


def _attacker():
    return make_pipeline(StandardScaler(), LogisticRegression(max_iter=500))


def sex_accuracy(model, known, unseen):
    """A fresh attacker on single windows' codes, trained on some people and tested on others."""
    (x, y), (z, truth) = (
        (codes(model, g).reshape(-1, 32), g.male.repeat(RECORDINGS * WINDOWS)) for g in (known, unseen)
    )
    return _attacker().fit(x, y).score(z, truth)


def speaker_accuracy(values):
    """Name the speaker of later recordings from earlier ones; ``values`` is (people, windows, n)."""
    half = values.shape[1] // 2
    names, (early, late) = np.arange(len(values)).repeat(half), np.split(values, 2, axis=1)
    return _attacker().fit(early.reshape(len(names), -1), names).score(late.reshape(len(names), -1), names)
