"""The mean and the spread of a cohort's embeddings, by which they are standardised before a head is trained.

A clinic's recordings, and held vowels above all, lie far from the public speech. Uncentred, each gradient
would spend much of the clip norm on that common offset.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np

from sottovoce.protocol.messages import Arrays, Shapes, of_member
from sottovoce.strategies.releases.base import NoisedSum, Phase, PrivateRelease, RunState, SiteStep
from sottovoce.study.schema import Study

if TYPE_CHECKING:
    from sottovoce.methods.ensemble import Ensemble
    from sottovoce.methods.site_data import PreparedPerson


@dataclass(frozen=True, kw_only=True)
class Prior:
    """What is expected of a cohort, in the encoder's units. A window of public speech has a length of 11.

    Args:
        radii: For each step, the length to which a person's offset from the estimate so far is clipped.
        offset: The deviation of the cohort's mean on each axis.
        vowel_offset: Its further deviation towards a held vowel.
        spread: The distance of a person from that mean.
    """

    radii: tuple[float, ...]
    offset: float
    vowel_offset: float
    spread: float


_SPEECH = Prior(radii=(13.0,), offset=0.6, vowel_offset=0.0, spread=9.0)
_VOWELS = Prior(radii=(40.0, 22.0), offset=1.5, vowel_offset=25.0, spread=13.0)
_LOG_SPREAD_DEVIATION = 0.3
# At this spread the default learning rate suits a new head, and the bias takes little of the clip norm.
_TARGET_SPREAD = 12.0
_OFFSET_PART = 0.95  # of a contribution's length
_SPREAD_PART = 0.3
# In running speech, the axes of voice quality bring less signal for their noise than the others do. So their
# gain rises with the cohort's size, and is half of its limit at this many people for each unit of noise.
_QUALITY_GAIN = 0.7
_HALF_GAIN_PEOPLE = 25


@dataclass(frozen=True, kw_only=True, eq=False)
class Centring(PrivateRelease):
    """A person adds the offset of their mean embedding from the estimate so far, and its log length."""

    phase = Phase.BEFORE_TRAINING

    prior: Prior

    @classmethod
    def of_study(cls, study: Study) -> Sequence[Self]:
        """Return the release, if the study gives it a share."""
        if not study.privacy.centring:
            return []
        prior = _SPEECH if study.front_end.gate == "speech" else _VOWELS
        release = cls(
            study=study,
            name="centring",
            label="the cohort's mean embedding",
            share=study.privacy.centring,
            steps=len(prior.radii),
            prior=prior,
        )
        return [release]

    def bound(self, tasks: Sequence[str]) -> float:
        """Return 1, the length to which a contribution is scaled."""
        return 1.0

    def shapes(self, model: "Ensemble", tasks: Sequence[str] | None) -> Shapes:
        """Every site adds to both tensors, whatever labels it has."""
        return {"offset": (model.width,), "log_spread": (1,)}

    def inputs(self, model: "Ensemble", state: RunState) -> Arrays:
        """Return the estimate of the mean so far."""
        return {"mean": state.kept.get(self.name, {}).get("mean", np.zeros(model.width, np.float32))}

    def contributions(self, step: SiteStep) -> Callable[["PreparedPerson"], Mapping[str, np.ndarray]]:
        """Scale both parts so that together they have at most unit length."""

        def contribution(person: "PreparedPerson") -> dict[str, np.ndarray]:
            offset = person.embeddings().mean(axis=0, dtype=np.float64) - step.inputs["mean"]
            distance = np.linalg.norm(offset)
            return {
                "offset": _OFFSET_PART * offset / max(distance, self.prior.radii[step.number]),
                "log_spread": _SPREAD_PART * np.log(distance / self.prior.spread).clip(-1, 1),
            }

        return contribution

    def absorb(self, model: "Ensemble", state: RunState, step: int, sums: Mapping[str, NoisedSum]) -> None:
        """Take the posterior mean of each estimate, so that one that is mostly noise changes little."""
        if not sums:
            return
        mean = self.inputs(model, state)["mean"] + self._move(model, step, sums["offset"])
        gain = self._axis_gains(model, sums["offset"]) * _TARGET_SPREAD / self._spread(sums["log_spread"])
        state.kept[self.name] = {"mean": mean.astype(np.float32), "gain": gain.astype(np.float32)}

    def conclude(self, model: "Ensemble", state: RunState, steps_done: int) -> None:
        """Give every speech member the same mean and gain."""
        kept = state.kept.get(self.name, {})
        for member in range(self.study.voting.seeds):
            state.weights |= of_member(member, {f"model.centre.{name}": kept[name] for name in kept})

    def _move(self, model: "Ensemble", step: int, offset: NoisedSum) -> np.ndarray:
        """Return the posterior mean of the cohort's offset from the estimate so far."""
        unit = self.prior.radii[step] / _OFFSET_PART / offset.people
        prior = self.prior.offset**2 * np.eye(model.width)
        vowel = model.public_array("held vowel")
        if vowel is not None:
            prior += self.prior.vowel_offset**2 * np.outer(vowel, vowel) / (vowel @ vowel)
        noise = (unit * offset.noise) ** 2 * np.eye(model.width)
        return prior @ np.linalg.solve(prior + noise, unit * offset.total)

    def _spread(self, log_spread: NoisedSum) -> float:
        """Return the estimate of a person's distance from the mean, shrunk towards the prior's."""
        unit = 1 / _SPREAD_PART / log_spread.people
        weight = _LOG_SPREAD_DEVIATION**2 / (_LOG_SPREAD_DEVIATION**2 + (unit * log_spread.noise) ** 2)
        return self.prior.spread * float(np.exp(np.clip(weight * unit * log_spread.total[0], -1, 1)))

    def _axis_gains(self, model: "Ensemble", offset: NoisedSum) -> np.ndarray:
        """Return a gain for each axis, whose mean square is 1."""
        is_quality = model.public_array("quality axes")
        if is_quality is None or self.prior is not _SPEECH:
            return np.ones(model.width)
        quality_gain = _QUALITY_GAIN * offset.people / (offset.people + _HALF_GAIN_PEOPLE * offset.noise)
        gains = np.where(is_quality > 0, quality_gain, 1.0)
        return gains / np.sqrt(np.mean(gains**2))
