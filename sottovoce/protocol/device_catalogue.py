"""The list of a hub's releases. It is a TUF target, so who is offered what is signed as a model is."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass

from sottovoce.errors import SottovoceError
from sottovoce.protocol.devices import DIGEST

CATALOGUE = "catalogue.json"
MAX_TARGET_BYTES = 64_000_000
_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Offer:
    """One release. It goes to ``percent`` of the devices, and to those named in ``devices``."""

    number: int
    digest: str
    encoder: str
    percent: int
    devices: tuple[str, ...] = ()
    withdrawn: bool = False
    caveats: tuple[str, ...] = ()  # what the operator overrode to publish it

    @property
    def target(self) -> str:
        """The bundle's name among the TUF targets."""
        return f"{self.number}.sottovoce"

    def reaches(self, device: str) -> bool:
        """Say whether the rollout includes a device. Widening it never drops one.

        The draw differs from model to model, so the same wearers do not always go first.
        """
        draw = int.from_bytes(hashlib.sha256(f"{self.digest} {device}".encode()).digest()[:8]) % 100
        return not self.withdrawn and (draw < self.percent or device in self.devices)


def catalogue_bytes(offers: Sequence[Offer]) -> bytes:
    """Return the file."""
    return json.dumps({"version": _VERSION, "releases": [asdict(offer) for offer in offers]}).encode()


def read_catalogue(data: bytes) -> list[Offer]:
    """Return the releases, newest first."""
    try:
        fields = json.loads(data)
        if fields["version"] > _VERSION:
            raise SottovoceError("The list of releases was written by a newer Sottovoce. Upgrade this one.")
        offers = [
            Offer(**one | {"devices": tuple(one["devices"]), "caveats": tuple(one["caveats"])})
            for one in fields["releases"]
        ]
        if not all(DIGEST.fullmatch(offer.digest) for offer in offers):  # a digest names a file
            raise ValueError("not a digest")
        return sorted(offers, key=lambda offer: -offer.number)
    except (ValueError, KeyError, TypeError) as error:
        raise SottovoceError("The list of releases is signed, but cannot be read.") from error
