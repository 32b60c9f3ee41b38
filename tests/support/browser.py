"""A real browser for the tests of pages."""

import shutil
from contextlib import contextmanager
from dataclasses import dataclass, field

import pytest

# Chromium reads only the last list of these, so Playwright's own come first.
_DISABLED_FEATURES = """
    AvoidUnnecessaryBeforeUnloadCheckSync DestroyProfileOnBrowserClose HttpsUpgrades PreconnectToSearch
    HttpsFirstBalancedModeAutoEnable LensOverlay MediaRouter PaintHolding ThirdPartyStoragePartitioning
    OptimizationHints NetworkTimeServiceQuerying AimEnabled AvoidCorsURLLoaderRestartOnRedirect Translate
    SkipListAccountsWithoutGaiaCookies
"""
# These draw the browser's own toolbar in each new window, or start renderers, for a third of a test's time.
_COSTLY_FEATURES = """
    WebUIOmniboxPopup WebUIOmniboxAimPopup WebUIOmniboxFullPopup InitialWebUI WebUIReloadButton
    PreloadTopChromeWebUI SpareRendererForSitePerProcess RenderDocument
"""
_QUIET = [
    f"--disable-features={','.join((_DISABLED_FEATURES + _COSTLY_FEATURES).split())}",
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

    def violations(self):
        """What axe-core finds on the page, by every rule that it has, as ids with the elements at fault."""
        axe = pytest.importorskip("axe_playwright_python.sync_playwright").Axe()
        found = axe.run(self.page, options={"rules": {"target-size": {"enabled": True}}}).response[
            "violations"
        ]
        return {one["id"]: [node["html"] for node in one["nodes"]] for one in found}


@contextmanager
def chromium(*arguments):
    """Start a headless browser."""
    api = pytest.importorskip("playwright.sync_api")
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not installed")
    with api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=path, args=[*_QUIET, *arguments], timeout=120_000
        )
        try:
            yield browser
        finally:
            browser.close()


@contextmanager
def new_page(browser, width=1100, height=800, **options):
    """Open an empty page with cookies of its own, and record its errors and requests."""
    with browser.new_context(viewport={"width": width, "height": height}, **options) as context:
        seen = Seen(context.new_page())
        seen.page.on("console", lambda line: line.type == "error" and seen.errors.append(line.text))
        seen.page.on("pageerror", lambda error: seen.errors.append(str(error)))
        seen.page.on("request", lambda r: r.url.startswith("data:") or seen.requests.append(r.url))
        yield seen


@contextmanager
def browser_page(width=1100, height=800, **options):
    """Open one page in a browser of its own."""
    with chromium() as browser, new_page(browser, width, height, **options) as seen:
        yield seen
