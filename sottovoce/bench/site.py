"""A real site's rounds, in which no person affects another's rounding, beside a simulation's."""

from functools import partial
from pathlib import Path
from secrets import token_bytes
from tempfile import TemporaryDirectory

import numpy as np

from sottovoce.audio.cache import FeatureCache
from sottovoce.bench.measuring import Measured, check_same, side_by_side
from sottovoce.bench.study import Federation
from sottovoce.methods.build import build_learner
from sottovoce.methods.site_data import PreparedPerson, Preparer
from sottovoce.methods.site_gradients import SiteGradients
from sottovoce.privacy.budget import Group
from sottovoce.protocol.messages import SiteCard
from sottovoce.resolver import load_study
from sottovoce.study.schema import StageRun, Study

_SECONDS_A_PERSON = 10
_VOICES = 4
_TOLERANCE = 5e-3  # a last-bit difference can flip a rounded code


def measure_site(*, sizes: tuple[int, ...] = (20, 150), turns: int = 5) -> Measured:
    """Time a round of each of the default study's stages, and add them up over the study's rounds."""
    study = load_study("default")
    ratios = {}
    details: dict[str, float] = {}
    with TemporaryDirectory(prefix="sottovoce-bench-") as scratch:
        federation = Federation(Path(scratch))
        speakers = federation.write_people(people=max(sizes), seconds=_SECONDS_A_PERSON, voices=_VOICES)
        cache = FeatureCache(federation.folder / "cache")
        preparer = Preparer(study, study.task_names, cache)
        people = [preparer.prepared(speaker, Group.TRAINING) for speaker in speakers]
        for size in sizes:
            seconds = _seconds_of_all_rounds(study, people[:size], cache, turns)
            ratios[f"real_site_over_simulated_at_{size}"] = seconds["real"] / seconds["simulated"]
            details |= {f"{name}_seconds_at_{size}": taken for name, taken in seconds.items()}
    return Measured(ratios, details)


def _seconds_of_all_rounds(
    study: Study, people: list[PreparedPerson], cache: FeatureCache, turns: int
) -> dict[str, float]:
    card = SiteCard(name="synthetic", size=len(people), tasks=study.task_names)
    sites = {
        "real": SiteGradients(study, card.tasks, card, cache),
        "simulated": SiteGradients(study, card.tasks, card, cache, shared_batches=True),
    }
    weights = build_learner(study, study.task_names).arrays(study.stages)

    def one_round(site: SiteGradients, stage_run: StageRun, key: bytes | None = None) -> np.ndarray:
        return site.clipped_sum(stage_run, 0, weights, people, key or token_bytes(32))

    total = dict.fromkeys(sites, 0.0)
    for stage_run in study.stage_runs():
        sides = {name: partial(one_round, site, stage_run) for name, site in sites.items()}
        real, simulated = (side(b"the same key") for side in sides.values())
        check_same("The simulation", real, simulated, tolerance=_TOLERANCE)
        for name, seconds in side_by_side(sides, turns=turns).items():
            total[name] += seconds * stage_run.stage.rounds
    return total
