"""The coordinator and its sites, trained together in one process."""

import logging
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from flwr.app import Message, MessageType

from sottovoce.client.app import client_app
from sottovoce.client.site import SITE_LOG, Site
from sottovoce.errors import SottovoceError
from sottovoce.progress import Progress
from sottovoce.server.app import Trained, server_app
from sottovoce.simulations.grid import PARTITION, InProcessGrid
from sottovoce.study.schema import Study
from sottovoce.wire.messages import ARRAYS, CONSTANTS, Arrays

Watch = Callable[[int, int, Arrays], None]  # a leg, a round, and the weights that it starts from


def federate(
    study: Study, sites: Sequence[Site], progress: Progress, *, watch: Watch | None = None
) -> Trained:
    """Run the study's rounds through the ServerApp and the ClientApp."""
    results: list[Trained] = []
    with site_log_shown(progress):
        _WatchedGrid(sites, watch).serve(server_app(study, results.append, progress))
    return results[0]


class _WatchedGrid(InProcessGrid):
    """A site hides its faults from the coordinator. Here one person runs both, and wants to be told."""

    def __init__(self, sites: Sequence[Site], watch: Watch | None) -> None:
        super().__init__(client_app(lambda context: sites[int(context.node_config[PARTITION])]), len(sites))
        self._sites = sites
        self._watch = watch

    def push_messages(self, messages: Iterable[Message]) -> Sequence[str]:
        messages = list(messages)
        if self._watch and messages and messages[0].metadata.message_type == MessageType.TRAIN:
            content = messages[0].content
            place: Any = content.config_records[CONSTANTS]
            weights = {name: array.numpy() for name, array in content.array_records[ARRAYS].items()}
            self._watch(place["leg"], place["round"], weights)
        return super().push_messages(messages)

    def pull_messages(self, message_ids: Iterable[str]) -> Sequence[Message]:
        if failed := [site.card.name for site in self._sites if site.faults]:
            raise SottovoceError(
                f"A computation failed at {', '.join(failed)}, so no model was made. "
                "The messages above say why."
            )
        return super().pull_messages(message_ids)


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
