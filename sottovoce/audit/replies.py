"""Apart from noised values, a reply must say nothing of the cohort, and each new one must be charged."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from flwr.app import Message, MessageType

from sottovoce.audit.rig import Check, Rig, flat, nudged_weights, varied
from sottovoce.corpora.speech import Speaker
from sottovoce.protocol.messages import (
    CONSTANTS,
    PACKED,
    Refusal,
    packed,
    unpacked,
)
from sottovoce.study.schema import Study, Voting

_ROUNDS = 3
_DECLARED = {"name", "size", "tasks"}
_SOUND_REQUESTS = 5  # of those in a conversation


class _Block(NamedTuple):
    """A reply's arrays, less their values."""

    arrays: list[tuple[Any, ...]]
    is_bare: bool  # it holds no metadata or spare bytes


def content_check(study: Study, rig: Rig, name: str) -> Check:
    """Send the same messages, good and bad, to different cohorts, and compare all but the values."""
    study = _short(study)
    cohorts = [[], rig.ordinary, [*rig.ordinary, *rig.extremes.values()]]
    seen = [[_outline(reply) for reply in _conversation(study, rig, people)] for people in cohorts]
    if any(other != seen[0] for other in seen):
        return Check(name, False, "Something other than the noised values differs between cohorts.")
    if not all(_is_allowed(outline) for outline in seen[0]):
        return Check(name, False, "A reply holds more than arrays, the declared constants or a reason code.")
    if (answered := sum("error" not in outline for outline in seen[0])) != _SOUND_REQUESTS:
        return Check(name, False, f"The site answered {answered} requests, and {_SOUND_REQUESTS} were sound.")
    return Check(
        name,
        True,
        f"{len(seen[0])} replies, refusals included, are the same but for their noised values at an empty "
        "site, an ordinary one and one with extreme participants.",
    )


def retry_check(study: Study, rig: Rig, name: str) -> Check:
    """Repeat a request, before and after a restart, then ask for that round anew, and for too many."""
    study = _short(study)
    probe, weights = rig.probe(study, rig.ordinary), nudged_weights(study)
    answers = [probe.train(weights, 0), probe.train(weights, 0)]
    probe = rig.restarted(probe, rig.ordinary)
    answers.append(probe.train(weights, 0))
    distinct, charges = len({flat(answer).tobytes() for answer in answers}), probe.charges()
    others = {key: value + 1e-3 for key, value in weights.items()}
    asked = [(others, 0), *((weights, number) for number in range(1, _ROUNDS + 1))]
    given = 1 + sum(
        not probe.send(MessageType.TRAIN, sent, part=0, round=at).has_error() for sent, at in asked
    )
    return Check(
        name,
        distinct == charges == 1 and given == probe.charges() == _ROUNDS,
        f"One request, sent 3 times across a restart: distinct replies {distinct}, charges {charges}. "
        f"{len(asked) + 1} different requests against a plan of {_ROUNDS}: replies {given}, "
        f"charges {probe.charges()}.",
    )


def _short(study: Study) -> Study:
    stage = study.stages[0].model_copy(update={"rounds": _ROUNDS, "sample_rate": 1.0})
    return varied(
        study, privacy={"private_evaluation": True, "calibration": 0.1}, stages=(stage,), voting=Voting()
    )


def _conversation(study: Study, rig: Rig, people: Sequence[Speaker]) -> list[Message]:
    weights, probe = nudged_weights(study), rig.probe(study, people)
    overflowing = {name: value * 1e30 for name, value in weights.items()}
    return [
        probe.send(MessageType.QUERY),
        probe.send(MessageType.TRAIN, weights, part=0, round=0),
        probe.send(MessageType.TRAIN, overflowing, part=0, round=1),
        probe.send(MessageType.TRAIN, {}, part=0, round=2),
        probe.send(MessageType.TRAIN, weights, part=0, round=_ROUNDS),
        probe.send(MessageType.TRAIN, weights, part=0, round=2, study="another"),
        rig.probe(study, people, held_out=True).ask_release("evaluation", weights),
        probe.ask_release("calibration", weights),
    ]


def _outline(reply: Message) -> dict[str, Any]:
    if reply.has_error():
        return {"error": (reply.error.code, reply.error.reason)}
    outline: dict[str, Any] = {name: dict(record) for name, record in reply.content.items()}
    if block := outline.get(CONSTANTS, {}).get(PACKED):
        arrays = unpacked(block)
        shown = [(name, value.dtype, value.shape, np.isfinite(value).all()) for name, value in arrays.items()]
        outline[CONSTANTS][PACKED] = _Block(shown, is_bare=block == packed(arrays))
    return outline


def _is_allowed(outline: dict[str, Any]) -> bool:
    if outline.keys() == {"error"}:
        return outline["error"] in {(int(refusal), refusal.name) for refusal in Refusal}
    if outline.keys() != {CONSTANTS}:
        return False
    constants = outline[CONSTANTS]
    return constants[PACKED].is_bare if constants.keys() == {PACKED} else constants.keys() == _DECLARED
