"""Rebuilding a ledger that is lost or out of date, or that lacks its high-water mark or its register.

Recovery may overstate what was spent, and never understates what this machine has any record of.
"""

import shutil
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from sottovoce.client.connection import site_events
from sottovoce.client.decisions import Decisions, offered_study
from sottovoce.client.folder import LEDGER, POLICY, SiteFolder
from sottovoce.client.policy import read_policy
from sottovoce.client.register import REGISTER, Pseudonyms, Register, read_register, updating_register
from sottovoce.client.withdrawal import registered_aliases
from sottovoce.corpora.text import same_text
from sottovoce.errors import SottovoceError
from sottovoce.privacy.budget import Charge, Group, PrivacyFilter
from sottovoce.privacy.chain import Event, LedgerState, Withdrawal
from sottovoce.privacy.high_water_mark import HighWaterMark, Mark, Totals
from sottovoce.privacy.ledger import Ledger, LedgerError, new_totals, rebuild_ledger, salvage_ledger
from sottovoce.storage.formats import DamagedError
from sottovoce.strategies.plan import charges_of

_USUAL_HOLDOUT = 0.2
_MARK = "the high-water mark"


@dataclass(frozen=True, kw_only=True)
class Recovered:
    """A rebuilt site.

    Args:
        sources: The files that it was rebuilt from.
        studies: The names of the studies that were charged in full.
        up_to_date: The high-water mark was there. Without it, the other files may have been old copies.
        groups_are_lost: Someone may now change groups, so each group was charged for both.
        unknown_ids: Those of the ids to withdraw that the register does not have.
    """

    folder: SiteFolder
    sources: list[str]
    studies: list[str]
    up_to_date: bool
    groups_are_lost: bool
    unknown_ids: list[str]
    old_ledger: Path | None


def recover(site: Path, marks: Path, withdrawn: Sequence[str] | None = None) -> Recovered:
    """Rebuild a site's ledger from whatever is left, with every approved study charged in full.

    Args:
        withdrawn: Ids to withdraw as well. They must be given, if only as an empty list, where no file that
            is left is sure to hold every withdrawal.
    """
    cohort = _cohort_of(site)
    register = _readable_register(site)
    _refuse_if_sound(site, marks, register)
    mark = HighWaterMark(marks, cohort).read()
    sources = _sources(site, mark, register)
    mark_lacks_withdrawals = mark is not None and mark.totals is None
    if withdrawn is None and (not sources or mark_lacks_withdrawals):
        raise SottovoceError(
            f"{site}: no record of the latest withdrawals is left. List everyone who has withdrawn in a "
            "file, one id a line, and give it with --withdrawn. If nobody has, give an empty file."
        )
    if sources:
        totals = _combined(list(sources.values()))
    else:
        totals = new_totals(cohort, _USUAL_HOLDOUT, PrivacyFilter())
    if _MARK not in sources:
        _refuse_if_an_approval_is_lost(site, totals.state)
    names, approved = _approved_charges(site)
    totals.state.charges |= approved
    groups_are_lost = not sources or (register or Register()).is_behind(totals.state)
    if groups_are_lost:
        totals.state.charges |= _on_the_other_group(totals.state.charges)
    unknown_ids = _withdraw_listed(withdrawn or (), totals, register or Register())
    _refuse_if_unexplained(site, mark, totals.state)

    old_ledger = _set_aside(site / LEDGER)
    rebuild_ledger(site / LEDGER, marks, totals, list(sources))
    folder = SiteFolder(site, marks)
    if register is None:
        (site / REGISTER).unlink()
    with updating_register(site) as rebuilt:
        rebuilt.revision = max(rebuilt.revision, totals.state.register_revision or 0)
        rebuilt.totals = folder.ledger.totals()
    site_events(site).add("recovered", sources=list(sources), studies=names)
    return Recovered(
        folder=folder,
        sources=list(sources),
        studies=names,
        up_to_date=mark is not None,
        groups_are_lost=groups_are_lost,
        unknown_ids=unknown_ids,
        old_ledger=old_ledger,
    )


def _cohort_of(site: Path) -> str:
    if not (site / POLICY).exists():
        raise SottovoceError(
            f"{site / POLICY}: is missing. Put back a copy, or write it again. It needs the cohort's exact "
            "name under cohort, a declared_size, and each rule that you had changed."
        )
    return read_policy(site / POLICY).cohort


def _readable_register(site: Path) -> Register | None:
    """Return the site's register, or ``None`` if it is damaged."""
    try:
        return read_register(site)
    except DamagedError:
        return None


def _sources(site: Path, mark: Mark | None, register: Register | None) -> dict[str, Totals]:
    """Return the totals that each remaining file holds, by the name of that file."""
    found = {
        _MARK: mark.totals if mark else None,
        LEDGER: salvage_ledger(site / LEDGER),
        REGISTER: register.totals if register else None,
    }
    sources = {name: totals for name, totals in found.items() if totals}
    if len({totals.key for totals in sources.values()}) > 1:
        raise SottovoceError(
            f"{site}: {' and '.join(sources)} do not all belong to one ledger. Put back this cohort's own."
        )
    return sources


def _refuse_if_sound(site: Path, marks: Path, register: Register | None) -> None:
    try:
        ledger = Ledger(site / LEDGER, marks)
        ledger.mask_key()
    except LedgerError:
        return
    if register is not None and not register.is_behind(ledger.state()):
        raise SottovoceError(f"{ledger.path}: is sound and up to date, so there is nothing to recover.")


def _refuse_if_an_approval_is_lost(site: Path, state: LedgerState) -> None:
    """Refuse if the event log names an approved study of which nothing else is left."""
    known = {decision.offer.study for decision in Decisions(site).ever_made()}
    known |= {charge.study for charge in state.charges}
    lost = _logged_approvals(site) - known
    if lost:
        raise SottovoceError(
            f"{site / 'studies' / min(lost)}.json: is missing, and the log says that this study was "
            "approved. Without that file or the high-water mark, its cost is unknown. Put back a copy."
        )


def _logged_approvals(site: Path) -> set[str]:
    return {event["facts"]["study"] for event in site_events(site).read() if event["kind"] == "approved"}


def _approved_charges(site: Path) -> tuple[list[str], Counter[Charge]]:
    """Return the name of each study that may ever have been approved, and all that they could have cost."""
    approved = _logged_approvals(site)
    logged_from_the_start = any(event["kind"] == "joined" for event in site_events(site).read())
    names: list[str] = []
    charges: Counter[Charge] = Counter()
    for decision in Decisions(site).ever_made():
        if decision.approved or decision.offer.study in approved or not logged_from_the_start:
            study = offered_study(decision.offer)
            names.append(study.name)
            charges |= Counter(charges_of(study))
    return names, charges


def _combined(sources: Sequence[Totals]) -> Totals:
    """Return every event that any source holds, as often as the source that has the most of it."""
    events: Counter[Event] = Counter()
    for totals in sources:
        events |= totals.state.events()
    state = LedgerState()
    for event, times in events.items():
        state.apply(event, times)
    return replace(sources[0], state=state)


def _on_the_other_group(charges: Counter[Charge]) -> Counter[Charge]:
    """Return the same charges, with the two groups swapped."""
    other = {Group.TRAINING: Group.HELD_OUT, Group.HELD_OUT: Group.TRAINING}
    return Counter({replace(charge, group=other[charge.group]): count for charge, count in charges.items()})


def _withdraw_listed(ids: Sequence[str], totals: Totals, register: Register) -> list[str]:
    """Add a withdrawal to the totals for each id, and return the ids that the register does not have."""
    unknown = []
    for id_ in map(same_text, ids):
        leaver = registered_aliases(Pseudonyms(totals.key), id_, register)
        if not register.with_alias(leaver.ids):
            unknown.append(id_)
        if totals.state.withdrawn.isdisjoint(leaver.ids):
            aliases = (*leaver.ids, *leaver.recordings)
            totals.state.apply(Withdrawal(participant=aliases[0], aliases=aliases))
    return unknown


def _refuse_if_unexplained(site: Path, mark: Mark | None, state: LedgerState) -> None:
    """Refuse to rebuild fewer entries than a mark of version 1 counts, which is all that it holds."""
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
