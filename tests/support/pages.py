"""The commands, code and links in the README and the docs."""

import re
import shlex

from tests.support.paths import ROOT

PAGES = {
    path.stem: path
    for path in [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
}
_FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)


def blocks(page, language=""):
    return [body for kind, body in _FENCE.findall(PAGES[page].read_text()) if kind == language]


def prose(page):
    return _FENCE.sub("", PAGES[page].read_text())


def commands(page):
    """Each line of a block that runs sottovoce, directly or through a systemd unit, as its arguments."""
    found = []
    for line in "".join(blocks(page)).splitlines():
        line = re.sub(r"^\s*(\$ |sudo -iu sottovoce (?=sottovoce))?", "", line)
        line = re.sub(r"^sudo sottovoce-edge ", "sottovoce edge ", line)
        if unit := re.match(r"sudo systemctl enable --now (\S+)", line):
            (path,) = ROOT.glob(f"deploy/*/{unit[1]}.service")
            line = re.search(r"ExecStart=/opt/sottovoce/bin/(.*)", path.read_text())[1].replace(
                "$OPTIONS", ""
            )
        if line.startswith("sottovoce "):
            found.append(shlex.split(line, comments=True)[1:])
    return found
