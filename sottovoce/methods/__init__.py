"""Training objectives, one a file. Subclass ``Objective`` to add one."""

from sottovoce.methods import adversary, cohort_mean, mine, opl, smoothness, stability, task, tmae, ussd, vib  # noqa: F401
from sottovoce.methods.objective import Objective, ParticipantAudio, Person
from sottovoce.study.objectives import Settings

__all__ = ["Objective", "ParticipantAudio", "Person", "Settings"]
