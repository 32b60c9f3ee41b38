"""Which sites are ready for a study's next round."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

from sottovoce.protocol.announcements import Announcement
from sottovoce.server.absence import SILENT, Absence
from sottovoce.server.progress import StudyProgress
from sottovoce.server.site_states import Condition, SiteState
from sottovoce.server.transport import Declaration, NetworkTransport

_SILENT_SITE_SECONDS = 300  # a site that hangs would otherwise hold up every round with its roll call


@dataclass
class RollCall:
    """The sites that are ready, and those that are not."""

    present: dict[str, Declaration] = field(default_factory=dict)
    absent: dict[str, Absence] = field(default_factory=dict)


class Attendance:
    """A site is ready once it has answered a roll call, until it fails or its state changes.

    Args:
        states: Returns how each site stands with the gateway now.
    """

    def __init__(
        self,
        transport: NetworkTransport,
        states: Callable[[], Mapping[str, SiteState]],
        progress: StudyProgress,
    ) -> None:
        self._transport = transport
        self._states = states
        self._progress = progress
        self._study = progress.study
        self._digest = progress.job.offer.study
        self._ready: dict[str, Declaration] = {}
        self._announced: dict[str, Announcement | None] = {}
        self._silent_at: dict[str, float] = {}

    def joined(self) -> list[str]:
        """Return every site that has joined and is not revoked."""
        return [site for site, state in self._states().items() if state.has_joined]

    def obstacles(self, sites: Collection[str]) -> dict[str, Absence]:
        """Return those of these sites that are known to be unable to answer, without asking any."""
        states = self._states()
        found = {}
        for site in sites:
            state = states.get(site, SiteState(condition=Condition.INVITED))
            obstacle = state.obstacle(self._digest)
            if obstacle:
                found[site] = obstacle
                self._silent_at.pop(site, None)  # its silence is explained
            if obstacle or state.announcement != self._announced.get(site):
                self.forget(site)
            self._announced[site] = state.announcement
        return found

    def roll_call(self, sites: Collection[str], needed: int) -> RollCall:
        """Return which of these sites are ready, after asking those of whom that is not known.

        A site that has lately been silent is asked only if fewer than ``needed`` are ready without it.
        """
        roll = RollCall(absent=self.obstacles(sites))
        unknown = [site for site in sites if site not in roll.absent and site not in self._ready]
        if sum(site in self._ready for site in sites) >= needed:
            roll.absent |= {site: SILENT for site in unknown if self._was_lately_silent(site)}
        self._progress.note_absent(roll.absent)
        asked = [site for site in unknown if site not in roll.absent]
        for site, answer in self._transport.call(asked, self._study):
            if isinstance(answer, Absence):
                roll.absent[site] = answer
                self._progress.note_absent({site: answer})
            else:
                self._ready[site] = answer
                self._progress.note_standing(site, "ready")
            if answer == SILENT:
                self._silent_at[site] = self._progress.now()
        roll.present = {site: self._ready[site] for site in sites if site in self._ready}
        return roll

    def forget(self, site: str) -> None:
        """Have a site answer a roll call before it is counted as ready again."""
        self._ready.pop(site, None)

    def _was_lately_silent(self, site: str) -> bool:
        return site in self._silent_at and self._progress.now() < self._silent_at[site] + _SILENT_SITE_SECONDS
