"""The coordinator and its sites in one process, on a Flower grid that opens no socket and needs no Ray."""

import logging
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from flwr.serverapp import Grid

from sottovoce.client import SITE_LOG
from sottovoce.client.app import client_app
from sottovoce.client.site import Site
from sottovoce.errors import SottovoceError
from sottovoce.privacy.threads import thread_pool
from sottovoce.progress import Progress
from sottovoce.protocol.flower.simulation_grids import PARTITION, InProcessGrid
from sottovoce.protocol.messages import Arrays, RoundRequest
from sottovoce.server.app import server_app
from sottovoce.server.checkpoints import NOT_KEPT, CheckpointFile
from sottovoce.server.participation import Participation, ReplyChecks, SingleAttempt
from sottovoce.server.run import Trained
from sottovoce.server.transport import Transport
from sottovoce.strategies.plan import Part
from sottovoce.strategies.releases.base import Phase
from sottovoce.study.schema import Study

OnRound = Callable[[int, int, Arrays], None]  # a stage run, a round, and the weights that it starts from


_JOINING_SECONDS = 600


def federate(
    study: Study,
    sites: Sequence[Site],
    progress: Progress,
    *,
    on_round: OnRound | None = None,
    checkpoints: CheckpointFile = NOT_KEPT,
) -> Trained:
    """Run the study's rounds through the ServerApp and the ClientApp."""

    def participation_of(grid: Grid) -> Participation:
        return SimulatedParticipation(
            grid, len(sites), progress, lambda: [s.card.name for s in sites if s.faults], on_round
        )

    results: list[Trained] = []
    clients = client_app(lambda context: sites[int(context.node_config[PARTITION])])
    with site_log_shown(progress), thread_pool(len(sites)) as spread:
        InProcessGrid(clients, len(sites), spread).serve(
            server_app(
                study, results.append, progress, checkpoints=checkpoints, participation_of=participation_of
            )
        )
    return results[0]


class SimulatedParticipation(SingleAttempt):
    """A site hides its faults from the coordinator. Here one person runs both, and wants to be told.

    ``failed`` names the sites at which a computation has failed.
    """

    def __init__(
        self,
        grid: Grid,
        sites: int,
        progress: Progress,
        failed: Callable[[], list[str]],
        on_round: OnRound | None,
    ) -> None:
        deadline = time.monotonic() + _JOINING_SECONDS
        while len(list(grid.get_node_ids())) < sites:  # Flower's own engine adds its nodes one by one
            if time.monotonic() > deadline:
                raise SottovoceError("The simulation's engine did not start its sites. Try --engine local.")
            time.sleep(0.05)
        super().__init__(Transport(grid), progress)
        self._failed, self._watch = failed, on_round

    def replies(self, part: Part, request: RoundRequest, checks: ReplyChecks) -> dict[str, Arrays]:
        """Return the replies to a round, unless a site failed in it."""
        if self._watch and part.release.phase is Phase.TRAINING:
            self._watch(request.part, request.round, request.weights)
        replies = super().replies(part, request, checks)
        self._stop_if_failed()
        return replies

    def _stop_if_failed(self) -> None:
        if failed := self._failed():
            raise SottovoceError(
                f"A computation failed at {', '.join(failed)}, so no model was made. "
                "The messages above say why."
            )


class _Notes(logging.Handler):
    def __init__(self, progress: Progress) -> None:
        super().__init__()
        self._progress = progress
        self._shown: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        text = record.getMessage()
        if record.exc_info and (error := record.exc_info[1]):
            frames = [
                f for f in traceback.extract_tb(error.__traceback__) if "torch" not in Path(f.filename).parts
            ]
            text += f" at {frames[-1].filename}, line {frames[-1].lineno}: {error}"
        if text not in self._shown:
            self._shown.add(text)
            self._progress.note(text)  # it may name a file, so it goes in no report


@contextmanager
def site_log_shown(progress: Progress) -> Iterator[None]:
    """Whoever runs a simulation is also every site's operator, so they may read the sites' log."""
    handler = _Notes(progress)
    SITE_LOG.addHandler(handler)
    SITE_LOG.propagate = False
    try:
        yield
    finally:
        SITE_LOG.removeHandler(handler)
        SITE_LOG.propagate = True
