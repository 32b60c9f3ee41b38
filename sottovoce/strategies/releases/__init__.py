"""The kinds of private release. Each is one file, listed here."""

from sottovoce.strategies.releases.base import PrivateRelease
from sottovoce.strategies.releases.calibration import Calibration
from sottovoce.strategies.releases.centring import Centring
from sottovoce.strategies.releases.cohort_table import CohortTable
from sottovoce.strategies.releases.evaluation import Evaluation
from sottovoce.strategies.releases.gradients import Gradients
from sottovoce.strategies.releases.site_counts import SiteCounts
from sottovoce.strategies.releases.sound_types import SoundTypes

# Ledgers number a study's releases in this order, so a new kind goes at the end.
KINDS: tuple[type[PrivateRelease], ...] = (
    Gradients,
    Calibration,
    Evaluation,
    Centring,
    SiteCounts,
    CohortTable,
    SoundTypes,
)
