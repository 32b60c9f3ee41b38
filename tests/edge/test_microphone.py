import sys
from types import SimpleNamespace

import numpy as np
import pytest
import soxr

from sottovoce.edge.folder import Folder
from sottovoce.edge.microphone import Microphone
from sottovoce.errors import SottovoceError
from sottovoce.protocol.devices import Condition
from tests.support.devices import Device, voice


class Hardware:
    """Stands in for sounddevice and a USB microphone, on a clock that only sleeping moves."""

    class PortAudioError(Exception):
        pass

    def __init__(self, rate=16_000, channels=1):
        self.rate, self.channels, self.sound = rate, channels, soxr.resample(voice(), 16_000, rate)
        self.plugged, self.listed, self.callback, self.time, self.sent = True, False, None, 0.0, 0

    def _terminate(self):
        self.listed = False

    def _initialize(self):
        self.listed = self.plugged

    def query_devices(self, device, kind):
        if not self.listed:
            raise self.PortAudioError("Error querying device -1")
        return {"default_samplerate": float(self.rate), "max_input_channels": self.channels}

    def InputStream(self, *, samplerate, channels, callback, **_):
        if (samplerate, channels) != (self.rate, self.channels):
            raise self.PortAudioError("Invalid sample rate")
        return SimpleNamespace(
            samplerate=samplerate,
            channels=channels,
            start=lambda: setattr(self, "callback", callback),
            close=lambda ignore_errors: setattr(self, "callback", None),
        )

    def unplug(self):
        self.plugged, self.callback = False, None

    def sleep(self, seconds):
        self.time += seconds
        if self.callback:
            block = self.sound.take(self.sent + np.arange(round(seconds * self.rate)), mode="wrap")
            self.sent += len(block)
            self.callback(np.repeat(block[:, None], self.channels, axis=1), len(block), None, None)


@pytest.fixture
def plug(monkeypatch):
    def plugged(**kind):
        monkeypatch.setitem(sys.modules, "sounddevice", hardware := Hardware(**kind))
        return hardware, Microphone(None, lambda: hardware.time, hardware.sleep)

    return plugged


def during(device, seconds):
    end, ticks = device.source.seconds + seconds, []
    while device.source.seconds < end:
        ticks.append(device.loop.step())
    return [tick for tick in ticks if tick]


def test_an_unplugged_microphone_is_reported_and_heard_again_when_it_returns(state, models, plug):
    hardware, microphone = plug()
    device = Device(state, models["first"], source=microphone)
    assert [(tick.time, tick.speech) for tick in during(device, 10)] == [(0, True), (5, True)]
    hardware.unplug()
    assert [tick.speech for tick in during(device, 30)] == [False] * 6
    assert (device.health.condition, device.said("plugged in")) == (Condition.NO_MICROPHONE, 2)
    hardware.plugged = True
    assert during(device, 15)[-1].speech
    assert device.health.condition == Condition.MONITORING


def test_a_muted_microphone_is_not_taken_for_a_quiet_room(state, models, plug):
    hardware, microphone = plug()
    hardware.sound = np.zeros(80_000, np.float32)
    device = Device(state, models["first"], source=microphone)
    during(device, 65)
    assert (device.health.condition, device.said("muted")) == (Condition.NO_MICROPHONE, 1)


def test_a_pause_closes_the_microphone(state, models, plug):
    hardware, microphone = plug()
    device = Device(state, models["first"], source=microphone)
    during(device, 3)
    assert hardware.callback
    Folder(state).pause(None)
    during(device, 1)
    assert hardware.callback is None


def test_a_stereo_microphone_at_48_khz_gives_the_same_sound(plug):
    hardware, microphone = plug(rate=48_000, channels=2)
    (heard,) = microphone.recording(1)
    assert np.corrcoef(heard, voice())[0, 1] > 0.99
    assert hardware.callback is None


def test_a_loop_that_falls_behind_gets_only_the_last_30_seconds(plug):
    hardware, microphone = plug()
    microphone.read(listening=True)
    for _ in range(4 * 60):
        hardware.sleep(0.25)
    assert len([*filter(None, (microphone.read(listening=True) for _ in range(12)))]) == 6


def test_recording_with_no_microphone_says_so(plug):
    hardware, microphone = plug()
    hardware.unplug()
    with pytest.raises(SottovoceError, match="cannot be opened"):
        list(microphone.recording(1))


def test_without_portaudio_it_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "sounddevice", None)
    with pytest.raises(SottovoceError, match="libportaudio2"):
        list(Microphone(None).recording(1))
