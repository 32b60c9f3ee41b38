"""Why a site is not in a roll call or a round."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass

from sottovoce.errors import SottovoceError
from sottovoce.protocol.messages import Refusal


@dataclass(frozen=True)
class Absence:
    """One site's reason, in the coordinator's own words.

    Args:
        refusal: The site's own code, if it gave one.
        is_final: Asking again will not help until an operator changes something.
        is_passing: It will end soon by itself.
        is_site_state: The gateway sees when it ends, so the status need not remember it.
    """

    reason: str
    _: KW_ONLY
    refusal: Refusal | None = None
    is_final: bool = False
    is_passing: bool = False
    is_site_state: bool = False

    def __str__(self) -> str:
        return self.reason


SILENT = Absence("it did not reply in time")
OFFLINE = Absence("it is offline", is_site_state=True)
RECONNECTING = Absence("it has not called since the coordinator started", is_passing=True, is_site_state=True)

_REASONS = {
    Refusal.NOT_APPROVED: "it has not approved the study yet",
    Refusal.PREPARING: "it has approved the study, and is reading its recordings",
    Refusal.CANNOT_WORK: "it cannot work now",
}
_FINAL = (Refusal.OVER_BUDGET, Refusal.OUTSIDE_POLICY, Refusal.BAD_ROSTER)


def refused(refusal: Refusal) -> Absence:
    """Return the absence of a site that gave this code."""
    reason = _REASONS.get(refusal, f"it gave no result ({refusal.name.lower().replace('_', ' ')})")
    return Absence(
        reason,
        refusal=refusal,
        is_final=refusal in _FINAL,
        is_passing=refusal is Refusal.PREPARING,
        is_site_state=refusal in (Refusal.NOT_APPROVED, Refusal.CANNOT_WORK),
    )


def reasons(absent: Mapping[str, Absence]) -> str:
    """Return a sentence for each absent site."""
    return " ".join(f"{site}: {absence}." for site, absence in sorted(absent.items()))


class MissingSitesError(SottovoceError):
    """A run cannot take its next step without some sites that are absent.

    Args:
        present: How many sites there are for that step.
        needed: How many it needs. If there are as many, the absent ones are only being waited for.
    """

    def __init__(self, absent: Mapping[str, Absence], *, present: int, needed: int) -> None:
        super().__init__(f"There are {present} of the {needed} sites that are needed. {reasons(absent)}")
        self.absent = dict(absent)
        self.present = present
        self.needed = needed
