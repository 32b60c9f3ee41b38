"""``sottovoce hub``: enrol devices, push signed models to them, and see how they are."""

import json
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sottovoce.errors import SottovoceError

if TYPE_CHECKING:
    from sottovoce.protocol.devices import Offer

hub_app = typer.Typer(help="Enrol devices and push models to them.", no_args_is_help=True)

_HUB = Path("hub")
_Folder = Annotated[Path, typer.Option("--hub", envvar="SOTTOVOCE_HUB", help="The hub's folder.")]
_RootKey = Annotated[Path | None, typer.Option(help="The root key's folder. Default: root-key in the hub.")]
_Label = Annotated[str, typer.Argument(help="The clinic's own name for the device.")]
_Number = Annotated[int, typer.Argument(help="The release's number.")]
_Devices = Annotated[
    list[str] | None, typer.Option("--device", help="Offer it to the device with this label; repeat it.")
]
_PERCENT = typer.Option(min=0, max=100, help="The share of devices. Default: 100, or 0 with --device.")


class _Key(StrEnum):
    ONLINE = "online"
    RELEASE = "release"
    ROOT = "root"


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

    create_hub(folder, host.strip(), port, root_key)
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
) -> None:
    """Print a single-use invitation for one device. Send it as you would a password."""
    from sottovoce.hub import fleet
    from sottovoce.hub.store import open_hub

    if not 0 < hours <= 720:
        raise SottovoceError(f"--hours: must be above 0 and at most 720, not {hours:g}.")
    with open_hub(folder) as hub:
        typer.echo(fleet.invite(hub, label, hours).text())
    _note(f"Within {hours:g} hours, run on the device: sottovoce edge enroll INVITATION [--consent]")


@hub_app.command()
def publish(
    bundle: Annotated[Path, typer.Argument(help="A model.sottovoce file.")],
    folder: _Folder = _HUB,
    percent: Annotated[int | None, _PERCENT] = None,
    devices: _Devices = None,
    no_dp: Annotated[bool, typer.Option("--allow-no-dp", help="Even with no DP guarantee.")] = False,
    simulation: Annotated[bool, typer.Option("--allow-simulation", help="Even from a simulation.")] = False,
    reinstate: Annotated[bool, typer.Option("--reinstate", help="Even if it was withdrawn.")] = False,
) -> None:
    """Sign a model as the next release. Devices that are online hear of it at once."""
    from sottovoce.hub import releases
    from sottovoce.hub.store import open_hub

    allowed = [releases.NO_DP] * no_dp + [releases.SIMULATION] * simulation
    with open_hub(folder) as hub:
        offer, new = releases.publish(
            hub,
            bundle,
            percent=_share(percent, devices),
            labels=devices or (),
            allowed=allowed,
            reinstate=reinstate,
        )
    typer.echo(f"{'Published' if new else 'Nothing changed: it is already'} {_offered(offer)}")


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
) -> None:
    """Cut a device off at once, or cancel its invitation."""
    from sottovoce.hub import fleet
    from sottovoce.hub.store import open_hub

    with open_hub(folder) as hub:
        fleet.revoke(hub, label, erase=erase)
    typer.echo(f"Revoked {label}{' and erased its records' * erase}. The device itself is not erased.")


@hub_app.command()
def staff(
    name: Annotated[str, typer.Argument(help="The login name.")],
    folder: _Folder = _HUB,
    remove: Annotated[bool, typer.Option("--remove", help="Remove the login.")] = False,
) -> None:
    """Add a login for the staff page, or reset its password. The password is asked for, or piped in."""
    from sottovoce.hub.accounts import remove_login, set_password
    from sottovoce.hub.store import open_hub

    with open_hub(folder) as hub:
        if remove:
            remove_login(hub, name)
        elif sys.stdin.isatty():
            set_password(hub, name, typer.prompt("Password", hide_input=True, confirmation_prompt=True))
        else:
            set_password(hub, name, _piped_password())
    typer.echo(f"{name} can {'no longer' if remove else 'now'} sign in.")


@hub_app.command()
def status(
    folder: _Folder = _HUB,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Show the releases, the devices and the open flags."""
    from sottovoce.hub.overview import overview
    from sottovoce.hub.store import open_hub

    with open_hub(folder) as hub:
        hub.verify()
        facts = overview(hub, time.time())
    typer.echo(json.dumps(facts, indent=2) if as_json else "\n".join(_described(facts)))
    for warning in facts["warnings"]:
        _note(f"Warning: {warning}")


def _described(facts: dict[str, Any]) -> Iterator[str]:
    from sottovoce.hub.overview import ago, when

    yield f"Releases: {len(facts['releases'])}"
    for one in facts["releases"]:
        reach = "withdrawn" if one["withdrawn"] else f"{one['percent']}%, offered to {one['offered']}"
        caveats = "".join(f" [{caveat}]" for caveat in one["caveats"])
        yield f"  {one['number']}  {one['digest'][:12]}  {reach}, run by {one['running']}{caveats}"
    yield f"Devices: {len(facts['devices'])}"
    for one in facts["devices"]:
        heard = f"heard {ago(one['seen_at'], time.time())}" if one["seen_at"] else "never heard"
        state = "SILENT" if one["silent"] else one["standing"]
        parts = state, heard, f"release {one['release'] or 'none'}", f"{'no ' * (not one['consent'])}consent"
        yield " ".join([f"  {one['label']}: {', '.join(parts)}.", *one["notes"]])
    for one in facts["invitations"]:
        yield f"  {one['label']}: invited until {when(one['expires'])}."
    flags = [flag for flag in facts["flags"] if flag["acknowledged_at"] is None]
    yield f"Open flags: {len(flags)}"
    for one in flags:
        revoked = " (revoked)" * (one["standing"] == "revoked")
        yield f"  {one['label']}{revoked}: {when(one['raised_at'] or one['received_at'])}"
    yield f"Staff: {', '.join(facts['staff']) or 'none. Add a login with `sottovoce hub staff NAME`.'}"


def _piped_password() -> str:
    """One in another encoding would be stored as something that nobody can type."""
    with suppress(UnicodeError):
        if b"\0" not in (line := sys.stdin.readline(1000)).encode():
            return line.lstrip("\ufeff").rstrip("\r\n")
    raise SottovoceError("The password is not UTF-8 text. Save it as UTF-8, or type it in.")


def _share(percent: int | None, devices: list[str] | None) -> int:
    return percent if percent is not None else 0 if devices else 100


def _offered(offer: "Offer") -> str:
    named = f" and {len(offer.devices)} named" if offer.devices else ""
    return f"release {offer.number} ({offer.digest[:12]}), offered to {offer.percent}% of devices{named}."


def _note(text: str) -> None:
    typer.echo(text, err=True)
