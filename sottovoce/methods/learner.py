"""A model together with a study's objectives, and one person's loss under them."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import torch
from scipy.special import ndtri
from torch import Tensor, nn
from torch.func import functional_call

from sottovoce.methods.mine import Mine
from sottovoce.methods.objective import Objective, Person
from sottovoce.models.encoders.base import Encoded
from sottovoce.models.quantize import rounded_weight
from sottovoce.models.voice import VoiceModel
from sottovoce.privacy.step import BatchedEncoder, PersonLoss, Tensors
from sottovoce.protocol.messages import Arrays, Shapes
from sottovoce.runtime.codes import STATE_VALUES
from sottovoce.study.schema import Stage
from sottovoce.tasks import TASKS

_HELPER_SCALE = 0.01  # a critic is pretrained, and must not use up the clip norm
_ENCODER = "model.encoder."
# In a person's data, which also has each task's labels under the task's name.
MASKED = ("tmae/window", "tmae/mask", "tmae/steps")
_DROPOUT = "state dropout"  # has a space, so that no objective can have this name


@cache
def block_of(parameter: str) -> str:
    """Return the name by which a stage trains this parameter."""
    owner, part, *rest = parameter.split(".")
    is_core = owner == "objectives" and "core" in rest
    return f"{part}.core" if is_core else part


@cache
def _task_of(parameter: str) -> str | None:
    """Return the task that a parameter serves alone, if there is one."""
    of_model = re.match(r"model\.(?:state\.rows|heads)\.(\w+)\.", parameter)
    of_objective = re.match(rf"objectives\..*\.({'|'.join(TASKS)})\.", parameter)
    found = of_model or of_objective
    return found[1] if found else None


class Learner(nn.Module):
    """Holds the weights. Training never changes them in place: each round's are passed in."""

    def __init__(self, model: VoiceModel, objectives: dict[str, Objective]) -> None:
        super().__init__()
        self.model = model
        self.objectives = nn.ModuleDict(objectives)
        self.terms = objectives
        self.requires_grad_(False)
        self._parameters_by_name = dict(self.named_parameters())

    def scales(self, stage: Stage, tasks: Sequence[str] | None = None) -> dict[str, float]:
        """Return the parameters that a site with these tasks trains in this stage, each with its scale."""
        block_scales = dict.fromkeys(stage.active, _HELPER_SCALE) | stage.train
        for inactive in self.terms.keys() - stage.active.keys():
            block_scales.pop(inactive, None)
            block_scales.pop(f"{inactive}.core", None)
        other_tasks = set() if tasks is None else set(self.model.tasks) - set(tasks)
        scales = {}
        for name in self._parameters_by_name:
            scale = block_scales.get(block_of(name))
            if scale and _task_of(name) not in other_tasks:
                scales[name] = scale
        return scales

    def shapes(self, stage: Stage, tasks: Sequence[str] | None = None) -> Shapes:
        """Return the shapes of those parameters, in the same order."""
        return {name: tuple(self._parameters_by_name[name].shape) for name in self.scales(stage, tasks)}

    def weights(self, stages: Sequence[Stage]) -> Tensors:
        """Return every parameter that any of these stages trains. These are all that ever travel."""
        trained = {name for stage in stages for name in self.scales(stage)}
        return {name: value.detach() for name, value in self._parameters_by_name.items() if name in trained}

    def arrays(self, stages: Sequence[Stage], *, centred: bool = False) -> Arrays:
        """Return a copy of those weights, as they travel. In a ``centred`` study the centre travels too."""
        weights = self.weights(stages)
        if centred:
            weights |= self.model.centre.state_dict(prefix="model.centre.")
        return {name: value.cpu().numpy().copy() for name, value in weights.items()}

    def load(self, weights: Arrays) -> None:
        """Take these weights, and keep the others."""
        self.load_state_dict({name: torch.tensor(value) for name, value in weights.items()}, strict=False)

    def noise_sizes(self, stage: Stage) -> dict[str, int]:
        """Return how many random numbers each part of a person's loss needs."""
        windows = stage.windows_per_person
        sizes = {name: self.terms[name].noise_size(windows) for name in stage.active}
        return sizes | {_DROPOUT: windows * STATE_VALUES if self.model.settings.state_dropout else 0}

    def person_loss(self, stage: Stage, progress: float) -> PersonLoss:
        """Return the stage's loss as a function of the trainable weights and one person's data."""

        def loss(weights: Tensors, data: Tensors) -> Tensor:
            return functional_call(self, self._as_run(weights), (data, stage, progress), tie_weights=False)

        return loss

    def proximal_step(self, stage: Stage, weights: Arrays) -> Arrays:
        """Return the weights after each of the stage's objectives has had its step at the coordinator."""
        for name, weight in stage.active.items():
            weights = weights | self.terms[name].proximal_step(self.model, weights, weight)
        return weights

    def is_built_in(self, stage: Stage) -> bool:
        """Say whether this stage runs no plug-in's code, not even a subclass of one of our objectives."""
        return all(type(self.terms[name]).__module__.startswith(f"{__package__}.") for name in stage.active)

    @property
    def uses_steps(self) -> bool:
        """Whether any objective reads a person's input windows, or the encoder's steps before pooling."""
        return any(type(term).__dict__.get("uses_steps", True) for term in self.terms.values())

    def segments(self, stage: Stage) -> int | None:
        """Return into how many parts a window's steps can be pooled before this stage sees them.

        It is 0 if the stage reads no steps, and ``None`` if it needs them all or the input as well.
        """
        terms = [self.terms[name] for name in stage.active]
        readers = [term for term in terms if type(term).__dict__.get("uses_steps", True)]
        if not readers:
            return 0
        return readers[0].settings.segments if list(map(type, readers)) == [Mine] else None

    def batched_encoder(self, stage: Stage) -> BatchedEncoder | None:
        """Return the encoder, for the step to run over many people at once, if this stage trains it."""

        if not stage.train.get("encoder"):
            return None

        def encode(weights: Tensors, windows: Tensor) -> Tensors:
            encoder_weights = {
                name.removeprefix(_ENCODER): weight
                for name, weight in self._as_run(weights).items()
                if name.startswith(_ENCODER)
            }
            people_and_windows = windows.shape[:2]
            inputs = windows.flatten(0, 1)
            encoded = functional_call(self.model.encoder, encoder_weights, inputs, tie_weights=False)
            steps = encoded.steps.unflatten(0, people_and_windows)
            embedding = encoded.embedding.unflatten(0, people_and_windows)
            return {"embedding": embedding, "steps": steps[:, : detail_count(stage)]}

        reused = any(type(self.terms[name]).__dict__.get("uses_encoder", True) for name in stage.active)
        return BatchedEncoder(network=self.model.encoder, prefix=_ENCODER, encode=encode, reused=reused)

    def _as_run(self, weights: Tensors) -> Tensors:
        """Round the encoder's weights as a bundle will, if the study trains with that rounding."""
        if self.model.settings.encoder_quantization != "qat":
            return weights
        rounded = dict(weights)
        for name, weight in weights.items():
            if name.startswith(_ENCODER) and name.endswith("weight") and weight.dim() > 1:
                rounded[name] = rounded_weight(weight, 8)
        return rounded

    def forward(self, data: Tensors, stage: Stage, progress: float) -> Tensor:
        """Return one person's loss."""
        person = self._person(data, stage, progress)
        detached = person.detached()
        total = torch.zeros(())
        for name, weight in stage.active.items():
            facts = data[f"facts/{name}"]
            noise = data[f"noise/{name}"]
            total = total + weight * self.terms[name].loss(replace(person, facts=facts, noise=noise))
            total = total + self.terms[name].helper_loss(replace(detached, facts=facts, noise=noise))
        return total

    def _person(self, data: Tensors, stage: Stage, progress: float) -> Person:
        """Run the model on one person's data, and return all that the objectives may see."""
        model = self.model
        # Mostly the encoder has been run already: once for all rounds if frozen, else for a whole batch.
        encoded = (
            Encoded(data["steps"], data["embedding"]) if "steps" in data else model.encoder(data["windows"])
        )
        steps = encoded.steps[: detail_count(stage)]
        windows = data["windows"][: detail_count(stage)]
        embedding = model.adapter(encoded.embedding)
        state = model.state_of(embedding, data["follows"])
        sampled = state
        for name in stage.active:
            sampled = self.terms[name].perturb(sampled, embedding, data[f"noise/{name}"]) * model.state.live
        code = model.code_of(sampled)
        kept = _dropped_out(code, data[f"noise/{_DROPOUT}"], model.settings.state_dropout)
        return Person(
            embedding=embedding,
            trait=model.trait(embedding),
            code=code,
            state=state,
            logits={task: head(kept) for task, head in model.heads.items()},
            labels={task: data[task].nan_to_num() for task in model.tasks},
            known={task: (~data[task].isnan()).float() for task in model.tasks},
            recording=data["recording"],
            visit=data["visit"],
            follows=data["follows"],
            windows=windows,
            steps=model.adapter(steps),
            facts=torch.empty(0),
            noise=torch.empty(0),
            progress=progress,
            model=model,
            masked=tuple(data[name] for name in MASKED if name in data),
        )


def detail_count(stage: Stage) -> int:
    """Return for how many of a person's windows the objectives also see the input and the unpooled steps."""
    return min(4, stage.windows_per_person // 2)


def _dropped_out(code: Tensor, noise: Tensor, rate: float) -> Tensor:
    """Apply dropout, with a mask made from standard normal numbers."""
    if not rate:
        return code
    is_kept = noise.reshape(code.shape) > float(ndtri(rate))
    return code * is_kept / (1 - rate)
