"""A real site's round, whose batches have a fixed shape, beside a simulation's, which packs them densely."""

from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from torch import Tensor

from sottovoce.audio.cache import FeatureCache
from sottovoce.bench.measuring import Measured, check_same, side_by_side
from sottovoce.bench.study import Federation
from sottovoce.client.gradients import Gradients
from sottovoce.corpora.read import read_corpus
from sottovoce.corpora.speech import find_speech
from sottovoce.methods.build import build_learner
from sottovoce.progress import SILENT
from sottovoce.protocol.messages import SiteCard
from sottovoce.resolver import load_study

_SECONDS_A_PERSON = 6  # a round draws as many windows from a short recording as from a long one
_TOLERANCE = 5e-3  # a last-bit difference can flip a rounded code


def measure_site(*, sizes: tuple[int, ...] = (20, 150), turns: int = 7) -> Measured:
    """Time the default study's clipped sum at sites of these sizes. Each turn deals the lanes afresh."""
    study, ratios, details = load_study("default", {}), {}, dict[str, float]()
    stage_run = study.stage_runs()[0]
    weights = build_learner(study, study.task_names).arrays([stage_run.stage])

    def round_at(site: Gradients, keys: list[bytes]) -> Tensor:
        return site.clipped_sum(stage_run, 0, weights, range(site.people), keys.pop())

    with TemporaryDirectory(prefix="sottovoce-bench-") as scratch:
        Federation(Path(scratch)).write(people=max(sizes), seconds=_SECONDS_A_PERSON, rounds=1)
        cache, people = FeatureCache(Path(scratch, "cache")), read_corpus(Path(scratch)).participants
        speakers = find_speech(people, study.front_end.frames, cache, SILENT)[0]
        for size in sizes:
            card = SiteCard(name="synthetic", size=size, tasks=study.task_names)
            sides = {
                name: partial(
                    round_at,
                    Gradients(study, card.tasks, card, speakers[:size], cache, shared_batches=shared),
                    [bytes([turn]) for turn in range(turns + 1)],
                )
                for name, shared in (("real", False), ("simulated", True))
            }
            check_same("The simulation", sides["real"](), sides["simulated"](), tolerance=_TOLERANCE)
            seconds = side_by_side(sides, turns=turns)
            ratios[f"real_site_over_simulated_at_{size}"] = seconds["real"] / seconds["simulated"]
            details |= {f"{name}_ms_at_{size}": 1000 * taken for name, taken in seconds.items()}
    return Measured(ratios, details)
