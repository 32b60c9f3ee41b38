"""The rows of a comparison that are no study. Each is fitted on the pooled training people, without DP.

The networks are those of MP-IB's tables. All but the CNN are heads on the study's frozen encoder, so they
differ from the study only in their bottleneck.
"""

from collections.abc import Callable, Iterable
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from sklearn.ensemble import RandomForestRegressor
from torch import Tensor, nn
from torch.nn import functional

from sottovoce.compare.file import Entry
from sottovoce.compare.prosody import prosody
from sottovoce.evaluation.baselines import baseline_scores, linear_heads
from sottovoce.evaluation.dataset import Dataset, Outputs
from sottovoce.evaluation.metadata import Rows
from sottovoce.evaluation.metrics import shares_of
from sottovoce.methods.build import build_learner
from sottovoce.models.encoders.base import WIDTH
from sottovoce.models.export import device_scorer
from sottovoce.models.heads import normed
from sottovoce.models.quantize import rounded_state, straight_through
from sottovoce.study.schema import Study

_BETA = 4.0
_STATE_ENTRIES, _TRAIT_ENTRIES, _COMMITMENT = 32, 512, 0.25
_REVERSAL = 0.1


class Coded(NamedTuple):
    """Some windows' codes, and the network's own loss on them."""

    code: Tensor
    loss: Tensor | float = 0.0


class Network(nn.Module):
    """Makes a code, from which a linear head reads the task."""

    steps, batch = 600, 256

    def __init__(self, values: int, outputs: int) -> None:
        super().__init__()
        self.head = nn.Linear(values, outputs)


class Bottleneck(Network):
    """A state of any number of values, at any width."""

    def __init__(self, values: int, bits: int, outputs: int) -> None:
        super().__init__(values, outputs)
        self.encoder, self._bits = nn.Linear(WIDTH, values), bits

    def forward(self, inputs: Tensor, speakers: Tensor | None) -> Coded:
        """Round the normalised state."""
        return Coded(rounded_state(normed(self.encoder(inputs)), self._bits))


class GradientReversal(Network):
    """A speaker classifier on the code, whose gradient reaches the encoder with its sign turned."""

    def __init__(self, speakers: int, outputs: int) -> None:
        super().__init__(32, outputs)
        self.encoder, self.adversary = _perceptron(WIDTH, 32), _perceptron(32, speakers)

    def forward(self, inputs: Tensor, speakers: Tensor | None) -> Coded:
        """Add the classifier's loss in training."""
        code = normed(self.encoder(inputs))
        if speakers is None:
            return Coded(code)
        return Coded(
            code,
            functional.cross_entropy(self.adversary(straight_through(-_REVERSAL * code, code)), speakers),
        )


class BetaVae(Network):
    """128 latent values that rebuild the input. The first half are the state."""

    def __init__(self, outputs: int) -> None:
        super().__init__(64, outputs)
        self.encoder, self.decoder = _perceptron(WIDTH, 256), _perceptron(128, WIDTH)

    def forward(self, inputs: Tensor, speakers: Tensor | None) -> Coded:
        """Sample in training, and otherwise give the mean."""
        mean, log_variance = self.encoder(inputs).chunk(2, dim=1)
        latent = mean + (log_variance / 2).exp() * torch.randn_like(mean) if self.training else mean
        divergence = (mean.square() + log_variance.exp() - 1 - log_variance).mean() / 2
        bound = functional.mse_loss(self.decoder(latent), inputs) / 2 + _BETA * divergence  # both a value
        return Coded(latent[:, :64], bound)


class VectorQuantized(Network):
    """A codebook of 32 for the state and one of 512 for the trait, which together rebuild the input."""

    def __init__(self, outputs: int) -> None:
        super().__init__(32, outputs)
        self.encoder, self.decoder = _perceptron(WIDTH, 64), _perceptron(64, WIDTH)
        self.books = nn.ParameterList(
            torch.randn(entries, 32) for entries in (_STATE_ENTRIES, _TRAIT_ENTRIES)
        )

    def forward(self, inputs: Tensor, speakers: Tensor | None) -> Coded:
        """Snap each half to its nearest entry, by angle, which keeps the entries in use."""
        codes, loss = [], torch.zeros(())
        for half, book in zip(self.encoder(inputs).chunk(2, dim=1), self.books, strict=True):
            exact, entries = normed(half), normed(book)
            nearest = entries[(exact @ entries.T).argmax(dim=1)]
            loss = loss + functional.mse_loss(nearest, exact.detach())
            loss = loss + _COMMITMENT * functional.mse_loss(exact, nearest.detach())
            codes.append(straight_through(exact, nearest))
        return Coded(codes[0], loss + functional.mse_loss(self.decoder(torch.cat(codes, dim=1)), inputs))


class ShallowCnn(Network):
    """Three 3 x 3 convolutions of 32, 64 and 128 channels on log-mels, then a mean."""

    steps, batch = 400, 32

    def __init__(self, outputs: int) -> None:
        super().__init__(128, outputs)
        widths = [(1, 32), (32, 64), (64, 128)]
        self.encoder = nn.Sequential(
            *(layer for a, b in widths for layer in (nn.Conv2d(a, b, 3, 2, 1), nn.GroupNorm(8, b), nn.ReLU()))
        )

    def forward(self, inputs: Tensor, speakers: Tensor | None) -> Coded:
        """Encode (windows, frames, mels)."""
        return Coded(self.encoder(inputs[:, None]).mean(dim=(2, 3)))


def _perceptron(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, WIDTH), nn.ReLU(), nn.Linear(WIDTH, outputs))


_MOST_WINDOWS = 10_000
_MOST_PASSES = 40
_LEARNING_RATE = 3e-3

_Inputs = Callable[[int], Iterable[np.ndarray]]  # one recording's windows, a few at a time


class Baselines:
    """Fits baselines on a study's dataset and, where they need one, on its encoder."""

    def __init__(self, study: Study, dataset: Dataset, task: str) -> None:
        self._study = study
        self._dataset = dataset
        self._metadata = dataset.metadata
        self._task = task
        self._declared = dataset.metadata.tasks[task]
        self._shares = shares_of(self._declared, dataset.metadata.labels[task])

    @cached_property
    def embeddings(self) -> list[np.ndarray]:
        """The output of the study's encoder before any training, as a device would run it."""
        scorer = device_scorer(self._study, [build_learner(self._study, [self._task]).model])
        return self._dataset.embeddings(scorer.members[0].encode, self._dataset.everyone)

    def outputs(self, entry: Entry, training: Rows) -> Outputs:
        """Fit one baseline on these recordings, and return what it gives for all."""
        rows = self._metadata.labelled(training, [self._task])
        match entry.baseline:
            case "loudness":
                levels = self._dataset.loudness_db
                line = baseline_scores(self._metadata, self._task, levels, rows)
                return self._one_a_recording(levels[:, None], line["loudness"])
            case "raw-features" | "linear-head":
                points = self._dataset.raw if entry.baseline == "raw-features" else self.embeddings
                return linear_heads(self._metadata, points, rows, [self._task])
            case "prosody-forest":
                forest = RandomForestRegressor(100, max_features=1 / 3, random_state=0)
                forest.fit(self._prosody[rows], self._shares[rows])
                return self._one_a_recording(
                    self._prosody, self._declared.from_share(forest.predict(self._prosody))
                )
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            return self._network_outputs(entry, rows)

    @cached_property
    def _prosody(self) -> np.ndarray:
        return np.array([prosody(entry.load(), self._dataset.front_end) for entry in self._dataset.entries])

    def _one_a_recording(self, codes: np.ndarray, scores: np.ndarray) -> Outputs:
        return Outputs.averaged(list(codes[:, None]), {self._task: list(scores[:, None])})

    def _network_outputs(self, entry: Entry, rows: Rows) -> Outputs:
        makers: dict[str, Callable[[int], Network]] = {
            "shallow-cnn": ShallowCnn,
            "beta-vae": BetaVae,
            "gradient-reversal": partial(GradientReversal, self._metadata.people(rows)),
            "vq": VectorQuantized,
            "bottleneck": partial(Bottleneck, entry.values, entry.bits),
        }
        network = makers[entry.baseline](len(self._declared.outputs))
        inputs: _Inputs = self._dataset.mels if entry.baseline == "shallow-cnn" else self._scaled(rows)
        self._fit(network, inputs, rows)
        with torch.no_grad():
            codes = [
                torch.cat([network(torch.from_numpy(some), None).code for some in inputs(row)])
                for row in self._dataset.everyone
            ]
            scores = [self._declared.scores(network.head(code).squeeze(1).numpy()) for code in codes]
        return Outputs.averaged([code.numpy() for code in codes], {self._task: scores})

    def _scaled(self, rows: Rows) -> _Inputs:
        seen = np.concatenate([self.embeddings[row] for row in rows])
        centre, scale = seen.mean(axis=0), seen.std(axis=0) + 1e-6
        return lambda row: [(self.embeddings[row] - centre) / scale]

    @torch.enable_grad()
    def _fit(self, network: Network, inputs: _Inputs, rows: Rows) -> None:
        rng = np.random.default_rng(0)
        rows, most = rng.permutation(rows)[:_MOST_WINDOWS], max(1, _MOST_WINDOWS // len(rows))
        each = [rng.permutation(np.concatenate(list(inputs(row))))[:most].astype(np.float16) for row in rows]
        windows, source = (
            torch.from_numpy(np.concatenate(each)),
            np.repeat(rows, [len(part) for part in each]),
        )
        shares = torch.from_numpy(self._shares[source]).float()
        speakers = torch.from_numpy(np.unique(self._metadata.person[source], return_inverse=True)[1])
        steps = min(network.steps, _MOST_PASSES * -(-len(source) // network.batch))
        optimizer = torch.optim.AdamW(network.parameters(), foreach=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, _LEARNING_RATE, total_steps=steps)
        loss = functional.cross_entropy if shares.dim() > 1 else functional.binary_cross_entropy_with_logits
        for drawn in torch.randint(len(source), (steps, network.batch)):
            code, extra_loss = network(windows[drawn].float(), speakers[drawn])
            optimizer.zero_grad()
            (loss(network.head(code).squeeze(1), shares[drawn]) + extra_loss).backward()
            optimizer.step()
            schedule.step()
        network.eval()
