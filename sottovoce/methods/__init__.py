"""Training objectives, one a file. Subclass ``Objective`` to add one."""

from sottovoce.methods import adversary, cohort_mean, mine, opl, smoothness, stability, task, tmae, ussd, vib  # noqa: F401
from sottovoce.methods.objective import Objective, ParticipantAudio, Person, Settings

Heard = ParticipantAudio  # its name in the first release

__all__ = ["Heard", "Objective", "ParticipantAudio", "Person", "Settings"]
