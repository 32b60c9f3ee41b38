"""`install.sh` and `upgrade.sh` on an emulated 64-bit Debian, with a hub on loopback."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from sottovoce.hub.creation import create_hub
from sottovoce.hub.database import open_hub
from sottovoce.runtime.bundle import load_bundle
from tests.support.hub import Served

ROOT = Path(__file__).resolve().parents[2]
DEBIAN = ROOT / ".venv" / "debian"
PLATFORMS = [f"--platform=manylinux{one}_aarch64" for one in ("2014", *(f"_2_{n}" for n in range(17, 37)))]
# This release gets as far as storing its status in a format of its own, and dies.
BREAKAGE = """
def serve(folder, *_, **__):
    folder.status.write_text('{"version": 99}')
    folder.history.mkdir(exist_ok=True)
    (folder.history / "999999.jsonl").write_text('{"version": 99}')
    raise SystemExit("broken")
"""
SESSION = """
set -e
cd /given
export PIP_NO_INDEX=1 PIP_FIND_LINKS=/given/needs PIP_NO_COMPILE=0
seen() { sottovoce-edge status --json >$1.json; readlink /opt/sottovoce >$1.software; }
source/install.sh --i2s good/*.whl invitation --consent
sottovoce-edge onboard /given/calm
until sottovoce-edge status --json | grep -q no_microphone; do sleep 1; done
seen installed
source/upgrade.sh broken/*.whl || echo $? >refused
sleep 1
until flock --nonblock /var/lib/sottovoce true; [ $? = 1 ]; do sleep 1; done
seen rolled-back
source/upgrade.sh good/*.whl
seen upgraded
systemctl stop sottovoce-edge
/usr/bin/systemd-analyze verify /etc/systemd/system/sottovoce-edge.service
"""

pytestmark = [
    pytest.mark.soak,
    pytest.mark.skipif(
        os.geteuid() != 0 or not (shutil.which("debootstrap") and shutil.which("qemu-aarch64-static")),
        reason="needs root, debootstrap and qemu-user-static",
    ),
]


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *arguments], check=True)


def build_wheels(given):
    source = given / "source"
    shutil.copytree(ROOT / "deploy/edge", source, ignore=shutil.ignore_patterns("__pycache__", "build"))
    needs = tomllib.loads((source / "pyproject.toml").read_text())["project"]["dependencies"]
    wheels = "--only-binary=:all:", "--python-version=3.11", "-c", ROOT / "constraints.txt", *PLATFORMS
    pip("download", "-d", given / "needs", *wheels, *needs)
    for name, addition in (("good", ""), ("broken", BREAKAGE)):
        with (source / "sottovoce/edge/loop.py").open("a") as file:
            file.write(addition)
        pip("wheel", "--no-deps", "--no-index", "--no-build-isolation", "-w", given / name, source)


def test_a_fresh_system_is_installed_rolled_back_from_a_bad_upgrade_and_upgraded(
    tmp_path, models, recordings
):
    subprocess.run([ROOT / ".ci/debian", DEBIAN, "true"], check=True)
    subprocess.run(["cp", "-a", DEBIAN.resolve(), root := tmp_path / "root"], check=True)
    build_wheels(given := root / "given")
    shutil.copytree(recordings[0].parent, given / "calm")
    (given / "calm").chmod(0o755)
    shutil.copy(Path(__file__).with_name("systemctl"), root / "usr/local/bin")
    (root / "boot/firmware").mkdir(parents=True)
    (root / "boot/firmware/config.txt").write_text("[pi5]\n")

    create_hub(tmp_path / "hub", "127.0.0.1", 0)
    with open_hub(tmp_path / "hub") as hub:
        (served := Served(hub, tmp_path)).start()
        try:
            assert (
                served.command("publish", models["first"], "--allow-no-dp", "--allow-simulation").status == 0
            )
            (given / "invitation").write_text(served.command("invite", "Room 1").out)
            subprocess.run([ROOT / ".ci/debian", root, "bash", "-c", SESSION], check=True, timeout=3600)
            assert served.seen()["consent"] and served.seen()["release"] == 1
        finally:
            served.stop()

    digest = load_bundle(models["first"]).digest
    steps = "installed", "rolled-back", "upgraded"
    for seen in (json.loads((given / f"{step}.json").read_text()) for step in steps):
        assert (seen["running"], seen["onboarded"], seen["model"], seen["problems"]) == (
            True,
            True,
            digest,
            [],
        )
    first, back, last = ((given / f"{step}.software").read_text() for step in steps)
    assert first == back != last and (given / "refused").read_text() == "1\n"
    assert "broken" in (root / "loop.log").read_text()
    assert not list(root.glob("var/lib/sottovoce/history/999999*")) and not list(root.glob("run/sottovoce-*"))
    assert (root / "etc/systemd/system/multi-user.target.wants/sottovoce-edge.service").is_symlink()
    assert (
        (root / "boot/firmware/config.txt")
        .read_text()
        .endswith("[all]\ndtoverlay=googlevoicehat-soundcard\n")
    )
