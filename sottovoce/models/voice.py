"""The one model that every objective trains.

log-mel -> encoder -> adapter -> { trait: 64 x FP16 ; state: 32 x INT4 } -> a head a task
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from sottovoce.models.encoders.base import Backbone, Encoded
from sottovoce.models.fusion import Fusion
from sottovoce.models.heads import Adapter, Centre, StateHead, TaskHead, TraitHead
from sottovoce.models.quantize import rounded_state
from sottovoce.runtime.codes import STATE_VALUES
from sottovoce.runtime.heads import slots_by_task
from sottovoce.study.schema import ModelSettings
from sottovoce.tasks import BUILT_IN, DataSpec, Task


class Unchanged(Backbone):
    """The encoder of a text member, whose windows of one frame are embeddings already."""

    def forward(self, windows: Tensor) -> Encoded:
        """Return the frames as they are."""
        return Encoded(windows, windows[:, 0])


class VoiceModel(nn.Module):
    """An encoder with its adapter, trait head, state head and a head for each of ``tasks``.

    Those are some of the study's ``declared`` tasks, whose order gives each its place in a narrow code.
    """

    def __init__(
        self,
        encoder: Backbone,
        settings: ModelSettings,
        tasks: Sequence[str],
        declared: Sequence[Task] = DataSpec().tasks,
    ) -> None:
        super().__init__()
        self.settings = settings
        self.tasks = tuple(tasks)
        self.task_list = tuple(task for name in tasks for task in declared if task.name == name)
        outputs = sum(len(task.outputs) for task in declared)
        copies = max(1, min(settings.code_values, STATE_VALUES // outputs))
        slots = slots_by_task(range(copies * outputs), declared)
        self.encoder = encoder
        self.adapter = Adapter(settings.adapter_rank)
        self.centre = Centre()
        self.trait = TraitHead()
        self.state = StateHead(settings, {task: slots[task] for task in tasks})
        self.fusion = Fusion() if settings.fusion else None
        gains = {task: 1.0 if task in BUILT_IN else settings.head_gain for task in tasks}
        self.heads = nn.ModuleDict({task: TaskHead(settings, slots[task], gains[task]) for task in tasks})

    def unfused_state(self, adapted: Tensor) -> Tensor:
        """Return the unrounded state of each embedding or step by itself."""
        return self.state(self.centre(adapted), self.centre.gain)

    def state_of(self, adapted: Tensor, follows: Tensor) -> Tensor:
        """Return the unrounded state of some windows, fused over time if the model does that."""
        state = self.unfused_state(adapted)
        return self.fusion(state, follows, self.state.live) if self.fusion else state

    def code_of(self, state: Tensor) -> Tensor:
        """Round a state as a device will, unless the study rounds only at export."""
        qat = self.settings.state_quantization == "qat"
        return rounded_state(state, self.settings.state_bits) if qat else state

    def forward(self, windows: Tensor) -> dict[str, Tensor]:
        """Score the consecutive windows of one recording: each task's outputs, before any calibration."""
        adapted = self.adapter(self.encoder(windows).embedding)
        code = self.code_of(self.state_of(adapted, torch.arange(len(windows)) > 0))
        logits = {
            task: self.heads[task.name](code).detach().reshape(len(code), -1) for task in self.task_list
        }
        return {
            name: torch.from_numpy(column)
            for task, values in logits.items()
            for name, column in zip(task.outputs, task.scores(values.numpy()).T, strict=True)
        }
