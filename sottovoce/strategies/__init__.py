"""How the sites' clipped sums become the next model. Each aggregation is one file, listed here."""

from sottovoce.strategies.aggregation import Aggregation
from sottovoce.strategies.local_noise import LocalNoise
from sottovoce.strategies.plan import releases_of
from sottovoce.study.schema import Study

AGGREGATIONS: dict[str, type[Aggregation]] = {"local": LocalNoise}


def aggregation_for(study: Study, stage_run: int) -> Aggregation:
    """Return the aggregation of one stage run. Each party builds its own, from the study alone."""
    return AGGREGATIONS["local"](study.stage_runs()[stage_run].stage, releases_of(study)[stage_run])
