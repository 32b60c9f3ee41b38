"""Which studies a site's operator has approved or declined. A decision holds for one coordinator.

``studies/DIGEST.json`` has ``version`` (2), ``offer``, ``approved``, ``coordinator`` and ``sha256``.
"""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path

from sottovoce.client.connection import read_connection, site_events
from sottovoce.errors import SottovoceError
from sottovoce.protocol.sites import HASH_DIGITS, StudyOffer, is_hash, printable, stored_offer
from sottovoce.resolver import parse_offered
from sottovoce.storage.formats import Format
from sottovoce.study.errors import SettingError
from sottovoce.study.schema import Study

_FORMAT = Format(version=2, cure="Remove it, and approve the study again.")


@dataclass(frozen=True, kw_only=True)
class Decision:
    """``coordinator`` is the fingerprint of the authority that made the offer."""

    offer: StudyOffer
    approved: bool
    coordinator: str
    digests: dict[str, str] = field(default_factory=dict)  # of the outside models' weights, when approved


@dataclass(frozen=True)
class Decisions:
    """The ``studies`` folder of a site."""

    site: Path

    def on(self, digest: object) -> Decision | None:
        """Return the decision on a study, as it is on disk now, if it was made for today's coordinator."""
        if not is_hash(digest):
            return None
        path = self.site / "studies" / f"{digest}.json"
        if not path.exists():
            return None
        decision = _read_decision(path)
        is_this_coordinators = decision.coordinator == read_connection(self.site).coordinator
        return decision if decision.offer.study == digest and is_this_coordinators else None

    def all(self) -> list[Decision]:
        """Return every decision."""
        found = (self.on(path.stem) for path in sorted((self.site / "studies").glob("*.json")))
        return [decision for decision in found if decision]

    def ever_made(self) -> list[Decision]:
        """Return every decision, including those for a coordinator that the site has since left."""
        return [_read_decision(path) for path in sorted((self.site / "studies").glob("*.json"))]

    def standing(self, offer: StudyOffer) -> str:
        """Say in a word or two where an offer stands."""
        decision = self.on(offer.study)
        if decision is None:
            return "awaiting approval"
        return "approved" if decision.approved else "declined"

    def record(
        self, offer: StudyOffer, *, approved: bool, digests: Mapping[str, str] | None = None, **facts: object
    ) -> None:
        """Log and store a decision. It holds from the next request."""
        decision = Decision(
            offer=offer,
            approved=approved,
            coordinator=read_connection(self.site).coordinator,
            digests=dict(digests or {}),
        )
        site_events(self.site).add("approved" if approved else "declined", study=offer.study, **facts)
        (self.site / "studies").mkdir(mode=0o700, exist_ok=True)
        _FORMAT.write(
            self.site / "studies" / f"{offer.study}.json",
            {name: value for name, value in asdict(decision).items() if value != {}},
        )


def _read_decision(path: Path) -> Decision:
    with _FORMAT.read(path) as stored:
        return Decision(offer=stored_offer(stored.pop("offer")), **stored)


def offered_study(offer: StudyOffer) -> Study:
    """Return an offer's settings, if they are what its hash stands for. Nothing that they name is opened."""
    fault = f"The study {offer.study[:HASH_DIGITS]} cannot be used"
    try:
        study = parse_offered(json.loads(offer.settings))
    except (SettingError, ValueError, RecursionError) as error:
        raise SottovoceError(
            f"{fault}: {printable(error)} Run sottovoce doctor to compare versions."
        ) from None
    if study.model.weights not in ("public", "none") and not is_hash(study.model.weights):
        raise SottovoceError(f"{fault}: it names a file on this machine. Tell the coordinator's operator.")
    if study.digest() != offer.study:
        raise SottovoceError(
            f"{fault}: its settings do not have that hash. Run sottovoce doctor to compare versions."
        )
    return study


def chosen(offers: list[StudyOffer], given: str) -> StudyOffer:
    """Return the offer whose hash was typed or pasted."""
    typed = "".join(given.lower().split()).strip("\"'`")
    if len(typed) < HASH_DIGITS:
        raise SottovoceError(
            f"{given}: give all {HASH_DIGITS} digits of the hash that sottovoce site approve shows."
        )
    for offer in offers:
        if offer.study.startswith(typed):
            return offer
    raise SottovoceError(
        f"{given}: no open study has this hash. A study that was changed has a new one. "
        "Run sottovoce site approve to read what is offered now."
    )
