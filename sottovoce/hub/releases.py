"""Publishing a model, widening its rollout and withdrawing it."""

import io
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from sottovoce.errors import SottovoceError
from sottovoce.hub.fleet import device_labelled
from sottovoce.hub.repository import Repository
from sottovoce.hub.store import Hub
from sottovoce.protocol.devices import MAX_TARGET_BYTES, Offer
from sottovoce.runtime.bundle import Bundle, load_bundle, read_bundle

NO_DP, SIMULATION = "no-dp", "simulation"
_REASONS = {
    NO_DP: "states no DP guarantee, so it may reveal the people who trained it",
    SIMULATION: "comes from a simulation, or does not say that it came from a deployment",
}


def publish(
    hub: Hub,
    path: Path,
    *,
    percent: int = 100,
    labels: Sequence[str] = (),
    allowed: Collection[str] = (),
    reinstate: bool = False,
) -> tuple[Offer, bool]:
    """Sign a bundle as the next release. Return it, and whether it is new: a repeat changes nothing."""
    bundle, data = _bundle_at(path)
    caveats = caveats_of(bundle)
    if refused := [caveat for caveat in caveats if caveat not in allowed]:
        raise SottovoceError(
            f"{path}: {'; and it '.join(_REASONS[caveat] for caveat in refused)}. "
            f"To send it to devices anyway, add {' '.join(f'--allow-{caveat}' for caveat in refused)}."
        )
    repository = Repository(hub)
    with hub.changing():
        offers = repository.verified_offers()
        if same := next((offer for offer in offers if offer.digest == bundle.digest), None):
            if not same.withdrawn:
                return same, False
            if not reinstate:
                raise SottovoceError(
                    f"{path}: is release {same.number}, which was withdrawn. "
                    "If that was a mistake, add --reinstate."
                )
        new = Offer(
            number=len(offers) + 1,
            digest=bundle.digest,
            encoder=bundle.encoder_digest,
            percent=percent,
            devices=_ids(hub, labels),
            caveats=caveats,
        )
        repository.offer([new, *offers], new=data)
    return new, True


def caveats_of(bundle: Bundle) -> tuple[str, ...]:
    """Return why a bundle should not go to patients. Whatever it does not state counts against it."""
    faults = {
        NO_DP: bundle.privacy.get("guarantee") is not True,
        SIMULATION: bundle.about.get("simulation") is not False,
    }
    return tuple(caveat for caveat, found in faults.items() if found)


def roll_out(hub: Hub, number: int, percent: int, labels: Sequence[str] = ()) -> Offer:
    """Set who is offered a release. A device that already has it keeps it."""
    return _change(hub, number, percent=percent, devices=_ids(hub, labels))


def withdraw(hub: Hub, number: int) -> Offer:
    """Take a release back from every device, and delete it from the hub."""
    return _change(hub, number, withdrawn=True)


def _change(hub: Hub, number: int, **changes: Any) -> Offer:
    repository = Repository(hub)
    with hub.changing():
        offers = {offer.number: offer for offer in repository.verified_offers()}
        if number not in offers:
            raise SottovoceError(f"There is no release {number}. `sottovoce hub status` lists them.")
        if offers[number].withdrawn and "withdrawn" not in changes:
            raise SottovoceError(f"Release {number} was withdrawn. To send it again, publish --reinstate.")
        offers[number] = replace(offers[number], **changes)
        repository.offer(list(offers.values()))
    return offers[number]


def _ids(hub: Hub, labels: Sequence[str]) -> tuple[str, ...]:
    return tuple(device_labelled(hub, label) for label in labels)


def _bundle_at(path: Path) -> tuple[Bundle, bytes]:
    load_bundle(path)  # for what it says of a wrong path
    if path.stat().st_size > MAX_TARGET_BYTES:
        raise SottovoceError(f"{path}: is over the {MAX_TARGET_BYTES // 10**6} MB that a device accepts.")
    data = path.read_bytes()
    bundle = read_bundle(io.BytesIO(data), str(path))  # the very bytes that are signed
    if "agitation" not in bundle.scorer.settings.tasks:
        raise SottovoceError(f"{path}: has no agitation head, which devices need. Train it with that task.")
    return bundle, data
