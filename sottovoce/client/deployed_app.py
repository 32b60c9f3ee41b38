"""The ClientApp of a real site. It serves approved studies only, on a schedule, and logs each reply."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from flwr.app import ConfigRecord, Context, Error, Message, MessageType
from flwr.clientapp.typing import ClientAppCallable

from sottovoce.client import SITE_LOG
from sottovoce.client.announcing import Announcer
from sottovoce.client.app import client_app
from sottovoce.client.connection import site_events
from sottovoce.client.decisions import Decisions, offered_study
from sottovoce.client.folder import SiteFolder
from sottovoce.client.preparation import Preparation
from sottovoce.client.schedule import Schedule, round_allowance
from sottovoce.errors import SottovoceError
from sottovoce.protocol.messages import CONSTANTS, PACKED, Refusal, RefusedError, unpacked
from sottovoce.protocol.sites import StudyOffer, is_hash, sha256
from sottovoce.strategies.plan import Part, plan_of
from sottovoce.study.schema import Study

if TYPE_CHECKING:
    from sottovoce.client.site import Site


class DeployedSite:
    """Holds one study ready at a time, and starts to prepare it when the coordinator calls the roll."""

    def __init__(self, site: Path, corpus: Path) -> None:
        self.app = client_app(self._site, mods=[self._around])
        self._folder = SiteFolder(site)
        self.announcer = Announcer(self._folder, corpus)
        self._corpus = corpus
        self._schedule = Schedule(self._note_overrun)
        self._preparation: Preparation | None = None
        self._request: dict[str, Any] = {}
        self._is_roll_call = False
        self._due: tuple[str, float, float] | None = None  # the work in hand, its start and its allowance
        self._last_sent: dict[str, Any] = {}

    def answer(self, message: Message, context: Context) -> Message:
        """Return the reply to a message. Whatever goes wrong, it holds no more than a fixed code."""
        try:
            return self.app(message, context)
        except Exception:  # such as a kind of message that the app does not have
            SITE_LOG.exception("A message could not be answered")
            return Message(Error(int(Refusal.SITE_ERROR), Refusal.SITE_ERROR.name), reply_to=message)

    def while_idle(self) -> None:
        """Do what no reply should wait for."""
        self.announcer.update_if_due()
        if self._preparation:
            self._preparation.start_own_report()

    def _around(self, message: Message, context: Context, answer: ClientAppCallable) -> Message:
        """Log each reply and hold it until its time, as a Flower mod."""
        self._request = dict(message.content.config_records.get(CONSTANTS, ConfigRecord()))
        self._is_roll_call = message.metadata.message_type == MessageType.QUERY
        self._due = None
        try:
            reply = answer(message, context)
            self._log(reply)
        finally:
            if self._due:
                self._schedule.wait(*self._due)
        if not self._is_roll_call:
            self.announcer.update()  # so that the coordinator hears of a fault before it chooses a roster
        return reply

    def _site(self, context: Context) -> "Site":
        """Return the site that the request is for, if its study is approved at this moment."""
        decision = Decisions(self._folder.path).on(self._request.get("study"))
        if decision is None:
            raise RefusedError(Refusal.NOT_APPROVED, "Its study is not approved. Run sottovoce site approve.")
        if not decision.approved:
            raise RefusedError(Refusal.OUTSIDE_POLICY, "Its study was declined.")
        if self._is_roll_call:
            self._refuse_if_unable()
        study, plan = _study_and_plan(decision.offer)
        tasks = self._tasks(study.task_names)
        if not set(self._folder.policy().card(study).tasks) <= set(tasks):
            raise RefusedError(Refusal.OUTSIDE_POLICY, "Its model began without one of this site's tasks.")
        site = self._prepared(decision.offer).site(tasks)
        part = self._request.get("part")
        if not self._is_roll_call and isinstance(part, int) and part in range(len(plan)):
            release = plan[part].release
            allowance = round_allowance(study, release, self._folder.policy())
            self._due = (f"{release.label} in {study.name}", self._schedule.clock(), allowance)
        return site

    def _refuse_if_unable(self) -> None:
        """Stay out of rosters while the machine has a fault. A round that is under way is still tried."""
        self.announcer.update()
        if self.announcer.fault:
            raise RefusedError(Refusal.CANNOT_WORK, self.announcer.fault)

    def _prepared(self, offer: StudyOffer) -> Preparation:
        """Return a finished preparation. A round waits for it, and a roll call is told to ask again."""
        while True:
            preparation = self._preparation
            spec = self._folder.policy().data_spec(_study_and_plan(offer)[0], self._folder.labels())
            is_wanted = preparation is not None and (preparation.offer, preparation.spec) == (offer, spec)
            if preparation is None or (preparation.done.is_set() and not is_wanted):
                self._prepare(offer)
            elif preparation.done.is_set():
                if preparation.has_failed:
                    self._preparation = None  # so that the next request tries again
                return preparation
            elif self._is_roll_call:
                raise RefusedError(Refusal.PREPARING, "The site is still getting ready for its study.")
            else:
                preparation.done.wait()

    def _prepare(self, offer: StudyOffer) -> None:
        spec = self._folder.policy().data_spec(_study_and_plan(offer)[0], self._folder.labels())
        self._preparation = Preparation(self._folder, self._corpus, offer, spec, self._schedule)

    def _tasks(self, known: Sequence[str]) -> tuple[str, ...]:
        named = self._request.get("tasks")
        tasks = tuple(task for task in known if isinstance(named, list) and task in named)
        # Only arrays in one block are answered, since only those are described in the log.
        if not tasks or not (self._request.get(PACKED) or self._is_roll_call):
            raise RefusedError(Refusal.MALFORMED, "The request is malformed: it has no tasks or no arrays.")
        return tasks

    def _log(self, reply: Message) -> None:
        """Log a reply. One that cannot be logged is not sent, unless it is only a refusal's code."""
        request = self._request
        sent = {"study": request["study"]} if is_hash(request.get("study")) else {}
        if isinstance(request.get("part"), int) and isinstance(request.get("round"), int):
            sent |= {"part": request["part"], "round": request["round"] + 1}
        sent |= _summary(reply)
        if sent == self._last_sent and "sha256" not in sent:  # a roll call is repeated while it waits
            return
        try:
            site_events(self._folder.path).add("sent", **sent)
        except (SottovoceError, OSError):
            if not reply.has_error():
                raise
        self._last_sent = sent

    def _note_overrun(self, work: str, factor: int) -> None:
        SITE_LOG.warning(
            "The site overran its reply schedule in %s, which the coordinator can tell. To stay within it, "
            "multiply reply_time_scale in the policy by %d or more.",
            work,
            factor,
        )
        site_events(self._folder.path).add("overran", work=work, factor=factor)


@lru_cache(maxsize=4)
def _study_and_plan(offer: StudyOffer) -> tuple[Study, list[Part]]:
    study = offered_study(offer)
    return study, plan_of(study)


def _summary(reply: Message) -> dict[str, Any]:
    if reply.has_error():
        return {"refusal": reply.error.reason}
    constants = dict(reply.content.config_records.get(CONSTANTS, ConfigRecord()))
    block = constants.get(PACKED)
    if isinstance(block, bytes):
        return {"values": sum(array.size for array in unpacked(block).values()), "sha256": sha256(block)}
    return {"declared": constants}
