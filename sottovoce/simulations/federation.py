"""The coordinator and its sites, trained together in one process."""

import logging
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from flwr.serverapp import Grid

from sottovoce.client.app import client_app
from sottovoce.client.log import SITE_LOG
from sottovoce.client.site import Site
from sottovoce.errors import SottovoceError
from sottovoce.privacy.cores import cores_shared_out
from sottovoce.progress import Progress
from sottovoce.server.app import Trained, server_app
from sottovoce.server.checkpoints import NOT_KEPT, Checkpoints
from sottovoce.server.messenger import Messenger
from sottovoce.server.panel import Panel
from sottovoce.simulations.grid import PARTITION, InProcessGrid
from sottovoce.strategies.replies import Expectation
from sottovoce.study.schema import Study
from sottovoce.wire.messages import Arrays, EvaluationRequest, RoundRequest

Watch = Callable[[int, int, Arrays], None]  # a leg, a round, and the weights that it starts from

_JOINING_SECONDS = 600


def federate(
    study: Study,
    sites: Sequence[Site],
    progress: Progress,
    *,
    watch: Watch | None = None,
    checkpoints: Checkpoints = NOT_KEPT,
) -> Trained:
    """Run the study's rounds through the ServerApp and the ClientApp."""

    def panel_of(grid: Grid) -> Panel:
        return OpenPanel(grid, len(sites), progress, lambda: [s.card.name for s in sites if s.faults], watch)

    results: list[Trained] = []
    clients = client_app(lambda context: sites[int(context.node_config[PARTITION])])
    with site_log_shown(progress), cores_shared_out(len(sites)) as spread:
        InProcessGrid(clients, len(sites), spread).serve(
            server_app(study, results.append, progress, checkpoints=checkpoints, panel_of=panel_of)
        )
    return results[0]


class OpenPanel(Panel):
    """A site hides its faults from the coordinator. Here one person runs both, and wants to be told.

    ``failed`` names the sites at which a computation has failed.
    """

    def __init__(
        self, grid: Grid, sites: int, progress: Progress, failed: Callable[[], list[str]], watch: Watch | None
    ) -> None:
        deadline = time.monotonic() + _JOINING_SECONDS
        while len(list(grid.get_node_ids())) < sites:  # Flower's own engine adds its nodes one by one
            if time.monotonic() > deadline:
                raise SottovoceError("The simulation's engine did not start its sites. Try --engine local.")
            time.sleep(0.05)
        super().__init__(Messenger(grid), progress)
        self._failed, self._watch = failed, watch

    def gradients(self, request: RoundRequest, expected: Mapping[str, Expectation]) -> dict[str, Arrays]:
        """Return the replies to a round, unless a site failed in it."""
        if self._watch:
            self._watch(request.leg, request.round, request.weights)
        replies = super().gradients(request, expected)
        self._stop_if_failed()
        return replies

    def evaluations(self, sites: Sequence[str], request: EvaluationRequest) -> Mapping[str, Arrays | str]:
        """Return each site's histograms, unless a site failed to make them."""
        replies = super().evaluations(sites, request)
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
