"""The script that a researcher would write: Flower's simulation engine, with Opacus at each site.

It borrows our model, losses, sampling and optimiser, so that the result is the same. It uses Opacus's
quickest way, and an actor for each core. It keeps the log-mel ``features`` in memory, and with
``embeddings`` also runs the frozen encoder once only. It keeps no ledger.
"""

import sys
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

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
from sottovoce.bench.study import SITES
from sottovoce.corpora.read import read_corpus
from sottovoce.corpora.speech import find_speech
from sottovoce.methods.batches import batches
from sottovoce.methods.build import build_learner
from sottovoce.methods.learner import Learner
from sottovoce.methods.window_samples import PersonWindows, speech_windows
from sottovoce.models.head_tensors import head_tensors
from sottovoce.models.inputs import study_input
from sottovoce.privacy.randomness import SeededRandomness
from sottovoce.progress import SILENT
from sottovoce.resolver import load_study
from sottovoce.simulations.partition import partition
from sottovoce.strategies.releases.base import NoisedSum
from sottovoce.strategies.releases.optimizer import ServerOptimizer
from sottovoce.study.schema import Study
from sottovoce.tuning import tune_for_training


@cache
def _model(folder: Path) -> tuple[Study, Learner]:
    tune_for_training()
    study = load_study(str(folder / "study.yaml"), {})
    return study, build_learner(study, study.task_names)


@cache
def _site(folder: Path, site: int) -> tuple[str, list[PersonWindows]]:
    (study, learner), features = _model(folder), FeatureCache(folder / "cache")
    silo, front_end, pools = (
        partition([read_corpus(folder / "manifest.csv")], study)[site],
        study.front_end.frames,
        [],
    )
    for speaker in find_speech(silo.training, front_end, features, SILENT)[0]:
        pool = speech_windows(speaker, learner, study_input(study), front_end, features)
        pools.append(replace(pool, read=pool.read(np.arange(len(pool.recording))).__getitem__))
    return silo.name, pools


@cache
def _encode_once(folder: Path, site: int) -> None:
    _encode(folder, site)


def _encode(folder: Path, site: int) -> None:
    for pool in _site(folder, site)[1]:
        pool.encode(_model(folder)[1].model.encoder)


def train(folder: Path, cached: str, message: Message, context: Context) -> Message:
    """Answer one round with the site's mean clipped gradient."""
    settings: Any = message.content["config"]
    site, number = int(context.node_config["partition-id"]), settings["server-round"] - 1
    (study, learner), (name, pools) = _model(folder), _site(folder, site)
    (_encode_once if cached == "embeddings" else _encode)(folder, site)
    stage, weights = study.stages[0], dict(message.content.array_records["arrays"].to_torch_state_dict())
    trained, scales = (
        {key: torch.nn.Parameter(value) for key, value in weights.items()},
        learner.scales(stage),
    )
    plain = torch.optim.SGD(trained.values(), lr=0)
    private = DPOptimizer(
        plain, noise_multiplier=0, max_grad_norm=stage.clip_norm, expected_batch_size=len(pools)
    )
    gradients_of = vmap(grad(learner.person_loss(stage, number / stage.rounds)), in_dims=(None, 0))
    key = SeededRandomness(study.seed or 0, f"{name} 0 {number}").take(32)
    gradients = [gradients_of(weights, batch) for batch in batches(pools, learner, stage, key, slots=None)]
    for block, weight in trained.items():
        weight.grad_sample = torch.cat([some[block] for some in gradients]) * scales[block]  # type: ignore[attr-defined]
    private.pre_step()
    mean = ArrayRecord({block: weight.grad for block, weight in trained.items()})
    return Message(
        RecordDict({"arrays": mean, "metrics": MetricRecord({"num-examples": len(pools)})}), reply_to=message
    )


class _GradientAveraging(FedAvg):
    def __init__(self, optimizer: ServerOptimizer, clip_norm: float) -> None:
        super().__init__(fraction_evaluate=0, min_train_nodes=SITES, min_available_nodes=SITES)
        self._optimizer, self._clip_norm = optimizer, clip_norm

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
    stage, server, client = study.stages[0], ServerApp(), ClientApp()
    weights = {name: weight.numpy().copy() for name, weight in learner.weights([stage]).items()}
    optimizer = ServerOptimizer(weights, stage, learner.scales(stage))
    client.train()(lambda message, context: train(folder, cached, message, context))

    @server.main()
    def coordinate(grid: Grid, context: Context) -> None:
        _GradientAveraging(optimizer, stage.clip_norm).start(
            grid, _record(weights), stage.rounds, train_config=ConfigRecord()
        )

    engine = {"address": "local", "_temp_dir": str(folder), "object_store_memory": 300_000_000}
    run_simulation(server, client, SITES, "ray", {"client_resources": {"num_cpus": 1}, "init_args": engine})  # type: ignore[dict-item]
    for name, values in (("start", weights), ("end", optimizer.result())):
        learner.load_state_dict(_record(values).to_torch_state_dict(), strict=False)
        save_file(
            head_tensors(learner.model, lambda: np.empty(0, np.float32)), folder / f"{name}.safetensors"
        )


if __name__ == "__main__":
    from sottovoce.bench import study_peer  # under its own name, so that actors can import it

    study_peer.main(Path(sys.argv[1]), sys.argv[2])
