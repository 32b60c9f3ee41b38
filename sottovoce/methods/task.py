"""The clinical tasks themselves."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from sottovoce.corpora.cohort import Participant
from sottovoce.methods.objective import Objective, Person, Setup
from sottovoce.privacy.step import Tensors
from sottovoce.study.objectives import TaskLossSettings
from sottovoce.study.tasks import TaskSettings
from sottovoce.tasks import AGITATION, BUILT_IN, Score, Task

_PLAIN = TaskSettings()


class TaskLoss(Objective):
    """The mean loss over a person's labelled windows, for each task. An unlabelled person adds zero."""

    name = "task"
    uses_encoder = False
    uses_steps = False
    settings_type = TaskLossSettings

    def __init__(self, settings: TaskLossSettings, setup: Setup) -> None:
        super().__init__(settings, setup)
        self._declared = setup.tasks

    def loss(self, person: Person) -> Tensor:
        """Add up the tasks' losses."""
        return self.person_losses(
            person.model.task_list, logits=person.logits, labels=person.labels, known=person.known
        )

    def person_losses(
        self, tasks: Sequence[Task], *, logits: Tensors, labels: Tensors, known: Tensors
    ) -> Tensor:
        """Return the loss of each person, where the last axis of the labels runs over their windows."""
        total = torch.zeros(())
        for task in tasks:
            declared = self._declared.get(task.name, _PLAIN)
            own_logits = logits[task.name]
            if self.settings.pooled and task.per == "person" and not isinstance(task, Score):
                own_logits = _pooled(task, own_logits, labels[task.name], known[task.name])
            errors = self._errors(task, own_logits, labels[task.name])
            if declared.class_weights:
                class_weights = _memberships(task, labels[task.name]) @ torch.tensor(declared.class_weights)
                errors = errors * class_weights
            weight = declared.weight * self._usual_weight(task)
            windows = known[task.name].sum(dim=-1).clamp(min=1)
            total = total + weight * (errors * known[task.name]).sum(dim=-1) / windows
        return total

    def preparation(self) -> None:
        """Return nothing, since every person's labels are read anyway."""

    def idle(self, people: Sequence[Participant]) -> str | None:
        """Say so if a site has no labels. It still serves the other objectives."""
        if labelled_tasks(people, tuple(self._declared or BUILT_IN)):
            return None
        return "no recording has a label"

    def _usual_weight(self, task: Task) -> float:
        if task.name in BUILT_IN:
            return getattr(self.settings, task.name)
        return self.settings.per_person if task.per == "person" else 1.0

    def _errors(self, task: Task, logits: Tensor, labels: Tensor) -> Tensor:
        """Return each window's cross-entropy. A score's share of its range is a soft label."""
        if len(task.outputs) > 1:
            return -(logits.log_softmax(dim=-1) * _memberships(task, labels)).sum(dim=-1)
        if task.name == AGITATION.name and self.settings.agitation_loss == "squared":
            return (task.from_share(logits.sigmoid() - labels)).square()
        return functional.softplus(logits) - logits * labels


def _pooled(task: Task, logits: Tensor, labels: Tensor, known: Tensor) -> Tensor:
    """Replace each window's logits by their mean over the person's windows that have the same label."""
    members = _memberships(task, labels) * known[..., None]
    outputs = logits if len(task.outputs) > 1 else logits[..., None]
    means = members.mT @ outputs / members.sum(dim=-2)[..., None].clamp(min=1)
    return (members @ means).reshape(logits.shape)


def _memberships(task: Task, labels: Tensor) -> Tensor:
    """Return (..., classes), one-hot. A task of one output has a negative class and a positive one."""
    classes = labels if len(task.outputs) > 1 else task.is_positive(task.from_share(labels))
    return (torch.as_tensor(classes)[..., None] == torch.arange(max(2, len(task.outputs)))).float()


def labelled_tasks(people: Sequence[Participant], tasks: Sequence[str]) -> tuple[str, ...]:
    """Return those of the tasks for which some recording has a label."""
    recordings = [recording for person in people for recording in person.recordings]
    return tuple(task for task in tasks if any(one.label(task) is not None for one in recordings))
