"""When a real site replies, so that the time says as little as it can about who is in its data.

Each kind of work has an allowance, which follows from the study and the declared size alone. The site waits
until the allowance is up, however soon it has finished. If the work overruns, the allowance doubles until it
fits, and stays doubled. This is predictive mitigation (Askarov, Zhang and Myers, 2010). The coordinator then
learns that the work took longer than the allowance, and no more exactly than to a factor of two.
"""

import time
from collections.abc import Callable

from sottovoce.client.policy import Policy
from sottovoce.models.encoders.registry import ENCODERS
from sottovoce.strategies.releases.base import Phase, PrivateRelease
from sottovoce.strategies.releases.gradients import Gradients
from sottovoce.study.schema import Study

# Each is several times what one core needs for a person with a minute or two of speech.
_PREPARATION_SECONDS = 6.0
_PREPARATION_SECONDS_A_PERSON = 0.5
_ROUND_SECONDS = 0.5
_CLOSED_FORM_SECONDS_A_PERSON = 0.004
_FROZEN_SECONDS_A_PERSON = 0.03
_SCORING_SECONDS_A_PERSON = 0.1
_ENCODER_SECONDS_A_WINDOW = 0.02
_WINDOWS_SCORED_A_PERSON = 64


def preparation_allowance(policy: Policy) -> float:
    """Return the seconds in which a site must read its corpus and encode its audio."""
    return policy.reply_time_scale * (
        _PREPARATION_SECONDS + _PREPARATION_SECONDS_A_PERSON * policy.declared_size
    )


def round_allowance(study: Study, release: PrivateRelease, policy: Policy) -> float:
    """Return the seconds in which a site must answer one round of a release."""
    people = policy.declared_size * release.sample_rate
    return policy.reply_time_scale * (_ROUND_SECONDS + people * _seconds_a_person(study, release))


def _seconds_a_person(study: Study, release: PrivateRelease) -> float:
    if isinstance(release, Gradients):
        stage = release.stage_run.stage
        if not study.has_frozen_encoder:
            return _FROZEN_SECONDS_A_PERSON + _ENCODER_SECONDS_A_WINDOW * stage.windows_per_person
        is_linear = list(stage.active) == ["task"] and list(stage.train) == ["state"]
        return _CLOSED_FORM_SECONDS_A_PERSON if is_linear else _FROZEN_SECONDS_A_PERSON
    if release.phase < Phase.TRAINING:
        return _CLOSED_FORM_SECONDS_A_PERSON
    if study.has_frozen_encoder and ENCODERS[study.model.backbone].caches_embeddings:
        return _SCORING_SECONDS_A_PERSON
    return _SCORING_SECONDS_A_PERSON + _ENCODER_SECONDS_A_WINDOW * _WINDOWS_SCORED_A_PERSON


class Schedule:
    """Holds finished work back until its time.

    Args:
        on_overrun: Told what overran, and by what factor its allowance now stands over the planned one.
    """

    def __init__(
        self,
        on_overrun: Callable[[str, int], None],
        clock: Callable[[], float] = time.monotonic,
        sleep: Callable[[float], None] = time.sleep,
    ) -> None:
        self.clock = clock
        self._sleep = sleep
        self._on_overrun = on_overrun
        self._factors: dict[str, int] = {}

    def wait(self, work: str, started: float, allowance: float) -> None:
        """Return when the allowance for some work, which began at ``started``, is up."""
        before = factor = self._factors.get(work, 1)
        while started + factor * allowance < self.clock():
            factor *= 2
        self._factors[work] = factor
        if factor > before:
            self._on_overrun(work, factor)
        self._sleep(max(0.0, started + factor * allowance - self.clock()))
