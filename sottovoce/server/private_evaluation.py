"""From the sites' noised histograms to a result for each task."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from sottovoce.evaluation.histograms import SHAPE, private_figures
from sottovoce.protocol.messages import Arrays, SiteCard, array_fault
from sottovoce.strategies.plan import evaluation_mechanism, study_tasks
from sottovoce.study.schema import Study

_HELD_OUT_OVER_DECLARED = 20  # a site may hold out nine people in ten, and have more than it declared
_NOISE_DEVIATIONS = 8


def believed_histograms(
    study: Study, cards: Sequence[SiteCard], replies: Mapping[str, Arrays | str], warn: Callable[[str], None]
) -> Arrays:
    """Return the histograms that could be honest, each under its task, a slash and its site."""
    believed: Arrays = {}
    for card in (card for card in cards if card.name in replies):
        reply = replies[card.name]
        if fault := reply if isinstance(reply, str) else _fault(reply, card, _noise(study, card)):
            warn(f"{card.name} was left out of the private evaluation: {fault}.")
        elif not isinstance(reply, str):
            believed |= {f"{task}/{card.name}": counts for task, counts in reply.items()}
    return believed


def private_results(study: Study, cards: Sequence[SiteCard], histograms: Arrays) -> dict[str, Any]:
    """Add up each task's histograms, and return its figures."""
    results = {}
    for task in study_tasks(cards):
        if sites := [card for card in cards if f"{task}/{card.name}" in histograms]:
            counts = np.array([histograms[f"{task}/{card.name}"] for card in sites], np.float64).sum(axis=0)
            noise = math.hypot(*(_noise(study, card) for card in sites))
            results[task] = {"sites": [card.name for card in sites], **private_figures(counts, noise)}
    return results


def _noise(study: Study, card: SiteCard) -> float:
    mechanism = evaluation_mechanism(study, card)
    return mechanism.noise_multiplier * mechanism.clip_norm


def _fault(reply: Arrays, card: SiteCard, noise: float) -> str | None:
    if fault := array_fault(reply, dict.fromkeys(card.tasks, SHAPE)):
        return fault
    counts, slack = np.array(list(reply.values())), _NOISE_DEVIATIONS * noise
    possible = counts.min() >= -slack and counts.max() <= _HELD_OUT_OVER_DECLARED * card.size + slack
    return None if possible else "its counts are beyond what its size and noise can explain"
