"""How either party's event log is shown."""

import json
from collections import deque
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from sottovoce.privacy.events import EventLog

Last = Annotated[int, typer.Option(min=0, help="How many of the latest events to show.")]


def show_events(log: "EventLog", last: int) -> None:
    """Verify a log, and print its end and its head."""
    events = deque(log.read(), maxlen=max(last, 1))
    for event in events if last else ():
        facts = " ".join(f"{name}={json.dumps(value)}" for name, value in event["facts"].items())
        typer.echo(f"{event['number']:>6} {event['time']} {event['kind']} {facts}".rstrip())
    typer.echo(
        f"{events[-1]['number']:,} events, verified. Head: {events[-1]['hash']}" if events else "No events."
    )
