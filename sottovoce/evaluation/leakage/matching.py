"""Blocks of people who are alike in label and attributes, within which membership is tested.

A model errs more on some kinds of people than on others. If those kinds are commoner among the people who
were held out, error tells the two groups apart though nothing has leaked. Blocks are made without looking at
who was held out, so shuffling membership within them is a fair test.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from sottovoce.evaluation.metadata import Metadata, Rows
from sottovoce.evaluation.metrics import Numbers, class_of, score_bands, shares_of

_SMALLEST_SPLIT = 6  # people; a smaller block would often lack a member or a non-member
_UNKNOWN, _SEVERAL = -1, -2


def matched_blocks(metadata: Metadata, rows: Rows, tasks: Sequence[str]) -> list[Rows]:
    """Return these recordings in blocks of whole people.

    A block's people have the same class in each task, and the same group in each attribute. Such a group is
    then halved, for as long as it is large enough, by mean label, age in years and site, and at
    last by lot.
    """
    people = metadata.by_person(rows)
    groups = defaultdict(list)
    for index, own in enumerate(people):
        attributes = [column[own[0]] for column in metadata.attributes.values()]
        classes = [_sole_class(metadata, task, own) for task in tasks]
        groups[(*attributes, *classes)].append(index)
    lots = np.random.default_rng(0).random((len(people), 1))
    covariates = np.hstack([covariates_of(metadata, people, tasks), _scaled(lots, 0.01)])
    blocks = [block for group in groups.values() for block in _halved(np.array(group), covariates)]
    return [np.concatenate([people[index] for index in block]) for block in blocks]


def label_groups(metadata: Metadata, tasks: Sequence[str]) -> Rows:
    """Return a number for each recording, which is the same where its labels are, or nearly so."""
    columns = []
    for name in tasks:
        task = metadata.tasks[name]
        labels = metadata.labels[name]
        known = np.nan_to_num(labels)
        groups = score_bands(task, known) if task.kind == "score" else class_of(task, known)
        columns.append(np.where(np.isnan(labels), _UNKNOWN, groups))
    return np.unique(np.column_stack(columns), axis=0, return_inverse=True)[1].ravel()


def _sole_class(metadata: Metadata, task: str, own: Rows) -> int:
    labels = metadata.labels[task][metadata.labelled(own, [task])]
    classes = np.unique(class_of(metadata.tasks[task], labels))
    if len(classes) == 1:
        return int(classes[0])
    return _SEVERAL if len(classes) else _UNKNOWN


def covariates_of(metadata: Metadata, people: Sequence[Rows], tasks: Sequence[str]) -> Numbers:
    """Return (people, covariates), scaled so that labels are matched most closely and the site least."""
    shares = np.nan_to_num(np.column_stack([shares_of(metadata.tasks[t], metadata.labels[t]) for t in tasks]))
    labels = np.array([shares[own].mean(axis=0) for own in people])
    first = [own[0] for own in people]
    years = np.nan_to_num(metadata.years[first])[:, None]
    sites = metadata.site[first][:, None] == np.unique(metadata.site)
    return np.hstack([_scaled(labels, 4), _scaled(years, 2), _scaled(sites, 0.25)])


def _scaled(columns: np.ndarray, deviation: float) -> Numbers:
    return deviation * columns / (columns.std(axis=0) + 1e-9)


def _halved(people: Rows, covariates: Numbers) -> Iterator[Rows]:
    """Split people near the median of the covariate in which they differ most, and each half again."""
    own = covariates[people]
    for column in np.argsort(-own.std(axis=0), kind="stable"):
        values = own[:, column].round(6)
        median = np.median(values)
        lower = min(values < median, values <= median, key=lambda side: abs(side.mean() - 0.5))
        if min(lower.sum(), (~lower).sum()) >= _SMALLEST_SPLIT:
            yield from _halved(people[lower], covariates)
            yield from _halved(people[~lower], covariates)
            return
    yield people
