"""What a report and a bundle say about the model that a study trains."""

from typing import Any

from sottovoce.methods.learner import Learner
from sottovoce.models.public import public_weights
from sottovoce.study.schema import Study


def model_facts(study: Study, learner: Learner) -> dict[str, Any]:
    """Return its backbone, size and objectives, and the public models that it leans on."""
    sources = {kind: name for term in learner.terms.values() for kind, name in term.sources().items()}
    if study.voting.text_model:
        sources["text voters' model"] = study.voting.text_model
    if study.model.weights != "none":
        origin = "shipped" if study.model.weights == "public" else "from a file"
        sources["public weights"] = f"{origin}, SHA-256 {public_weights(study.model.weights).digest[:16]}"
    return {
        "backbone": study.model.backbone,
        "trained_weights": sum(weight.numel() for weight in learner.weights(study.stages).values()),
        "objectives": study.objective_names,
        "sources": sources,
    }
