"""The ClientApp of a real site: it serves approved studies only, and logs everything that it sends."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from flwr.app import ConfigRecord, Context, Message, MessageType
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import ClientAppCallable

from sottovoce.client import SITE_LOG
from sottovoce.client.app import client_app
from sottovoce.client.connection import site_events
from sottovoce.client.decisions import Decisions, offered_study
from sottovoce.client.folder import SiteFolder
from sottovoce.progress import Progress
from sottovoce.protocol.messages import CONSTANTS, PACKED, Refusal, RefusedError, unpacked
from sottovoce.protocol.sites import Offer, is_hash, sha256

if TYPE_CHECKING:
    from sottovoce.client.site import Site


def deployed_app(site: Path, corpus: Path) -> ClientApp:
    """Return the app for a site's folder and its corpus."""
    deployed = _DeployedSite(SiteFolder(site), corpus)
    return client_app(deployed.site, mods=[deployed.around])


class _DeployedSite:
    def __init__(self, folder: SiteFolder, corpus: Path) -> None:
        self._folder, self._corpus = folder, corpus
        self._asked: dict[str, Any] = {}
        self._roll_call = False
        self._open: tuple[object, Site] | None = None  # one study at a time is held ready
        self._last_sent: dict[str, Any] = {}

    def around(self, message: Message, context: Context, answer: ClientAppCallable) -> Message:
        """A Flower mod. A reply that cannot be logged is not sent."""
        self._asked = asked = dict(message.content.config_records.get(CONSTANTS, ConfigRecord()))
        self._roll_call = message.metadata.message_type == MessageType.QUERY
        reply = answer(message, context)
        sent = {"study": asked["study"]} if is_hash(asked.get("study")) else {}
        if isinstance(stage_run := asked.get("leg"), int) and isinstance(number := asked.get("round"), int):
            sent |= {"leg": stage_run, "round": number + 1}
        sent |= _summary(reply)
        if sent != self._last_sent or "sha256" in sent:  # a roll call is repeated for as long as it waits
            site_events(self._folder.path).add("sent", **sent)
        self._last_sent = sent
        return reply

    def site(self, context: Context) -> "Site":
        """Return the site that the request is for, if its study is approved at this moment."""
        decision = Decisions(self._folder.path).on(self._asked.get("study"))
        if decision is None:
            raise RefusedError(Refusal.NOT_APPROVED, "Its study is not approved. Run sottovoce site approve.")
        if not decision.approved:
            raise RefusedError(Refusal.OUTSIDE_POLICY, "Its study was declined.")
        study = offered_study(decision.offer)
        tasks = self._tasks(study.task_names)
        wanted = (decision.offer, tasks, self._folder.policy().data_spec(study, self._folder.labels()))
        if self._open is None or self._open[0] != wanted:
            self._open = None  # so that two are never in memory
            self._open = (wanted, self._opened(decision.offer, tasks))
        return self._open[1]

    def _tasks(self, known: Sequence[str]) -> tuple[str, ...]:
        named = self._asked.get("tasks")
        tasks = tuple(task for task in known if isinstance(named, list) and task in named)
        # Only arrays in one block are answered, since only those are described in the log.
        if not tasks or not (self._asked.get(PACKED) or self._roll_call):
            raise RefusedError(Refusal.MALFORMED, "The request is malformed: it has no tasks or no arrays.")
        return tasks

    def _opened(self, offer: Offer, tasks: Sequence[str]) -> "Site":
        from sottovoce.client.approval import runnable
        from sottovoce.client.prepare import open_site, read_for

        if not set(self._folder.policy().card(offered_study(offer)).tasks) <= set(tasks):
            raise RefusedError(Refusal.OUTSIDE_POLICY, "Its model began without one of this site's tasks.")
        study = runnable(self._folder.path, offer)
        SITE_LOG.info("Getting ready for the study %r.", study.name)
        cohort = read_for(self._folder, study, self._corpus, log := _Logged())
        return open_site(self._folder, study, tasks, cohort, log)


class _Logged(Progress):
    def note(self, text: str) -> None:
        SITE_LOG.info("%s", text)

    def warn(self, text: str) -> None:
        SITE_LOG.warning("%s", text)


def _summary(reply: Message) -> dict[str, Any]:
    if reply.has_error():
        return {"refusal": reply.error.reason}
    constants = dict(reply.content.config_records.get(CONSTANTS, ConfigRecord()))
    if isinstance(block := constants.get(PACKED), bytes):
        return {"values": sum(array.size for array in unpacked(block).values()), "sha256": sha256(block)}
    return {"declared": constants}
