"""The files that a deployed study ends with. All of them are made from noised replies and public facts."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from sottovoce import __version__
from sottovoce.evaluation.report import export_files, private_json, study_files
from sottovoce.methods.build import build_learner
from sottovoce.methods.learner import Learner
from sottovoce.models import warm_start
from sottovoce.models.encoders.registry import AGITATION_HEAD, ENCODERS
from sottovoce.models.export import bundle_and_scorer
from sottovoce.models.public import study_weights, uses_agitation_head
from sottovoce.privacy.statement import DEPLOYMENT, statement
from sottovoce.server.checkpoints import Checkpoint
from sottovoce.server.run import Trained
from sottovoce.strategies.plan import charges_of, in_running_order, plan_of
from sottovoce.strategies.releases.base import Phase
from sottovoce.study.schema import Study


def model_facts(study: Study, learner: Learner) -> dict[str, Any]:
    """Return its backbone, size and objectives, and the public models that it leans on."""
    sources = {kind: name for term in learner.terms.values() for kind, name in term.sources().items()}
    if study.voting.text_model:
        sources["text voters' model"] = study.voting.text_model
    if name := study.model.pretrained:
        sources["pretrained encoder"] = (
            f"{name}, layer {study.model.layer}, SHA-256 {study.outside_models[name]}"
        )
    if start := warm_start.earlier_model(study):
        sources["earlier model"] = warm_start.described(study, start)
    elif study.model.weights != "none" and not name:
        origin = "shipped" if study.model.weights == "public" else "from a file"
        sources["public weights"] = f"{origin}, SHA-256 {study_weights(study).digest[:16]}"
    shipped = ENCODERS[study.model.backbone].weights if study.model.weights != "none" else ()
    if uses_agitation_head(study):
        shipped = (*shipped, AGITATION_HEAD)
    return {
        "backbone": study.model.backbone,
        "trained_weights": sum(weight.numel() for weight in learner.weights(study.stages).values()),
        "objectives": study.objective_names,
        "sources": sources,
        "credits": [credit for file in shipped for credit in file.credits],
    }


def result_files(
    study: Study,
    trained: Trained,
    *,
    synthetic: bool,
) -> dict[str, bytes]:
    """Return the bundle, if the model can have one, the report and the study, by file name."""
    checkpoint = trained.checkpoint
    privacy = warm_start.with_earlier(study, _privacy(study, checkpoint))
    model = model_facts(study, build_learner(study, checkpoint.tasks))
    about = {
        "study": study.name,
        "simulation": False,
        "synthetic": synthetic,
        "test_data": not privacy["guarantee"],  # only a test cohort accepts such a study
        "model": model,
        "rounds": asdict(checkpoint.rounds(study)),
        "private_results": trained.private_results,
        "sound_types": trained.results.get("sound_types"),
    }
    bundle, _ = bundle_and_scorer(study, trained.speech, privacy=privacy, about=about)
    report = deployment_report(study, trained, privacy, bundle, synthetic=synthetic)
    tables = {name.removeprefix("tables/"): table for name, table in export_files(report, ()).items()}
    return study_files(study, report, bundle) | private_json(report) | tables


def deployment_report(
    study: Study,
    trained: Trained,
    privacy: dict[str, Any],
    bundle: bytes | None,
    *,
    synthetic: bool,
    warnings: Sequence[str] = (),
) -> dict[str, Any]:
    """Return the report of a study, from its noised sums and what its sites declared."""
    checkpoint = trained.checkpoint
    return {
        "written_by": __version__,
        "study": study.name,
        "simulation": False,
        "data": {"corpora": [], "synthetic": synthetic, "sites": [asdict(card) for card in checkpoint.cards]},
        "rounds": asdict(checkpoint.rounds(study)),
        "results": {},
        "private_results": {},
        "cohort": [],
        **trained.results,
        "privacy": privacy,
        "model": model_facts(study, build_learner(study, checkpoint.tasks)),
        "bundle": bundle and {"bytes": len(bundle), "correlation_with_torch": None},
        "warnings": [
            *threshold_warnings(trained),
            *_missed_rounds(study, trained),
            *warm_start.study_warnings(study),
            *warnings,
        ],
    }


def threshold_warnings(trained: Trained) -> list[str]:
    """Return a warning for each task whose calibration the noise swamped."""
    return [
        f"The model has no threshold for {task}, and its scores are not calibrated, because there were too "
        "few training people for the noise. Any sensitivity or specificity is at a score of 0.5."
        for task in trained.results.get("without_threshold", ())
    ]


def _privacy(study: Study, checkpoint: Checkpoint) -> dict[str, Any]:
    """A site may have paid for a reply that never came, so each counts for all that the study allows."""
    return statement(
        DEPLOYMENT,
        {card.name: charges_of(study) for card in checkpoint.cards},
        delta=study.privacy.delta,
        seeded=study.seed is not None,
        sites_per_participant=study.privacy.max_sites_per_participant,
    )


def _missed_rounds(study: Study, trained: Trained) -> list[str]:
    """Return a warning for each way in which the run fell short of its plan."""
    checkpoint = trained.checkpoint
    rounds = checkpoint.rounds(study)
    warnings = []
    if rounds.lost:
        warnings.append(
            f"{rounds.lost:,} of the {rounds.planned:,} rounds gave no sum, although sites may have paid for "
            f"them. The model is from {rounds.trained:,} rounds."
        )
    never_run = rounds.planned - rounds.trained - rounds.lost
    if never_run:
        warnings.append(
            f"The study was finished early, with {never_run:,} of its {rounds.planned:,} rounds not run. "
            "The stated epsilon is that of the whole study."
        )
    if len(trained.speech) < study.voting.seeds:
        warnings.append(f"The model has {len(trained.speech)} of its {study.voting.seeds} members.")
    for part in in_running_order(plan_of(study)):
        release = part.release
        if release.phase is not Phase.TRAINING and release.name not in checkpoint.replied:
            warnings.append(f"The study ended without {release.label}, because too few sites replied.")
    for card in checkpoint.cards:
        used = checkpoint.used.get(card.name, 0)
        if used < rounds.trained:
            warnings.append(f"{card.name} is in {used:,} of the {rounds.trained:,} rounds that trained.")
    return warnings
