"""``sottovoce hub``: enrol devices, push signed models to them, and look after staff, alerts and records."""

import json
import os
import re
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
    from sottovoce.hub.database import Hub
    from sottovoce.protocol.devices import ModelRelease

hub_app = typer.Typer(help="Enrol devices and push models to them.", no_args_is_help=True)

_HUB = Path("hub")
_Folder = Annotated[Path, typer.Option("--hub", envvar="SOTTOVOCE_HUB", help="The hub's folder.")]
_RootKey = Annotated[Path | None, typer.Option(help="The root key's folder. Default: encrypted, in the hub.")]
_Label = Annotated[str, typer.Argument(help="The bed's or the room's label, or a wearer's id.")]
_Number = Annotated[int, typer.Argument(help="The release's number.")]
_Devices = Annotated[
    list[str] | None, typer.Option("--device", help="Offer it to the device with this label; repeat it.")
]
_Out = Annotated[Path | None, typer.Option(help="The file to write. Default: standard output.")]
_From = Annotated[str, typer.Option("--from", help="The first day, as YYYY-MM-DD.", show_default=False)]
_To = Annotated[str, typer.Option("--to", help="The last day, as YYYY-MM-DD.", show_default=False)]
_PASSPHRASE = "SOTTOVOCE_ROOT_PASSPHRASE"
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

    passphrase = create_hub(folder, host, port, root_key)
    typer.echo(f"Created a hub in {folder}. Back it up, then run `sottovoce hub serve`.")
    if passphrase:
        _show_passphrase(passphrase)
    else:
        typer.echo(f"Keep {root_key} off this machine: only `hub rotate` needs it.")


@hub_app.command()
def serve(
    folder: _Folder = _HUB,
    listen: Annotated[str, typer.Option(help="The interface for devices and enrolment.")] = "0.0.0.0",
    staff_listen: Annotated[
        str, typer.Option(envvar="SOTTOVOCE_STAFF_LISTEN", help="The interface for the staff pages.")
    ] = "127.0.0.1",
    staff_certificate: Annotated[Path | None, typer.Option(help="The clinic's own, for the page.")] = None,
    staff_key: Annotated[Path | None, typer.Option(help="That certificate's key.")] = None,
) -> None:
    """Run the hub until it is stopped. The other commands work while it runs."""
    from sottovoce.hub import serving
    from sottovoce.hub.database import Address, open_hub
    from sottovoce.protocol.addresses import address

    if staff_key and not staff_certificate:
        raise typer.BadParameter("it goes with --staff-certificate.", param_hint="--staff-key")
    files = (staff_certificate, staff_key or staff_certificate) if staff_certificate else None

    def ready(at: Address) -> None:
        typer.echo(
            f"Serving devices at {address(at.host, at.devices)}, enrolment on port {at.enrolment}, "
            f"and staff at https://{address(at.staff_host, at.staff)}/"
        )

    with open_hub(folder) as hub:
        on = serving.Interfaces(devices=listen, staff=staff_listen, staff_files=files)
        serving.serve(hub, on, ready, _note)


@hub_app.command()
def invite(
    label: _Label,
    folder: _Folder = _HUB,
    hours: Annotated[float, typer.Option(help="How long it can be used.")] = 24,
    ward: Annotated[str | None, typer.Option(help="The ward that the wearer will be in.")] = None,
    new_patient: Annotated[
        bool, typer.Option("--new-patient", help="End the stay of this bed's present wearer first.")
    ] = False,
    same_wearer: Annotated[
        bool, typer.Option("--same-wearer", help="Replace the device of this bed's present wearer.")
    ] = False,
) -> None:
    """Print a single-use invitation for one device. Send it as you would a password."""
    from sottovoce.hub import invitations, wearers
    from sottovoce.hub.database import open_hub

    if new_patient + same_wearer + bool(ward) > 1:
        raise typer.BadParameter("give only one of --ward, --new-patient and --same-wearer.")
    if not 0 < hours <= 720:
        raise SottovoceError(f"--hours: must be above 0 and at most 720, not {hours:g}.")
    with open_hub(folder) as hub:
        with hub.changing():
            if new_patient:
                invitation = invitations.invite_next_patient(hub, wearers.latest(hub, label), hours)
            elif same_wearer:
                invitation = invitations.invite_replacement(hub, wearers.latest(hub, label), hours)
            else:
                _add_new_wards(hub, [ward], for_wearer=True)
                invitation = invitations.invite(hub, label, hours, ward)
        typer.echo(invitation.text())
        _note(f"Within {hours:g} hours, run on the device: sottovoce edge enroll INVITATION [--consent]")
        _warn_of_wards(hub)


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
    from sottovoce.hub import releases
    from sottovoce.hub.database import open_hub

    if not max_epsilon > 0:
        raise SottovoceError(f"--max-epsilon: must be above 0, not {max_epsilon:g}.")
    overrides = {releases.NO_DP: no_dp, releases.SIMULATION: simulation, releases.TRUSTED_EPSILON: trusted}
    allowed = [caveat for caveat, given in overrides.items() if given]
    with open_hub(folder) as hub:
        release, new = releases.publish(
            hub,
            bundle,
            percent=_share(percent, devices),
            labels=devices or (),
            allowed=allowed,
            max_epsilon=max_epsilon,
            reinstate=reinstate,
        )
        privacy = releases.privacy_of(hub, release)
    typer.echo(f"{'Published' if new else 'Nothing changed: it is already'} {_offered(release)}")
    _note(f"It has {str(privacy).rstrip('.')}.")


@hub_app.command()
def rollout(
    number: _Number,
    folder: _Folder = _HUB,
    percent: Annotated[int | None, _PERCENT] = None,
    devices: _Devices = None,
) -> None:
    """Change who is offered a release. A device that already has it keeps it."""
    from sottovoce.hub.database import open_hub
    from sottovoce.hub.releases import roll_out

    with open_hub(folder) as hub:
        typer.echo(f"Changed {_offered(roll_out(hub, number, _share(percent, devices), devices or ()))}")


@hub_app.command()
def withdraw(number: _Number, folder: _Folder = _HUB) -> None:
    """Take a bad release back. Each device returns to its last good model."""
    from sottovoce.hub import releases
    from sottovoce.hub.database import open_hub

    with open_hub(folder) as hub:
        releases.withdraw(hub, number)
    typer.echo(f"Withdrew release {number}. A device that is offline runs it until it next connects.")


@hub_app.command()
def rotate(
    key: Annotated[_Key, typer.Argument(help="Which key.")], folder: _Folder = _HUB, root_key: _RootKey = None
) -> None:
    """Replace a signing key that is old, lost or stolen. Devices follow by themselves.

    An encrypted root key's passphrase is asked for, piped in, or read from SOTTOVOCE_ROOT_PASSPHRASE.
    """
    from sottovoce.hub.creation import rotate_key
    from sottovoce.hub.database import open_hub
    from sottovoce.hub.repository import Keys, Repository, is_encrypted, new_passphrase

    with open_hub(folder) as hub:
        root_file = Repository(hub, Keys(folder, root_key)).root_key_file()
        passphrase = None
        if is_encrypted(root_file):
            passphrase = os.environ.get(_PASSPHRASE) or _secret("root key's passphrase")
        elif key == _Key.ROOT and root_file.exists() and root_file.resolve().is_relative_to(folder.resolve()):
            passphrase = new_passphrase()
            _show_passphrase(passphrase)  # before the only key comes to depend on it
        new_folder = rotate_key(hub, key.value, Keys(folder, root_key, passphrase))
    typer.echo(f"The new {key} key is in {new_folder}. Back the hub up again.")


@hub_app.command()
def revoke(
    label: _Label,
    folder: _Folder = _HUB,
    erase: Annotated[bool, typer.Option("--erase", help="Also delete that one wearer's records.")] = False,
    discard: Annotated[
        bool, typer.Option("--discard-open-flags", help="Erase even flags that nobody has acknowledged.")
    ] = False,
) -> None:
    """Cut a device off at once, or cancel its invitation."""
    from sottovoce.hub import invitations, wearers
    from sottovoce.hub.database import SCRUB_SECONDS, UNSCRUBBED, open_hub
    from sottovoce.hub.times import when

    with open_hub(folder) as hub:
        with hub.changing():
            found = wearers.named(hub, label)
            invited = invitations.unused_for(hub, label)
            if not (found or invited):
                raise SottovoceError(
                    f"No device or invitation is labelled {label!r}. See `sottovoce hub status`."
                )
            if erase and len({one.id for one in found} | {one.wearer for one in invited}) > 1:
                choices = "".join(
                    f"\n  {one.short_id}: enrolled {when(one.enrolled_at)}, now {one.device.standing}"
                    for one in found
                )
                raise SottovoceError(
                    f"{label} has had more than one wearer, so nothing was changed. "
                    f"Give the id of the one to erase, in place of the label:{choices}"
                )
            for invitation in invited:
                invitations.cancel(hub, invitation.wearer)
                if erase:
                    hub.mark_erasure()
            for wearer in found:
                wearers.revoke(hub, wearer.id)
        try:
            lost = wearers.erase(hub, found[0].id, discard_open=discard) if erase and found else 0
        except wearers.OpenFlagsError as error:
            raise SottovoceError(
                f"{label} is revoked. {error} Have staff acknowledge each open flag and run this again, "
                "or add --discard-open-flags."
            ) from error
        if lost:
            _note(f"Warning: open flags that were deleted with it: {lost}.")
        if erase and not hub.scrub(SCRUB_SECONDS):
            raise SottovoceError(f"{UNSCRUBBED} So does `sottovoce hub status`, which warns until then.")
    also = " and erased its records" if erase else ""
    done = f"Revoked {label}{also}. The hub will no longer unlock its card. The device itself is not erased."
    typer.echo(done if found else f"Cancelled the invitation for {label}.")


@hub_app.command()
def move(
    label: _Label,
    ward: Annotated[str, typer.Argument(help="Their new ward, or '' for none.")],
    folder: _Folder = _HUB,
) -> None:
    """Put a wearer, with their records, in a ward."""
    from sottovoce.hub import wearers
    from sottovoce.hub.database import open_hub

    with open_hub(folder) as hub:
        with hub.changing():
            wearer = wearers.enrolled_as(hub, label)
            _add_new_wards(hub, [ward], for_wearer=True)
            moved_to = wearers.set_ward(hub, wearer.id, ward)
        typer.echo(f"{label} is now in {moved_to or 'no ward'}.")
        _warn_of_wards(hub)


@hub_app.command()
def ward(
    name: Annotated[str, typer.Argument(help="The ward.")],
    folder: _Folder = _HUB,
    rename: Annotated[str | None, typer.Option(help="Its new name.")] = None,
    merge_into: Annotated[
        str | None, typer.Option(help="Another ward, which takes its wearers, staff and channels.")
    ] = None,
    remove: Annotated[bool, typer.Option("--remove", help="Remove it, if nothing uses it.")] = False,
) -> None:
    """Add a ward to the list, or rename, merge or remove one."""
    from sottovoce.hub import wards
    from sottovoce.hub.database import open_hub

    if remove + (rename is not None) + (merge_into is not None) > 1:
        raise typer.BadParameter("give only one of --rename, --merge-into and --remove.")
    with open_hub(folder) as hub:
        if remove:
            wards.remove(hub, name)
        elif rename is not None:
            wards.rename(hub, name, rename)
        elif merge_into is not None:
            wards.rename(hub, name, wards.listed(hub, merge_into), merge=True)
        else:
            wards.add(hub, name)
        typer.echo(f"Wards: {', '.join(wards.names(hub)) or 'none'}.")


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
    from sottovoce.hub.database import open_hub
    from sottovoce.hub.names import checked_name

    if remove + admin + all_wards + bool(wards) > 1:
        raise typer.BadParameter("give only one of --remove, --admin, --ward and --all-wards.")
    name = checked_name(name, "a login name")
    sets_access = admin or all_wards or wards
    with open_hub(folder) as hub:
        keeps_password = remove or (sets_access and accounts.find_login(hub, name))
        password = None if keeps_password else _secret("password", twice=True)
        with hub.changing():
            _add_new_wards(hub, wards or [], for_wearer=False)
            if remove:
                accounts.remove_login(hub, name)
            if password is not None:
                accounts.set_password(hub, name, password)
            login = accounts.set_access(hub, name, admin=admin, only=wards or None) if sets_access else None
    access = f" Access: {login.access}." if login else ""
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
    all_wards: Annotated[
        bool, typer.Option("--all-wards", help="Tell it of every ward, as a new channel is.")
    ] = False,
    link: Annotated[
        str | None, typer.Option(help="The staff pages' address, if not where they are served. '' undoes it.")
    ] = None,
    heartbeat: Annotated[
        bool,
        typer.Option("--heartbeat", help="Send it no alerts, and call it every minute while all is well."),
    ] = False,
    remove: Annotated[bool, typer.Option("--remove", help="Remove the channel.")] = False,
) -> None:
    """Set up alerts by email or webhook, or a heartbeat, and send a test.

    A channel that exists keeps every setting that is not given. With none, it is only tested again.
    """
    from sottovoce.hub import channels
    from sottovoce.hub.database import SCRUB_SECONDS, open_hub

    given = {"url": url, "ward": ward, "overdue_minutes": overdue_minutes, "link": link}
    changes: dict[str, Any] = {setting: value for setting, value in given.items() if value is not None}
    if (ward is not None and all_wards) or (remove and (changes or all_wards or heartbeat)):
        raise typer.BadParameter("--ward does not go with --all-wards, nor --remove with any setting.")
    if ward is not None and not ward.strip():
        raise SottovoceError("--ward: is blank. Name a ward, or give --all-wards.")
    if url:
        changes["url"] = (_piped("URL") if url == "-" else url).strip()
    if all_wards:
        changes["ward"] = None
    if heartbeat:
        changes["heartbeat"] = True
    with open_hub(folder) as hub:
        existing = channels.named(hub, name)
        if remove:
            channels.remove(hub, name)
            hub.scrub(SCRUB_SECONDS)
            typer.echo(f"Removed {name}.")
            return
        if url or (existing and changes):
            _add_new_wards(hub, [ward], for_wearer=False)
            channel = channels.store(
                hub, (existing[0] if existing else channels.Channel(name, ""))._replace(**changes)
            )
        else:
            channel = channels.test(hub, name)
        if channel.heartbeat:
            typer.echo(
                f"{name} answered. The running hub calls it every minute, unless it cannot store flags."
            )
            return
        scope = channel.ward or "all wards"
        pages = channels.pages_url(hub, channel.link)
        typer.echo(f"A test alert was delivered to {name}. It hears of {scope}, and links to {pages}/")
        if re.match(r"https://(127\.|localhost\b|\[::1\])", pages):
            _note("Warning: that link opens only on this machine. Serve with --staff-listen, or give --link.")
        _warn_of_wards(hub)


@hub_app.command()
def export(
    folder: _Folder = _HUB,
    kind: Annotated[_Format, typer.Option("--format", help="CSV, or a FHIR R4 bundle.")] = _Format.CSV,
    first: _From = "",
    last: _To = "",
    out: _Out = None,
) -> None:
    """Write every flag, or those of some days, with its outcome. This is health data."""
    from sottovoce.hub.database import open_hub
    from sottovoce.hub.export import export_flags
    from sottovoce.hub.times import Period

    with open_hub(folder) as hub:
        _write(export_flags(hub, kind.value, Period.parse(first, last)), out)


@hub_app.command()
def audit(
    folder: _Folder = _HUB,
    name: Annotated[str, typer.Option(help="Only what this login did.", show_default=False)] = "",
    first: _From = "",
    last: _To = "",
    out: _Out = None,
) -> None:
    """Write the audit log as CSV, and check that no entry was changed or removed."""
    from sottovoce.hub.audit import AuditFilter, verify
    from sottovoce.hub.database import open_hub
    from sottovoce.hub.export import export_audit
    from sottovoce.hub.times import Period

    with open_hub(folder) as hub:
        _write(export_audit(hub, AuditFilter(Period.parse(first, last), name)), out)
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
    """Show the releases, the devices and the open flags.

    The exit status is 1 if flags cannot be stored, the database is damaged, or an alert channel is failing.
    """
    from sottovoce.hub.database import open_hub
    from sottovoce.hub.health import storage_errors
    from sottovoce.hub.overview import overview

    with open_hub(folder) as hub:
        errors = storage_errors(hub) + hub.verify()
        hub.scrub()
        facts = overview(hub, time.time())
    errors += [
        f"The channel {one['name']} is failing. {one['error']}" for one in facts["channels"] if one["error"]
    ]
    facts["errors"] = errors
    typer.echo(json.dumps(facts, indent=2) if as_json else "\n".join(_described(facts)))
    for warning in facts["warnings"] + facts["advice"]:
        _note(f"Warning: {warning}")
    if errors:
        raise SottovoceError(" ".join(errors))


def _described(facts: dict[str, Any]) -> Iterator[str]:
    from sottovoce.hub.releases import StatedPrivacy
    from sottovoce.hub.times import ago, when
    from sottovoce.hub.wearers import SHORT_ID

    yield f"Releases: {len(facts['releases'])}"
    for one in facts["releases"]:
        reach = "withdrawn" if one["withdrawn"] else f"{one['percent']}%, offered to {one['offered']}"
        caveats = "".join(f" [{caveat}]" for caveat in one["caveats"])
        yield f"  {one['number']}  {one['digest'][:12]}  {reach}, run by {one['running']}{caveats}"
        yield f"     {StatedPrivacy(one['epsilon'], one['trusted_epsilon'], one['assumption'])}"
    yield f"Devices: {len(facts['devices'])}"
    for one in facts["devices"]:
        parts = [
            f"wearer {one['wearer'][:SHORT_ID]}",
            "SILENT" if one["silent"] else one["standing"],
            f"heard {ago(one['seen_at'], time.time())}" if one["seen_at"] else "never heard",
            f"release {one['release'] or 'none'}",
            "consent" if one["consent"] else "no consent",
        ]
        ward = f" ({one['ward']})" if one["ward"] else ""
        yield " ".join([f"  {one['label']}{ward}: {', '.join(parts)}.", *one["notes"]])
    for one in facts["invitations"]:
        yield f"  {one['label']}: invited until {when(one['expires'])}."
    flags = [flag for flag in facts["flags"] if flag["acknowledged_at"] is None]
    yield f"Open flags: {len(flags)}"
    for one in flags:
        standing = "" if one["standing"] == "enrolled" else f" ({one['standing']})"
        yield f"  {one['label']}{standing}: {when(one['began'])}{', a test' if one['test'] else ''}"
    yield f"Alert channels: {len(facts['channels']) or 'none. Add one with `sottovoce hub alert NAME URL`.'}"
    for one in facts["channels"]:
        scope = "heartbeat" if one["heartbeat"] else f"{one['ward'] or 'all wards'}, {one['waiting']} waiting"
        state = (
            f"FAILING since {when(one['failing_since'])}"
            if one["error"]
            else f"last sent {when(one['sent_at'])}"
        )
        yield f"  {one['name']}: {scope}, {state}."
    yield f"Staff: {', '.join(facts['staff']) or 'none. Add a login with `sottovoce hub staff NAME`.'}"


def _add_new_wards(hub: "Hub", names: Iterable[str | None], *, for_wearer: bool) -> None:
    """Add the wards that a command names, if they are plainly new. Refuse any that may be mistyped."""
    from sottovoce.hub import wards

    for name in names:
        if not name or not name.strip() or wards.find(hub, name):
            continue
        if not wards.is_plainly_new(hub, name, for_wearer=for_wearer):
            raise SottovoceError(
                f"There is no ward {name!r}. The wards are: {', '.join(wards.names(hub))}. "
                "If it is a new one, add it first with `sottovoce hub ward NAME`."
            )
        _note(f"Adding the ward {wards.add(hub, name)}.")


def _warn_of_wards(hub: "Hub") -> None:
    from sottovoce.hub.overview import ward_warnings

    for warning in ward_warnings(hub):
        _note(f"Warning: {warning}")


def _show_passphrase(passphrase: str) -> None:
    typer.echo(f"The root key is encrypted with this passphrase: {passphrase}")
    typer.echo(
        "Keep it somewhere safe, away from this machine. It is not shown again, and `hub rotate` needs it."
    )


def _secret(what: str, *, twice: bool = False) -> str:
    """Ask for a secret at a terminal, or else read it from the pipe."""
    if sys.stdin.isatty():
        return typer.prompt(what.capitalize(), hide_input=True, confirmation_prompt=twice)
    return _piped(what)


def _piped(what: str) -> str:
    """Read a line of UTF-8. One in another encoding would be stored as something that nobody can type."""
    with suppress(UnicodeError):
        if b"\0" not in (line := sys.stdin.readline(4000)).encode():
            return line.lstrip("\ufeff").rstrip("\r\n")
    raise SottovoceError(f"The {what} is not UTF-8 text. Save it as UTF-8, or type it in.")


def _share(percent: int | None, devices: list[str] | None) -> int:
    return percent if percent is not None else 0 if devices else 100


def _offered(release: "ModelRelease") -> str:
    named = f" and {len(release.devices)} named" if release.devices else ""
    return (
        f"release {release.number} ({release.digest[:12]}), offered to {release.percent}% of devices{named}."
    )


def _note(text: str) -> None:
    typer.echo(text, err=True)
