"""Who takes part in a run, and whose replies count in a round."""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence

from sottovoce.errors import SottovoceError
from sottovoce.progress import Progress
from sottovoce.protocol.messages import Arrays, Refusal, RoundRequest, SiteCard
from sottovoce.server.checkpoints import Checkpoint
from sottovoce.server.progress import StudyProgress
from sottovoce.server.roster import Roster
from sottovoce.server.transport import Absence, NetworkTransport, Transport
from sottovoce.strategies.plan import Part, study_tasks
from sottovoce.strategies.releases.base import Phase
from sottovoce.strategies.roster import agreed_roster
from sottovoce.study.schema import Study

ReplyChecks = Mapping[str, Callable[[Arrays], str | None]]  # for each site to ask, why a reply is not honest


class Participation:
    """Asks each site once, which is enough where no network lies between them."""

    def __init__(self, transport: Transport, progress: Progress) -> None:
        self._transport = transport
        self._progress = progress
        self._complaints: set[str] = set()
        self._lost: Counter[str] = Counter()  # how many masked rounds in a row each site has cost

    def start_run(self, study: Study, earlier: Checkpoint | None) -> Checkpoint:
        """Call the roll for a study, and return where the run starts."""
        cards = self._transport.roll_call(study.task_names, self._progress.warn)
        if earlier and earlier.cards != cards:
            raise SottovoceError("The checkpoint was made with other sites or people. Start the run afresh.")
        if earlier:
            earlier.roster = {}  # these sites have new ledgers, and so new keys
        return earlier or Checkpoint(study=study.digest(), tasks=study_tasks(study, cards), cards=cards)

    def roster(self, study: Study, cards: Sequence[SiteCard]) -> dict[str, str]:
        """Return the public key of each site that is to be in the next masked round."""
        roster, left_out = self._agreed(study, [card for card in cards if not self._lost[card.name]])
        self._complain(left_out)
        return roster

    def replies(self, part: Part, request: RoundRequest, checks: ReplyChecks) -> dict[str, Arrays]:
        """Return the replies to a round that could be honest. Of a masked round that is all, or none."""
        valid_replies, faults = self._ask(request, checks)
        self._complain(faults)
        if valid_replies and faults and request.roster:
            return self._discard_round(request, faults)
        if not valid_replies and part.release.phase is Phase.TRAINING:
            raise SottovoceError(
                f"No site gave a usable reply in round {request.round + 1}, so no model was made. "
                "The messages above say why."
            )
        return valid_replies

    def round_done(self, checkpoint: Checkpoint, part: Part, sites: Sequence[str]) -> None:
        """Called after each round is checkpointed, with the sites that are in it."""

    def _agreed(self, study: Study, cards: Sequence[SiteCard]) -> tuple[dict[str, str], dict[str, str]]:
        declared, sizes = (
            {c.name: self._transport.keys[c.name] for c in cards},
            {c.name: c.size for c in cards},
        )
        return agreed_roster(declared, sizes, study.privacy.largest_roster or 0)

    def _discard_round(
        self, request: RoundRequest, faults: Mapping[str, Absence], *, blame: bool = True
    ) -> dict[str, Arrays]:
        """A late reply could still complete this sum, so the round is never asked of another roster."""
        self._lost.update(faults.keys() if blame else ())
        self._progress.warn(
            f"Round {request.round + 1} is lost, since a masked sum needs every reply. {_reasons(faults)}"
        )
        return {}

    def _ask(
        self, request: RoundRequest, checks: ReplyChecks
    ) -> tuple[dict[str, Arrays], dict[str, Absence]]:
        valid_replies, faults = {}, {}
        for site, reply in self._transport.ask(list(checks), request).items():
            if isinstance(reply, Absence):
                faults[site] = reply
            elif fault := checks[site](reply):
                faults[site] = Absence(fault)
            else:
                valid_replies[site] = reply
        return valid_replies, faults

    def _complain(self, faults: Mapping[str, str]) -> None:
        for site, fault in faults.items():
            if (complaint := f"{site} was left out of at least one round: {fault}.") not in self._complaints:
                self._complaints.add(complaint)
                self._progress.warn(complaint)


_FINAL = (Refusal.OVER_BUDGET, Refusal.OUTSIDE_POLICY)
_RECONNECT_SECONDS = 60  # after a restart, sites take up to half of this to call again
_LONGEST_PAUSE_SECONDS = 20
_MOST_LOST = 2  # masked rounds in a row that one site may cost, before it is left out of this submission
_RESUME = "Nothing is lost. Submit the study again to go on, with a lower --quorum if need be."


class Quorum(Participation):
    """Goes on with a round only when enough sites are in it, and asks again until they are."""

    def __init__(self, transport: NetworkTransport, roster: Roster, progress: StudyProgress) -> None:
        super().__init__(transport, progress)
        self._sites, self._roster, self._status, self._rules = transport, roster, progress, progress.job.rules

    def start_run(self, study: Study, earlier: Checkpoint | None) -> Checkpoint:
        """Wait for the sites to approve. A run that goes on keeps its sites, and takes in new ones."""
        self._sites.tasks = earlier.tasks if earlier else study.task_names
        if earlier:
            known = {card.name: card for card in earlier.cards}
            known |= self._roll_call(study, min(self._rules.wait_seconds, _RECONNECT_SECONDS), set(known))
            earlier.cards = [known[name] for name in sorted(known)]
        checkpoint = earlier or self._opening(study)
        self._status.run_started(checkpoint)
        return checkpoint

    def roster(self, study: Study, cards: Sequence[SiteCard]) -> dict[str, str]:
        """Wait for a quorum of sites that have pinned each other. One that is left out is called again."""
        needed, keys = (
            min(self._rules.quorum, len(cards), study.privacy.largest_roster or 0),
            self._sites.keys,
        )
        reason = f"it cost {_MOST_LOST} rounds in a row"
        dropped = {card.name: reason for card in cards if self._lost[card.name] >= _MOST_LOST}
        cards = [card for card in cards if card.name not in dropped]
        for _ in self._attempts(self._rules.wait_seconds if len(cards) >= needed else 0):
            called = [card.name for card in cards if card.name not in keys]
            answers = self._sites.cards(called, study) if called else {}
            roster, left_out = self._agreed(study, [card for card in cards if card.name in keys])
            for site in left_out:
                del keys[site]
            left_out |= dropped | {site: why for site, why in answers.items() if isinstance(why, Absence)}
            self._status.note_standings(left_out)
            if len(roster) >= needed:
                return roster
            shortfall = (
                f"The roster has {len(roster)} of the {needed} sites that it needs. {_reasons(left_out)}"
            )
            self._status.say(f"{shortfall} Asking again.")
        raise SottovoceError(f"{shortfall} {_RESUME}")

    def replies(self, part: Part, request: RoundRequest, checks: ReplyChecks) -> dict[str, Arrays]:
        """Return the usable replies, once they make a quorum with the sites that have spent this round."""
        if request.roster:
            return self._whole_roster(request, checks)
        needed, missing = min(self._rules.quorum, len(checks)), dict(checks)
        valid_replies: dict[str, Arrays] = {}
        for _ in self._attempts(self._rules.wait_seconds):
            usable, faults = self._ask(request, missing)
            self._status.check()  # a reply after a cancel waits at its site until the study goes on
            valid_replies |= usable
            self._status.note_standings(dict.fromkeys(usable, "replied") | faults, request)
            missing = {s: checks[s] for s, fault in faults.items() if fault.refusal != Refusal.ROUND_SPENT}
            if len(checks) - len(missing) >= needed:
                return valid_replies
            shortfall = (
                f"Round {request.round + 1} has {len(checks) - len(missing)} of the {needed} sites that it "
                f"needs. {_reasons(faults)}"
            )
            self._status.say(f"{shortfall} Asking again.")
        raise SottovoceError(f"{shortfall} {_RESUME}")

    def round_done(self, checkpoint: Checkpoint, part: Part, sites: Sequence[str]) -> None:
        """Log and show a finished round."""
        self._status.round_done(checkpoint, part, sites)

    def _whole_roster(self, request: RoundRequest, checks: ReplyChecks) -> dict[str, Arrays]:
        """Repeat the identical request, which is free, for one more deadline. Then go on without the round.

        While the other sites make no quorum, no later round could run, so this one is kept open.
        """
        missing, until = dict(checks), math.inf
        valid_replies: dict[str, Arrays] = {}
        for _ in self._attempts(self._rules.wait_seconds):
            usable, faults = self._ask(request, missing)
            self._status.check()
            valid_replies |= usable
            self._status.note_standings(dict.fromkeys(usable, "replied") | faults, request)
            if not faults:
                self._lost -= Counter(dict.fromkeys(valid_replies, _MOST_LOST))
                return valid_replies
            missing, refusals = {site: checks[site] for site in faults}, {f.refusal for f in faults.values()}
            dropped_out = time.monotonic() > until or not refusals.isdisjoint((*_FINAL, Refusal.BAD_ROSTER))
            if Refusal.ROUND_SPENT in refusals or (dropped_out and len(valid_replies) >= self._rules.quorum):
                break
            until = min(until, time.monotonic() + self._rules.deadline_seconds)
            shortfall = f"Round {request.round + 1} needs every site of its roster. {_reasons(faults)}"
            self._status.say(f"{shortfall} Asking again.")
        else:
            if len(valid_replies) < self._rules.quorum:
                raise SottovoceError(f"{shortfall} {_RESUME}")
        for site in faults:
            self._sites.keys.pop(site, None)
        # A round that all have spent, as after a restored backup, is no site's doing.
        return self._discard_round(request, faults, blame=bool(valid_replies))

    def _opening(self, study: Study) -> Checkpoint:
        cards = self._roll_call(study, self._rules.wait_seconds, None)
        if len(cards) < self._rules.quorum:
            absent = {site: why for site, why in self._status.standings.items() if site not in cards}
            raise SottovoceError(
                f"Too few sites: {len(cards)} ready, and the quorum is {self._rules.quorum}. "
                f"{_reasons(absent)} {_RESUME}"
            )
        if not (tasks := study_tasks(study, cards.values())):
            raise SottovoceError(
                "No site declares a task, so there is nothing to learn. Invite one that does."
            )
        if tasks != self._sites.tasks:  # the sites got ready for a model with every head
            self._sites.tasks = tasks
            self._sites.cards(list(cards), study)
        return Checkpoint(study=study.digest(), tasks=tasks, cards=[cards[name] for name in sorted(cards)])

    def _roll_call(self, study: Study, seconds: float, awaited: set[str] | None) -> dict[str, SiteCard]:
        """Ask until each awaited site is ready or has said no. By default that is every site."""
        cards: dict[str, SiteCard] = {}
        self._status.say("Calling the sites. Each first reads its recordings, which can take a while.")
        for _ in self._attempts(seconds):
            asked = [m.name for m in self._roster.members() if m.active and m.name not in cards]
            answers = self._sites.cards(asked, study)
            cards |= {site: card for site, card in answers.items() if isinstance(card, SiteCard)}
            absent = {site: why for site, why in answers.items() if isinstance(why, Absence)}
            self._status.note_standings(dict.fromkeys(cards, "ready") | absent)
            undecided = {site for site, why in absent.items() if why.refusal not in _FINAL}
            undecided = undecided if awaited is None else undecided & awaited
            if not undecided and (awaited or absent or len(cards) >= self._rules.quorum):
                break
            self._status.say(f"Waiting for {', '.join(sorted(undecided)) or 'more sites to join'}.")
        return cards

    def _attempts(self, seconds: float) -> Iterator[None]:
        """Yield at least once, and then ever less often until the time is up."""
        started = time.monotonic()
        yield
        while (waited := time.monotonic() - started) < seconds:
            self._status.pause(min(1 + waited / 10, _LONGEST_PAUSE_SECONDS, seconds - waited))
            yield


def _reasons(faults: Mapping[str, str]) -> str:
    return " ".join(f"{site}: {fault}." for site, fault in faults.items()) or "No other site has joined."
