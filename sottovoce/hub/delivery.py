"""Sends one message: through Apprise for mail and the services that it knows, and else to a plain webhook.

No error repeats a URL, which may hold a password.
"""

import re
import ssl
from functools import lru_cache
from typing import Any, NamedTuple

from sottovoce.errors import SottovoceError

TIMEOUT_SECONDS = 60  # a receiver that is merely slow must not be taken to have failed
_MAX_URL = 2000


class AlertMessage(NamedTuple):
    """A message. Its id is the same at every attempt, and ``alerts`` has the facts of each alert in it."""

    id: str
    title: str
    body: str
    alerts: tuple[dict[str, str], ...] = ()


def recipients(url: str, *, heartbeat: bool = False) -> list[int | None]:
    """Check a URL. Return the number of each recipient of a mail, or one ``None`` for any other kind."""
    if len(url) <= _MAX_URL and url.isprintable():
        if _is_web_address(url):
            return [None]
        service = None if heartbeat else _service(url)
        if service is not None:
            return list(range(len(service.targets))) if _is_mail(url) else [None]
    raise SottovoceError(
        "The channel's URL cannot be used. Give https://HOST/PATH for a webhook or a heartbeat, or "
        f"mailtos://USER:PASSWORD@HOST?from=ADDRESS&to=ADDRESS for email, in at most {_MAX_URL:,} characters."
    )


@lru_cache(maxsize=100)
def is_plain_webhook(url: str) -> bool:
    """Say whether a URL is a web address that Apprise does not know. The first call takes a second."""
    return _is_web_address(url) and _service(url) is None


def send(url: str, recipient: int | None, message: AlertMessage) -> str | None:
    """Return why a message was not delivered, or ``None`` if it was."""
    try:
        if not is_plain_webhook(url):
            return _notify(url, recipient, message)
    except Exception as error:  # a plug-in's failure must not end the hub
        return f"It could not be sent ({type(error).__name__}). Set the channel up again."
    body: dict[str, Any] = {"version": "1.0", "type": "info", "attachments": []}  # as Apprise's JSON has them
    body |= {"title": message.title, "message": message.body, "id": message.id, "alerts": message.alerts}
    return _request("POST", url, json=body, headers={"Idempotency-Key": message.id})


def ping(url: str) -> str | None:
    """Call a monitor's address. Return why that failed, or ``None``."""
    return _request("GET", url)


def _request(method: str, url: str, **content: Any) -> str | None:
    """Make a request to the URL exactly as it was given, trusting the system's certificate authorities."""
    import httpx

    try:
        trust = ssl.create_default_context()
        with httpx.stream(method, url, verify=trust, timeout=TIMEOUT_SECONDS, **content) as response:
            return None if response.is_success else f"It answered with status {response.status_code}."
    except httpx.TimeoutException:
        return f"It did not answer within {TIMEOUT_SECONDS} s."
    except (httpx.HTTPError, httpx.InvalidURL, OSError, ValueError) as error:
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            return "Its certificate is not trusted. Add its authority to this system's, or set SSL_CERT_FILE."
        return f"It could not be reached ({type(error).__name__})."


def _notify(url: str, recipient: int | None, message: AlertMessage) -> str | None:
    import apprise
    from apprise.conversion import text_to_markdown

    service = _service(url)
    service.socket_connect_timeout = max(service.socket_connect_timeout, TIMEOUT_SECONDS)
    service.socket_read_timeout = max(service.socket_read_timeout, TIMEOUT_SECONDS)
    if _is_mail(url):
        service.headers["X-Sottovoce-Alert"] = message.id
        if recipient is not None:
            service.targets = [service.targets[recipient]]
    elif service.verify_certificate:  # Apprise hands this to Requests, which otherwise trusts its own list
        system = ssl.get_default_verify_paths()
        service.verify_certificate = system.cafile or system.capath or True
    body, body_format = message.body, "text"
    if service.notify_format == "markdown":  # Apprise would escape the links too, as it does for Teams
        links = {alert["link"] for alert in message.alerts}
        lines = [f"[Open]({line})" if line in links else text_to_markdown(line) for line in body.splitlines()]
        body, body_format = "\n\n".join(filter(None, lines)), "markdown"
    result = apprise.Apprise(service).notify(body, message.title, body_format=body_format)
    if result:
        return None
    reasons = [" ".join(entry.message.split()).rstrip(".") + "." for entry in result.logs()]
    return reasons[0][:300] if reasons else "It gave no reason."


def _service(url: str) -> Any:
    import apprise

    asset = apprise.AppriseAsset(app_id="Sottovoce", app_desc="Sottovoce", app_url="", http_redirects=False)
    asset.image_url_mask = asset.image_url_logo = ""  # or whoever reads an alert would fetch Apprise's icons
    return apprise.Apprise.instantiate(url, asset)


def _is_web_address(url: str) -> bool:
    return bool(re.match(r"https?://[^/?#\s]", url, re.IGNORECASE))


def _is_mail(url: str) -> bool:
    return url.lower().startswith("mailto")
