"""When a deployed study starts, goes on with a round, gives one up, or waits.

A masked round is asked of one roster, once and for all. If a member stays away, the round is given up, and
the next has its own number, roster, masks and noise. Asking the others again without that member would let
the two sums be subtracted, and every site refuses it.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from sottovoce.errors import SottovoceError
from sottovoce.protocol.messages import Arrays, Refusal, RoundRequest, SiteCard
from sottovoce.server.absence import Absence, MissingSitesError
from sottovoce.server.attendance import Attendance
from sottovoce.server.checkpoints import Checkpoint
from sottovoce.server.participation import Participation, ReplyChecks, Roster, checked_replies, roster_of
from sottovoce.server.progress import StudyProgress
from sottovoce.server.site_states import SiteState
from sottovoce.server.transport import NetworkTransport
from sottovoce.strategies.federation import least_quorum
from sottovoce.strategies.plan import Part, study_tasks
from sottovoce.study.schema import Study

T = TypeVar("T")

# Of masked rounds that one site has cost in a row:
_LOST_BEFORE_RESERVE = 2  # from then on, it is in a roster only if there is no quorum without it
_LOST_BEFORE_EXCLUSION = 3  # from then on, it is in none until the study is submitted again
_LONGEST_PAUSE_SECONDS = 20


@dataclass
class _OpenRound:
    """A round that has been asked for, and the valid replies so far."""

    request: RoundRequest
    checks: ReplyChecks
    replies: dict[str, Arrays] = field(default_factory=dict)
    spent: set[str] = field(default_factory=set)  # sites that have paid for it, and have no reply to give
    first_failure: float | None = None

    @property
    def missing(self) -> list[str]:
        return [site for site in self.checks if site not in self.replies and site not in self.spent]


class Quorum(Participation):
    """Goes on whenever enough sites are ready, and otherwise waits for them."""

    def __init__(
        self,
        transport: NetworkTransport,
        states: Callable[[], Mapping[str, SiteState]],
        progress: StudyProgress,
    ) -> None:
        self._transport = transport
        self._attendance = Attendance(transport, states, progress)
        self._progress = progress
        self._study = progress.study
        self._rules = progress.job.rules
        self._sites: list[str] = []  # those in the run's checkpoint
        self._resumes_open_round = False
        self._lost_in_a_row: Counter[str] = Counter()

    def start_run(self, study: Study, earlier: Checkpoint | None) -> Checkpoint:
        """Wait for the sites to approve and get ready. A run that goes on also takes in new sites."""
        self._transport.tasks = earlier.tasks if earlier else study.task_names
        if earlier:
            self._progress.show(earlier)
            seconds = min(self._rules.wait_seconds, self._rules.deadline_seconds)
            ready = self._keep_trying(self._returning_sites, seconds)
            cards = {card.name: card for card in [*earlier.cards, *ready]}
            self._resumes_open_round = earlier.is_open
            checkpoint = earlier
            checkpoint.cards = [cards[name] for name in sorted(cards)]
        else:
            checkpoint = self._first_checkpoint(self._keep_trying(self._first_sites))
        self._sites = [card.name for card in checkpoint.cards]
        self._progress.run_started(checkpoint)
        return checkpoint

    def roster(self, part: Part, cards: Sequence[SiteCard]) -> Roster:
        """Wait until a quorum is ready, so that nobody pays for a round that cannot be completed."""
        sites = [card.name for card in cards]
        choose = self._masked_roster if part.is_masked else self._empty_roster
        return self._keep_trying(lambda is_last: choose(sites))

    def replies(self, part: Part, request: RoundRequest, checks: ReplyChecks) -> dict[str, Arrays]:
        """Repeat the identical request, which is free, until the round is complete or given up."""
        attempt = self._masked_replies if part.is_masked else self._local_replies
        round_ = _OpenRound(request, checks)
        if self._resumes_open_round:  # it has waited already
            round_.first_failure = -math.inf
            self._resumes_open_round = False
        return self._keep_trying(partial(attempt, round_))

    def round_opened(self, checkpoint: Checkpoint) -> None:
        """Show that the sites are paying for another round."""
        self._progress.show(checkpoint)

    def round_done(self, checkpoint: Checkpoint, part: Part, sites: Sequence[str]) -> None:
        """Log and show a round that is over."""
        self._progress.round_done(checkpoint, part, sites)

    def _keep_trying(self, attempt: Callable[[bool], T], seconds: float | None = None) -> T:
        """Return the first attempt's result that does not lack sites. Each is told whether it is the last."""
        seconds = self._rules.wait_seconds if seconds is None else seconds
        started = self._progress.now()
        is_last = seconds == 0
        while True:
            try:
                return attempt(is_last)
            except MissingSitesError as missing:
                if is_last:
                    raise
                waited = self._progress.now() - started
                is_last = waited >= seconds or not self._is_worth_waiting_for(missing.absent.values())
                if not is_last:
                    self._progress.show_waiting(missing)
                    self._progress.pause(min(1 + waited / 30, _LONGEST_PAUSE_SECONDS, seconds - waited))

    def _is_worth_waiting_for(self, absences: Collection[Absence]) -> bool:
        """A study that is being finished waits only for sites that are about to be ready."""
        if self._rules.finish:
            return any(absence.is_passing for absence in absences)
        return not absences or not all(absence.is_final for absence in absences)

    def _first_sites(self, is_last: bool) -> list[SiteCard]:
        """Return the sites that are ready, once they are a quorum and every other one has said no."""
        joined = self._attendance.joined()
        roll = self._attendance.roll_call(joined, len(joined))
        needed = least_quorum(self._study, self._rules.quorum)
        is_awaited = not is_last and not all(absence.is_final for absence in roll.absent.values())
        if is_awaited or len(roll.present) < needed:
            raise MissingSitesError(roll.absent, present=len(roll.present), needed=needed)
        return [declaration.card for declaration in roll.present.values()]

    def _returning_sites(self, is_last: bool) -> list[SiteCard]:
        """Return the sites that are ready, once no other one is about to be."""
        roll = self._attendance.roll_call(self._attendance.joined(), 0)
        about_to_be_ready = {site: absence for site, absence in roll.absent.items() if absence.is_passing}
        if about_to_be_ready and not is_last:
            raise MissingSitesError(about_to_be_ready, present=len(roll.present), needed=0)
        return [declaration.card for declaration in roll.present.values()]

    def _first_checkpoint(self, cards: Sequence[SiteCard]) -> Checkpoint:
        tasks = study_tasks(self._study, cards)
        if not tasks:
            raise SottovoceError(
                "No site declares a task, so there is nothing to learn. Invite one that does."
            )
        self._transport.tasks = tasks
        in_order = sorted(cards, key=lambda card: card.name)
        return Checkpoint(study=self._study.digest(), tasks=tasks, cards=in_order)

    def _empty_roster(self, sites: Sequence[str]) -> Roster:
        needed = min(self._rules.quorum, len(sites))
        roll = self._attendance.roll_call(sites, needed)
        if len(roll.present) < needed:
            raise MissingSitesError(roll.absent, present=len(roll.present), needed=needed)
        return {}

    def _local_replies(self, round_: _OpenRound, is_last: bool) -> dict[str, Arrays]:
        """Return the replies, if they make a quorum with the sites that have spent this round."""
        needed = min(self._rules.quorum, len(round_.checks))
        answered = len(round_.replies) + len(round_.spent)
        roll = self._attendance.roll_call(round_.missing, needed - answered)
        absent = roll.absent | self._ask(round_, list(roll.present))
        answered = len(round_.replies) + len(round_.spent)
        if answered < needed:
            raise MissingSitesError(absent, present=answered, needed=needed)
        return round_.replies

    def _masked_roster(self, sites: Sequence[str]) -> Roster:
        """Return the ready sites that have pinned each other. One that keeps failing is a last resort."""
        largest = self._study.privacy.largest_roster or 0
        needed = least_quorum(self._study, min(self._rules.quorum, len(self._sites), largest))
        for most_lost in (_LOST_BEFORE_RESERVE, _LOST_BEFORE_EXCLUSION):
            unreliable = {
                site: Absence("it has cost too many rounds in a row", is_final=True)
                for site in sites
                if self._lost_in_a_row[site] >= most_lost
            }
            roll = self._attendance.roll_call([site for site in sites if site not in unreliable], needed)
            roster, unpinned = roster_of(self._study, roll.present)
            if len(roster) >= needed or not unreliable:
                break
        self._progress.note_absent(unreliable | unpinned)
        if len(roster) < needed:
            raise MissingSitesError(unreliable | roll.absent | unpinned, present=len(roster), needed=needed)
        return roster

    def _masked_replies(self, round_: _OpenRound, is_last: bool) -> dict[str, Arrays]:
        """Return every member's reply or, if the round is given up, none."""
        # While a member is known to be away, those that have not yet paid are not asked to.
        absent = self._attendance.obstacles(round_.missing)
        self._progress.note_absent(absent)
        absent = absent or self._ask(round_, round_.missing)
        if not absent:
            for site in round_.replies:
                del self._lost_in_a_row[site]
            return round_.replies
        if not round_.spent:  # otherwise it can never be completed
            self._raise_while_kept_open(round_, absent, is_last)
        # A round that every member has spent, as after a restored backup, is no site's doing.
        if round_.spent != set(round_.checks):
            self._lost_in_a_row.update(list(absent))
        for site, absence in absent.items():
            if absence.refusal is Refusal.OVER_BUDGET:  # a roll call would not show it
                self._lost_in_a_row[site] = _LOST_BEFORE_EXCLUSION
        self._progress.round_lost(absent)
        return {}

    def _raise_while_kept_open(self, round_: _OpenRound, absent: dict[str, Absence], is_last: bool) -> None:
        """Keep a round open for one more deadline, and then until the other sites make a quorum."""
        now = self._progress.now()
        if round_.first_failure is None:
            round_.first_failure = now
        has_waited = is_last or now >= round_.first_failure + self._rules.deadline_seconds
        others_absent = {}
        if has_waited or any(absence.is_final for absence in absent.values()):
            try:
                self._masked_roster([site for site in self._sites if site not in absent])
                return
            except MissingSitesError as missing:
                others_absent = missing.absent
        raise MissingSitesError(
            others_absent | absent, present=len(round_.replies), needed=len(round_.checks)
        )

    def _ask(self, round_: _OpenRound, sites: Sequence[str]) -> dict[str, Absence]:
        """Ask these sites once, keep their valid replies, and return the others."""
        absent = {}
        for site in sites:
            self._progress.note_standing(site, "working")
        checks = {site: round_.checks[site] for site in sites}
        for site, reply in checked_replies(self._transport, round_.request, checks):
            if isinstance(reply, Absence):
                absent[site] = reply
                self._attendance.forget(site)
                self._progress.note_absent({site: reply})
                if reply.refusal is Refusal.ROUND_SPENT:
                    round_.spent.add(site)
            else:
                round_.replies[site] = reply
                self._progress.note_standing(site, "replied")
        self._progress.check()  # a reply after a cancel waits at its site until the study goes on
        return absent
