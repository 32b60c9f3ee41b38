"""The clinical tasks themselves."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from sottovoce.corpora.cohort import Participant
from sottovoce.methods.objective import Objective, Person, Settings, Setup, masked_mean
from sottovoce.study.section import Weight
from sottovoce.study.tasks import TaskSettings
from sottovoce.tasks import AGITATION, BUILT_IN, Task

_PLAIN = TaskSettings()
# A task that starts from nothing gains more from filling the clip norm than depression's does.
_WEIGHTS = {"recording": 1.0, "person": 0.11}


class TaskLossSettings(Settings):
    """The built-in tasks' weights, and the loss for agitation: MP-IB uses the squared error."""

    agitation: Weight = 1.0
    # Small enough that the gradient mostly escapes clipping. Clipped, a near miss and a gross one would
    # pull equally hard, and the head would rank people well but put its threshold anywhere.
    depression: Weight = 0.04
    agitation_loss: Literal["cross-entropy", "squared"] = "cross-entropy"


class TaskLoss(Objective):
    """The mean loss over a person's labelled windows, for each task. An unlabelled person adds zero."""

    name = "task"
    uses_encoder = False
    settings_type = TaskLossSettings

    def __init__(self, settings: TaskLossSettings, setup: Setup) -> None:
        super().__init__(settings, setup)
        self._declared = setup.tasks

    def loss(self, person: Person) -> Tensor:
        """Add up the tasks' losses."""
        total = torch.zeros(())
        for task in person.model.task_list:
            logits, labels = person.logits[task.name], person.labels[task.name]
            declared, errors = self._declared.get(task.name, _PLAIN), self._errors(task, logits, labels)
            if declared.class_weights:
                errors = errors * (_memberships(task, labels) @ torch.tensor(declared.class_weights))
            usual = getattr(self.settings, task.name) if task.name in BUILT_IN else _WEIGHTS[task.per]
            total = total + declared.weight * usual * masked_mean(errors, person.known[task.name])
        return total

    def idle(self, people: Sequence[Participant]) -> str | None:
        """A site without labels still serves the other objectives."""
        return (
            None if labelled_tasks(people, tuple(self._declared or BUILT_IN)) else "no recording has a label"
        )

    def _errors(self, task: Task, logits: Tensor, labels: Tensor) -> Tensor:
        """Cross-entropy, with a score's share of its range as a soft label."""
        if len(task.outputs) > 1:
            return -(logits.log_softmax(dim=-1) * _memberships(task, labels)).sum(dim=-1)
        if task.name == AGITATION.name and self.settings.agitation_loss == "squared":
            return (task.from_share(logits.sigmoid() - labels)).square()
        return functional.softplus(logits) - logits * labels


def _memberships(task: Task, labels: Tensor) -> Tensor:
    """Return (windows, classes), one-hot. A task of one output has a negative class and a positive one."""
    classes = labels if len(task.outputs) > 1 else task.is_positive(task.from_share(labels))
    return (torch.as_tensor(classes)[:, None] == torch.arange(max(2, len(task.outputs)))).float()


def labelled_tasks(people: Sequence[Participant], tasks: Sequence[str]) -> tuple[str, ...]:
    """Return those of the tasks for which some recording has a label."""
    return tuple(t for t in tasks if any(r.label(t) is not None for p in people for r in p.recordings))
