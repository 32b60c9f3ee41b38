"""The rows of a comparison that are no study. Each is fitted on the pooled training people, without DP."""

from collections.abc import Callable, Iterable
from functools import cached_property

import numpy as np
import torch
from sklearn.ensemble import RandomForestRegressor
from torch.nn import functional

from sottovoce.compare import networks
from sottovoce.compare.file import Entry
from sottovoce.compare.prosody import prosody
from sottovoce.evaluation.baselines import baseline_scores
from sottovoce.evaluation.listening import Listener, Outputs
from sottovoce.evaluation.probes import linear_heads
from sottovoce.evaluation.roster import Rows
from sottovoce.methods.build import build_learner
from sottovoce.models.export import torch_encoder
from sottovoce.study.schema import Study
from sottovoce.tasks import TASK_RANGES

_MOST_WINDOWS = 10_000
_MOST_PASSES = 40
_LEARNING_RATE = 3e-3

_Inputs = Callable[[int], Iterable[np.ndarray]]  # one recording's windows, a few at a time


class Baselines:
    """Its listener must have the default study's front end, which the public encoder was trained on."""

    def __init__(self, listener: Listener, task: str) -> None:
        self._listener, self._roster, self._task = listener, listener.roster, task

    @cached_property
    def embeddings(self) -> list[np.ndarray]:
        """The public encoder's output for every recording."""
        encode = torch_encoder(build_learner(Study(), [self._task]).model)
        return self._listener.embeddings(encode, self._listener.everyone)

    def outputs(self, entry: Entry, training: Rows) -> Outputs:
        """Fit one baseline on these recordings, and return what it gives for all."""
        rows = self._roster.labelled(training, [self._task])
        match entry.baseline:
            case "loudness":
                levels = self._listener.loudness_db
                line = baseline_scores(self._roster.take(rows).cases(self._task), levels[rows], levels)
                return self._one_a_recording(levels[:, None], line["loudness"])
            case "raw-features" | "linear-head":
                points = self._listener.raw if entry.baseline == "raw-features" else self.embeddings
                return linear_heads(self._roster, points, rows, [self._task])
            case "prosody-forest":
                forest = RandomForestRegressor(100, max_features=1 / 3, random_state=0)
                forest.fit(self._prosody[rows], self._roster.labels(self._task)[rows])
                return self._one_a_recording(self._prosody, forest.predict(self._prosody))
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            return self._network_outputs(entry, rows)

    @cached_property
    def _prosody(self) -> np.ndarray:
        return np.array([prosody(entry.load(), self._listener.front_end) for entry in self._listener.entries])

    def _one_a_recording(self, codes: np.ndarray, scores: np.ndarray) -> Outputs:
        return Outputs.averaged(list(codes[:, None]), {self._task: list(scores[:, None])})

    def _network_outputs(self, entry: Entry, rows: Rows) -> Outputs:
        makers: dict[str, Callable[[], networks.Network]] = {
            "shallow-cnn": networks.ShallowCnn,
            "beta-vae": networks.BetaVae,
            "gradient-reversal": lambda: networks.GradientReversal(self._roster.people(rows)),
            "vq": networks.VectorQuantized,
            "bottleneck": lambda: networks.Bottleneck(entry.values, entry.bits),
        }
        network = makers[entry.baseline]()
        inputs: _Inputs = self._listener.windows if entry.baseline == "shallow-cnn" else self._scaled(rows)
        self._fit(network, inputs, rows)
        with torch.no_grad():
            codes = [
                torch.cat([network(torch.from_numpy(some), None).code for some in inputs(row)])
                for row in self._listener.everyone
            ]
            scores = [network.head(own)[:, 0].sigmoid().numpy() * TASK_RANGES[self._task] for own in codes]
        return Outputs.averaged([own.numpy() for own in codes], {self._task: scores})

    def _scaled(self, rows: Rows) -> _Inputs:
        seen = np.concatenate([self.embeddings[row] for row in rows])
        centre, scale = seen.mean(axis=0), seen.std(axis=0) + 1e-6
        return lambda row: [(self.embeddings[row] - centre) / scale]

    @torch.enable_grad()
    def _fit(self, network: networks.Network, inputs: _Inputs, rows: Rows) -> None:
        rng = np.random.default_rng(0)
        rows, most = rng.permutation(rows)[:_MOST_WINDOWS], max(1, _MOST_WINDOWS // len(rows))
        each = [rng.permutation(np.concatenate(list(inputs(row))))[:most].astype(np.float16) for row in rows]
        windows, source = torch.from_numpy(np.concatenate(each)), np.repeat(rows, [len(own) for own in each])
        shares = torch.from_numpy(self._roster.labels(self._task)[source] / TASK_RANGES[self._task]).float()
        speakers = torch.from_numpy(np.unique(self._roster.person[source], return_inverse=True)[1])
        steps = min(network.steps, _MOST_PASSES * -(-len(source) // network.batch))
        optimizer = torch.optim.AdamW(network.parameters(), foreach=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, _LEARNING_RATE, total_steps=steps)
        for drawn in torch.randint(len(source), (steps, network.batch)):
            code, own_loss = network(windows[drawn].float(), speakers[drawn])
            optimizer.zero_grad()
            (
                functional.binary_cross_entropy_with_logits(network.head(code)[:, 0], shares[drawn])
                + own_loss
            ).backward()
            optimizer.step()
            schedule.step()
        network.eval()
