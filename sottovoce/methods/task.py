"""The clinical tasks themselves."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from sottovoce.corpora.cohort import Participant
from sottovoce.methods.objective import Objective, Person, Settings, masked_mean
from sottovoce.study.schema import Weight
from sottovoce.tasks import TASK_RANGES, TASKS


class TaskSettings(Settings):
    """Each task's weight, and the loss for agitation: MP-IB uses the squared error."""

    agitation: Weight = 1.0
    # Small enough that the gradient mostly escapes clipping. Clipped, a near miss and a gross one would
    # pull equally hard, and the head would rank people well but put its threshold anywhere.
    depression: Weight = 0.04
    agitation_loss: Literal["cross-entropy", "squared"] = "cross-entropy"


class Task(Objective):
    """The mean loss over a person's labelled windows, for each task. An unlabelled person adds zero."""

    name = "task"
    uses_encoder = False
    settings_type = TaskSettings

    def loss(self, person: Person) -> Tensor:
        """Add up the tasks' losses."""
        total = torch.zeros(())
        for task, logits in person.logits.items():
            if task == "agitation" and self.settings.agitation_loss == "squared":
                errors = ((logits.sigmoid() - person.labels[task]) * TASK_RANGES[task]).square()
            else:
                errors = functional.softplus(logits) - logits * person.labels[task]
            total = total + getattr(self.settings, task) * masked_mean(errors, person.known[task])
        return total

    def idle(self, people: Sequence[Participant]) -> str | None:
        """A site without labels still serves the other objectives."""
        return None if labelled_tasks(people) else "no recording has a label"


def labelled_tasks(people: Sequence[Participant]) -> tuple[str, ...]:
    """Return the tasks for which some recording has a label."""
    return tuple(t for t in TASKS if any(getattr(r, t) is not None for p in people for r in p.recordings))
