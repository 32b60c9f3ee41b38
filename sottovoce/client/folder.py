"""A site's folder: the policy and the ledger of one cohort, and the site's own reports.

A report is JSON: ``version`` (1), ``study``, and under ``results`` each task's ``people`` and ``figures``.
It also has ``cohort_table``, and figures beside a model alone under ``held_out`` and ``everyone``.
"""

import os
from pathlib import Path
from typing import Any

from sottovoce.client.policy import Policy, policy_yaml, read_policy
from sottovoce.client.register import Pseudonyms, updating_register
from sottovoce.errors import SottovoceError
from sottovoce.privacy.budget import PrivacyFilter
from sottovoce.privacy.high_water_mark import default_marks
from sottovoce.privacy.ledger import Ledger, create_ledger
from sottovoce.storage.files import atomic_writer, write_atomically
from sottovoce.storage.formats import Format
from sottovoce.tasks import BUILT_IN, DataSpec

POLICY = "policy.yaml"
LEDGER = "ledger.sqlite"
REPORTS = "reports"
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
        self.pseudonyms = Pseudonyms(self.ledger.key)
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
        table = self.policy().labels
        return self.path / Path(table).expanduser() if table else None

    def usual_spec(self) -> DataSpec:
        """Return what to read when no study says: those built-in labels that the policy allows."""
        tasks = tuple(task for task in BUILT_IN.values() if task.column in self.policy().tasks)
        return DataSpec(tasks=tasks, labels=self.labels())

    def keep_report(self, study: str, report: dict[str, Any], page: bytes) -> Path:
        """Store exact results under a study's digest, and return where their page is. They stay here."""
        (self.path / REPORTS).mkdir(mode=0o700, exist_ok=True)
        path = self.path / REPORTS / f"{study[:16]}.html"
        _REPORT.write(path.with_suffix(".json"), report)
        write_atomically(path, page, private=True)
        return path


def too_few(folder: SiteFolder, people: int) -> str | None:
    """Return a warning for the operator if so many training participants are under the policy's minimum."""
    minimum = folder.policy().minimum_cohort
    if people >= minimum:
        return None
    return (
        f"There are {people} training participants, under the policy's minimum_cohort of {minimum}. In an "
        "approved study they train all the same, with the full guarantee, since a refusal would reveal how "
        "many they are. To stay out, run sottovoce site decline."
    )


def create_site_folder(
    path: Path, policy: Policy, *, holdout: float, privacy_filter: PrivacyFilter, marks: Path | None = None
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
        create_ledger(
            path / LEDGER, marks, cohort=policy.cohort, holdout=holdout, privacy_filter=privacy_filter
        )
    except SottovoceError:
        (path / POLICY).unlink()
        raise
    folder = SiteFolder(path, marks)
    with updating_register(path) as register:
        register.totals = folder.ledger.totals()
    return folder
