"""Every attack on one model, beside the same attacks on less protected things, and what to conclude."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from sottovoce.evaluation.dataset import Dataset, Outputs
from sottovoce.evaluation.estimates import Estimate, NotMeasurableError, require_people
from sottovoce.evaluation.leakage.attributes import AttributeAttack
from sottovoce.evaluation.leakage.membership import MembershipAttack
from sottovoce.evaluation.leakage.plda import voice_similarity
from sottovoce.evaluation.leakage.speakers import SpeakerAttack, code_entropy_bits
from sottovoce.evaluation.leakage.views import OBSERVATIONS, View, crossed
from sottovoce.evaluation.metadata import Metadata, Split
from sottovoce.evaluation.metrics import shares_of
from sottovoce.progress import SILENT, Progress

_FEW_PEOPLE, _PARTS_OF_FEW = 40, 4  # among few, an attacker needs more than half of them to learn from
_USELESS = "the model is not shown to beat chance, and a useless code looks private"
_NO_PROOF = "an outside attack that fails proves nothing about membership; the guarantee comes from DP"

_MARGIN = 0.2  # of the way from chance to a perfect attack: an accuracy of 0.6 for sex, or an EER of 0.4

_Facts = dict[str, Any]
Findings = dict[str, dict[str, Any]]  # by observation


@dataclass(frozen=True, kw_only=True, eq=False)
class Target:
    """A model under attack. Each sequence has an item for each recording of the dataset."""

    metadata: Metadata
    outputs: Outputs
    split: Split | None  # who trained it and who did not; without it, attackers learn from each half in turn
    embeddings: Sequence[np.ndarray] | None = None  # the encoder's output, before the state code
    start: Outputs | None = None  # the model before it was trained
    noiseless: Outputs | None = None  # a model trained on the same people without DP


def attack(
    target: Target,
    *,
    useful: bool,
    beside: Mapping[str, View],
    transformer: bool = True,
    only: Collection[str] | None = None,
    observations: Sequence[str] = OBSERVATIONS,
    progress: Progress = SILENT,
) -> dict[str, Any]:
    """Return the leakage results, with an ``Estimate`` for each uncertain figure.

    The attackers also try the views ``beside``. Unless they succeed on ``raw``, failure proves nothing.

    Args:
        only: The attacks to run, of the attributes' names, ``speaker``, ``membership`` and ``similarity``.
    """
    metadata, split, everyone = target.metadata, target.split, np.arange(len(target.metadata.person))
    unseen = split.unseen if split else everyone
    try:
        require_people(metadata.people(unseen), "people to test an attacker on")
    except NotMeasurableError as reason:
        return {"not_measurable": str(reason)}
    run = _Attacks(target, {"code": View(target.outputs.shown()), **beside}, transformer, observations)
    jobs: dict[str, Callable[[], tuple[_Facts, dict[str, Findings]]]] = {
        **{name: partial(run.attribute, name) for name in metadata.attributes},
        "speaker": run.speaker,
        "membership": run.membership,
    }
    wanted = [*jobs, "similarity"] if only is None else only
    jobs = {name: job for name, job in jobs.items() if name in wanted}
    attacks: dict[str, dict[str, Any]] = {}
    with threadpool_limits(1):  # these fits are small, and more threads only wait for each other
        for name, job in progress.track(jobs.items(), "Training attackers", len(jobs)):
            try:
                facts, findings = job()
                attacks[name] = facts | {"observations": _verdicts(name, facts, findings, useful)}
            except NotMeasurableError as reason:
                attacks[name] = {"not_measurable": str(reason)}
        has_speakers = "observations" in attacks.get("speaker", {})
        similarity = run.similarity() if has_speakers and "similarity" in wanted else None
    return {
        "people": metadata.people(unseen),
        "learnt_from": "training people" if split else "the other parts of this corpus",
        "inconclusive": None if useful else _USELESS,
        "code_entropy_bits": code_entropy_bits([target.outputs.codes[row] for row in unseen]),
        "attacks": attacks,
        "voice_similarity": similarity,
    }


def comparison_views(dataset: Dataset, embeddings: Sequence[np.ndarray]) -> dict[str, View]:
    """Return what to set a code beside: the model without its bottleneck, the features, the true labels."""
    metadata = dataset.metadata
    columns = [shares_of(t, metadata.labels[name]) * np.ptp(t.bounds) for name, t in metadata.tasks.items()]
    labels = np.nan_to_num(np.column_stack(columns), nan=-1)  # each scale starts at 0
    return {
        "unprotected": View([dataset.thinned(windows) for windows in embeddings]),
        "raw": View(dataset.raw),
        "label": View(list(labels[:, None])),
    }


class _Attacks:
    def __init__(
        self, target: Target, views: dict[str, View], transformer: bool, observations: Sequence[str]
    ) -> None:
        self._target = target
        self._metadata = target.metadata
        self._views = views
        self._transformer = transformer
        self._observations = observations

    def attribute(self, name: str) -> tuple[_Facts, dict[str, Findings]]:
        few = len(np.unique(self._metadata.person)) < _FEW_PEOPLE
        job = AttributeAttack(self._metadata, name, self._splits(_PARTS_OF_FEW if few else 2))
        return job.facts, {
            seen: job.run(
                view, transformer=self._transformer and seen == "code", observations=self._observations
            )
            for seen, view in self._views.items()
        }

    def speaker(self) -> tuple[_Facts, dict[str, Findings]]:
        job = SpeakerAttack(self._metadata, self._splits(2))
        return job.facts, {seen: job.run(view, self._observations) for seen, view in self._views.items()}

    def membership(self) -> tuple[_Facts, dict[str, Findings]]:
        target = self._target
        if not target.split:
            raise NotMeasurableError("it is not known who trained the model; give --trained-on")
        job = MembershipAttack(self._metadata, target.split, list(target.outputs.scores))
        findings = {"code": job.run(self._views["code"], target.outputs, target.start)}
        if target.noiseless and target.noiseless.scores:
            findings["unprotected"] = job.run(None, target.noiseless, target.start)
        if "raw" in self._views:
            findings["raw"] = job.run(self._views["raw"])
        return job.facts, findings

    def similarity(self) -> Findings | None:
        if (embeddings := self._target.embeddings) is None:
            return None
        return voice_similarity(self._views["code"], embeddings, self._metadata, self._splits(2)[0])

    def _splits(self, parts: int) -> list[Split]:
        split = self._target.split
        return [split] if split else crossed(self._metadata, np.arange(len(self._metadata.person)), parts)


def _verdicts(name: str, facts: _Facts, findings: dict[str, Findings], useful: bool) -> Findings:
    views = {when: {seen: found[when] for seen, found in findings.items()} for when in findings["code"]}
    return {
        when: _verdict(name, facts, by_view, useful) | {"views": by_view} for when, by_view in views.items()
    }


def _verdict(
    name: str, facts: _Facts, views: dict[str, dict[str, Any]], useful: bool
) -> dict[str, str | None]:
    """A leak that was found stands whatever else holds. Finding none counts only under a fair test."""
    found = {seen for seen, finding in views.items() if finding["found"]}
    if name == "membership" and "raw" in found:
        reason = "the two groups can be told apart without the model"
    elif "code" in found:
        return {"verdict": "leaks", "reason": None}
    elif name == "membership":
        reason = _NO_PROOF
    elif not useful:
        reason = _USELESS
    elif "raw" not in found:
        reason = "the attackers fail on raw features too"
    elif _could_hide_a_leak(views["code"]["figure"], facts):
        reason = "the interval is too wide to rule out a leak"
    else:
        return {"verdict": "none found", "reason": None}
    return {"verdict": "inconclusive", "reason": reason}


def _could_hide_a_leak(figure: Estimate, facts: _Facts) -> bool:
    reach = (0 if facts["metric"] == "eer" else 1) - facts["chance"]
    return not figure.interval or max((end - facts["chance"]) / reach for end in figure.interval) > _MARGIN
