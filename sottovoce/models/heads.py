"""The parts of the model that come after the encoder."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from sottovoce.models.encoders.base import WIDTH
from sottovoce.models.quantize import as_half, rounded_weight
from sottovoce.runtime.codes import STATE_VALUES, state_step
from sottovoce.runtime.heads import NORM_EPSILON, Slots
from sottovoce.study.schema import ModelSettings
from sottovoce.tasks import BUILT_IN

TRAIT_VALUES = 64
# A bias moves a score less than 128 weights do, so it is stored small and scaled up to keep pace with them.
BIAS_GAIN = 3.0


def normed(values: Tensor) -> Tensor:
    """LayerNorm with nothing to learn, so that no loss can be lowered by shrinking."""
    return functional.layer_norm(values, values.shape[-1:], eps=NORM_EPSILON)


def mixing(rank: int) -> Tensor:
    """Return (32, rank): orthogonal columns of a DCT, with rows of about unit length."""
    middles = torch.arange(STATE_VALUES) + 0.5
    return (middles[:, None] * torch.arange(1, rank + 1) * torch.pi / STATE_VALUES).cos() * (2 / rank) ** 0.5


class Adapter(nn.Module):
    """A low-rank linear change to the encoder's output. Only ``down`` is trained at the sites."""

    up: Tensor

    def __init__(self, rank: int) -> None:
        super().__init__()
        self.down = nn.Parameter(torch.zeros(rank, WIDTH))
        self.register_buffer("up", torch.eye(WIDTH, rank))  # public embeddings are ordered by variance

    def forward(self, embedding: Tensor) -> Tensor:
        """Adapt embeddings, or the steps that they are the mean of."""
        return embedding + embedding @ self.down.T @ self.up.T


class Centre(nn.Module):
    """Standardises embeddings before the state head. It changes nothing unless a study centres its cohort."""

    gain: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.mean = nn.Parameter(torch.zeros(WIDTH))
        self.register_buffer("gain", torch.ones(WIDTH))

    def forward(self, embedding: Tensor) -> Tensor:
        """Centre embeddings. The state head applies the gain."""
        return embedding - self.mean


class TraitHead(nn.Linear):
    """64 FP16 values that are meant to hold who is speaking."""

    def __init__(self) -> None:
        super().__init__(WIDTH, TRAIT_VALUES)

    def forward(self, embedding: Tensor) -> Tensor:
        """Return the trait of each embedding."""
        return as_half(normed(functional.linear(embedding, as_half(self.weight), as_half(self.bias))))


class StateHead(nn.Module):
    """32 values that are meant to hold how someone is, and little else.

    A narrow code has one value for each task or class, and zeros elsewhere, because spare values fill with
    identity. Copies of a value, each shifted by part of a step, round it more finely and hold nothing else.
    A shared code, as in the papers, gives all 32 to every task. Under full rank, they are mixes of a few.
    """

    place: Tensor
    dither: Tensor
    mix: Tensor | None

    def __init__(self, settings: ModelSettings, task_slots: dict[str, Slots]) -> None:
        super().__init__()
        self._settings = settings
        slots = task_slots if settings.code == "narrow" else {}
        slots = slots or {"shared": [list(range(STATE_VALUES))]}
        rank = settings.code_rank if "shared" in slots else STATE_VALUES
        self.rows = nn.ModuleDict(
            {name: nn.Linear(WIDTH, len(taken[0][:rank])) for name, taken in slots.items()}
        )
        self.register_buffer("mix", mixing(rank) if rank < STATE_VALUES else None, persistent=False)
        for name in self.rows.keys() - {"shared", *BUILT_IN}:  # under noise, a random start is never undone
            for parameter in self.rows[name].parameters():
                nn.init.zeros_(parameter)
        copies = torch.cat([torch.eye(STATE_VALUES)[torch.tensor(taken)] for taken in slots.values()], dim=1)
        shifts = ((torch.arange(len(copies)) + 0.5) / len(copies) - 0.5) * state_step(settings.state_bits)
        self.register_buffer("place", copies.sum(dim=0), persistent=False)
        self.register_buffer("dither", shifts @ copies.sum(dim=1), persistent=False)

    @property
    def live(self) -> Tensor:
        """1 for each value that is in use, else 0."""
        return self.place.sum(dim=0)

    def affine(self) -> tuple[Tensor, Tensor]:
        """Return the weights and biases of the live values."""
        rows = [row for row in self.rows.values() if isinstance(row, nn.Linear)]
        weight, bias = (
            torch.cat([row.weight for row in rows]),
            torch.cat([row.bias for row in rows]) * BIAS_GAIN,
        )
        return (weight, bias) if self.mix is None else (self.mix @ weight, self.mix @ bias)

    def forward(self, embedding: Tensor, gain: Tensor) -> Tensor:
        """Return the state of centred embeddings, before its values are rounded."""
        return self.placed(self.values(embedding, gain))

    def values(self, embedding: Tensor, gain: Tensor) -> Tensor:
        """Return the linear layer's output, with one value for each row of ``affine``.

        A bundle holds the weights times the centre's ``gain``, so that product is what is rounded.
        """
        weight, bias = self.affine()
        weight = weight * gain
        if self._settings.state_quantization == "qat":
            weight = rounded_weight(weight, self._settings.state_bits)
        return embedding @ weight.T + bias

    def placed(self, values: Tensor) -> Tensor:
        """Lay those values out in the 32 places of the state."""
        state = values @ self.place + self.dither
        return normed(state) if self._settings.state_norm else state

    def row_gradients(self, embeddings: Tensor, at_values: Tensor) -> dict[str, Tensor]:
        """Return each person's gradient of each weight, by its name here.

        Args:
            embeddings: (people, windows, 128), centred and multiplied by the gain.
            at_values: The gradient at the output of ``values``.
        """
        at_rows = at_values if self.mix is None else at_values @ self.mix
        sizes = [row.out_features for row in self.rows.values() if isinstance(row, nn.Linear)]
        gradients = {}
        for name, own in zip(self.rows, at_rows.split(sizes, dim=-1), strict=True):
            gradients[f"rows.{name}.weight"] = own.mT @ embeddings
            gradients[f"rows.{name}.bias"] = own.sum(dim=1) * BIAS_GAIN
        return gradients


class TaskHead(nn.Module):
    """From the state code to a task's logits: linear, plus a hidden layer where the study asks for one."""

    reads: Tensor

    def __init__(self, settings: ModelSettings, slots: Slots, gain: float = 1.0) -> None:
        super().__init__()
        narrow = settings.code == "narrow"
        reads = (
            torch.eye(STATE_VALUES)[torch.tensor(slots)].mean(dim=0) if narrow else torch.eye(STATE_VALUES)
        )
        self.register_buffer("reads", reads, persistent=False)
        self.direct = nn.Linear(len(reads), len(slots[0]))
        nn.init.zeros_(self.direct.bias)
        if narrow:
            self.direct.weight.data = gain * torch.eye(len(reads))
        self.hidden = nn.Linear(len(reads), settings.head_width) if settings.head_width else None
        self.out = nn.Linear(settings.head_width, len(slots[0])) if settings.head_width else None
        if self.out:
            nn.init.zeros_(self.out.weight)
            nn.init.zeros_(self.out.bias)

    def forward(self, code: Tensor) -> Tensor:
        """Return a logit for each code or, for a task of classes, a row of them."""
        inputs = code @ self.reads.T
        logit = self.direct(inputs)
        if self.hidden and self.out:
            logit = logit + self.out(self.hidden(inputs).relu())
        return logit.squeeze(-1)
