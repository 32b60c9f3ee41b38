"""Which aggregation a part of a study has."""

from functools import cache, partial
from typing import TYPE_CHECKING

from sottovoce.strategies.aggregation import Aggregation
from sottovoce.strategies.local_noise import LocalNoise
from sottovoce.strategies.plan import Part
from sottovoce.strategies.secure import SecureAggregation

if TYPE_CHECKING:
    from sottovoce.methods.ensemble import Ensemble

AGGREGATIONS: dict[str, type[Aggregation]] = {"local": LocalNoise, "secure": SecureAggregation}


def aggregation_for(part: Part, model: "Ensemble") -> Aggregation:
    """Return the aggregation of one part. Each party builds its own, from the study alone."""
    release = part.release
    kind = AGGREGATIONS[release.study.privacy.aggregation if part.is_masked else "local"]
    return kind(part, release.bound(model.tasks), cache(partial(release.shapes, model)))
