"""A site's folder: the policy and the ledger of one cohort, and the site's own reports.

A report is JSON: ``version`` (1), ``study``, and under ``results`` each task's ``people`` and ``figures``.
"""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sottovoce.audio.cache import FeatureCache
from sottovoce.client.policy import Policy, policy_yaml, read_policy
from sottovoce.corpora import bridge2ai
from sottovoce.corpora.cohort import Cohort, Participant, ReadOptions
from sottovoce.corpora.ids import id_warnings
from sottovoce.corpora.read import read_corpus
from sottovoce.corpora.tree import Tree
from sottovoce.errors import SottovoceError, UnusableAudioError
from sottovoce.privacy.budget import Filter, Group
from sottovoce.privacy.high_water_mark import default_marks
from sottovoce.privacy.ledger import Ledger, create_ledger
from sottovoce.storage.files import atomic_writer
from sottovoce.storage.formats import Format
from sottovoce.tasks import DataSpec

POLICY, LEDGER, REPORTS = "policy.yaml", "ledger.sqlite", "reports"
_REPORT = Format(version=1, cure="Put back a copy.")


class SiteFolder:
    """An existing folder, whose ledger has been verified. ``marks`` is where high-water marks are kept."""

    def __init__(self, path: Path, marks: Path | None = None) -> None:
        if not ((path / POLICY).exists() or (path / LEDGER).exists()):
            raise SottovoceError(
                f"{path}: is not a site's folder. Give one with --site, or make one with sottovoce site init."
            )
        self.path = path
        self.ledger = Ledger(path / LEDGER, marks or default_marks())
        self._policy: tuple[bytes, Policy] | None = None
        self.policy()

    def policy(self) -> Policy:
        """Return the policy as the file has it now, so that an edit holds from the next request."""
        path = self.path / POLICY
        try:
            text = path.read_bytes()
        except OSError as error:
            raise SottovoceError(
                f"{path}: cannot be read ({error.strerror}). Nothing can be released until it is put back."
            ) from error
        if self._policy is None or self._policy[0] != text:
            policy = read_policy(path)
            if policy.cohort != self.ledger.opening.cohort:
                raise SottovoceError(
                    f"{path}: is for the cohort {policy.cohort}, but the ledger beside it is for "
                    f"{self.ledger.opening.cohort}. Correct the name, or put the right ledger back."
                )
            self._policy = (text, policy)
        return self._policy[1]

    def labels(self) -> Path | None:
        """Return the table of labels that the policy names."""
        return self.path / Path(table).expanduser() if (table := self.policy().labels) else None

    def split(self, people: Iterable[Participant]) -> dict[Group, list[Participant]]:
        """Return each group's people, without those who have withdrawn."""
        withdrawn = self.ledger.book().withdrawn
        groups: dict[Group, list[Participant]] = {group: [] for group in Group}
        for person in people:
            if self.ledger.pseudonym(person.id) not in withdrawn:
                groups[self.ledger.group_of(person.id)].append(person)
        return groups

    def keep_report(self, study: str, report: dict[str, Any]) -> None:
        """Store exact results under a study's digest. They stay here."""
        (self.path / REPORTS).mkdir(mode=0o700, exist_ok=True)
        _REPORT.write(self.path / REPORTS / f"{study[:16]}.json", report)


def unconfirmed_ids(folder: SiteFolder, cohort: Cohort) -> str | None:
    """Ask about ids that a spreadsheet may have damaged, unless these very ones are confirmed."""
    code = folder.ledger.pseudonym(ascii(cohort.suspect_ids))[:12]
    if not cohort.suspect_ids or folder.policy().confirmed_ids == code:
        return None
    return "\n".join(
        [
            *id_warnings(cohort.suspect_ids)[1],
            "One person under two ids is protected less than is claimed. Correct the ids or, if each is "
            f"another person's, put this line in {folder.path / POLICY}:\nconfirmed_ids: {code}",
        ]
    )


def too_few(folder: SiteFolder, people: int) -> str | None:
    """Return a warning for the operator if so many training participants are under the policy's minimum."""
    if people >= (minimum := folder.policy().minimum_cohort):
        return None
    return (
        f"There are {people} training participants, under the policy's minimum_cohort of {minimum}. In an "
        "approved study they train all the same, with the full guarantee, since a refusal would reveal how "
        "many they are. To stay out, run sottovoce site decline."
    )


def create_site_folder(
    path: Path, policy: Policy, *, holdout: float, meter: Filter, marks: Path | None = None
) -> SiteFolder:
    """Make a new folder with this policy and an empty ledger."""
    marks = marks or default_marks()
    if os.path.lexists(path) and not (path.is_dir() and not any(path.iterdir())):
        raise SottovoceError(
            f"{path}: already exists, and a ledger is never started afresh. Choose a new folder with --site."
        )
    if marks.resolve().is_relative_to(path.resolve()):
        raise SottovoceError(
            f"{marks}: is inside the site's folder, so a restored backup would go unnoticed. "
            "Set SOTTOVOCE_STATE to a folder that is not backed up with it."
        )
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    try:
        with atomic_writer(path / POLICY, private=True) as file:
            file.write(policy_yaml(policy).encode())
        create_ledger(path / LEDGER, marks, cohort=policy.cohort, holdout=holdout, meter=meter)
    except SottovoceError:
        (path / POLICY).unlink()
        raise
    return SiteFolder(path, marks)


@dataclass(frozen=True, kw_only=True)
class Withdrawn:
    """What a withdrawal did."""

    news: bool  # false if they had withdrawn before
    entries: int  # removed from the cache
    whole_cache: bool


def every_recording(corpus: Path) -> Cohort:
    """Read all that any study may have cached: every recorded task, and no label, which may be faulty."""
    cohort = read_corpus(corpus, spec=DataSpec(tasks=()), needed=())
    if cohort.layout != "bridge2ai-voice":
        return cohort
    # Given any choice of tasks, this layout lists them all and leaves the choosing to its caller.
    spec = DataSpec(tasks=(), recorded_tasks=("any",))
    return bridge2ai.read(Tree(corpus), ReadOptions(spec, sites=None, time_corrections=False))


def withdraw(folder: SiteFolder, participant: str, cohort: Cohort | None, cache: FeatureCache) -> Withdrawn:
    """Leave someone out of every later round, and remove their cached features.

    The cache holds no ids, so their entries are found from their recordings. Without those, all of it goes.
    """
    person = _find(participant, cohort) if cohort else None
    news = folder.ledger.withdraw(participant)
    if person:
        try:
            entries, _ = cache.purge(recording.source for recording in person.recordings)
            return Withdrawn(news=news, entries=entries, whole_cache=False)
        except UnusableAudioError:
            pass
    return Withdrawn(news=news, entries=cache.purge()[0], whole_cache=True)


def _find(participant: str, cohort: Cohort) -> Participant:
    for person in cohort.participants:
        if person.id == participant:
            return person
    raise SottovoceError(
        f"The corpus has no participant {participant}, so nobody was withdrawn. Write the id as the corpus "
        f"does, such as {cohort.participants[0].id}. If their files are already gone, leave out --corpus."
    )
