"""``sottovoce edge enroll``."""

from typing import Annotated

import typer

from sottovoce.cli.device_state import DEFAULT_STATE, State


def enroll(
    invitation: Annotated[
        list[str], typer.Argument(help="What `sottovoce hub invite` printed, or a file that holds it.")
    ],
    state: State = DEFAULT_STATE,
    consent: Annotated[
        bool, typer.Option("--consent", help="The wearer has agreed that review flags go to the clinic.")
    ] = False,
    replace: Annotated[
        bool, typer.Option("--replace", help="Enrol again, keeping the wearer's profile and history.")
    ] = False,
) -> None:
    """Join a hub, and fetch its current model. The device's key is made here and never leaves."""
    from sottovoce.edge.link import errand
    from sottovoce.edge.link.joining import join
    from sottovoce.edge.link.shelf import Shelf
    from sottovoce.wire.invitations import read_invitation

    # Mail breaks a long word into lines, which a shell then passes as several.
    enrolment = join(state, read_invitation(" ".join(invitation), "device"), consent=consent, replace=replace)
    shared = "health and review flags" if consent else "health alone, since --consent was not given"
    typer.echo(f"Enrolled as {enrolment.label} at {enrolment.host}. The hub gets {shared}.")
    if fault := errand.run(state):
        typer.echo(f"Warning: {fault[1]} The loop will try again.", err=True)
    if releases := Shelf(state).usable():
        typer.echo(f"Release {releases[0].number} is ready. Next: sottovoce edge onboard")
    elif not fault:
        typer.echo("The hub has no model for this device yet. The running loop will receive the first.")
