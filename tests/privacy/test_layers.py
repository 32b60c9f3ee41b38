"""The quick step with a trained encoder gives what vmap gives, and keeps people apart."""

import gc
import weakref

import pytest
import torch
from torch import nn

from sottovoce.methods.build import build_learner
from sottovoce.privacy.layers import LayerGradients
from sottovoce.privacy.step import clipped_sum
from sottovoce.resolver import resolve
from sottovoce.study.schema import Study
from tests.support.encoders import COLUMNS, FRAMES, build, every_architecture, flat, loss


def by_layers(net, people):
    layers = LayerGradients(net, people=len(people), windows=people.shape[1])
    with layers.following():
        encoded = net(people.flatten(0, 1))
        total = loss(encoded) * len(people)
    return layers.backward([total], [torch.ones(())])


@every_architecture
def test_each_person_gets_their_own_gradient_even_beside_one_that_is_not_finite(name, kind):
    torch.manual_seed(0)
    net, people = build(name, kind).requires_grad_(False), torch.randn(3, 2, FRAMES, COLUMNS[kind])
    people[1, 0, 0, 0] = torch.nan
    found = by_layers(net, people)
    net.requires_grad_()
    for person in (0, 2):
        alone = torch.autograd.grad(loss(net(people[person])), list(net.parameters()))
        together = [found[key][person] for key, _ in net.named_parameters()]
        assert [each.shape for each in together] == [each.shape for each in alone]
        assert (flat(together) - flat(alone)).norm() < 1e-3 * flat(alone).norm()


def setting(backbone="mobilenetv3", objectives=("task",), **model):
    stage = {"windows_per_person": 4, "train": {"encoder": 0.5, "state": 1, "heads": 2}}
    study = Study(
        model={
            "backbone": backbone,
            "weights": "none",
            "code": "shared",
            "state_quantization": "ptq",
            **model,
        },
        stages=[stage | {"objectives": dict.fromkeys(objectives, 1)}],
    )
    stage, learner = study.stages[0], build_learner(resolve(study), ["agitation"])
    torch.manual_seed(0)
    batch = {name: torch.zeros(3, 4) for name in ("recording", "visit")}
    batch |= {
        "windows": torch.randn(3, 4, 96, 64),
        "agitation": torch.rand(3, 4),
        "follows": torch.ones(3, 4) > 0,
    }
    batch |= {f"noise/{name}": torch.randn(3, size) for name, size in learner.noise_sizes(stage).items()}
    batch |= {f"facts/{name}": torch.zeros(3, 4, 0) for name in objectives}

    def total(people=slice(None), *, quick=True, apart=False):
        return clipped_sum(
            learner.person_loss(stage, 0),
            learner.weights([stage]),
            [
                {name: rows[some] for name, rows in batch.items()}
                for some in ([[0], [1], [2]] * 3 if apart else [people])
            ],
            clip_norm=0.1,
            scales=learner.scales(stage),
            encoder=learner.batched_encoder(stage) if quick else None,
        )

    return learner, total


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"objectives": ("task", "tmae", "vib")},
        {"objectives": ("tmae",)},
        {"backbone": "whisper-tiny"},
        {"backbone": "compact", "encoder_quantization": "qat"},
        {"backbone": "cnn-lstm", "objectives": ("task", "tmae")},
    ],
)
def test_the_batched_encoder_changes_no_result(settings):
    _, total = setting(**settings)
    assert total(quick=False).norm() > 0.05
    assert (total() - total(quick=False)).norm() < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("backbone", ["mobilenetv3", "cnn-lstm"])
def test_batches_that_overlap_change_no_result(four_threads, backbone):
    _, total = setting(backbone)
    assert (total(apart=True) / 3 - total(quick=False)).norm() < 1e-4


def test_an_objective_that_inherits_from_ours_may_still_use_the_encoder():
    learner, total = setting("compact")

    class Decaying(type(learner.terms["task"])):
        def loss(self, person):
            return super().loss(person) + person.model.encoder.stem.weight.square().sum()

    learner.terms["task"].__class__ = Decaying
    assert (total() - total(quick=False)).norm() < 1e-4


class Centring(nn.Module):
    def forward(self, hidden):
        return hidden - hidden.mean(dim=0)


@pytest.mark.parametrize("mixing", [False, True])
def test_the_sum_is_of_each_person_alone_unless_a_layer_mixes_windows(mixing):
    learner, total = setting("compact")
    if mixing:
        learner.model.encoder.reduce[1] = Centring()
    apart = sum(total(slice(person, person + 1)) for person in range(3))
    assert ((total() - apart).norm() > 1e-4) == mixing


@pytest.mark.parametrize(
    ("net", "fault"),
    [
        (nn.Sequential(nn.Flatten(0, 1), nn.Linear(4, 4)), "one row a window"),
        (nn.Sequential(nn.BatchNorm1d(3)), "no rule"),
    ],
)
def test_a_network_that_cannot_be_followed_is_refused(net, fault):
    layers = LayerGradients(net.requires_grad_(False), people=2, windows=1)
    with pytest.raises((TypeError, ValueError), match=fault), layers.following():
        net(torch.zeros(2, 3, 4))


def test_a_pass_leaves_nothing_behind():
    net, people = build("mobilenetv3", "mel").requires_grad_(False), torch.randn(2, 2, FRAMES, 40)
    gradient = weakref.ref(by_layers(net, people)["layers.0.0.weight"])
    gc.collect()
    assert gradient() is None
    assert not any(layer._forward_hooks or layer._forward_pre_hooks for layer in net.modules())
