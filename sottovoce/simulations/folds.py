"""Cross-validation: who is tested by which run of the study.

Unlike a held-out set, a person's fold depends on the other people. That is sound because a fold's model is
only measured, and never leaves the run.
"""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from sottovoce.corpora.exclusions import label_name
from sottovoce.corpora.speech import Speaker
from sottovoce.errors import SottovoceError
from sottovoce.simulations.partition import Enrolled, draw
from sottovoce.study.schema import Study

Folds = int | Literal["site"]

MOST_FOLDS = 20
_PARTS_OF_A_SITE = 5


@dataclass(frozen=True, eq=False)
class Fold:
    """One run of the study, and the people on whom it is tested.

    Args:
        sites: Each site that trains, with its training people.
        parts: The tested people. A site's own baselines score each part after learning from all its other
            people, so a site that is left out whole comes in several parts.
    """

    name: str
    sites: list[Enrolled]
    parts: list[list[Speaker]]


def checked_folds(folds: object) -> Folds:
    """Return a number of folds or ``site``, as a command or a caller gave it."""
    text = str(folds).strip().lower()
    if text == "site":
        return "site"
    if text.isdecimal() and len(text) < 9 and 2 <= int(text) <= MOST_FOLDS:
        return int(text)
    raise SottovoceError(f"folds: is {text[:40]}. Give a number from 2 to {MOST_FOLDS}, or the word site.")


def folds_of(sites: Sequence[Enrolled], folds: Folds, study: Study) -> list[Fold]:
    """Split sites whose people all train."""
    occupied = [site for site in sites if site.training]
    if folds == "site":
        return _by_site(occupied, study)
    people = sum(len(site.training) for site in occupied)
    if people < folds:
        raise SottovoceError(f"There are more folds ({folds}) than people ({people}). Give fewer folds.")
    parts = _stratified(occupied, folds, study)
    return [Fold(str(number), _without(sites, part), [part]) for number, part in enumerate(parts, 1)]


def _by_site(sites: Sequence[Enrolled], study: Study) -> list[Fold]:
    fewest = study.privacy.colluders + 3 if study.privacy.shares_noise else 2
    if len(sites) < fewest:
        shared = " that share the noise" if study.privacy.shares_noise else ""
        raise SottovoceError(
            f"Leaving out one site at a time needs {fewest} sites{shared}, and there are {len(sites)}. "
            "Give a number of folds instead."
        )
    return [
        Fold(
            name=left_out.name,
            sites=[site for site in sites if site is not left_out],
            parts=[part for part in _stratified([left_out], _PARTS_OF_A_SITE, study) if part],
        )
        for left_out in sites
    ]


def _stratified(sites: Sequence[Enrolled], count: int, study: Study) -> list[list[Speaker]]:
    """Deal people out in turn, in order of label and then of site, so that each part gets its share."""
    people = [(site.name, speaker) for site in sites for speaker in site.training]
    people.sort(key=lambda one: (_labels(one[1], study), one[0], draw(one[1].participant, "fold", study)))
    parts: list[list[Speaker]] = [[] for _ in range(count)]
    for part, (_, speaker) in zip(itertools.cycle(parts), people):
        part.append(speaker)
    return parts


def _labels(speaker: Speaker, study: Study) -> list[str]:
    """Return the person's commonest label for each task."""
    found = []
    for task in study.task_list:
        names = Counter(label_name(task, label) for label in speaker.participant.labels(task.name))
        found.append(max(sorted(names), key=names.__getitem__, default=""))
    return found


def _without(sites: Sequence[Enrolled], tested: Sequence[Speaker]) -> list[Enrolled]:
    gone = set(map(id, tested))
    return [replace(site, training=[one for one in site.training if id(one) not in gone]) for site in sites]
