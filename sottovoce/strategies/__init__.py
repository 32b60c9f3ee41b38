"""How the sites' clipped sums become the next model. Each aggregation is one file, listed here."""

from functools import cache

from sottovoce.strategies.aggregation import Aggregation, Trains
from sottovoce.strategies.local_noise import LocalNoise
from sottovoce.strategies.plan import releases_of
from sottovoce.strategies.secure import SecureAggregation
from sottovoce.study.schema import Study

AGGREGATIONS: dict[str, type[Aggregation]] = {"local": LocalNoise, "secure": SecureAggregation}


def aggregation_for(study: Study, stage_run: int, trains: Trains) -> Aggregation:
    """Return the aggregation of one stage run. Each party builds its own, from the study alone."""
    stage, release = study.stage_runs()[stage_run].stage, releases_of(study)[stage_run]
    return AGGREGATIONS[study.privacy.aggregation](stage, release, study.privacy, cache(trains))
