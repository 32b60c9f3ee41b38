"""The files that a deployed study ends with. All of them are made from noised replies and public facts."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

from sottovoce import __version__
from sottovoce.audio.frontend import Floats
from sottovoce.evaluation.report import study_files
from sottovoce.methods.build import build_learner, study_input
from sottovoce.methods.plan import charges_of
from sottovoce.models.inputs.base import Input
from sottovoce.models.shipping import shipped
from sottovoce.models.voice import VoiceModel
from sottovoce.privacy.statement import DEPLOYMENT, statement
from sottovoce.server.app import Trained
from sottovoce.server.checkpoints import Position
from sottovoce.server.facts import model_facts
from sottovoce.study.schema import Study

PublicEmbeddings = Callable[[Study, Input, VoiceModel], Floats]


def result_files(
    study: Study,
    trained: Trained,
    position: Position,
    public: PublicEmbeddings,
    *,
    synthetic: bool,
    warnings: Sequence[str],
) -> dict[str, bytes]:
    """Return the bundle, if the model can have one, the report and the study, by file name."""
    privacy, heard_as = _privacy(study, position), study_input(study)
    model = model_facts(study, build_learner(study, position.tasks))
    about = {
        "study": study.name,
        "simulation": False,
        "synthetic": synthetic,
        "test_data": not privacy["guarantee"],  # only a test cohort accepts such a study
        "model": model,
        "private_results": trained.private_results,
    }
    embeddings = partial(public, study, heard_as)
    bundle, _ = shipped(trained.speech, study, embeddings, heard_as, privacy=privacy, about=about)
    report = {
        "written_by": __version__,
        "study": study.name,
        "simulation": False,
        "data": {"corpora": [], "synthetic": synthetic, "sites": [asdict(card) for card in position.cards]},
        "results": {},
        "private_results": trained.private_results,
        "privacy": privacy,
        "model": model,
        "bundle": bundle and {"bytes": len(bundle), "correlation_with_torch": None},
        "warnings": [*_missed_rounds(study, position), *warnings],
    }
    return study_files(study, report, bundle)


def _privacy(study: Study, position: Position) -> dict[str, Any]:
    """A site may have paid for a reply that never came, so each counts for all that the study allows."""
    return statement(
        DEPLOYMENT,
        {card.name: charges_of(study) for card in position.cards},
        delta=study.privacy.delta,
        seeded=study.seed is not None,
        sites_per_participant=study.privacy.max_sites_per_participant,
    )


def _missed_rounds(study: Study, position: Position) -> list[str]:
    rounds = sum(leg.stage.rounds for leg in study.legs())
    return [
        f"{card.name} is in {used:,} of the {rounds:,} rounds."
        for card in position.cards
        if (used := position.used.get(card.name, 0)) < rounds
    ]
