"""A real site's preparation for one study, in a thread of its own and away from any request."""

import threading
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from sottovoce.audio.cache import FeatureCache
from sottovoce.client import SITE_LOG
from sottovoce.client.eligibility import refuse_if_not_allowed
from sottovoce.client.folder import SiteFolder
from sottovoce.client.health import health_fault
from sottovoce.client.schedule import Schedule, preparation_allowance
from sottovoce.client.shortfalls import read_people
from sottovoce.progress import Progress
from sottovoce.protocol.messages import Refusal, RefusedError
from sottovoce.protocol.sites import StudyOffer
from sottovoce.study.schema import Study
from sottovoce.tasks import DataSpec

if TYPE_CHECKING:  # a worker with no approved study never loads torch
    from sottovoce.client.own_report import OwnReport
    from sottovoce.client.site import Site
    from sottovoce.methods.site_data import PreparedPerson


class _Logged(Progress):
    def note(self, text: str) -> None:
        SITE_LOG.info("%s", text)

    def warn(self, text: str) -> None:
        SITE_LOG.warning("%s", text)


class Preparation:
    """Starts at once, and is ``done`` only when the schedule says so."""

    def __init__(
        self, folder: SiteFolder, corpus: Path, offer: StudyOffer, spec: DataSpec, schedule: Schedule
    ) -> None:
        self.offer = offer
        self.spec = spec
        self.done = threading.Event()
        self._folder = folder
        self._is_synthetic = False
        self._outcome: tuple[Study, list[PreparedPerson]] | Exception = RuntimeError("It is not done.")
        self._site: tuple[tuple[str, ...], Site] | None = None
        threading.Thread(target=self._run, args=(corpus, schedule), daemon=True).start()

    def site(self, tasks: Sequence[str]) -> "Site":
        """Return the site for a model with these tasks, or raise whatever stopped the preparation."""
        from sottovoce.client.prepare import real_site

        if isinstance(self._outcome, Exception):
            raise self._outcome
        if self._site is None or self._site[0] != tuple(tasks):
            study, people = self._outcome
            self._site = (tuple(tasks), real_site(study, tasks, people, self._folder))
        return self._site[1]

    def start_own_report(self) -> None:
        """Write the site's own report in the background, if the study has just been evaluated."""
        report = self._site and self._site[1].take_own_report()
        if report:
            threading.Thread(target=self._write, args=(report,)).start()

    def _write(self, report: "OwnReport") -> None:
        try:
            SITE_LOG.info("This site's own results are in %s.", report.write(is_synthetic=self._is_synthetic))
        except Exception:
            SITE_LOG.exception("The site's own report failed.")

    @property
    def has_failed(self) -> bool:
        """Whether it is done, and gave no site."""
        return self.done.is_set() and isinstance(self._outcome, Exception)

    def _run(self, corpus: Path, schedule: Schedule) -> None:
        try:
            self._outcome = self._prepare(corpus, schedule)
        except Exception as error:
            self._outcome = error
        self.done.set()

    def _prepare(self, corpus: Path, schedule: Schedule) -> tuple[Study, list["PreparedPerson"]]:
        from sottovoce.client.approval import runnable
        from sottovoce.client.prepare import prepare_people
        from sottovoce.methods.site_data import Preparer

        folder = SiteFolder(self._folder.path, self._folder.ledger.mark.folder)  # this thread's own
        study = runnable(folder.path, self.offer)
        refuse_if_not_allowed(folder, study)
        SITE_LOG.info("Getting ready for the study %r.", study.name)
        preparer = Preparer(study, [task.name for task in self.spec.tasks], FeatureCache())
        allowance = preparation_allowance(folder.policy())
        started = schedule.clock()  # nothing before this line depends on the data
        try:
            placement = read_people(folder, self.spec, corpus, _Logged(), for_study=True)
            self._is_synthetic = placement.is_synthetic
            people = prepare_people(study, preparer, placement, _Logged())
        finally:
            fault = health_fault(folder, corpus)
            schedule.wait(f"the preparation for {study.name}", started, allowance)
        if fault:  # on a full disk people are left out, so the site must begin again once there is room
            raise RefusedError(Refusal.CANNOT_WORK, fault)
        return study, people
