"""Every member of a study's model. The coordinator and each site build the same one from the study."""

from collections.abc import Sequence

import numpy as np

from sottovoce.evaluation.calibration import calibration_array, with_calibration
from sottovoce.methods.build import build_learners
from sottovoce.models.encoders.base import WIDTH
from sottovoce.models.export import device_scorer
from sottovoce.models.public import study_weights
from sottovoce.models.voice import VoiceModel
from sottovoce.protocol.messages import Arrays, of_member, under
from sottovoce.runtime.scorer import Scorer
from sottovoce.study.schema import Study


class Ensemble:
    """The speech members and then any text members, each with a head for every one of ``tasks``."""

    width = WIDTH

    def __init__(self, study: Study, tasks: Sequence[str]) -> None:
        self.study = study
        self.tasks = tuple(tasks)
        self.learners = build_learners(study, tasks)
        self.task_list = self.learners[0].model.task_list
        self._starts = [
            learner.arrays(study.stages_of(member), centred=bool(study.privacy.centring))
            for member, learner in enumerate(self.learners)
        ]

    @property
    def speech(self) -> list[VoiceModel]:
        """The models that go in a bundle."""
        return [learner.model for learner in self.learners[: self.study.voting.seeds]]

    @property
    def text(self) -> list[VoiceModel]:
        """The models that read transcripts."""
        return [learner.model for learner in self.learners[self.study.voting.seeds :]]

    def public_array(self, name: str) -> np.ndarray | None:
        """Return a fact about the encoder's embeddings that its public weights hold, if they do."""
        tensor = study_weights(self.study).tensors.get(name)
        return None if tensor is None else tensor.double().numpy()

    def start_of(self, member: int) -> Arrays:
        """Return the starting value of each weight of a member that the study can change."""
        return dict(self._starts[member])

    def speech_weights(self, changed: Arrays, *, calibrated: bool) -> Arrays:
        """Return all that a site needs to score people, given the weights that have changed so far."""
        weights: Arrays = {}
        for member in range(self.study.voting.seeds):
            weights |= of_member(member, self.start_of(member))
        if calibrated:
            for task in self.tasks:
                weights |= calibration_array(task, None)
        return {name: changed.get(name, start) for name, start in weights.items()}

    def load(self, weights: Arrays) -> None:
        """Take these weights and calibrations, and keep all other weights."""
        for member, learner in enumerate(self.learners):
            learner.load(under(member, weights))
            learner.model.task_list = tuple(with_calibration(task, weights) for task in self.task_list)

    def scorer(self, weights: Arrays) -> Scorer:
        """Return what a device would run with these weights."""
        self.load(weights)
        return device_scorer(self.study, self.speech)
