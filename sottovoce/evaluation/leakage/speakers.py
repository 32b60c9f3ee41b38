"""Telling who is speaking, among people whom neither the attacker nor the model has seen."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.spatial.distance import cdist
from scipy.special import digamma
from scipy.stats import entropy
from scipy.stats import t as student
from sklearn.metrics.pairwise import cosine_similarity, euclidean_distances

from sottovoce.evaluation.estimates import FALSE_ALARM_RATE, Estimate, require_people, resamplings, strongest
from sottovoce.evaluation.leakage.plda import Plda
from sottovoce.evaluation.leakage.views import OBSERVATIONS, View, bags_apart, bags_to_learn_from, first_rows
from sottovoce.evaluation.metadata import Metadata, Rows, Split
from sottovoce.evaluation.metrics import Flags, Numbers

_FEWEST_ENROLLED = 3  # recordings, for anyone who has more
_REPEATS = {"window": 2, "clip": 2, "long": 10}
_MOST_PAIRS = 300_000  # in one repeat; beyond it each person gives fewer probes
_THRESHOLDS = 500
_WHO = "people to test who made two or more recordings"


@dataclass(frozen=True, eq=False)
class _Trials:
    """Probes against the enrolled people of one split."""

    person: Rows  # who spoke each probe
    same: Flags  # (probes, enrolled people)
    alike: Flags  # the same sex and site
    likeness: dict[str, Numbers]  # by way of scoring


class SpeakerAttack:
    """Enrols each person on half of their recordings, and probes with the others."""

    def __init__(self, metadata: Metadata, splits: Sequence[Split]) -> None:
        self._metadata, self._splits = metadata, splits
        self._people = [[rows for rows in metadata.by_person(s.unseen) if len(rows) > 1] for s in splits]
        for people in self._people:
            require_people(len(people), _WHO + (" in each half of the corpus" if len(splits) > 1 else ""))
        tested = sum(len(people) for people in self._people)
        self.facts: dict[str, Any] = {
            "metric": "eer",
            "chance": 0.5,
            "people": tested,
            "chance_top1": len(splits) / tested,
            "chance_top5": sum(min(5, len(people)) for people in self._people) / tested,
        }

    def run(self, view: View, observations: Sequence[str] = OBSERVATIONS) -> dict[str, dict[str, Any]]:
        """Return the finding for each observation. Each figure is that of the best scoring."""
        return {observation: self._finding(view, observation) for observation in observations}

    def _finding(self, view: View, observation: str) -> dict[str, Any]:
        trials = [
            trial
            for split, people in zip(self._splits, self._people, strict=True)
            for trial in self._trials(view, observation, split.known, people)
        ]
        figures = _figures(trials)
        best = strongest(figures.pop("eer"), lower_is_stronger=True)
        bits = [speaker_information_bits(view, self._metadata, s.unseen, observation) for s in self._splits]
        # Labels cannot be shuffled here, so luck comes from the figure's spread and the scorings tried.
        errors = student.isf(FALSE_ALARM_RATE / len(best["attackers"]), self.facts["people"] - 1)
        lucky = max(0.0, 0.5 - float(errors * best["figure"].values[1:].std()))
        return best | {
            "top1": strongest(figures["top1"])["figure"],
            "top5": strongest(figures["top5"])["figure"],
            "eer_same_sex_and_site": strongest(figures["alike"], lower_is_stronger=True)["figure"],
            "information_bits": float(np.mean(bits)),
            "luck": lucky,
            "found": best["figure"].value < lucky - 1e-9,
        }

    def _trials(self, view: View, observation: str, known: Rows, people: list[Rows]) -> Iterator[_Trials]:
        metadata, rng, long = self._metadata, np.random.default_rng(0), observation == "long"
        taught = bags_to_learn_from(metadata, known, observation)
        learnt = Plda(view.points(observation, taught), metadata.person[first_rows(taught)])
        most = max(1, _MOST_PAIRS // len(people) ** 2)
        for _ in range(_REPEATS[observation]):
            halves = [np.split(rng.permutation(rows), [_enrolled(len(rows), long)]) for rows in people]
            enrolled = [first for first, _ in halves]
            probed = [bag for _, rest in halves for bag in ([rest] if long else rest[:most, None])]
            models = view.points(observation, enrolled) if long else view.means(enrolled)
            count = 1 if long else float(np.median([len(bag) for bag in enrolled]))
            asked, held = metadata.take(first_rows(probed)), metadata.take(first_rows(enrolled))
            yield _Trials(
                person=asked.person,
                same=asked.person[:, None] == held.person,
                alike=(asked.attributes["sex"][:, None] == held.attributes["sex"])
                & (asked.site[:, None] == held.site),
                likeness=_likeness(view.points(observation, probed), models, learnt, count),
            )


def _enrolled(recordings: int, long: bool) -> int:
    return recordings // 2 if long else max(recordings // 2, min(_FEWEST_ENROLLED, recordings - 1))


def _likeness(probes: Numbers, models: Numbers, learnt: Plda, enrolled: float) -> dict[str, Numbers]:
    found = {"PLDA": learnt.log_ratios(probes, models, enrolled)}
    spaces = {"": (probes, models), " after LDA": (learnt.project(probes), learnt.project(models))}
    for space, (asked, held) in spaces.items():
        centre = asked.mean(axis=0)
        found[f"cosine{space}"] = cosine_similarity(asked - centre, held - centre)
        found[f"distance{space}"] = -euclidean_distances(asked - centre, held - centre)
    return {name: values.round(6) for name, values in found.items()}


def _figures(trials: Sequence[_Trials]) -> dict[str, dict[str, Estimate]]:
    """Return each figure for each way of scoring, resampling the people who spoke the probes."""
    _, speaker = np.unique(np.concatenate([trial.person for trial in trials]), return_inverse=True)
    weights = resamplings(speaker.max() + 1)
    of_pair = np.repeat(speaker, np.concatenate([np.full(len(t.same), t.same.shape[1]) for t in trials]))
    same, alike = (np.concatenate([getattr(t, name).ravel() for t in trials]) for name in ("same", "alike"))
    figures: dict[str, dict[str, Estimate]] = defaultdict(dict)
    for name in trials[0].likeness:
        pairs = np.concatenate([trial.likeness[name].ravel() for trial in trials])
        figures["eer"][name] = equal_error_rate(pairs, same, of_pair, weights)
        figures["alike"][name] = equal_error_rate(pairs[alike], same[alike], of_pair[alike], weights)
        for best in (1, 5):
            hits = np.concatenate(
                [among_the_best(trial.likeness[name], trial.same, best) for trial in trials]
            )
            share = weights @ np.bincount(speaker, hits) / (weights @ np.bincount(speaker))
            figures[f"top{best}"][name] = Estimate(share)
    return figures


def among_the_best(likeness: Numbers, same: Flags, best: int) -> Numbers:
    """Return for each probe the chance that its speaker is among the likeliest few, ties broken at random."""
    target = likeness[same][:, None]
    return ((best - (likeness > target).sum(axis=1)) / (likeness == target).sum(axis=1)).clip(0, 1)


@np.errstate(divide="ignore", invalid="ignore")
def equal_error_rate(likeness: Numbers, same: Flags, person: Rows, weights: Numbers) -> Estimate:
    """Return the error at which as many impostors pass as true speakers fail, for each row of weights."""
    edges = np.unique(np.quantile(likeness[same], np.linspace(0, 1, _THRESHOLDS), method="nearest"))
    place = np.searchsorted(edges, likeness)
    band = 2 * place + (edges.take(place, mode="clip") == likeness)  # ties get their own
    people, bands = weights.shape[1], 2 * len(edges) + 2
    counts = np.bincount(((band + 1) * 2 + same) * people + person, minlength=bands * 2 * people)
    under = counts.reshape(bands, 2, people).cumsum(axis=0, dtype=np.float64)  # impostors, then true speakers
    totals = weights @ under[-1].T

    def at(bands: Rows) -> tuple[Numbers, Numbers]:
        rejected, failed = (np.einsum("rkp,rp->rk", under[bands], weights) / totals).T
        return failed, failed + rejected - 1

    before, after = np.zeros(len(weights), np.int64), np.full(len(weights), bands - 1)
    while (after - before > 1).any():  # each row's gap only rises, so bisect for where it crosses zero
        crossed = at(middle := (before + after) // 2)[1] >= 0
        before, after = np.where(crossed, before, middle), np.where(crossed, middle, after)
    (failed, gap), (failed_before, gap_before) = at(after), at(before)
    share = gap / (gap - gap_before)
    return Estimate(failed * (1 - share) + failed_before * share)


_NEIGHBOURS = 3
_MOST_POINTS = 1200


def code_entropy_bits(codes: Sequence[np.ndarray]) -> float:
    """Return the entropy of the codes that were seen. It cannot exceed the logarithm of their number."""
    return float(entropy(np.unique(np.concatenate(codes), axis=0, return_counts=True)[1], base=2))


def speaker_information_bits(view: View, metadata: Metadata, rows: Rows, observation: str) -> float:
    """Return what one observation says about which of these people is speaking."""
    bags = bags_apart(metadata, rows, observation, max(2, _MOST_POINTS // metadata.people(rows)))
    return mutual_information_bits(view.points(observation, bags), metadata.person[first_rows(bags)])


def mutual_information_bits(points: Numbers, labels: Rows) -> float:
    """Return the nearest-neighbour estimate of Ross (2014). Every label must occur at least twice."""
    jitter = np.random.default_rng(0).normal(0, 1e-6, points.shape)  # integer codes tie
    scaled = (points - points.mean(axis=0)) / (points.std(axis=0) + 1e-9) + jitter
    distances, same = cdist(scaled, scaled), labels[:, None] == labels
    np.fill_diagonal(distances, np.inf)
    sizes = same.sum(axis=1)
    neighbours = np.minimum(_NEIGHBOURS, sizes - 1)
    reach = np.sort(np.where(same, distances, np.inf), axis=1)[np.arange(len(labels)), neighbours - 1]
    within = (distances <= reach[:, None]).sum(axis=1)
    nats = digamma(len(labels)) + np.mean(digamma(neighbours) - digamma(sizes) - digamma(within))
    return max(0.0, float(nats / np.log(2)))
