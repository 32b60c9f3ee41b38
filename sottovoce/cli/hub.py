"""``sottovoce hub``: enrol devices, push signed models to them, and look after staff, alerts and records."""

import json
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import nullcontext, suppress
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sottovoce.errors import SottovoceError

if TYPE_CHECKING:
    from sottovoce.protocol.devices import ModelRelease

hub_app = typer.Typer(help="Enrol devices and push models to them.", no_args_is_help=True)

_HUB = Path("hub")
_Folder = Annotated[Path, typer.Option("--hub", envvar="SOTTOVOCE_HUB", help="The hub's folder.")]
_RootKey = Annotated[Path | None, typer.Option(help="The root key's folder. Default: root-key in the hub.")]
_Label = Annotated[str, typer.Argument(help="The clinic's own name for the device.")]
_Number = Annotated[int, typer.Argument(help="The release's number.")]
_Devices = Annotated[
    list[str] | None, typer.Option("--device", help="Offer it to the device with this label; repeat it.")
]
_Out = Annotated[Path | None, typer.Option(help="The file to write. Default: standard output.")]
_PERCENT = typer.Option(min=0, max=100, help="The share of devices. Default: 100, or 0 with --device.")


class _Key(StrEnum):
    ONLINE = "online"
    RELEASE = "release"
    ROOT = "root"


class _Format(StrEnum):
    CSV = "csv"
    FHIR = "fhir"


@hub_app.command()
def init(
    host: Annotated[str, typer.Option(help="The name or address that devices will dial. It is for good.")],
    folder: _Folder = _HUB,
    port: Annotated[
        int,
        typer.Option(min=0, max=65533, help="For devices; the next two are for enrolment and staff. 0: any."),
    ] = 8451,
    root_key: _RootKey = None,
) -> None:
    """Create a hub: its certificate authority, its signing keys and its database."""
    from sottovoce.hub.creation import create_hub

    create_hub(folder, host, port, root_key)
    typer.echo(f"Created a hub in {folder}. Back it up, then run `sottovoce hub serve`.")
    typer.echo(f"Keep {root_key or folder / 'root-key'} off this machine: only `hub rotate` needs it.")


@hub_app.command()
def serve(
    folder: _Folder = _HUB,
    listen: Annotated[str, typer.Option(help="The interface for devices and enrolment.")] = "0.0.0.0",
    staff_listen: Annotated[str, typer.Option(help="The interface for the staff page.")] = "127.0.0.1",
    staff_certificate: Annotated[Path | None, typer.Option(help="The clinic's own, for the page.")] = None,
    staff_key: Annotated[Path | None, typer.Option(help="That certificate's key.")] = None,
) -> None:
    """Run the hub until it is stopped. The other commands work while it runs."""
    from sottovoce.hub import serving
    from sottovoce.hub.store import Address, open_hub
    from sottovoce.protocol.addresses import address

    if staff_key and not staff_certificate:
        raise typer.BadParameter("it goes with --staff-certificate.", param_hint="--staff-key")
    files = (staff_certificate, staff_key or staff_certificate) if staff_certificate else None

    def ready(at: Address) -> None:
        page = address(at.host if staff_listen in ("0.0.0.0", "::") else staff_listen, at.staff)
        typer.echo(
            f"Serving devices at {address(at.host, at.devices)}, enrolment on port {at.enrolment}, "
            f"and staff at https://{page}/"
        )

    with open_hub(folder) as hub:
        on = serving.Interfaces(devices=listen, staff=staff_listen, staff_files=files)
        serving.serve(hub, on, ready, _note)


@hub_app.command()
def invite(
    label: _Label,
    folder: _Folder = _HUB,
    hours: Annotated[float, typer.Option(help="How long it can be used.")] = 24,
    ward: Annotated[str | None, typer.Option(help="The ward that the device will be in.")] = None,
) -> None:
    """Print a single-use invitation for one device. Send it as you would a password."""
    from sottovoce.hub import fleet
    from sottovoce.hub.store import open_hub

    if not 0 < hours <= 720:
        raise SottovoceError(f"--hours: must be above 0 and at most 720, not {hours:g}.")
    with open_hub(folder) as hub:
        typer.echo(fleet.invite(hub, label, hours, ward).text())
    _note(f"Within {hours:g} hours, run on the device: sottovoce edge enroll INVITATION [--consent]")


@hub_app.command()
def publish(
    bundle: Annotated[Path, typer.Argument(help="A model.sottovoce file.")],
    folder: _Folder = _HUB,
    percent: Annotated[int | None, _PERCENT] = None,
    devices: _Devices = None,
    no_dp: Annotated[bool, typer.Option("--allow-no-dp", help="Even with no DP guarantee.")] = False,
    simulation: Annotated[bool, typer.Option("--allow-simulation", help="Even from a simulation.")] = False,
    max_epsilon: Annotated[
        float, typer.Option(envvar="SOTTOVOCE_MAX_EPSILON", help="Refuse a model whose epsilon is over this.")
    ] = 8,
    trusted: Annotated[
        bool, typer.Option("--allow-trusted-epsilon", help="Judge it on the epsilon that rests on trust.")
    ] = False,
    reinstate: Annotated[bool, typer.Option("--reinstate", help="Even if it was withdrawn.")] = False,
) -> None:
    """Sign a model as the next release. Devices that are online hear of it at once."""
    from sottovoce.hub import overview, releases
    from sottovoce.hub.store import open_hub

    if not max_epsilon > 0:
        raise SottovoceError(f"--max-epsilon: must be above 0, not {max_epsilon:g}.")
    allowed = (
        [releases.NO_DP] * no_dp + [releases.SIMULATION] * simulation + [releases.TRUSTED_EPSILON] * trusted
    )
    with open_hub(folder) as hub:
        offer, new = releases.publish(
            hub,
            bundle,
            percent=_share(percent, devices),
            labels=devices or (),
            allowed=allowed,
            max_epsilon=max_epsilon,
            reinstate=reinstate,
        )
        (described,) = overview.releases(hub, [offer], [])
    typer.echo(f"{'Published' if new else 'Nothing changed: it is already'} {_offered(offer)}")
    _note(f"It has {overview.epsilon_in_words(described).rstrip('.')}.")


@hub_app.command()
def rollout(
    number: _Number,
    folder: _Folder = _HUB,
    percent: Annotated[int | None, _PERCENT] = None,
    devices: _Devices = None,
) -> None:
    """Change who is offered a release. A device that already has it keeps it."""
    from sottovoce.hub.releases import roll_out
    from sottovoce.hub.store import open_hub

    with open_hub(folder) as hub:
        typer.echo(f"Changed {_offered(roll_out(hub, number, _share(percent, devices), devices or ()))}")


@hub_app.command()
def withdraw(number: _Number, folder: _Folder = _HUB) -> None:
    """Take a bad release back. Each device returns to its last good model."""
    from sottovoce.hub import releases
    from sottovoce.hub.store import open_hub

    with open_hub(folder) as hub:
        releases.withdraw(hub, number)
    typer.echo(f"Withdrew release {number}. A device that is offline runs it until it next connects.")


@hub_app.command()
def rotate(
    key: Annotated[_Key, typer.Argument(help="Which key.")], folder: _Folder = _HUB, root_key: _RootKey = None
) -> None:
    """Replace a signing key that is old, lost or stolen. Devices follow by themselves."""
    from sottovoce.hub.creation import rotate_key
    from sottovoce.hub.store import open_hub

    with open_hub(folder) as hub:
        typer.echo(f"The new {key} key is in {rotate_key(hub, key.value, root_key)}. Back the hub up again.")


@hub_app.command()
def revoke(
    label: _Label,
    folder: _Folder = _HUB,
    erase: Annotated[bool, typer.Option("--erase", help="Also delete all under this label.")] = False,
    discard: Annotated[
        bool, typer.Option("--discard-open-flags", help="Erase even flags that nobody has acknowledged.")
    ] = False,
) -> None:
    """Cut a device off at once, or cancel its invitation."""
    from sottovoce.hub import fleet
    from sottovoce.hub.names import checked_name
    from sottovoce.hub.store import open_hub

    label, lost = checked_name(label, "a label"), 0
    with open_hub(folder) as hub:
        devices = fleet.devices_labelled(hub, label)
        if not (fleet.cancel_invitation(hub, label) or devices):
            raise SottovoceError(
                f"No device or invitation is labelled {label!r}. See `sottovoce hub status`."
            )
        for device in devices:
            fleet.revoke(hub, device)
        try:
            lost = fleet.erase(hub, devices, discard_open=discard) if erase else 0
        except fleet.OpenFlagsError as error:
            raise SottovoceError(
                f"{label} is revoked. {error} Have staff acknowledge each open flag and run this again, "
                "or add --discard-open-flags."
            ) from error
    typer.echo(f"Revoked {label}{' and erased its records' * erase}. The device itself is not erased.")
    if lost:
        _note(f"Warning: open flags that were deleted with it: {lost}.")


@hub_app.command()
def move(
    label: _Label,
    ward: Annotated[str, typer.Argument(help="Its new ward, or '' for none.")],
    folder: _Folder = _HUB,
) -> None:
    """Put a device, with its records, in a ward."""
    from sottovoce.hub import fleet
    from sottovoce.hub.store import open_hub

    with open_hub(folder) as hub:
        typer.echo(
            f"{label} is now in {fleet.set_ward(hub, fleet.device_labelled(hub, label), ward) or 'no ward'}."
        )


@hub_app.command()
def staff(
    name: Annotated[str, typer.Argument(help="The login name.")],
    folder: _Folder = _HUB,
    remove: Annotated[bool, typer.Option("--remove", help="Remove the login.")] = False,
    admin: Annotated[bool, typer.Option("--admin", help="Let it manage devices and staff.")] = False,
    wards: Annotated[
        list[str] | None, typer.Option("--ward", help="Show it only this ward; repeat it.")
    ] = None,
    all_wards: Annotated[
        bool, typer.Option("--all-wards", help="Show it every ward, as a new one is.")
    ] = False,
) -> None:
    """Add a login, or reset its password, which is asked for or piped in.

    For a login that exists, --admin, --ward and --all-wards change its access and leave its password.
    """
    from sottovoce.hub import accounts
    from sottovoce.hub.names import checked_name
    from sottovoce.hub.store import open_hub

    if remove + admin + all_wards + bool(wards) > 1:
        raise typer.BadParameter("give only one of --remove, --admin, --ward and --all-wards.")
    name, sets_access, password = checked_name(name, "a login name"), admin or all_wards or wards, None
    with open_hub(folder) as hub:
        if not (remove or (sets_access and accounts.find_login(hub, name))):
            typed = sys.stdin.isatty()
            password = (
                typer.prompt("Password", hide_input=True, confirmation_prompt=True)
                if typed
                else _piped("password")
            )
        with hub.changing():
            if remove:
                accounts.remove_login(hub, name)
            if password is not None:
                accounts.set_password(hub, name, password)
            login = accounts.set_access(hub, name, admin=admin, only=wards or None) if sets_access else None
    access = f" Access: {accounts.access_in_words(login)}." if login else ""
    typer.echo(f"{name} can {'no longer' if remove else 'now'} sign in.{access}")
    if password is None and not remove:
        _note("The password is unchanged.")


@hub_app.command()
def alert(
    name: Annotated[str, typer.Argument(help="Your name for the channel.")],
    url: Annotated[
        str | None, typer.Argument(help="A webhook's address or an Apprise URL, or - to pipe it in.")
    ] = None,
    folder: _Folder = _HUB,
    ward: Annotated[str | None, typer.Option(help="Tell it of this ward alone.")] = None,
    overdue_minutes: Annotated[
        int | None,
        typer.Option(min=1, max=10_080, help="Tell it again of a flag open this long. Default: 15."),
    ] = None,
    link: Annotated[str | None, typer.Option(help="The staff page's address, if not the hub's host.")] = None,
    remove: Annotated[bool, typer.Option("--remove", help="Remove the channel.")] = False,
) -> None:
    """Set up alerts by email or webhook, and send a test. With no URL, test the channel again."""
    from sottovoce.hub import alerts
    from sottovoce.hub.store import open_hub

    if (remove and url) or (not url and (ward or overdue_minutes or link)):
        raise typer.BadParameter("--ward, --overdue-minutes and --link go with a URL, and --remove does not.")
    with open_hub(folder) as hub:
        if remove:
            alerts.remove_channel(hub, name)
        elif url:
            url = _piped("URL") if url == "-" else url
            alerts.set_channel(hub, name, url, ward=ward, overdue_minutes=overdue_minutes or 15, link=link)
        else:
            alerts.try_channel(hub, name)
    typer.echo(f"Removed {name}." if remove else f"A test alert was delivered to {name}. Its alerts are on.")


@hub_app.command()
def export(
    folder: _Folder = _HUB,
    kind: Annotated[_Format, typer.Option("--format", help="CSV, or a FHIR R4 bundle.")] = _Format.CSV,
    out: _Out = None,
) -> None:
    """Write every flag with its outcome. This is health data."""
    from sottovoce.hub.export import export_flags
    from sottovoce.hub.store import open_hub

    with open_hub(folder) as hub:
        _write(export_flags(hub, kind.value), out)


@hub_app.command()
def audit(folder: _Folder = _HUB, out: _Out = None) -> None:
    """Write the audit log as CSV, and check that no entry was changed or removed."""
    from sottovoce.hub.audit import verify
    from sottovoce.hub.export import export_audit
    from sottovoce.hub.store import open_hub

    with open_hub(folder) as hub:
        _write(export_audit(hub), out)
        verify(hub)


def _write(pieces: Iterable[bytes], out: Path | None) -> None:
    from sottovoce.storage.files import atomic_writer

    if out and (out.is_dir() or not out.parent.is_dir()):
        raise SottovoceError(f"{out}: cannot be written. Give --out a file name in a folder that exists.")
    with atomic_writer(out, private=True) if out else nullcontext(sys.stdout.buffer) as file:
        file.writelines(pieces)


@hub_app.command()
def status(
    folder: _Folder = _HUB,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Show the releases, the devices and the open flags."""
    from sottovoce.hub.overview import overview
    from sottovoce.hub.store import open_hub

    with open_hub(folder) as hub:
        damage = hub.verify()
        facts = overview(hub, time.time())
    facts["warnings"] += damage
    typer.echo(json.dumps(facts, indent=2) if as_json else "\n".join(_described(facts)))
    for warning in facts["warnings"]:
        _note(f"Warning: {warning}")


def _described(facts: dict[str, Any]) -> Iterator[str]:
    from sottovoce.hub.overview import ago, epsilon_in_words, when

    yield f"Releases: {len(facts['releases'])}"
    for one in facts["releases"]:
        reach = "withdrawn" if one["withdrawn"] else f"{one['percent']}%, offered to {one['offered']}"
        caveats = "".join(f" [{caveat}]" for caveat in one["caveats"])
        yield f"  {one['number']}  {one['digest'][:12]}  {reach}, run by {one['running']}{caveats}"
        yield f"     {epsilon_in_words(one)}"
    yield f"Devices: {len(facts['devices'])}"
    for one in facts["devices"]:
        heard = f"heard {ago(one['seen_at'], time.time())}" if one["seen_at"] else "never heard"
        state = "SILENT" if one["silent"] else one["standing"]
        parts = state, heard, f"release {one['release'] or 'none'}", f"{'no ' * (not one['consent'])}consent"
        ward = f" ({one['ward']})" if one["ward"] else ""
        yield " ".join([f"  {one['label']}{ward}: {', '.join(parts)}.", *one["notes"]])
    for one in facts["invitations"]:
        yield f"  {one['label']}: invited until {when(one['expires'])}."
    flags = [flag for flag in facts["flags"] if flag["acknowledged_at"] is None]
    yield f"Open flags: {len(flags)}"
    for one in flags:
        revoked = " (revoked)" * (one["standing"] == "revoked")
        yield f"  {one['label']}{revoked}: {when(one['began'])}{', a test' * one['test']}"
    yield f"Alert channels: {len(facts['channels']) or 'none. Add one with `sottovoce hub alert NAME URL`.'}"
    for one in facts["channels"]:
        since = one["failing_since"]
        state = (
            f"FAILING since {when(since)}. {one['error']}" if since else f"last sent {when(one['sent_at'])}."
        )
        yield f"  {one['name']}: {one['ward'] or 'all wards'}, {one['waiting']} waiting, {state}"
    yield f"Staff: {', '.join(facts['staff']) or 'none. Add a login with `sottovoce hub staff NAME`.'}"


def _piped(what: str) -> str:
    """One in another encoding would be stored as something that nobody can type."""
    with suppress(UnicodeError):
        if b"\0" not in (line := sys.stdin.readline(4000)).encode():
            return line.lstrip("\ufeff").rstrip("\r\n")
    raise SottovoceError(f"The {what} is not UTF-8 text. Save it as UTF-8, or type it in.")


def _share(percent: int | None, devices: list[str] | None) -> int:
    return percent if percent is not None else 0 if devices else 100


def _offered(offer: "ModelRelease") -> str:
    named = f" and {len(offer.devices)} named" if offer.devices else ""
    return f"release {offer.number} ({offer.digest[:12]}), offered to {offer.percent}% of devices{named}."


def _note(text: str) -> None:
    typer.echo(text, err=True)
