"""A model together with a study's objectives, and one person's loss under them."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import torch
from scipy.special import ndtri
from torch import Tensor, nn
from torch.func import functional_call

from sottovoce.methods.objective import Objective, Person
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
    found = re.match(
        rf"model\.(?:state\.rows|heads)\.(\w+)\.|objectives\..*\.({'|'.join(TASKS)})\.", parameter
    )
    return found[1] or found[2] if found else None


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
        wanted = dict.fromkeys(stage.active, _HELPER_SCALE) | stage.train
        resting = self.terms.keys() - stage.active.keys()
        wanted = {
            block: scale for block, scale in wanted.items() if block.removesuffix(".core") not in resting
        }
        others = set() if tasks is None else set(self.model.tasks) - set(tasks)
        return {
            name: scale
            for name in self._parameters_by_name
            if (scale := wanted.get(block_of(name))) and not (others and _task_of(name) in others)
        }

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

    def is_built_in(self, stage: Stage) -> bool:
        """Say whether this stage runs no plug-in's code, not even a subclass of one of our objectives."""
        return all(type(self.terms[name]).__module__.startswith(f"{__package__}.") for name in stage.active)

    @property
    def uses_steps(self) -> bool:
        """Whether any objective reads a person's input windows, or the encoder's steps before pooling."""
        return any(type(term).__dict__.get("uses_steps", True) for term in self.terms.values())

    def batched_encoder(self, stage: Stage) -> BatchedEncoder | None:
        """Return the encoder, for the step to run over many people at once, if this stage trains it."""

        def encode(weights: Tensors, windows: Tensor) -> Tensors:
            inner = {
                n.removeprefix(_ENCODER): w
                for n, w in self._as_run(weights).items()
                if n.startswith(_ENCODER)
            }
            encoded = functional_call(self.model.encoder, inner, windows.flatten(0, 1), tie_weights=False)
            steps, embedding = (values.unflatten(0, windows.shape[:2]) for values in encoded)
            return {"embedding": embedding, "steps": steps[:, : detail_count(stage)]}

        reused = any(type(self.terms[name]).__dict__.get("uses_encoder", True) for name in stage.active)
        if not stage.train.get("encoder"):
            return None
        return BatchedEncoder(network=self.model.encoder, prefix=_ENCODER, encode=encode, reused=reused)

    def _as_run(self, weights: Tensors) -> Tensors:
        if self.model.settings.encoder_quantization != "qat":
            return weights
        layers = {n: w for n, w in weights.items() if n.startswith(_ENCODER) and w.dim() > 1}
        return weights | {n: rounded_weight(w, 8) for n, w in layers.items() if n.endswith("weight")}

    def forward(self, data: Tensors, stage: Stage, progress: float) -> Tensor:
        """Return one person's loss."""
        person = self._person(data, stage, progress)
        cut_off, total = person.detached(), torch.zeros(())
        for name, weight in stage.active.items():
            facts, noise = data[f"facts/{name}"], data[f"noise/{name}"]
            total = total + weight * self.terms[name].loss(replace(person, facts=facts, noise=noise))
            total = total + self.terms[name].helper_loss(replace(cut_off, facts=facts, noise=noise))
        return total

    def _person(self, data: Tensors, stage: Stage, progress: float) -> Person:
        model, windows = self.model, data["windows"]
        # Mostly the encoder has been run already: once for all rounds if frozen, else for a whole batch.
        steps, embedding = (data["steps"], data["embedding"]) if "steps" in data else model.encoder(windows)
        steps, windows = steps[: detail_count(stage)], windows[: detail_count(stage)]
        embedding = model.adapter(embedding)
        sampled = state = model.state_of(embedding, data["follows"])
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
    return code * (noise.reshape(code.shape) > float(ndtri(rate))) / (1 - rate) if rate else code
