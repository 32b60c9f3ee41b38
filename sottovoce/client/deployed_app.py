"""The ClientApp of a real site. It serves approved studies only, on a schedule, and logs each reply."""

import time
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from flwr.app import ConfigRecord, Context, Message, MessageType
from flwr.clientapp.typing import ClientAppCallable

from sottovoce.client import SITE_LOG
from sottovoce.client.app import client_app
from sottovoce.client.connection import site_events
from sottovoce.client.decisions import Decisions, offered_study
from sottovoce.client.folder import SiteFolder
from sottovoce.client.peers import announce_keys
from sottovoce.client.preparation import Preparation
from sottovoce.client.schedule import Schedule, round_allowance
from sottovoce.errors import SottovoceError
from sottovoce.protocol.messages import CONSTANTS, PACKED, Refusal, RefusedError, unpacked
from sottovoce.protocol.sites import Offer, is_hash, sha256
from sottovoce.strategies.plan import Part, plan_of
from sottovoce.study.schema import Study

if TYPE_CHECKING:
    from sottovoce.client.site import Site

_QUIET_SECONDS = 60  # after so long with no request, a newly approved study may take the open one's place
_ANNOUNCE_EVERY_SECONDS = 300


class DeployedSite:
    """Holds one study ready at a time. ``app`` answers the coordinator."""

    def __init__(self, site: Path, corpus: Path) -> None:
        self.app = client_app(self._site, mods=[self._around])
        self._folder = SiteFolder(site)
        self._corpus = corpus
        self._schedule = Schedule(self._note_overrun)
        self._preparation: Preparation | None = None
        self._begun: set[str] = set()  # the studies whose preparation this process has started
        self._request: dict[str, Any] = {}
        self._is_roll_call = False
        self._due: tuple[str, float, float] | None = None  # the work in hand, its start and its allowance
        self._last_request = -float(_QUIET_SECONDS)
        self._last_sent: dict[str, Any] = {}
        self._next_announcement = 0.0

    def while_idle(self) -> None:
        """Tell the coordinator the site's keys, and get ready for a study that has just been approved."""
        now = time.monotonic()
        if self._preparation and (
            not self._preparation.done.is_set() or now < self._last_request + _QUIET_SECONDS
        ):
            return
        try:
            if now >= self._next_announcement:
                self._next_announcement = now + _ANNOUNCE_EVERY_SECONDS
                announce_keys(self._folder)
            for decision in Decisions(self._folder.path).all():
                if decision.approved and decision.offer.study not in self._begun:
                    self._begun.add(decision.offer.study)
                    if not any(
                        charge.study == decision.offer.study for charge in self._folder.ledger.state().charges
                    ):
                        self._prepare(decision.offer)
                        return
        except SottovoceError:
            SITE_LOG.debug("Nothing could be prepared. A request will meet the same fault.", exc_info=True)

    def _around(self, message: Message, context: Context, answer: ClientAppCallable) -> Message:
        """A Flower mod. A reply that cannot be logged is not sent."""
        self._request = dict(message.content.config_records.get(CONSTANTS, ConfigRecord()))
        self._is_roll_call = message.metadata.message_type == MessageType.QUERY
        self._due = None
        try:
            reply = answer(message, context)
            self._log(reply)
        finally:
            if self._due:
                self._schedule.wait(*self._due)
        return reply

    def _site(self, context: Context) -> "Site":
        """Return the site that the request is for, if its study is approved at this moment."""
        decision = Decisions(self._folder.path).on(self._request.get("study"))
        if decision is None:
            raise RefusedError(Refusal.NOT_APPROVED, "Its study is not approved. Run sottovoce site approve.")
        if not decision.approved:
            raise RefusedError(Refusal.OUTSIDE_POLICY, "Its study was declined.")
        self._last_request = time.monotonic()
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

    def _prepared(self, offer: Offer) -> Preparation:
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

    def _prepare(self, offer: Offer) -> None:
        spec = self._folder.policy().data_spec(_study_and_plan(offer)[0], self._folder.labels())
        self._begun.add(offer.study)
        self._preparation = Preparation(self._folder, self._corpus, offer, spec, self._schedule)

    def _tasks(self, known: Sequence[str]) -> tuple[str, ...]:
        named = self._request.get("tasks")
        tasks = tuple(task for task in known if isinstance(named, list) and task in named)
        # Only arrays in one block are answered, since only those are described in the log.
        if not tasks or not (self._request.get(PACKED) or self._is_roll_call):
            raise RefusedError(Refusal.MALFORMED, "The request is malformed: it has no tasks or no arrays.")
        return tasks

    def _log(self, reply: Message) -> None:
        request = self._request
        sent = {"study": request["study"]} if is_hash(request.get("study")) else {}
        if isinstance(request.get("part"), int) and isinstance(request.get("round"), int):
            sent |= {"part": request["part"], "round": request["round"] + 1}
        sent |= _summary(reply)
        if sent != self._last_sent or "sha256" in sent:  # a roll call is repeated for as long as it waits
            site_events(self._folder.path).add("sent", **sent)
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
def _study_and_plan(offer: Offer) -> tuple[Study, list[Part]]:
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
