"""Who takes part in a run, and whose replies count in a round."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence

from sottovoce.errors import SottovoceError
from sottovoce.progress import Progress
from sottovoce.protocol.messages import Arrays, RoundRequest, SiteCard
from sottovoce.server.absence import Absence, MissingSitesError, reasons
from sottovoce.server.checkpoints import Checkpoint
from sottovoce.server.transport import Declaration, Transport
from sottovoce.strategies.federation import fewest_to_share
from sottovoce.strategies.plan import Part, study_tasks
from sottovoce.strategies.releases.base import Phase
from sottovoce.strategies.roster import agreed_roster
from sottovoce.study.schema import Study

ReplyChecks = Mapping[str, Callable[[Arrays], str | None]]  # for each site to ask, why a reply is not honest
Roster = dict[str, str]  # the public key of each site in a masked round


class Participation(ABC):
    """The sites of one run. A method that finds too few of them raises ``MissingSitesError``."""

    has_lasting_ledgers = True  # so a round that was asked for stays paid for after a restart

    @abstractmethod
    def start_run(self, study: Study, earlier: Checkpoint | None) -> Checkpoint:
        """Call the roll for a study, and return where the run starts."""

    @abstractmethod
    def roster(self, part: Part, cards: Sequence[SiteCard]) -> Roster:
        """Return when a round can be asked of these sites. A round with local noise has an empty roster."""

    @abstractmethod
    def replies(self, part: Part, request: RoundRequest, checks: ReplyChecks) -> dict[str, Arrays]:
        """Return the replies to a round that could be honest. Of a masked round that is all, or none."""

    def round_opened(self, checkpoint: Checkpoint) -> None:  # noqa: B027
        """Called when a round is checkpointed as open, before any site is asked for it."""

    def round_done(self, checkpoint: Checkpoint, part: Part, sites: Sequence[str]) -> None:  # noqa: B027
        """Called after each round is checkpointed as over, with the sites that are in it."""


class SingleAttempt(Participation):
    """Asks each site once, which is enough where no network lies between them."""

    has_lasting_ledgers = False

    def __init__(self, transport: Transport, progress: Progress) -> None:
        self._transport = transport
        self._progress = progress
        self._declarations: dict[str, Declaration] = {}
        self._complaints: set[str] = set()

    def start_run(self, study: Study, earlier: Checkpoint | None) -> Checkpoint:
        """Call the roll once. A run that goes on must have the same sites."""
        declarations = self._transport.roll_call(study.task_names, self._progress.warn)
        self._declarations = {declaration.card.name: declaration for declaration in declarations}
        cards = [declaration.card for declaration in declarations]
        if earlier is None:
            return Checkpoint(study=study.digest(), tasks=study_tasks(study, cards), cards=cards)
        if earlier.cards != cards:
            raise SottovoceError("The checkpoint was made with other sites or people. Start the run afresh.")
        earlier.close_round()  # these sites have new ledgers, and so new keys
        return earlier

    def roster(self, part: Part, cards: Sequence[SiteCard]) -> Roster:
        """Return the sites that have pinned each other, less any that has cost a round."""
        if not part.is_masked:
            return {}
        study = part.release.study
        roster, left_out = roster_of(study, self._declarations)
        self._complain(left_out)
        if len(roster) < fewest_to_share(study):
            raise MissingSitesError(left_out, present=len(roster), needed=fewest_to_share(study))
        return roster

    def replies(self, part: Part, request: RoundRequest, checks: ReplyChecks) -> dict[str, Arrays]:
        """Return the valid replies to one request."""
        answers = dict(checked_replies(self._transport, request, checks))
        valid_replies = {site: reply for site, reply in answers.items() if not isinstance(reply, Absence)}
        absent = {site: reply for site, reply in answers.items() if isinstance(reply, Absence)}
        self._complain(absent)
        if not valid_replies and part.release.phase is Phase.TRAINING:
            raise SottovoceError(
                f"No site gave a usable reply in round {request.round + 1}, so no model was made. "
                "The messages above say why."
            )
        if absent and part.is_masked:
            self._progress.warn(
                f"Round {request.round + 1} is lost, since a masked sum needs every reply. {reasons(absent)}"
            )
            for site in absent:
                del self._declarations[site]
            return {}
        return valid_replies

    def _complain(self, absent: Mapping[str, Absence]) -> None:
        for site, absence in absent.items():
            complaint = f"{site} was left out of at least one round: {absence}."
            if complaint not in self._complaints:
                self._complaints.add(complaint)
                self._progress.warn(complaint)


def checked_replies(
    transport: Transport, request: RoundRequest, checks: ReplyChecks
) -> Iterator[tuple[str, Arrays | Absence]]:
    """Ask the sites in ``checks`` once. Yield each with its valid reply, or with why there is none."""
    for site, reply in transport.ask(list(checks), request):
        fault = None if isinstance(reply, Absence) else checks[site](reply)
        yield site, Absence(fault) if fault else reply


def roster_of(study: Study, declarations: Mapping[str, Declaration]) -> tuple[Roster, dict[str, Absence]]:
    """Return the sites that can be in a masked round together, and why each of the others cannot."""
    keys = {site: declaration.keys for site, declaration in declarations.items()}
    sizes = {site: declaration.card.size for site, declaration in declarations.items()}
    roster, left_out = agreed_roster(keys, sizes, study.privacy.largest_roster or 0)
    return roster, {site: Absence(reason) for site, reason in left_out.items()}
