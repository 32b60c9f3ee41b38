"""The alert channels, and what each has been sent."""

import re
import time
from typing import NamedTuple

from sottovoce.errors import SottovoceError
from sottovoce.hub import audit, delivery, wards
from sottovoce.hub.database import Hub
from sottovoce.hub.names import checked_name, folded, natural
from sottovoce.protocol.addresses import address

MAX_RECIPIENTS = 50  # over all channels
OVERDUE_MINUTES = 15

# The alerts that a channel was sent, by wearer, kind and cause. The value is when the cause ended, if it has.
Sent = dict[tuple[str, str, str], float | None]


class Channel(NamedTuple):
    """Where alerts go. Each recipient of a mail is one, so a bad address affects no other."""

    name: str
    url: str  # an Apprise URL, or the address of a webhook; it may hold a password
    ward: str | None = None  # the one that it hears of, or ``None`` for all
    overdue_minutes: float = OVERDUE_MINUTES  # how long a flag may wait before it is told again, once
    link: str | None = None  # where staff reach the pages, if not where the hub serves them
    heartbeat: bool = False  # it gets no alerts, and is called every minute while the hub is well
    recipient: int | None = None
    id: int = 0
    sent_at: float | None = None
    failing_since: float | None = None
    error: str | None = None
    waiting: int = 0

    def hears_of(self, ward: str | None) -> bool:
        """Say whether it is told of a ward's wearers, or of those in no ward."""
        return not self.heartbeat and self.ward in (None, ward)


def every(hub: Hub) -> list[Channel]:
    """Return every channel, once for each recipient."""
    return list(map(Channel._make, hub.rows(f"SELECT {', '.join(Channel._fields)} FROM channels")))


def by_name(hub: Hub) -> list[Channel]:
    """Return each channel once, in order. Of several recipients, the one that has failed longest stands."""
    ranked = sorted(every(hub), key=lambda channel: -(channel.failing_since or float("inf")))
    return sorted({one.name: one for one in ranked}.values(), key=lambda channel: natural(channel.name))


def named(hub: Hub, name: str) -> list[Channel]:
    """Return the channel of this name, once for each recipient."""
    name = checked_name(name, "a channel's name")
    return [channel for channel in every(hub) if folded(channel.name) == folded(name)]


def pages_url(hub: Hub, link: str | None = None) -> str:
    """Return the address of the staff pages, with no slash at its end."""
    return link.rstrip("/") if link else f"https://{address(hub.address.staff_host, hub.address.staff)}"


def store(hub: Hub, wanted: Channel) -> Channel:
    """Send a test through a channel and, if that works, store it in place of any of that name."""
    name = checked_name(wanted.name, "a channel's name")
    wanted = wanted._replace(
        name=name, ward=wards.listed_or_none(hub, wanted.ward), link=wanted.link or None, recipient=None
    )
    if wanted.link is not None and not re.fullmatch(r"https://[^\s/?#@]{1,260}/?", wanted.link):
        raise SottovoceError("--link: must be the pages' address, such as https://hub.clinic.example:8453")
    if not (wanted.link or hub.address.staff):
        raise SottovoceError(f"{hub.folder}: has not chosen its ports. Start `sottovoce hub serve` first.")
    recipients = delivery.recipients(wanted.url, heartbeat=wanted.heartbeat)
    replaced = named(hub, name)
    if not 0 < len(recipients) <= MAX_RECIPIENTS - len(every(hub)) + len(replaced):
        raise SottovoceError(
            f"Give a mail at least one address with to=, and all channels at most {MAX_RECIPIENTS}."
        )
    error = _send_test(hub, wanted)
    if error:
        raise SottovoceError(f"The test was not delivered, so nothing was changed. {error}")
    with hub.changing():
        already_sent = sent(hub, replaced[0]) if replaced else {}  # a new password repeats no alert
        if hub.change("DELETE FROM channels WHERE folded(name) = ?", folded(name)):
            hub.mark_erasure()  # of the old URL
        for recipient in recipients:
            fresh = wanted._replace(recipient=recipient, sent_at=time.time(), failing_since=None, error=None)
            hub.insert("channels", **fresh._asdict() | {"id": None, "waiting": 0})
        for channel in named(hub, name):
            store_progress(hub, channel, {}, already_sent)
        scope = "heartbeat" if wanted.heartbeat else wanted.ward or "all wards"
        audit.record(hub, "set an alert channel", detail=f"{name}: {scope}")
    return wanted


def test(hub: Hub, name: str) -> Channel:
    """Send a test through a stored channel, and raise if it is not delivered."""
    tried = [after_attempt(one, _send_test(hub, one), time.time()) for one in _required(hub, name)]
    with hub.changing():
        for channel in tried:
            store_progress(hub, channel, {}, {})
    errors = [channel.error for channel in tried if channel.error]
    if errors:
        raise SottovoceError(f"The test was not delivered. {errors[0]}")
    return tried[0]


def remove(hub: Hub, name: str) -> None:
    """Remove a channel."""
    with hub.changing():
        name = _required(hub, name)[0].name
        hub.change("DELETE FROM channels WHERE folded(name) = ?", folded(name))
        hub.mark_erasure()
        audit.record(hub, "removed an alert channel", detail=name)


def after_attempt(channel: Channel, error: str | None, now: float) -> Channel:
    """Return a channel as it stands once a message has been delivered, or has failed."""
    if error:
        return channel._replace(failing_since=channel.failing_since or now, error=error)
    return channel._replace(sent_at=now, failing_since=None, error=None)


def sent(hub: Hub, channel: Channel) -> Sent:
    """Return what a channel is on record as having been sent."""
    rows = hub.rows("SELECT wearer, kind, cause, ended_at FROM alerts WHERE channel = ?", channel.id)
    return {(wearer, kind, cause): ended_at for wearer, kind, cause, ended_at in rows}


def store_progress(hub: Hub, channel: Channel, stored: Sent, current: Sent) -> None:
    """Store a channel's state, and how what it was sent has changed, inside the caller's transaction."""
    state = ("sent_at", "failing_since", "error", "waiting")
    hub.update("channels", channel.id, **{name: getattr(channel, name) for name in state})
    for key in stored.keys() - current.keys():
        hub.change("DELETE FROM alerts WHERE (channel, wearer, kind, cause) = (?, ?, ?, ?)", channel.id, *key)
    for key, ended_at in current.items() - stored.items():
        hub.change(  # the channel or the wearer may have gone meanwhile
            "REPLACE INTO alerts (channel, wearer, kind, cause, ended_at) SELECT channels.id, wearers.id, "
            "?3, ?4, ?5 FROM channels, wearers WHERE channels.id = ?1 AND wearers.id = ?2",
            *(channel.id, *key, ended_at),
        )


def _send_test(hub: Hub, channel: Channel) -> str | None:
    if channel.heartbeat:
        return delivery.ping(channel.url)
    message = delivery.AlertMessage(
        f"test-{time.time_ns():x}", "Test alert", f"{pages_url(hub, channel.link)}/"
    )
    return delivery.send(channel.url, channel.recipient, message)


def _required(hub: Hub, name: str) -> list[Channel]:
    found = named(hub, name)
    if not found:
        raise SottovoceError(
            f"There is no alert channel {name!r}. To set one up, give its URL after the name."
        )
    return found
