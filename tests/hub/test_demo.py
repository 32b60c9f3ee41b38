"""The hub with the real monitoring loop, as processes."""

import itertools
import json
import os
import re
import signal
import subprocess
import sys

import numpy as np
import pytest
import soundfile

from sottovoce.corpora.synthetic.voices import State, random_voice, speak
from sottovoce.hub import releases, wearers
from sottovoce.net.supervision import stop
from tests.support.browser import browser_page
from tests.support.cli import sottovoce
from tests.support.hub import eventually
from tests.support.staff import sign_in


@pytest.mark.slow
def test_the_loop_follows_its_hub_and_outlives_it(served, device, tmp_path):
    rng = np.random.default_rng(0)
    voice, takes = random_voice(rng), [tmp_path / f"{take}.wav" for take in range(3)]
    for take in takes:
        soundfile.write(take, speak(voice, State(), 5, rng), 16_000)
    assert sottovoce("edge", "onboard", *takes, "--state", device.state, "--accept-agitated").status == 0
    command = [
        sys.executable,
        "-m",
        "sottovoce",
        "edge",
        "run",
        "--state",
        device.state,
        "--input",
        "-",
        "--json",
    ]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as loop:
        try:
            served.publish("new heads")
            eventually(lambda: (served.seen()["release"], served.seen()["condition"]) == (2, "monitoring"))
            served.publish("new encoder", encoder=1)
            eventually(lambda: "Release 3 waits for those recordings." in served.seen()["notes"])
            assert served.seen()["release"] == 2
            wearers.set_shortest_episode(served.hub, device.wearer, 10)
            wearers.set_margin(served.hub, device.wearer, 0.6)
            eventually(lambda: (served.seen()["margin_in_use"], served.seen()["episode_in_use"]) == (0.6, 10))
            releases.withdraw(served.hub, 2)
            eventually(lambda: served.seen()["release"] == 1)
            served.stop()
            eventually(lambda: "does not answer" in sottovoce("edge", "status", "--state", device.state).out)
            status = json.loads(sottovoce("edge", "status", "--state", device.state, "--json").out)
            ticks, _ = loop.communicate((speak(voice, State(), 5, rng) * 32767).astype("<i2").tobytes(), 120)
        finally:
            stop([loop])
    assert (loop.returncode, json.loads(ticks)["speech"]) == (0, True)
    assert status["threshold"] == json.loads(ticks)["threshold"]
    assert status["threshold"] == pytest.approx(status["baseline"] + 0.6, abs=2e-4)


@pytest.mark.soak
def test_the_demo_can_leave_a_populated_hub_running_until_it_is_interrupted(tmp_path):
    command = [sys.executable, "-m", "examples.devices", "--keep"]
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as demo:
        try:
            said = "".join(itertools.takewhile(lambda line: "Ctrl-C" not in line, demo.stdout))
            url, password = re.search(r"Open (https\S+).*password is (\S+)", said, re.DOTALL).groups()
            with browser_page(ignore_https_errors=True) as seen:
                sign_in(seen.page, url, "admin", password)
                assert "All devices (27)" in seen.page.inner_text("#devices")
            demo.send_signal(signal.SIGINT)
            assert demo.wait(120) == 0
        finally:
            stop([demo])
    assert list(tmp_path.glob("sottovoce-*")) == []


@pytest.mark.soak
def test_the_demo_goes_through_every_step_and_leaves_nothing_behind(tmp_path):
    command = [sys.executable, "-m", "examples.devices"]
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=1800)
    assert done.returncode == 0, done.stderr
    assert "All are back on release 1." in done.stdout
    assert list(tmp_path.glob("sottovoce-*")) == []
