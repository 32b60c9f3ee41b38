"""Who takes part in a run, and whose replies count in a round."""

from collections.abc import Mapping, Sequence

from sottovoce.errors import SottovoceError
from sottovoce.methods.plan import study_tasks
from sottovoce.progress import Progress
from sottovoce.server.checkpoints import Position
from sottovoce.server.messenger import Absence, Messenger
from sottovoce.strategies.replies import Expectation
from sottovoce.wire.messages import Arrays, EvaluationRequest, RoundRequest


class Panel:
    """Asks each site once, which is enough where no network lies between them."""

    def __init__(self, messenger: Messenger, progress: Progress) -> None:
        self._messenger = messenger
        self._progress = progress
        self._complaints: set[str] = set()

    def convene(self, study: str, earlier: Position | None) -> Position:
        """Call the roll for the study with this digest, and return where the run starts."""
        cards = self._messenger.roll_call(self._progress.warn)
        if earlier and earlier.cards != cards:
            raise SottovoceError("The checkpoint was made with other sites or people. Start the run afresh.")
        return earlier or Position(study=study, tasks=study_tasks(cards), cards=cards)

    def gradients(self, request: RoundRequest, expected: Mapping[str, Expectation]) -> dict[str, Arrays]:
        """Return the replies to a round that could be honest."""
        believed, faults = self._sorted_out(request, expected)
        self._complain(faults)
        if not believed:
            raise SottovoceError(
                f"No site gave a usable reply in round {request.round + 1}, so no model was made. "
                "The messages above say why."
            )
        return believed

    def evaluations(self, sites: Sequence[str], request: EvaluationRequest) -> Mapping[str, Arrays | str]:
        """Return each site's histograms, or why there are none."""
        return self._messenger.ask(sites, request)

    def reached(self, position: Position) -> None:
        """Hear that a round is done and checkpointed."""

    def _sorted_out(
        self, request: RoundRequest, expected: Mapping[str, Expectation]
    ) -> tuple[dict[str, Arrays], dict[str, Absence]]:
        believed, faults = {}, {}
        for site, reply in self._messenger.ask(list(expected), request).items():
            if isinstance(reply, Absence):
                faults[site] = reply
            elif fault := expected[site].fault(reply):
                faults[site] = Absence(fault)
            else:
                believed[site] = reply
        return believed, faults

    def _complain(self, faults: Mapping[str, str]) -> None:
        for site, fault in faults.items():
            if (complaint := f"{site} was left out of at least one round: {fault}.") not in self._complaints:
                self._complaints.add(complaint)
                self._progress.warn(complaint)
