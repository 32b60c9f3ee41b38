"""A real browser for the tests of pages."""

import shutil
from contextlib import contextmanager
from dataclasses import dataclass, field

import pytest

_QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@dataclass
class Seen:
    page: object
    errors: list = field(default_factory=list)
    requests: list = field(default_factory=list)  # every URL but the data: ones

    def scrolls_sideways(self):
        return self.page.evaluate(
            "document.documentElement.scrollWidth > document.documentElement.clientWidth"
        )


@contextmanager
def browser_page(width=1100, height=800, **context):
    """Open an empty page in headless Chromium, and record its errors and requests."""
    api = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not installed")
    with api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=_QUIET, timeout=120_000)
        try:
            seen = Seen(
                browser.new_context(viewport={"width": width, "height": height}, **context).new_page()
            )
            seen.page.on("console", lambda line: line.type == "error" and seen.errors.append(line.text))
            seen.page.on("pageerror", lambda error: seen.errors.append(str(error)))
            seen.page.on("request", lambda r: r.url.startswith("data:") or seen.requests.append(r.url))
            yield seen
        finally:
            browser.close()
