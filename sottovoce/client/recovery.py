"""Rebuilding a ledger that is lost, out of date, or without its high-water mark.

Recovery may overstate what was spent, and never understates what this machine has any record of.
"""

import shutil
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from sottovoce.client.connection import site_events
from sottovoce.client.decisions import Decisions, offered_study
from sottovoce.client.folder import LEDGER, POLICY, SiteFolder
from sottovoce.client.policy import read_policy
from sottovoce.client.register import REGISTER, Pseudonyms, read_register, updating_register
from sottovoce.errors import SottovoceError
from sottovoce.privacy.budget import Charge, Group, PrivacyFilter
from sottovoce.privacy.chain import LedgerState, Withdrawal
from sottovoce.privacy.high_water_mark import HighWaterMark, Mark, Totals
from sottovoce.privacy.ledger import Ledger, LedgerError, new_totals, rebuild_ledger, salvage_ledger
from sottovoce.strategies.plan import charges_of

_USUAL_HOLDOUT = 0.2
_MARK = "the high-water mark"


@dataclass(frozen=True, kw_only=True)
class Recovered:
    """A rebuilt site. If it is not ``up_to_date``, the files that it came from may have been old copies."""

    folder: SiteFolder
    sources: list[str]
    studies: list[str]  # the names of those that were charged in full
    up_to_date: bool
    old_ledger: Path | None


def recover(site: Path, marks: Path, withdrawn: Sequence[str] | None = None) -> Recovered:
    """Rebuild a site's ledger from whatever is left, with every approved study charged in full.

    Args:
        withdrawn: Ids to withdraw as well. They must be given, if only as an empty list, where no file that
            is left is sure to hold every withdrawal.
    """
    cohort = read_policy(site / POLICY).cohort
    _refuse_if_sound(site / LEDGER, marks)
    mark = HighWaterMark(marks, cohort).read()
    found = {
        _MARK: mark.totals if mark else None,
        LEDGER: salvage_ledger(site / LEDGER),
        REGISTER: read_register(site).totals,
    }
    sources = {name: totals for name, totals in found.items() if totals}
    if len({totals.key for totals in sources.values()}) > 1:
        raise SottovoceError(
            f"{site}: {' and '.join(sources)} do not all belong to one ledger. Put back this cohort's own."
        )
    if withdrawn is None and not (sources and (mark is None or mark.totals)):
        raise SottovoceError(
            f"{site}: no record of the latest withdrawals is left. List everyone who has withdrawn in a "
            "file, one id a line, and give it with --withdrawn. If nobody has, give an empty file."
        )
    names, approved = _approved_charges(site)
    totals = _combined(list(sources.values())) if sources else _from_nothing(cohort, approved)
    totals.state.charges |= approved
    pseudonyms = Pseudonyms(totals.key)
    for id_ in withdrawn or ():
        aliases = pseudonyms.of_ids([id_])
        if totals.state.withdrawn.isdisjoint(aliases):
            totals.state.apply(Withdrawal(participant=aliases[0], aliases=tuple(aliases)))
    _refuse_if_unexplained(site, mark, totals.state)
    old_ledger = _set_aside(site / LEDGER)
    rebuild_ledger(site / LEDGER, marks, totals, list(sources))
    folder = SiteFolder(site, marks)
    with updating_register(site) as register:
        register.totals = folder.ledger.totals()
    site_events(site).add("recovered", sources=list(sources), studies=names)
    return Recovered(
        folder=folder,
        sources=list(sources),
        studies=names,
        up_to_date=mark is not None,
        old_ledger=old_ledger,
    )


def _refuse_if_sound(ledger: Path, marks: Path) -> None:
    with suppress(LedgerError):
        Ledger(ledger, marks).mask_key()
        raise SottovoceError(f"{ledger}: is sound and up to date, so there is nothing to recover.")


def _approved_charges(site: Path) -> tuple[list[str], Counter[Charge]]:
    """Return the name of each study that may ever have been approved, and all that they could have cost."""
    events = list(site_events(site).read())
    approved = {event["facts"]["study"] for event in events if event["kind"] == "approved"}
    logged_from_the_start = any(event["kind"] == "joined" for event in events)
    names: list[str] = []
    charges: Counter[Charge] = Counter()
    for decision in Decisions(site).ever_made():
        if decision.approved or decision.offer.study in approved or not logged_from_the_start:
            study = offered_study(decision.offer)
            names.append(study.name)
            charges |= Counter(charges_of(study))
    return names, charges


def _combined(sources: Sequence[Totals]) -> Totals:
    """Return every withdrawal that any source holds, and the highest count of each charge."""
    state = LedgerState()
    for withdrawal in dict.fromkeys(one for totals in sources for one in totals.state.withdrawals):
        state.apply(withdrawal)
    for totals in sources:
        state.charges |= totals.state.charges
    return replace(sources[0], state=state)


def _from_nothing(cohort: str, approved: Counter[Charge]) -> Totals:
    """Start with a new key. It deals people into new groups, so each group pays for what both have spent."""
    totals = new_totals(cohort, _USUAL_HOLDOUT, PrivacyFilter())
    for charge, count in approved.items():
        other = Group.HELD_OUT if charge.group is Group.TRAINING else Group.TRAINING
        totals.state.apply(replace(charge, group=other), count)
    return totals


def _refuse_if_unexplained(site: Path, mark: Mark | None, state: LedgerState) -> None:
    """A mark of version 1 holds only a count of entries, which the rebuilt ledger must reach."""
    if mark is None or mark.totals:
        return
    distinct_charges = {replace(charge, group=Group.TRAINING): n for charge, n in state.charges.items()}
    explained = 1 + sum(distinct_charges.values()) + len(state.withdrawals)
    if explained < mark.entries:
        raise SottovoceError(
            f"{site}: the lost ledger had {mark.entries:,} entries, and the approvals and withdrawals here "
            f"explain only {explained:,}. Put back a later copy of {site / 'studies'}, or complete the list "
            "of withdrawals."
        )


def _set_aside(ledger: Path) -> Path | None:
    if not ledger.is_file():
        return None
    copy = ledger.with_name(f"ledger-before-{datetime.now(UTC):%Y%m%dT%H%M%S}.sqlite")
    shutil.copy2(ledger, copy)
    return copy
