"""The main job: corpora and a study in, a bundle and a report out."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from sottovoce import __version__
from sottovoce.audio.cache import FeatureCache
from sottovoce.client.withdrawal import without_withdrawn
from sottovoce.corpora.cohort import Cohort, Skipped
from sottovoce.corpora.confounds import confound_warnings
from sottovoce.corpora.exclusions import excluded_from
from sottovoce.corpora.flow import before_the_flow, participant_flow
from sottovoce.corpora.speech import pass_on_warnings
from sottovoce.evaluation.cohort_table import exact_table
from sottovoce.evaluation.dataset import Dataset
from sottovoce.evaluation.exports import Prediction
from sottovoce.evaluation.report import export_files, preview_files, study_files
from sottovoce.methods.build import build_learner, untrained_blocks
from sottovoce.methods.learner import Learner
from sottovoce.methods.site_data import KeptWindows
from sottovoce.models.export import bundle_and_scorer, device_scorer, has_bundle
from sottovoce.models.inputs import study_input
from sottovoce.models.voice import VoiceModel
from sottovoce.models.warm_start import study_warnings
from sottovoce.progress import SILENT, Progress, Recorder
from sottovoce.runtime.scorer import Scorer
from sottovoce.server.results import model_facts, threshold_warnings
from sottovoce.server.run import Trained
from sottovoce.simulations.declarations import exact_card
from sottovoce.simulations.engine import LOCAL, Engine
from sottovoce.simulations.folds import Fold, Folds, folds_of
from sottovoce.simulations.partition import Enrolled, enrol, idle_warnings, partition, with_holdout
from sottovoce.simulations.preview import deployment_preview, without_site_names
from sottovoce.simulations.resuming import kept_until_done
from sottovoce.simulations.training import train
from sottovoce.strategies.federation import for_sites, from_scratch_warnings, local_noise_cost
from sottovoce.study.schema import Study
from sottovoce.tasks import DataSpec

if TYPE_CHECKING:
    from sottovoce.simulations.assessment import Snapshots, TestedRun

_FEWEST_CASES = 30  # of the rarer class; with fewer, the interval of an AUC is about 0.2 wide or more


@dataclass(frozen=True)
class Outcome:
    """What a simulation made. Only some backbones have a bundle."""

    study: Study  # as it was run, with its aggregation settled
    report: dict[str, Any]
    bundle: bytes | None
    predictions: Sequence[Prediction] = ()  # of the tested people, whom they name
    private_report: dict[str, Any] | None = None  # what a real deployment would have reported

    def files(self) -> dict[str, bytes]:
        """Return the files of a run's folder, by name."""
        files = study_files(self.study, self.report, self.bundle)
        if self.private_report:
            files |= preview_files(self.study, self.private_report)
        return files | export_files(self.report, self.predictions)


@contextmanager
def simulation(
    study: Study,
    cohorts: Sequence[Cohort],
    progress: Progress = SILENT,
    *,
    folds: Folds | None = None,
    private_report: bool = False,
    retrain_baselines: bool = False,
    attacks: bool = True,
    with_codes: bool = False,
    engine: Engine = LOCAL,
    resume: bool = True,
) -> Iterator[Outcome]:
    """Train on the corpora as a federation, export the model, and measure it on people who did not train it.

    The checkpoint lasts until the block has ended well, so write the outcome inside it.

    Args:
        folds: Cross-validate, and then ship a model that everyone trained.
        private_report: Also make the report that a real deployment would have.
        retrain_baselines: Run the study again without DP, pooled and at each site alone, for the report.
        attacks: Train attackers, to measure what the model leaks.
        with_codes: Also train the plain and the private code, for the report. Their budget is not counted,
            so this is for synthetic data.
    """
    log = Recorder(progress)
    cache = FeatureCache()
    listed = cohorts
    cohorts = without_withdrawn(listed, log)
    asked = study.model_copy(update={"holdout": 0.0}) if folds else study
    enrolled, skipped = _prepared_sites(asked, cohorts, cache, log)
    planned_folds = folds_of(enrolled, folds, asked) if folds else []
    settled = for_sites(asked, len(enrolled))
    runner = _Runner(
        enrolled, replace(asked.data_spec(), groupings=cohorts[0].spec.groupings), cache, log, engine
    )
    is_evaluated = bool(folds) or any(site.held_out for site in enrolled)
    snapshots = _snapshots(settled) if is_evaluated else None
    on_round = snapshots.on_round if snapshots and not folds else None
    windows: KeptWindows | None = {} if with_codes else None
    with kept_until_done(cache.unfinished, settled, enrolled, log, resume=resume) as kept:
        trained, privacy = train(
            settled, enrolled, cache, log, on_round, engine=engine, checkpoints=kept, kept=windows
        )
        for warning in threshold_warnings(trained):
            log.warn(warning)
        synthetic = any(cohort.synthetic for cohort in cohorts)
        private_results = {} if settled.holdout == 0 else trained.private_results
        about = _about(settled, trained, private_results, synthetic=synthetic)
        bundle, scorer = bundle_and_scorer(
            settled, trained.speech, privacy=without_site_names(privacy), about=about
        )
        dataset = runner.dataset(settled, scorer)
        figures: dict[str, Any] = {"results": {}}
        predictions: list[Prediction] = []
        if snapshots:
            from sottovoce.simulations.assessment import Assessor, TestedRun

            held_out = [speaker for site in enrolled for speaker in site.held_out]
            runs = runner.fold_runs(asked, planned_folds, snapshots)
            runs = runs or [TestedRun(trained=trained, scorer=scorer, parts=[held_out])]
            assessor = Assessor(
                settled, enrolled, dataset, cache, log, retrain=retrain_baselines, attacks=attacks
            )
            figures, predictions = assessor.assess(runs, snapshots, scorer)
        if windows is not None and any(site.held_out for site in enrolled):
            from sottovoce.simulations.code_comparison import compare_codes  # it loads scikit-learn

            figures["codes"] = compare_codes(settled, enrolled, dataset, cache, windows, log)
        if not folds:
            _suggest_folds(figures["results"], log)
        agreement = bundle and correlation_with_torch(trained.speech[0], scorer, dataset)
        report = {
            "written_by": __version__,
            "study": study.name,
            "simulation": True,
            "folds": folds,
            "data": _data_facts(listed, cohorts, enrolled, skipped) | {"synthetic": synthetic},
            "cohort_table": exact_table(runner.speakers, runner.spec),
            **figures,
            "private_results": private_results,
            "privacy": privacy,
            "model": about["model"],
            "bundle": bundle and {"bytes": len(bundle), "correlation_with_torch": agreement},
            "confounds": confound_warnings(cohorts),
            "warnings": log.warnings,
        }
        preview = None
        if private_report and folds:  # a real consortium holds people out, so that takes a run of its own
            sites = with_holdout(enrolled, study)
            preview = deployment_preview(
                settled, *train(settled, sites, cache, log, engine=engine), None, synthetic=synthetic
            )
        elif private_report:
            preview = deployment_preview(settled, trained, privacy, bundle, synthetic=synthetic)
        yield Outcome(settled, report, bundle, predictions, preview)


def simulate(study: Study, cohorts: Sequence[Cohort], **options: Any) -> Outcome:
    """Return the outcome of a ``simulation``, for a caller who keeps it in memory."""
    with simulation(study, cohorts, **options) as outcome:
        return outcome


class _Runner:
    """The sites' people, and what is needed to train and score on them."""

    def __init__(
        self,
        sites: Sequence[Enrolled],
        spec: DataSpec,
        cache: FeatureCache,
        progress: Progress,
        engine: Engine,
    ) -> None:
        self.speakers = {site.name: [*site.training, *site.held_out] for site in sites}
        self.spec = spec
        self._cache = cache
        self._progress = progress
        self._engine = engine

    def dataset(self, study: Study, scorer: Scorer) -> Dataset:
        return Dataset(
            self.speakers, self.spec, scorer.front_end, study_input(study), self._cache, self._progress
        )

    def fold_runs(self, study: Study, folds: Sequence[Fold], snapshots: "Snapshots") -> list["TestedRun"]:
        """Train once for each fold. Leaving a site out can change how the others share the noise."""
        from sottovoce.simulations.assessment import TestedRun

        runs: list[TestedRun] = []
        for fold in self._progress.track(folds, "Training the folds", len(folds)):
            own = for_sites(study.with_privacy(private_evaluation=False), len(fold.sites))
            on_round = None if runs else snapshots.on_round
            trained, _ = train(own, fold.sites, self._cache, SILENT, on_round, engine=self._engine)
            scorer = device_scorer(own, trained.speech)
            runs.append(TestedRun(trained=trained, scorer=scorer, parts=fold.parts, fold=fold.name))
        return runs


def _prepared_sites(
    study: Study, cohorts: Sequence[Cohort], cache: FeatureCache, progress: Progress
) -> tuple[list[Enrolled], list[Skipped]]:
    """Say what the study will do, and read and encode everyone's audio."""
    learner = build_learner(study, study.task_names)
    _announce(study, cohorts, learner, progress)
    if study.privacy.shares_noise:
        for_sites(study, len(partition(cohorts, study)))  # too few are refused before any audio is read
    enrolled, skipped = enrol(cohorts, study, learner, cache, progress)
    privacy = for_sites(study, len(enrolled)).privacy
    cost = local_noise_cost(len(enrolled), privacy.colluders)
    if cost and not privacy.shares_noise and math.isfinite(privacy.epsilon):
        progress.note(cost)
    for warning in idle_warnings(enrolled, study, learner):
        progress.warn(warning)
    everyone = [speaker for site in enrolled for speaker in (*site.training, *site.held_out)]
    study_input(study).prepare(everyone, cache, progress)
    return enrolled, skipped


def _snapshots(study: Study) -> "Snapshots":
    from sottovoce.simulations.assessment import Snapshots  # scikit-learn is slow to load

    return Snapshots(study)


def _about(
    study: Study, trained: Trained, private_results: dict[str, Any], *, synthetic: bool
) -> dict[str, Any]:
    """Return what the bundle says of its run. Site names come from the data, so it has none."""
    return {
        "study": study.name,
        "simulation": True,
        "synthetic": synthetic,
        "model": model_facts(study, build_learner(study, trained.checkpoint.tasks)),
        "sound_types": trained.results.get("sound_types"),
        "private_results": {
            task: {key: value for key, value in result.items() if key != "sites"}
            for task, result in private_results.items()
        },
    }


def _suggest_folds(results: dict[str, Any], progress: Progress) -> None:
    for task, result in results.items():
        if result["task"]["unit"] == "person" and result["rarer_class"] < _FEWEST_CASES:
            progress.warn(
                f"The held-out set has only {result['rarer_class']} of its {result['people']} people in the "
                f"rarer class of {task}, too few for firm figures. Add --folds 5 to test on everyone."
            )


def _announce(study: Study, cohorts: Sequence[Cohort], learner: Learner, progress: Progress) -> None:
    pass_on_warnings(cohorts, progress)
    if study.sites is not None and len(cohorts) > 1:
        progress.warn("The number of sites is ignored: with several corpora, each keeps its own.")
    for warning in (*from_scratch_warnings(study), *study_warnings(study)):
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


def _data_facts(
    listed: Sequence[Cohort],
    cohorts: Sequence[Cohort],
    enrolled: Sequence[Enrolled],
    skipped: Sequence[Skipped],
) -> dict[str, Any]:
    training = [speaker.participant for site in enrolled for speaker in site.training]
    held_out = [speaker.participant for site in enrolled for speaker in site.held_out]
    everyone = [*training, *held_out]
    analysed = {"Analysed": everyone}
    if held_out:
        analysed |= {"Of those, trained the model": training, "Of those, held out": held_out}
    return {
        "corpora": [cohort.name for cohort in cohorts],
        "people": len(everyone),
        "recordings": sum(len(person.recordings) for person in everyone),
        "skipped": len(skipped),
        "excluded": excluded_from(cohorts, everyone),
        "flow": participant_flow(listed, cohorts, skipped, analysed),
        "before_the_flow": before_the_flow(listed),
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
