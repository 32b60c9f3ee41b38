"""The plain code beside the private one, trained at a simulation's sites, to show what the methods hide."""

from collections.abc import Sequence
from typing import Any

from sottovoce.audio.cache import FeatureCache
from sottovoce.evaluation.bootstrap import Bootstrap
from sottovoce.evaluation.dataset import Dataset, Outputs
from sottovoce.evaluation.estimates import as_json
from sottovoce.evaluation.leakage.attacks import Target, attack
from sottovoce.evaluation.metadata import Split
from sottovoce.evaluation.metrics import PRIMARY
from sottovoce.methods.site_data import KeptWindows
from sottovoce.models.export import device_scorer
from sottovoce.progress import SILENT, Progress
from sottovoce.resolver import load_study
from sottovoce.simulations.partition import Enrolled
from sottovoce.simulations.training import train
from sottovoce.study.schema import Study

PRESETS = ("plain-code", "private-code")
# The demo must be quick. Sampling people would save nothing, since its accounting takes seconds.
_SHORT_STAGE = {"rounds": 10, "windows_per_person": 8, "learning_rate": 10.0}
# No figure here needs these releases, so their share of the budget goes to training.
_NO_OTHER_RELEASES = {"private_evaluation": False, "calibration": 0, "cohort_table": 0}
_ATTACKS = ("sex", "speaker")


def compare_codes(
    study: Study,
    sites: Sequence[Enrolled],
    dataset: Dataset,
    cache: FeatureCache,
    kept: KeptWindows,
    progress: Progress,
) -> list[dict[str, Any]]:
    """Train each preset on the encoder and budget of ``study``, and measure it on the held-out people.

    Each is a run of its own, which the study's epsilon does not cover.
    """
    split = dataset.split(speaker for site in sites for speaker in site.held_out)
    rows = []
    for preset in progress.track(PRESETS, "Training the plain and the private code", len(PRESETS)):
        own = _short_study(preset, study)
        trained, _ = train(own, sites, cache, SILENT, kept=kept)
        outputs = dataset.outputs(device_scorer(own, trained.speech), dataset.everyone)
        row = {"name": preset, "objectives": own.objective_names, "rounds": own.stages[0].rounds}
        rows.append(row | as_json(_figures(dataset, outputs, split)))
    return rows


def _short_study(preset: str, like: Study) -> Study:
    budget = {"epsilon": like.privacy.epsilon, "aggregation": like.privacy.aggregation}
    settings = {
        "extends": preset,
        "model": {"backbone": like.model.backbone},
        "privacy": budget | _NO_OTHER_RELEASES,
        "rooms": like.rooms,  # so that the windows that the main study prepared serve this one too
        "seed": like.seed,
    }
    study = load_study(settings)
    stages = tuple(stage.model_copy(update=_SHORT_STAGE) for stage in study.stages)
    return study.model_copy(update={"stages": stages})


def _figures(dataset: Dataset, outputs: Outputs, split: Split) -> dict[str, Any]:
    """Return each task's main figure, and the strongest attacker's on one clip."""
    tested = dataset.metadata.take(split.unseen)
    tasks = {}
    for task, scores in outputs.scores.items():
        bootstrap = Bootstrap(task, tested)
        if bootstrap.cases.rows:
            key = PRIMARY[bootstrap.task.kind]
            tasks[task] = {"metric": key, "figure": bootstrap.estimates(scores[split.unseen])[key]}
    target = Target(metadata=dataset.metadata, outputs=outputs, split=split)
    leakage = attack(target, useful=True, beside={}, transformer=False, only=_ATTACKS, observations=["clip"])
    attacks = {
        name: {"metric": found["metric"], "figure": found["observations"]["clip"]["views"]["code"]["figure"]}
        for name, found in leakage.get("attacks", {}).items()
        if "observations" in found
    }
    return {"tasks": tasks, "attacks": attacks}
