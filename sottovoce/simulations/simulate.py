"""The main job: corpora and a study in, a bundle and a report out."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import torch

from sottovoce import __version__
from sottovoce.audio.cache import FeatureCache
from sottovoce.client.withdrawal import without_withdrawn
from sottovoce.corpora.cohort import Cohort
from sottovoce.corpora.confounds import confound_warnings
from sottovoce.corpora.exclusions import excluded_from
from sottovoce.corpora.speech import pass_on_warnings
from sottovoce.evaluation.dataset import Dataset
from sottovoce.evaluation.exports import Prediction
from sottovoce.evaluation.report import export_files, preview_files, study_files
from sottovoce.methods.build import build_learner, untrained_blocks
from sottovoce.methods.learner import Learner
from sottovoce.models.export import bundle_and_scorer, has_bundle
from sottovoce.models.inputs import study_input
from sottovoce.models.voice import VoiceModel
from sottovoce.models.warm_start import study_warnings
from sottovoce.progress import SILENT, Progress, Recorder
from sottovoce.runtime.scorer import Scorer
from sottovoce.server.results import deployment_report, model_facts, threshold_warnings
from sottovoce.server.run import Trained
from sottovoce.simulations.declarations import exact_card
from sottovoce.simulations.engine import LOCAL, Engine
from sottovoce.simulations.partition import Enrolled, enrol, idle_warnings, partition
from sottovoce.simulations.resuming import kept_until_done
from sottovoce.simulations.training import train
from sottovoce.strategies.federation import for_sites, local_noise_cost
from sottovoce.study.schema import Study


@dataclass(frozen=True)
class Outcome:
    """What a simulation made. Only some backbones have a bundle."""

    study: Study  # as it was run, with its aggregation settled
    report: dict[str, Any]
    bundle: bytes | None
    private_report: dict[str, Any]  # what a real deployment would have reported
    predictions: Sequence[Prediction] = ()  # of the held-out people, whom they name

    def files(self, *, private_report: bool = False) -> dict[str, bytes]:
        """Return the files of a run's folder, by name."""
        files = study_files(self.study, self.report, self.bundle)
        if private_report:
            files |= preview_files(self.study, self.private_report)
        return files | export_files(self.report, self.predictions)


@contextmanager
def simulation(
    study: Study,
    cohorts: Sequence[Cohort],
    progress: Progress = SILENT,
    *,
    retrain_baselines: bool = False,
    engine: Engine = LOCAL,
    resume: bool = True,
) -> Iterator[Outcome]:
    """Train on the corpora as a federation, export the model, and measure it on held-out people.

    The checkpoint lasts until the block has ended well, so write the outcome inside it.
    ``retrain_baselines`` runs the study again without DP, pooled and at each site alone, for the report.
    """
    log = Recorder(progress)
    cache = FeatureCache()
    cohorts = without_withdrawn(cohorts, log)
    learner = build_learner(study, study.task_names)
    _announce(study, cohorts, learner, log)
    if study.privacy.shares_noise:
        for_sites(study, len(partition(cohorts, study)))  # too few are refused before any audio is read
    enrolled, skipped = enrol(cohorts, study, learner, cache, log)
    study = for_sites(study, len(enrolled))
    cost = local_noise_cost(len(enrolled), study.privacy.colluders)
    if cost and not study.privacy.shares_noise and math.isfinite(study.privacy.epsilon):
        log.note(cost)
    for warning in idle_warnings(enrolled, study, learner):
        log.warn(warning)
    study_input(study).prepare([s for site in enrolled for s in (*site.training, *site.held_out)], cache, log)
    evaluated = any(site.held_out for site in enrolled)
    on_round = None
    if evaluated:
        from sottovoce.simulations.assessment import Assessor, Snapshots  # scikit-learn is slow to load

        on_round = (snapshots := Snapshots(study)).on_round
    with kept_until_done(cache.unfinished, study, enrolled, log, resume=resume) as kept:
        trained, privacy = train(study, enrolled, cache, log, on_round, engine=engine, checkpoints=kept)
        for warning in threshold_warnings(trained):
            log.warn(warning)
        synthetic = any(cohort.synthetic for cohort in cohorts)
        model = model_facts(study, build_learner(study, trained.checkpoint.tasks))
        about: dict[str, Any] = {
            "study": study.name,
            "simulation": True,
            "synthetic": synthetic,
            "model": model,
        }
        about["private_results"] = {
            task: {key: value for key, value in result.items() if key != "sites"}
            for task, result in trained.private_results.items()
        }
        bundle, scorer = bundle_and_scorer(
            study, trained.speech, privacy=_without_site_names(privacy), about=about
        )
        speakers = {site.name: [*site.training, *site.held_out] for site in enrolled}
        dataset = Dataset(speakers, study.data_spec(), scorer.front_end, study_input(study), cache, log)
        figures: dict[str, Any] = {"results": {}}
        predictions: list[Prediction] = []
        if evaluated:
            figures, predictions = Assessor(
                study=study,
                trained=trained,
                scorer=scorer,
                enrolled=enrolled,
                dataset=dataset,
                cache=cache,
                progress=log,
            ).assess(snapshots, retrain=retrain_baselines)
        agreement = bundle and correlation_with_torch(trained.speech[0], scorer, dataset)
        report = {
            "written_by": __version__,
            "study": study.name,
            "simulation": True,
            "data": _data_facts(cohorts, enrolled) | {"synthetic": synthetic, "skipped": skipped},
            **figures,
            "private_results": trained.private_results,
            "privacy": privacy,
            "model": model,
            "bundle": bundle and {"bytes": len(bundle), "correlation_with_torch": agreement},
            "confounds": confound_warnings(cohorts),
            "warnings": log.warnings,
        }
        numbered = _with_numbered_sites(trained, [site["name"] for site in privacy["sites"]])
        private_report = deployment_report(
            study, numbered, _without_site_names(privacy), bundle, synthetic=synthetic
        )
        yield Outcome(study, report, bundle, private_report | {"preview": True}, predictions)


def simulate(study: Study, cohorts: Sequence[Cohort], **options: Any) -> Outcome:
    """Return the outcome of a ``simulation``, for a caller who keeps it in memory."""
    with simulation(study, cohorts, **options) as outcome:
        return outcome


def _without_site_names(privacy: Any) -> Any:
    """Number the sites of a privacy statement. Their names come from the data, and no noise covers them."""
    if isinstance(privacy, dict) and isinstance(privacy.get("sites"), list):
        sites = [site | {"name": f"site-{number}"} for number, site in enumerate(privacy["sites"], 1)]
        privacy = privacy | {"sites": sites}
    if isinstance(privacy, dict) and "this_study" in privacy:
        privacy = privacy | {"this_study": _without_site_names(privacy["this_study"])}
    return privacy


def _with_numbered_sites(trained: Trained, names: Sequence[str]) -> Trained:
    """Do the same for what the coordinator knows."""
    checkpoint = trained.checkpoint
    numbered = {name: f"site-{number}" for number, name in enumerate(names, 1)}
    results = dict(trained.results)
    results["cohort_sites"] = [numbered[name] for name in results.get("cohort_sites", ())]
    results["private_results"] = {
        task: result | {"sites": [numbered[name] for name in result["sites"]]}
        for task, result in trained.private_results.items()
    }
    checkpoint = replace(
        checkpoint,
        cards=[replace(card, name=numbered[card.name]) for card in checkpoint.cards],
        used={numbered[name]: rounds for name, rounds in checkpoint.used.items()},
    )
    return replace(trained, checkpoint=checkpoint, results=results)


def _announce(study: Study, cohorts: Sequence[Cohort], learner: Learner, progress: Progress) -> None:
    pass_on_warnings(cohorts, progress)
    if study.sites is not None and len(cohorts) > 1:
        progress.warn("The number of sites is ignored: with several corpora, each keeps its own.")
    for warning in study_warnings(study):
        progress.warn(warning)
    if not has_bundle(learner.model):
        progress.warn(
            f"The {study.model.backbone} backbone cannot go to a device. This run makes a report, "
            "but no model.sottovoce. For a bundle, choose a backbone that runs on a device, or pretrained."
        )
    if blocks := untrained_blocks(study, learner):
        progress.warn(
            f"These blocks have no public weights and no stage trains them, so they stay random: "
            f"{', '.join(blocks)}. Add them under train if they are meant to learn."
        )
    for kind, name in model_facts(study, learner)["sources"].items():
        progress.note(f"{kind.capitalize()}: {name}")


def _data_facts(cohorts: Sequence[Cohort], enrolled: Sequence[Enrolled]) -> dict[str, Any]:
    speakers = [speaker for site in enrolled for speaker in (*site.training, *site.held_out)]
    return {
        "corpora": [cohort.name for cohort in cohorts],
        "people": len(speakers),
        "recordings": sum(len(speaker.entries) for speaker in speakers),
        "excluded": excluded_from(cohorts, (speaker.participant for speaker in speakers)),
        "sites": [
            asdict(exact_card(site)) | {"held_out": len(site.held_out), "simulated": site.simulated}
            for site in enrolled
        ],
    }


_CHECKED_RECORDINGS = 40
_CHECKED_WINDOWS = 80  # in all


def correlation_with_torch(model: VoiceModel, scorer: Scorer, dataset: Dataset) -> float | None:
    """Compare the first member's window scores with the torch model's, and return the worst task's figure."""
    member = scorer.members[0]
    rows = np.random.default_rng(0).permutation(dataset.everyone)[:_CHECKED_RECORDINGS]
    per_recording = _CHECKED_WINDOWS // len(rows)
    pairs: dict[str, list[np.ndarray]] = defaultdict(list)
    for row, embeddings in zip(rows, dataset.embeddings(member.encode, rows), strict=True):
        windows = next(dataset.windows(row))[:per_recording].copy()
        found = member.heads.read(embeddings[: len(windows)]).scores
        for task, expected in model(torch.from_numpy(windows)).items():
            pairs[task].append(np.stack([found[task], expected.numpy()]))
    joined = [np.concatenate(parts, axis=1) for parts in pairs.values() if parts]
    return min(
        (float(np.corrcoef(pair)[0, 1]) for pair in joined if np.ptp(pair, axis=1).all()), default=None
    )
