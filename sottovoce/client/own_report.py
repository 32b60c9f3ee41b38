"""A site's exact results on its own held-out people. They stay at the site."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sottovoce.client.folder import SiteFolder
from sottovoce.evaluation.metrics import cases_of, figures, scores_of
from sottovoce.methods.site_data import PreparedPerson
from sottovoce.strategies.releases.base import SiteStep
from sottovoce.study.schema import Study
from sottovoce.tasks import Task

Scored = Sequence[tuple[PreparedPerson, list[dict[str, float]]]]


def keep_own_report(
    folder: SiteFolder, study: Study, step: SiteStep, people: Sequence[PreparedPerson]
) -> None:
    """Write the report. It depends on the data, so no error in it may decide whether there is a reply."""
    try:
        scorer = step.data.model.scorer(step.inputs)
        scored = [(person, step.data.scores(scorer, person)) for person in people]
        tasks = [task for task in scorer.settings.task_list if task.name in step.data.card.tasks]
        results = {task.name: result for task in tasks if (result := _exact_result(task, scored))}
        folder.keep_report(study.digest(), {"study": study.name, "results": results})
    except Exception:
        step.on_fault("The site's own report failed")


def _exact_result(task: Task, scored: Scored) -> dict[str, Any] | None:
    rows = []
    for person, scores in scored:
        for label, found in zip(person.labels(task.name), scores, strict=True):
            values = [found.get(name, np.nan) for name in task.outputs]
            if label is not None and np.isfinite([label, *values]).all():
                rows.append((person.participant.id, label, scores_of(task, found)))
    if not rows:
        return None
    people, labels, values = map(list, zip(*rows, strict=True))
    cases = cases_of(task, people, labels)
    return {"people": cases.people, "figures": figures(task, cases.truth, cases.pooled(values))}
