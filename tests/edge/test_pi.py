"""What a real Pi brings: no clock, swap, an I2S microphone, and systemd."""

import fcntl
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import soxr

from sottovoce.edge import clock, memory
from sottovoce.edge.pcm import Pcm, RateCheck
from sottovoce.edge.sources import PipeSource
from sottovoce.protocol.devices import Condition
from tests.support.cli import sottovoce
from tests.support.devices import NOON, Device, angry, calm, voice

ROOT = Path(__file__).resolve().parents[2]
DAYS_OFF = 3 * 86_400


@pytest.fixture
def kernel(monkeypatch, tmp_path):
    """A system that systemd runs, whose kernel has not heard from a time server."""
    (tmp_path / "systemd/system").mkdir(parents=True)
    monkeypatch.setattr(clock, "_SYSTEMD", tmp_path / "systemd")
    monkeypatch.setattr(clock, "_greatest_error", lambda: errors[-1])
    return (errors := [16_000_000])


def test_after_three_days_off_a_flag_is_undated_until_the_clock_is_synchronised(state, models, kernel):
    device = Device(state, models["first"])
    assert device.hears(angry(30))[-1].flag
    assert (device.health.condition, device.health.flags[0].raised_at) == (Condition.CLOCK_UNSET, None)
    assert "the clock is not set" in sottovoce("edge", "pause", "--minutes", 5, "--state", state).out
    sottovoce("edge", "resume", "--state", state)
    device.origin += DAYS_OFF
    for error in (500, 16_000_000):  # and then the network goes again
        kernel.append(error)
        device.hears([None])
        health = device.health
        assert (health.condition, health.flags[0].raised_at) == (Condition.MONITORING, NOON + DAYS_OFF + 150)


def test_timesyncds_marker_outlasts_the_kernels_confidence(kernel, tmp_path):
    assert not clock.synchronised()
    (tmp_path / "systemd/timesync").mkdir()
    (tmp_path / "systemd/timesync/synchronized").touch()
    assert clock.synchronised()


def test_the_kernel_answers_with_an_error_bound():
    assert 0 <= clock._greatest_error() <= 16_000_000


@pytest.mark.skipif(os.geteuid() != 0, reason="locking needs root, or LimitMEMLOCK=infinity")
def test_memory_taken_after_the_lock_is_locked():
    program = (
        "from sottovoce.edge.memory import lock_memory; assert lock_memory() is None;"
        "held = b'a' * 50_000_000;"
        "print(open('/proc/self/smaps_rollup').read().split('Locked:')[1].split()[0])"
    )
    assert int(subprocess.check_output([sys.executable, "-c", program])) > 48_000


@pytest.mark.parametrize(
    ("swap", "unit_limit", "refused"),
    [
        ("/dev/zram0 partition", None, True),
        ("/swap file", "max", True),
        ("/swap file", "0", False),
        ("", None, False),
    ],
)
def test_unlocked_memory_with_swap_keeps_the_microphone_closed(
    state, models, tmp_path, monkeypatch, swap, unit_limit, refused
):
    (tmp_path / "self").mkdir()
    (tmp_path / "self/cgroup").write_text("0::/self\n")
    (tmp_path / "swaps").write_text(f"Filename Type\n{swap}")
    if unit_limit:
        (tmp_path / "self/memory.swap.max").write_text(unit_limit + "\n")
    for name, value in {"_PROC": tmp_path, "_GROUPS": tmp_path, "_locked": lambda: False}.items():
        monkeypatch.setattr(memory, name, value)
    assert bool(memory.lock_memory()) == refused
    if refused:
        done = sottovoce("edge", "run", "--model", models["first"], "--state", state)
        assert (done.status, "microphone stays closed" in done.err) == (1, True)


def raw(sound, pcm):
    """The sound in the last channel. The others are dead: stuck, with a little noise."""
    live = soxr.resample(sound, 16_000, pcm.rate).astype(float)
    frames = np.random.default_rng(0).normal(0.25, 1e-4, (len(live), pcm.channels))
    frames[:, -1] = live
    words = (frames * 2**31).astype("<i4")
    return (
        {
            "U8": lambda: (words >> 24) + 128 & 0xFF,
            "S16_LE": lambda: (words >> 16).astype("<i2").view("u1"),
            "S24_3LE": lambda: words.view("u1").reshape(-1, 4)[:, 1:],
            "S24_LE": lambda: (words >> 8 & 0xFFFFFF).view("u1"),
            "S32_LE": lambda: words.view("u1"),
            "FLOAT_LE": lambda: frames.astype("<f4").view("u1"),
        }[pcm.format]()
        .astype("u1")
        .tobytes()
    )


def piped(data, pcm, tmp_path):
    (tmp_path / "raw").write_bytes(data)
    with (tmp_path / "raw").open("rb") as file:
        source, sounds = PipeSource(file.fileno(), pcm), []
        while not source.ended:
            sounds.append(source.read(listening=True))
    return source, [sound.samples for sound in sounds if sound]


@pytest.mark.parametrize(
    "pcm",
    [
        Pcm(),
        Pcm(48_000, 2, "S32_LE"),
        Pcm(44_100, 2, "S24_3LE"),
        Pcm(32_000, 1, "S24_LE"),
        Pcm(96_000, 6, "FLOAT_LE"),
        Pcm(22_050, 1, "U8"),
    ],
    ids=str,
)
def test_a_pipe_of_any_rate_and_format_gives_the_same_sound(pcm, tmp_path):
    source, ticks = piped(raw(np.concatenate(calm(3)), pcm), pcm, tmp_path)
    assert ([len(tick) for tick in ticks], source.issue) == ([80_000] * 3, None)
    assert np.corrcoef(np.concatenate(ticks), np.concatenate(calm(3)))[0, 1] > 0.98


@pytest.mark.parametrize("rate", [44_100, 48_000])
def test_a_recording_piped_at_the_wrong_rate_is_noticed(rate, tmp_path):
    assert "--rate" in piped(raw(np.concatenate(calm(2)), Pcm(rate)), Pcm(), tmp_path)[0].issue


@pytest.mark.parametrize(
    ("rate", "waited", "said"),
    [(8000, True, "slower"), (22_050, True, "faster"), (16_000, True, None), (900_000, False, None)],
)
def test_a_live_pipe_at_the_wrong_rate_is_noticed_even_in_silence(rate, waited, said):
    now = 0
    check = RateCheck(Pcm(), lambda: now)
    for now in np.arange(0, 35, 0.125):  # noqa: B007
        check.arrived(rate // 4, waited=waited)
    assert said in check.issue if said else check.issue is None


def test_the_pipes_options_are_refused_beside_a_file(state, models, recordings):
    options = "--model", models["first"], "--state", state, "--input", recordings[0], "--rate", 48_000
    assert sottovoce("edge", "run", *options).status == 2


I2S = """
pcm.null {{ type null }}
pcm.card {{ type file  slave.pcm null  file /dev/null  infile "{path}"  format raw }}
pcm.virtual {{ type plug  slave {{ pcm card  format S32_LE  rate 48000  channels 2 }} }}
pcm.default {{ type plug  slave.pcm absent }}
"""


@pytest.mark.slow
def test_the_loop_hears_a_virtual_i2s_microphone_through_portaudio_and_alsa(state, models, tmp_path):
    pytest.importorskip("sounddevice", exc_type=OSError)
    (tmp_path / "raw").write_bytes(raw(voice(4), Pcm(48_000, 2, "S32_LE")))
    os.mkfifo(wire := tmp_path / "wire")
    (tmp_path / "alsa.conf").write_text(I2S.format(path=wire))
    options = ["--model", models["first"], "--state", state, "--microphone", "virtual", "--json"]
    command = [sys.executable, "-m", "sottovoce", "edge", "run", *options]
    environment = os.environ | {"ALSA_CONFIG_PATH": str(tmp_path / "alsa.conf")}
    with (
        wire.open("r+b", buffering=0) as line,
        subprocess.Popen(["cat", *["raw"] * 9999], cwd=tmp_path, stdout=line) as speaker,
        subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as loop,
    ):
        try:
            fcntl.fcntl(line, fcntl.F_SETPIPE_SZ, 1 << 20)
            ticks = [json.loads(loop.stdout.readline()) for _ in range(2)]
        finally:
            loop.kill()
            speaker.kill()
    assert all(tick["speech"] and tick["agitation"] > tick["threshold"] for tick in ticks)


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd")
@pytest.mark.parametrize("unit", sorted(ROOT.glob("deploy/*/*.service")), ids=lambda path: path.name)
def test_systemd_accepts_every_unit(unit, tmp_path):
    def faults(text):
        (tmp_path / unit.name).write_text(text.replace("/opt/sottovoce/bin/sottovoce", sys.executable))
        command = ["systemd-analyze", "verify", "--recursive-errors=no", tmp_path / unit.name]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        return done.returncode or unit.name in done.stderr

    assert not faults(unit.read_text())
    assert faults(unit.read_text().replace("[Service]", "[Service]\nLimitMEMLOK=infinity"))


def test_the_unit_loads_the_sound_module_before_systemd_looks_up_its_devices():
    lines = (ROOT / "deploy/edge/sottovoce-edge.service").read_text().splitlines()
    unit = {name: value.split() for name, _, value in (line.partition("=") for line in lines)}
    assert unit["DeviceAllow"][0] == "char-alsa"
    assert "modprobe@snd.service" in set(unit.get("Wants", ())) & set(unit["After"])


@pytest.mark.parametrize(
    ("written", "name"),
    [
        ("USB PnP Sound Device", "USB PnP Sound Device"),
        ('"USB PnP"', "USB PnP"),
        (" 'USB PnP' \r", "USB PnP"),
        ("Jo's mic: Audio (hw:1,0) & $HOME", "Jo's mic: Audio (hw:1,0) & $HOME"),
    ],
)
def test_the_wrapper_reads_a_microphones_name_as_systemd_does(tmp_path, written, name):
    settings = tmp_path / "settings"
    settings.write_text(f"# The ward's own\n; SOTTOVOCE_MICROPHONE=old\n\nSOTTOVOCE_MICROPHONE={written}")
    script = (ROOT / "deploy/edge/sottovoce-edge").read_text()
    script = script.replace("/etc/default/sottovoce-edge", str(settings))
    script = script[: script.index("prlimit")] + "printenv SOTTOVOCE_MICROPHONE"
    assert subprocess.check_output(["sh", "-c", script]).decode() == f"{name}\n"
