"""The script that a researcher would write: Flower's simulation engine, with Opacus at each site.

It borrows our model, losses, sampling and optimiser, so that the result is the same. It takes per-person
gradients by functorch, which is Opacus's quickest way, and has an actor for each core. It keeps the log-mel
``features`` in memory. With ``embeddings`` it also runs the frozen encoder only once on any window, whichever
actor asks. It keeps no ledger, calibrates nothing and writes no bundle.
"""

import sys
from collections.abc import Iterable
from functools import cache, partial
from pathlib import Path
from typing import Any

import joblib
import numpy as np
import torch
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.simulation import run_simulation
from opacus.optimizers import DPOptimizer
from safetensors.numpy import save_file
from torch.func import grad, vmap

from sottovoce.audio.cache import FeatureCache
from sottovoce.audio.frontend import Floats
from sottovoce.bench.study import SITES
from sottovoce.corpora.read import read_corpus
from sottovoce.corpora.speech import find_speech
from sottovoce.methods.batches import batches
from sottovoce.methods.build import build_learner
from sottovoce.methods.closed_form import has_closed_form, padded
from sottovoce.methods.learner import Learner
from sottovoce.methods.window_samples import fixed_mask, speech_windows
from sottovoce.models.encoders.base import Encoded
from sottovoce.models.head_tensors import head_tensors
from sottovoce.models.inputs.mel import Mel
from sottovoce.privacy.randomness import SeededRandomness
from sottovoce.privacy.step import Tensors
from sottovoce.progress import SILENT
from sottovoce.resolver import load_study
from sottovoce.simulations.partition import partition
from sottovoce.strategies.releases.base import NoisedSum
from sottovoce.strategies.releases.optimizer import ServerOptimizer
from sottovoce.study.schema import Stage, Study
from sottovoce.tuning import tune_for_training


@cache
def _model(folder: Path) -> tuple[Study, Learner]:
    tune_for_training()
    study = load_study(str(folder / "study.yaml"), {})
    return study, build_learner(study, study.task_names)


def _run_encoder(folder: Path, windows: Floats) -> Encoded:
    with torch.no_grad():
        return _model(folder)[1].model.encoder(torch.from_numpy(windows))


class _Site:
    """One site's people, with their input windows in memory."""

    def __init__(self, folder: Path, number: int, *, caches_encoder: bool) -> None:
        study, self._learner = _model(folder)
        self._caches_encoder = caches_encoder
        self._encode = partial(_run_encoder, folder)
        if caches_encoder:
            self._encode = partial(joblib.Memory(folder / "encoded", verbose=0).cache(_run_encoder), folder)
        silo = partition([read_corpus(folder / "manifest.csv")], study)[number]
        self.name = silo.name
        features = FeatureCache(folder / "cache")
        front_end = study.front_end.frames
        self.people = []
        for speaker in find_speech(silo.training, front_end, features, SILENT)[0]:
            person = speech_windows(speaker, self._learner, Mel(front_end), front_end, features)
            windows = person.read(np.arange(len(person)))
            person.read = windows.__getitem__
            person.embeddings = partial(self._embeddings, windows)
            person.mask = fixed_mask(self._learner, person.id)
            self.people.append(person)

    def batches(self, stage: Stage, key: bytes) -> Iterable[Tensors]:
        """Return one round's data, with a row for each person."""
        uses_all_windows = has_closed_form(self._learner, stage)
        for person in self.people:
            if not (self._caches_encoder and person.encoded_by):
                person.needs_steps = not uses_all_windows
                person.encode(lambda windows: self._encode(windows.numpy()), key="public")  # type: ignore[arg-type]
        if uses_all_windows:
            return [self._all_windows(stage)]
        return batches(self.people, self._learner, stage, key, slots=None)

    def _embeddings(self, windows: Floats) -> Floats:
        return self._encode(windows).embedding.numpy()

    def _all_windows(self, stage: Stage) -> Tensors:
        embeddings, labels = padded(self.people, self._learner.model.tasks)
        people, windows, width = embeddings.shape
        unused = ["facts/task", *(f"noise/{name}" for name in self._learner.noise_sizes(stage))]
        return {
            "embedding": embeddings,
            "steps": torch.zeros(people, 0, 1, width),
            "follows": torch.zeros(people, windows, dtype=torch.bool),
            **{name: torch.zeros(people, 0) for name in ("windows", "recording", "visit", *unused)},
            **labels,
        }


_site = cache(_Site)


def train(folder: Path, cached: str, message: Message, context: Context) -> Message:
    """Answer one round with the site's mean clipped gradient."""
    study, learner = _model(folder)
    site = _site(folder, int(context.node_config["partition-id"]), caches_encoder=cached == "embeddings")
    settings: Any = message.content["config"]
    stage = study.stages[settings["stage"]]
    number = settings["server-round"] - 1
    scales = learner.scales(stage)
    learner.load_state_dict(message.content.array_records["arrays"].to_torch_state_dict(), strict=False)
    weights = learner.weights([stage])

    gradients_of = vmap(grad(learner.person_loss(stage, number / stage.rounds)), in_dims=(None, 0))
    key = SeededRandomness(study.seed or 0, f"{site.name} {settings['stage']} {number}").take(32)
    gradients = [gradients_of(weights, batch) for batch in site.batches(stage, key)]
    trained = {name: torch.nn.Parameter(value) for name, value in weights.items()}
    for name, weight in trained.items():
        weight.grad_sample = torch.cat([some[name] for some in gradients]) * scales[name]  # type: ignore[attr-defined]
    DPOptimizer(
        torch.optim.SGD(trained.values(), lr=0),
        noise_multiplier=0,
        max_grad_norm=stage.clip_norm,
        expected_batch_size=len(site.people),
    ).pre_step()

    mean = ArrayRecord({name: weight.grad for name, weight in trained.items()})
    size = MetricRecord({"num-examples": len(site.people)})
    return Message(RecordDict({"arrays": mean, "metrics": size}), reply_to=message)


class _GradientAveraging(FedAvg):
    def __init__(self, optimizer: ServerOptimizer, clip_norm: float) -> None:
        super().__init__(fraction_evaluate=0, min_train_nodes=SITES, min_available_nodes=SITES)
        self._optimizer = optimizer
        self._clip_norm = clip_norm

    def aggregate_train(self, server_round, replies):  # type: ignore[no-untyped-def]
        mean, metrics = super().aggregate_train(server_round, replies)
        self._optimizer.step(
            {name: NoisedSum(array.numpy() / self._clip_norm, 0, 1) for name, array in mean.items()}
        )
        return _record(self._optimizer.weights), metrics


def _record(weights: dict[str, np.ndarray]) -> ArrayRecord:
    return ArrayRecord({name: torch.tensor(value) for name, value in weights.items()})


def main(folder: Path, cached: str) -> None:
    """Run the study, and save the model's heads as they were at the start and at the end."""
    study, learner = _model(folder)
    start = learner.arrays(study.stages)
    end = dict(start)
    server = ServerApp()
    client = ClientApp()
    client.train()(lambda message, context: train(folder, cached, message, context))

    @server.main()
    def coordinate(grid: Grid, context: Context) -> None:
        for number, stage in enumerate(study.stages):
            optimizer = ServerOptimizer(end, stage, learner.scales(stage))
            strategy = _GradientAveraging(optimizer, stage.clip_norm)
            strategy.start(grid, _record(end), stage.rounds, train_config=ConfigRecord({"stage": number}))
            end.update(optimizer.result())

    ray_settings = {"address": "local", "_temp_dir": str(folder), "object_store_memory": 300_000_000}
    backend: Any = {"client_resources": {"num_cpus": 1}, "init_args": ray_settings}
    run_simulation(server, client, SITES, "ray", backend)
    for name, weights in (("start", start), ("end", end)):
        learner.load(weights)
        heads = head_tensors(learner.model, lambda: np.empty(0, np.float32))
        save_file(heads, folder / f"{name}.safetensors")


if __name__ == "__main__":
    from sottovoce.bench import study_peer  # under its own name, so that actors can import it

    study_peer.main(Path(sys.argv[1]), sys.argv[2])
