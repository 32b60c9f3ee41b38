"""One more participant must move a sum by at most the clip norm, and leave everyone else's part alone.

The noise is off and each person's own draws are fixed. The weights stay pinned over several rounds, so
anything that a site learns by itself between rounds shows: its last reply differs from a fresh site's.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from sottovoce.audit.rig import (
    DECLARED_SIZE,
    Check,
    NoReplyError,
    Rig,
    flat,
    nudged_weights,
    other_releases,
    varied,
)
from sottovoce.corpora.speech import Speaker
from sottovoce.privacy.budget import Group
from sottovoce.strategies.releases.base import PrivateRelease
from sottovoce.study.schema import Stage, Study, Voting

_ROUNDS = 3
_GAINS = (10, 100, 1000)  # one a round
_TIGHT_CLIP = 1e-5  # every gradient is over it, so a faulty clip cannot hide behind a small one
_OVER_BOUND = 1e-4  # float32 rounding in a reply, in clip norms
_OTHERS_MOVED = 2e-3  # float32 kernels give slightly different gradients in batches of other sizes

Sums = Callable[[Sequence[Speaker]], np.ndarray]  # people to (rounds, values), in units of the bound


def sensitivity_checks(study: Study) -> Iterator[tuple[str, Callable[[Rig, str], Check]]]:
    """Yield a check for each stage as it is, and for each of its objectives alone."""
    exact = varied(study, privacy={"epsilon": math.inf, "private_evaluation": False}, seed=0, voting=Voting())
    for stage in study.stages:
        where = f"stage {stage.name}, {study.model.backbone}"
        yield f"sensitivity: all objectives ({where})", partial(_training, _only(exact, stage))
        yield f"sensitivity: crafted weights ({where})", partial(_crafted, _only(exact, stage))
        for name in stage.active:
            alone = stage.model_copy(update={"objectives": {name: 1.0}, "clip_norm": _TIGHT_CLIP})
            yield f"sensitivity: {name} ({where})", partial(_training, _only(exact, alone))
    if model := study.voting.text_model:
        yield "sensitivity: text members", partial(_training, varied(exact, voting=Voting(text_model=model)))
    evaluated = varied(exact, privacy={"private_evaluation": True})
    for release in other_releases(evaluated):
        yield f"sensitivity: {release.name}", partial(_other_release, release)


def _only(study: Study, stage: Stage) -> Study:
    return varied(study, stages=(stage.model_copy(update={"rounds": _ROUNDS, "sample_rate": 1.0}),))


def _training(study: Study, rig: Rig, name: str) -> Check:
    stage_run = len(study.stage_runs()) - 1
    weights, clip_norm = nudged_weights(study, stage_run), study.stage_runs()[stage_run].stage.clip_norm

    def sums(people: Sequence[Speaker], first: int = 0) -> np.ndarray:
        probe = rig.probe(study, people)
        replies = [flat(probe.train(weights, number, stage_run)) for number in range(first, _ROUNDS)]
        if probe.site.faults and people is rig.ordinary:
            raise NoReplyError("The loss raises an error on ordinary people, so there is nothing to test.")
        return np.array(replies) * DECLARED_SIZE / clip_norm

    without = sums(rig.ordinary)
    check = _compared(rig, name, sums, without, f"over {_ROUNDS} rounds")
    memory = float(np.linalg.norm(without[-1] - sums(rig.ordinary, _ROUNDS - 1)[0]))
    if memory <= _OVER_BOUND:
        return check
    return Check(name, False, f"{check.detail} Earlier rounds changed a reply by {memory:.1e} of the bound.")


def _crafted(study: Study, rig: Rig, name: str) -> Check:
    """A coordinator may send weights so large that a last bit of rounding decides a whole gradient."""
    usual, clip_norm = nudged_weights(study), study.stages[0].clip_norm
    crafted = [{key: value * gain ** (value.ndim > 1) for key, value in usual.items()} for gain in _GAINS]

    def sums(*people: Speaker) -> np.ndarray:
        probe = rig.restarted(rig.probe(study, []), people)
        replies = [flat(probe.train(weights, number)) for number, weights in enumerate(crafted)]
        return np.array(replies) * DECLARED_SIZE / clip_norm

    newcomer, *others = rig.ordinary
    alone = sums(newcomer)
    changes = np.array([sums(other, newcomer) - sums(other) for other in others])
    moved, disturbed = (float(np.linalg.norm(change, axis=-1).max()) for change in (changes, changes - alone))
    return Check(
        name,
        moved <= 1 + _OVER_BOUND and disturbed <= _OVER_BOUND,
        f"With weights up to {max(_GAINS):,} times too large, one more participant at a real site moved "
        f"the sum by at most {moved:.4f} of the bound, and the others' part by {disturbed:.1e}.",
    )


def _other_release(release: PrivateRelease, rig: Rig, name: str) -> Check:
    study = release.study
    weights = nudged_weights(study)

    def sums(people: Sequence[Speaker]) -> np.ndarray:
        probe = rig.probe(study, people, held_out=Group.TRAINING not in release.groups)
        return flat(probe.release(release.name, weights))[None] / release.bound(study.task_names)

    return _compared(rig, name, sums, sums(rig.ordinary), "in one release")


def _compared(rig: Rig, name: str, sums: Sums, without: np.ndarray, span: str) -> Check:
    moves, others = [], []
    for extreme in rig.extremes.values():
        change = sums([extreme, *rig.ordinary]) - without
        moves.append(np.linalg.norm(change, axis=1).max())
        others.append(np.linalg.norm(change - sums([extreme]), axis=1).max())
    moved, disturbed = float(np.max(moves)), float(np.max(others))  # a NaN carries through, and fails
    detail = (
        f"One more participant ({'; '.join(rig.extremes)}) moved the sum by at most {moved:.4f} of the "
        f"bound {span}, and the others' part by {disturbed:.1e}."
    )
    if not without.any() and moved == 0:
        detail = "Nobody's data reaches the reply: this term has no gradient on the blocks that are trained."
    return Check(name, moved <= 1 + _OVER_BOUND and disturbed <= _OTHERS_MOVED, detail)
