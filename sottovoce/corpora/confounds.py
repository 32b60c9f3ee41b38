"""Labels that can teach nothing, and labels that something other than the voice predicts."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from operator import methodcaller

import numpy as np

from sottovoce.corpora.cohort import Cohort, Participant
from sottovoce.corpora.labels import is_built_in
from sottovoce.corpora.text import shown
from sottovoce.tasks import Classes, DataSpec, Task

_EXPLAINS = 0.15  # the share of a label's variance between people above which a predictor is a shortcut
_LEAST_F_RATIO = 4.0  # and how far that must stand above chance
_LEAST_BETWEEN_PEOPLE = 0.1  # of a label's whole variance; under this, knowing the person says little

Traits = Mapping[str, Callable[[Participant], Hashable]]  # by name, what gives a person's group or None


def label_warnings(cohorts: Sequence[Cohort], traits: Traits | None = None) -> list[str]:
    """Warn of each task's faults. The warnings name nobody, but come from true counts.

    Args:
        traits: More to test as confounds, beside the site, age, sex and the study's attributes.
    """
    if sum(len(cohort.participants) for cohort in cohorts) == 1:
        return ["There is only one person, so a model can learn nothing that holds for anyone else."]
    spec, people = cohorts[0].spec, [person for cohort in cohorts for person in cohort.participants]
    traits = {**_traits(spec), **(traits or {})}
    return [warning for task in spec.tasks for warning in _task_warnings(cohorts, task, traits)] + [
        f"Fewer than two classes of {attribute.name} occur, so it can be neither hidden nor attacked."
        for attribute in spec.attributes
        if len({person.attribute(attribute.name) for person in people} - {None}) < 2
    ]


def confound_warnings(cohorts: Sequence[Cohort]) -> list[str]:
    """Return only the warnings that a site or an attribute predicts a label."""
    spec = cohorts[0].spec
    labelled = [(task, _labelled(cohorts, task)) for task in spec.tasks]
    return [
        warning for task, people in labelled if people for warning in _confounds(people, task, _traits(spec))
    ]


def warning_opening(task: str, confound: str) -> str:
    """Return how the warning of a confound begins, by which a report finds it."""
    return (
        f"The site alone predicts {task}:" if confound == "site" else f"{task} is confounded with {confound},"
    )


def _traits(spec: DataSpec) -> Traits:
    declared = {attribute.name: methodcaller("attribute", attribute.name) for attribute in spec.attributes}
    return {"sex": lambda person: person.sex, **declared}


def _labelled(cohorts: Sequence[Cohort], task: Task) -> list[tuple[str, Participant, list[float]]]:
    return [(c.name, p, labels) for c in cohorts for p in c.participants if (labels := p.labels(task.name))]


def _task_warnings(cohorts: Sequence[Cohort], task: Task, traits: Traits) -> Iterator[str]:
    people = _labelled(cohorts, task)
    seen = {label for *_, labels in people for label in labels}
    if not people:
        if not is_built_in(task):
            yield f"No recording has a label for {task.name}, so nothing can be learnt of it."
    elif len(people) == 1:
        yield f"Only one person has a label for {task.name}, so nothing can be learnt of it."
    elif len(seen) == 1:
        yield f"Every label of {task.name} is the same, so nothing can be learnt of it."
    else:
        if isinstance(task, Classes) and (empty := [c for n, c in enumerate(task.classes) if n not in seen]):
            yield f"No recording has {task.name} {' or '.join(map(shown, empty))}, so that cannot be learnt."
        yield from _confounds(people, task, traits)


def _confounds(
    people: list[tuple[str, Participant, list[float]]], task: Task, traits: Traits
) -> Iterator[str]:
    targets = [
        np.eye(len(task.classes))[np.array(labels, int)] if isinstance(task, Classes) else np.c_[labels]
        for *_, labels in people
    ]
    means = np.array([target.mean(0) for target in targets])
    if (share := _explained_by_group(means, [(corpus, p.site) for corpus, p, _ in people])) >= _EXPLAINS:
        yield (
            f"{warning_opening(task.name, 'site')} it explains {share:.0%} of the variance between people. "
            "A model can score well by recognising a site's microphone, so judge it within each site."
        )
    between = means.var(0).sum()
    if between < _LEAST_BETWEEN_PEOPLE * (between + np.mean([target.var(0).sum() for target in targets])):
        return
    shares = {
        "age": _explained_by_age(means, np.array([p.age for _, p, _ in people], float)),
        **{
            name: _explained_by_group(means, [trait(p) for _, p, _ in people])
            for name, trait in traits.items()
        },
    }
    for name, share in shares.items():
        if share >= _EXPLAINS:
            yield (
                f"{warning_opening(task.name, name)} which alone explains {share:.0%} of its variance "
                f"between people. A model can score well by hearing {name}, so judge it among people who are "
                "alike in that."
            )


def _explained_by_group(means: np.ndarray, groups: Sequence[Hashable]) -> float:
    """People whose group is ``None`` are left out."""
    members: dict[Hashable, list[int]] = defaultdict(list)
    for person, group in enumerate(groups):
        members[group].append(person)
    members.pop(None, None)
    residual = sum(means[rows].var(0).sum() * len(rows) for rows in members.values())
    return _explained(means[[row for rows in members.values() for row in rows]], residual, len(members))


def _explained_by_age(means: np.ndarray, ages: np.ndarray) -> float:
    """Fit a parabola, since patients may be both the youngest and the oldest."""
    means, ages = means[np.isfinite(ages)], ages[np.isfinite(ages)]
    if len(set(ages)) < 2:
        return 0.0
    design = np.vander((ages - ages.mean()) / ages.std(), 3)
    weights, _, rank, _ = np.linalg.lstsq(design, means, rcond=None)
    return _explained(means, float(np.sum((means - design @ weights) ** 2)), int(rank))


def _explained(means: np.ndarray, residual: float, parameters: int) -> float:
    """Return the adjusted R-squared of a fit; 0 where it could be chance."""
    people = len(means)
    if not 1 < parameters < people or (total := float(means.var(0).sum()) * people) < 1e-12:
        return 0.0
    noise = residual / (people - parameters)
    if (total - residual) / (parameters - 1) < _LEAST_F_RATIO * noise:
        return 0.0
    return 1 - noise / (total / (people - 1))
