"""Per-person gradients in closed form, for a stage that trains only the state layer on the tasks.

A linear layer's gradient is the sum over windows of its input times the gradient at its output. So one
backward pass through the heads serves a whole batch, and every window of a person is used, where the general
path draws a sample. The result is what ``privacy.step.clipped_sum`` gives on those same windows.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from sottovoce.methods.learner import Learner, block_of
from sottovoce.methods.task import TaskLoss
from sottovoce.methods.window_samples import PersonWindows
from sottovoce.models.encoders.base import WIDTH
from sottovoce.privacy.step import add_clipped
from sottovoce.study.schema import Stage

_WINDOWS_AT_ONCE = 8192  # with padding


def has_closed_form(learner: Learner, stage: Stage) -> bool:
    """Say whether a stage can be computed here."""
    model = learner.model
    only_task = stage.active.keys() == {TaskLoss.name}
    only_state = {block_of(name) for name in learner.scales(stage)} == {"state"}
    return only_task and only_state and model.fusion is None and not model.settings.state_dropout


def closed_form_sum(
    learner: Learner, stage: Stage, tasks: Sequence[str], people: Sequence[PersonWindows], *, alone: bool
) -> Tensor:
    """Return the flat sum of one clipped gradient a person, over the weights of a site with these tasks.

    Args:
        alone: Compute each person by themselves, so that not even the rounding of their gradient can depend
            on anyone else. A real site does.
    """
    scales = learner.scales(stage, tasks)
    size = sum(int(np.prod(shape)) for shape in learner.shapes(stage, tasks).values())
    total = torch.zeros(size, dtype=torch.float64)
    for batch in ([person] for person in people) if alone else _batches_of_similar_length(people):
        gradients = person_gradients(learner, stage, batch)
        rows = [gradients[name].flatten(1).double() * scale for name, scale in scales.items()]
        add_clipped(total, torch.cat(rows, dim=1), stage.clip_norm)
    return total


@torch.enable_grad()
def person_gradients(learner: Learner, stage: Stage, people: Sequence[PersonWindows]) -> dict[str, Tensor]:
    """Return (people, *shape) for each weight of the state layer."""
    model = learner.model
    embeddings, labels = padded(people, model.tasks)
    inputs = model.centre(model.adapter(embeddings))
    values = model.state.values(inputs, model.centre.gain).requires_grad_()
    code = model.code_of(model.state.placed(values))
    objective = learner.terms[TaskLoss.name]
    assert isinstance(objective, TaskLoss)
    losses = objective.person_losses(
        model.task_list,
        logits={task: head(code) for task, head in model.heads.items()},
        labels={task: labels[task].nan_to_num() for task in model.tasks},
        known={task: (~labels[task].isnan()).float() for task in model.tasks},
    )
    (at_values,) = torch.autograd.grad(stage.active[TaskLoss.name] * losses.sum(), values)
    gradients = model.state.row_gradients(inputs * model.centre.gain, at_values)
    return {f"model.state.{name}": gradient for name, gradient in gradients.items()}


def _batches_of_similar_length(people: Sequence[PersonWindows]) -> Iterator[list[PersonWindows]]:
    batch: list[PersonWindows] = []
    for person in sorted(people, key=len):
        if batch and (len(batch) + 1) * len(person) > _WINDOWS_AT_ONCE:
            yield batch
            batch = []
        batch.append(person)
    if batch:
        yield batch


def padded(people: Sequence[PersonWindows], tasks: Sequence[str]) -> tuple[Tensor, dict[str, Tensor]]:
    """Return (people, windows, 128) embeddings and each task's (people, windows) labels, NaN for none."""
    longest = max(map(len, people))
    embeddings = np.zeros((len(people), longest, WIDTH), np.float32)
    labels = {task: np.full((len(people), longest), np.nan, np.float32) for task in tasks}
    for row, person in enumerate(people):
        embeddings[row, : len(person)] = person.all_embeddings()
        for task in tasks:
            labels[task][row, : len(person)] = person.rows[task][person.recording]
    # A copy has torch's own alignment in memory. NumPy's varies, and could change how a kernel rounds.
    return torch.tensor(embeddings), {task: torch.as_tensor(values) for task, values in labels.items()}
