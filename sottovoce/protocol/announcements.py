"""What a site tells its coordinator unasked. None of it comes from a participant's data."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from sottovoce.protocol.messages import SiteKeys, site_keys
from sottovoce.protocol.sites import is_hash

MAX_ANNOUNCEMENT_BYTES = 250_000


@dataclass(frozen=True, kw_only=True)
class Announcement:
    """A site's standing. No guarantee rests on it, since the site checks each request for itself.

    Args:
        keys: Its public key and those that it has pinned. With no peer pinned, both are empty.
        decisions: By digest, whether its operator has approved or declined each study.
        can_work: Whether it could answer a round now. Only its service can tell, so commands give ``None``.
    """

    keys: SiteKeys
    decisions: Mapping[str, bool] = field(default_factory=dict)
    can_work: bool | None = None

    def as_json(self) -> dict[str, Any]:
        """Return it as it is sent and stored."""
        return {
            "key": self.keys.key,
            "peers": list(self.keys.peers),
            "decisions": dict(self.decisions),
            "can_work": self.can_work,
        }

    @classmethod
    def from_json(cls, given: object) -> Self:
        """Read what ``as_json`` gave, or raise ``ValueError``."""
        if not isinstance(given, dict) or not isinstance(given.get("decisions"), dict):
            raise ValueError("not an announcement")
        decisions = given["decisions"]
        if not all(is_hash(study) and isinstance(approved, bool) for study, approved in decisions.items()):
            raise ValueError("a decision is malformed")
        can_work = given.get("can_work")
        if not isinstance(can_work, bool | None):
            raise ValueError("can_work is malformed")
        return cls(keys=site_keys(given), decisions=decisions, can_work=can_work)
