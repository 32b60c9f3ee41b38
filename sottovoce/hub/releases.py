"""Publishing a model, widening its rollout and withdrawing it."""

import io
import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from sottovoce.errors import SottovoceError
from sottovoce.hub import audit
from sottovoce.hub.fleet import device_labelled
from sottovoce.hub.overview import epsilon_in_words
from sottovoce.hub.repository import Repository
from sottovoce.hub.store import Hub
from sottovoce.protocol.devices import MAX_TARGET_BYTES, ModelRelease, require_agitation
from sottovoce.runtime.bundle import Bundle, load_bundle, read_bundle

NO_DP, SIMULATION, TRUSTED_EPSILON = "no-dp", "simulation", "trusted-epsilon"
MAX_EPSILON = 8.0
_ROUNDING = 1e-6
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
    max_epsilon: float = MAX_EPSILON,
    reinstate: bool = False,
) -> tuple[ModelRelease, bool]:
    """Sign a bundle as the next release. Return it, and whether it is new: a repeat changes nothing."""
    bundle, data = _bundle_at(path)
    stated = stated_privacy(bundle)
    caveats = _caveats(bundle, stated, max_epsilon, allowed, path)
    if refused := [caveat for caveat in caveats if caveat not in allowed]:
        raise SottovoceError(
            f"{path}: {'; and it '.join(_REASONS[caveat] for caveat in refused)}. "
            f"To send it to devices anyway, add {' '.join(f'--allow-{caveat}' for caveat in refused)}."
        )
    repository = Repository(hub)
    with hub.changing():
        offers = repository.verified_offers()
        hub.rows(
            "INSERT OR REPLACE INTO statements VALUES (?, ?, ?, ?, NULL)",
            *(bundle.digest, *stated.values()),
        )
        if same := next((offer for offer in offers if offer.digest == bundle.digest), None):
            if not same.withdrawn:
                return same, False
            if not reinstate:
                raise SottovoceError(
                    f"{path}: is release {same.number}, which was withdrawn. "
                    "If that was a mistake, add --reinstate."
                )
        new = ModelRelease(
            number=len(offers) + 1,
            digest=bundle.digest,
            encoder=bundle.encoder_digest,
            percent=percent,
            devices=_ids(hub, labels),
            caveats=caveats,
        )
        repository.offer([new, *offers], new=data)
        audit.record(hub, "published a release", detail=f"{new.number}: {epsilon_in_words(stated)}")
    return new, True


def stated_privacy(bundle: Bundle) -> dict[str, Any]:
    """Return a bundle's ``epsilon``, ``trusted_epsilon`` and ``assumption``, or ``None`` where it has none.

    A figure that rests on trust counts only if the bundle says what must be trusted.
    """
    privacy = bundle.privacy if bundle.privacy.get("guarantee") is True else {}
    epsilon, trusted = (
        float(value) if type(value) in (int, float) and 0 <= value < math.inf else None
        for value in (privacy.get("epsilon", ""), privacy.get("trusted_epsilon", ""))
    )
    assumption = privacy.get("assumption")
    if trusted is None or not (isinstance(assumption, str) and assumption.strip()):
        return {"epsilon": epsilon, "trusted_epsilon": None, "assumption": None}
    return {
        "epsilon": epsilon,
        "trusted_epsilon": trusted,
        "assumption": "".join(filter(str.isprintable, " ".join(assumption.split()))),
    }


def _caveats(
    bundle: Bundle, stated: dict[str, Any], limit: float, allowed: Collection[str], path: Path
) -> tuple[str, ...]:
    """Return why a bundle should not go to patients. Whatever it does not state counts against it."""
    plain, trusted = (
        stated[name] is not None and stated[name] <= limit + _ROUNDING
        for name in ("epsilon", "trusted_epsilon")
    )
    on_trust = not plain and trusted and TRUSTED_EPSILON in allowed
    if not (plain or on_trust or (stated["epsilon"] is None and not trusted)):
        cure = f"add --allow-{TRUSTED_EPSILON}, or " * trusted
        raise SottovoceError(
            f"{path}: is over the limit of epsilon {limit:g}. To send it to devices anyway, {cure}raise "
            f"--max-epsilon. It has {epsilon_in_words(stated)}"
        )
    faults = {
        NO_DP: not (plain or on_trust),
        SIMULATION: bundle.about.get("simulation") is not False,
        TRUSTED_EPSILON: on_trust,
    }
    return tuple(caveat for caveat, found in faults.items() if found)


def roll_out(hub: Hub, number: int, percent: int, labels: Sequence[str] = ()) -> ModelRelease:
    """Set who is offered a release. A device that already has it keeps it."""
    return _change(hub, number, percent=percent, devices=_ids(hub, labels))


def withdraw(hub: Hub, number: int) -> ModelRelease:
    """Take a release back from every device, and delete it from the hub."""
    return _change(hub, number, withdrawn=True)


def _change(hub: Hub, number: int, **changes: Any) -> ModelRelease:
    repository = Repository(hub)
    with hub.changing():
        offers = {offer.number: offer for offer in repository.verified_offers()}
        if number not in offers:
            raise SottovoceError(f"There is no release {number}. `sottovoce hub status` lists them.")
        if offers[number].withdrawn and "withdrawn" not in changes:
            raise SottovoceError(f"Release {number} was withdrawn. To send it again, publish --reinstate.")
        offers[number] = replace(offers[number], **changes)
        repository.offer(list(offers.values()))
        action = "withdrew a release" if offers[number].withdrawn else "changed a rollout"
        audit.record(hub, action, detail=str(number))
    return offers[number]


def _ids(hub: Hub, labels: Sequence[str]) -> tuple[str, ...]:
    return tuple(device_labelled(hub, label) for label in labels)


def _bundle_at(path: Path) -> tuple[Bundle, bytes]:
    load_bundle(path)  # for what it says of a wrong path
    if path.stat().st_size > MAX_TARGET_BYTES:
        raise SottovoceError(f"{path}: is over the {MAX_TARGET_BYTES // 10**6} MB that a device accepts.")
    data = path.read_bytes()
    bundle = read_bundle(io.BytesIO(data), str(path))  # the very bytes that are signed
    require_agitation(bundle.scorer.settings.task_list, path)
    return bundle, data
