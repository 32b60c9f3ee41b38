"""Publishing a model, widening its rollout and withdrawing it."""

import io
import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from sottovoce.errors import SottovoceError
from sottovoce.hub import audit, wearers
from sottovoce.hub.database import Hub
from sottovoce.hub.repository import Repository
from sottovoce.protocol.devices import MAX_TARGET_BYTES, ModelRelease, require_agitation
from sottovoce.runtime.bundle import Bundle, load_bundle, read_bundle

NO_DP, SIMULATION, TRUSTED_EPSILON = "no-dp", "simulation", "trusted-epsilon"
MAX_EPSILON = 8.0
_ROUNDING = 1e-6
_REASONS = {
    NO_DP: "states no DP guarantee, so it may reveal the people who trained it",
    SIMULATION: "comes from a simulation, or does not say that it came from a deployment",
}


class StatedPrivacy(NamedTuple):
    """What a bundle says of its own privacy, with ``None`` for whatever it does not say."""

    epsilon: float | None = None
    trusted_epsilon: float | None = None
    assumption: str | None = None

    def __str__(self) -> str:
        """Write the epsilon. One that rests on trust stands beside the other, with its assumption."""
        plain = "no epsilon on record" if self.epsilon is None else f"epsilon {_rounded_up(self.epsilon):g}"
        if self.trusted_epsilon is None:
            return plain
        trusted = _rounded_up(self.trusted_epsilon)
        return f"{plain} with no trust, or {trusted:g} if this holds: {self.assumption}"


def privacy_of(hub: Hub, release: ModelRelease) -> StatedPrivacy:
    """Return what a release's bundle stated when it was published."""
    query = "SELECT epsilon, trusted_epsilon, assumption FROM statements WHERE digest = ?"
    return StatedPrivacy(*hub.row(query, release.digest) or ())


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
        releases = repository.verified_releases()
        hub.change(
            "INSERT OR REPLACE INTO statements VALUES (?, ?, ?, ?, NULL)",
            *(bundle.digest, *stated),
        )
        if same := next((release for release in releases if release.digest == bundle.digest), None):
            if not same.withdrawn:
                return same, False
            if not reinstate:
                raise SottovoceError(
                    f"{path}: is release {same.number}, which was withdrawn. "
                    "If that was a mistake, add --reinstate."
                )
        new = ModelRelease(
            number=len(releases) + 1,
            digest=bundle.digest,
            encoder=bundle.encoder_digest,
            percent=percent,
            devices=_ids(hub, labels),
            caveats=caveats,
        )
        repository.sign_catalogue([new, *releases], new=data)
        audit.record(hub, "published a release", detail=f"{new.number}: {stated}")
    return new, True


def stated_privacy(bundle: Bundle) -> StatedPrivacy:
    """Read a bundle's claims. A figure that rests on trust counts only if it says what must be trusted."""
    privacy = bundle.privacy if bundle.privacy.get("guarantee") is True else {}
    epsilon, trusted = (
        float(value) if type(value) in (int, float) and 0 <= value < math.inf else None
        for value in (privacy.get("epsilon", ""), privacy.get("trusted_epsilon", ""))
    )
    assumption = privacy.get("assumption")
    if trusted is None or not (isinstance(assumption, str) and assumption.strip()):
        return StatedPrivacy(epsilon)
    return StatedPrivacy(epsilon, trusted, "".join(filter(str.isprintable, " ".join(assumption.split()))))


def _caveats(
    bundle: Bundle, stated: StatedPrivacy, limit: float, allowed: Collection[str], path: Path
) -> tuple[str, ...]:
    """Return why a bundle should not go to patients. Whatever it does not state counts against it."""
    plain, trusted = (
        epsilon is not None and epsilon <= limit + _ROUNDING
        for epsilon in (stated.epsilon, stated.trusted_epsilon)
    )
    on_trust = not plain and trusted and TRUSTED_EPSILON in allowed
    if not (plain or on_trust or (stated.epsilon is None and not trusted)):
        hint = f"add --allow-{TRUSTED_EPSILON}, or " if trusted else ""
        raise SottovoceError(
            f"{path}: is over the limit of epsilon {limit:g}. To send it to devices anyway, {hint}raise "
            f"--max-epsilon. It has {stated}"
        )
    found_caveats = {
        NO_DP: not (plain or on_trust),
        SIMULATION: bundle.about.get("simulation") is not False,
        TRUSTED_EPSILON: on_trust,
    }
    return tuple(caveat for caveat, found in found_caveats.items() if found)


def roll_out(hub: Hub, number: int, percent: int, labels: Sequence[str] = ()) -> ModelRelease:
    """Set who is offered a release. A device that already has it keeps it."""
    return _change(hub, number, percent=percent, devices=_ids(hub, labels))


def withdraw(hub: Hub, number: int) -> ModelRelease:
    """Take a release back from every device, and delete it from the hub."""
    return _change(hub, number, withdrawn=True)


def _change(hub: Hub, number: int, **changes: Any) -> ModelRelease:
    repository = Repository(hub)
    with hub.changing():
        releases = {release.number: release for release in repository.verified_releases()}
        if number not in releases:
            raise SottovoceError(f"There is no release {number}. `sottovoce hub status` lists them.")
        if releases[number].withdrawn and "withdrawn" not in changes:
            raise SottovoceError(f"Release {number} was withdrawn. To send it again, publish --reinstate.")
        releases[number] = replace(releases[number], **changes)
        repository.sign_catalogue(list(releases.values()))
        action = "withdrew a release" if releases[number].withdrawn else "changed a rollout"
        audit.record(hub, action, detail=str(number))
    return releases[number]


def _rounded_up(epsilon: float) -> float:
    return math.ceil(round(100 * epsilon, 3)) / 100


def _ids(hub: Hub, labels: Sequence[str]) -> tuple[str, ...]:
    return tuple(wearers.enrolled_as(hub, label).device.id for label in labels)


def _bundle_at(path: Path) -> tuple[Bundle, bytes]:
    load_bundle(path)  # for what it says of a wrong path
    if path.stat().st_size > MAX_TARGET_BYTES:
        raise SottovoceError(f"{path}: is over the {MAX_TARGET_BYTES // 10**6} MB that a device accepts.")
    data = path.read_bytes()
    bundle = read_bundle(io.BytesIO(data), str(path))  # the very bytes that are signed
    require_agitation(bundle.scorer.settings.task_list, path)
    return bundle, data
