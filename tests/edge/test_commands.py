import io
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import soundfile

from sottovoce.audio import decode
from sottovoce.edge.folder import Folder
from tests.support.browser import browser_page
from tests.support.cli import sottovoce
from tests.support.devices import NOON, Device, angry, calm, voice, wav

SILENCE = np.zeros(80_000, np.float32)


@pytest.fixture
def edge(state):
    return lambda command, *arguments: sottovoce("edge", command, "--state", state, *arguments)


@pytest.fixture
def replay(edge, models):
    return lambda path, *more: edge("run", "--model", models["first"], "--input", path, "--json", *more)


@pytest.fixture
def piped(state, models):
    @contextmanager
    def started(**environment):
        options = ["--model", models["first"], "--state", state, "--input", "-", "--json"]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = [sys.executable, "-m", "sottovoce", "edge", "run", *options]
        with subprocess.Popen(command, env=os.environ | environment, **pipes) as loop:
            try:
                yield loop
            finally:
                loop.kill()

    return started


def lines(done):
    return [json.loads(line) for line in done.out.splitlines()]


def pcm(samples):
    return (samples * 32767).astype("<i2").tobytes()


def answer(loop, samples):
    loop.stdin.write(pcm(samples))
    loop.stdin.flush()
    return json.loads(loop.stdout.readline())


@pytest.mark.slow
def test_a_replay_prints_a_line_a_tick_on_the_files_own_clock(replay, edge, tmp_path):
    ticks = lines(replay(wav(tmp_path / "a.wav", SILENCE, *angry(29), voice(4)[:40_000])))
    assert [tick["time"] for tick in ticks] == list(range(0, 155, 5))
    assert [(t["speech"], t["agitation"], t["flag"]) for t in ticks[:1]] == [(False, None, False)]
    assert all(tick["speech"] is True and 1 < tick["agitation"] < 4 for tick in ticks[1:])
    assert [tick["flag"] for tick in ticks[-2:]] == [False, True]
    status = json.loads(edge("status", "--json").out)
    assert (status["condition"], status["flag"], status["threshold"]) == (
        "stopped",
        True,
        ticks[0]["threshold"],
    )
    assert "up since" in edge("status").out


def test_the_papers_rule_and_a_shorter_episode_can_be_chosen(replay, tmp_path):
    episode = wav(tmp_path / "a.wav", *angry(12))
    assert lines(replay(episode, "--shortest-episode", 2))[-1]["flag"]
    assert replay(episode, "--threshold", 2.5, "--shortest-episode", 2).status == 2


def test_microphone_gain_changes_no_line(replay, tmp_path):
    soft, loud = (
        lines(replay(wav(tmp_path / "a.wav", voice() * gain, voice(4) * gain))) for gain in (0.01, 4)
    )
    assert soft == loud


def test_a_silent_file_and_one_past_the_limit_for_recordings_are_ordinary(replay, tmp_path, monkeypatch):
    monkeypatch.setattr(decode, "LONGEST_SECONDS", 6)
    done = replay(wav(tmp_path / "a.wav", SILENCE, SILENCE))
    assert (done.status, [tick["speech"] for tick in lines(done)]) == (0, [False, False])


def test_a_bad_input_is_named_before_anything_is_stored(replay, state, tmp_path):
    (tmp_path / "text.wav").write_text("not audio")
    for name in ("text.wav", "missing.wav"):
        done = replay(tmp_path / name)
        assert (done.status, done.out, name in done.err) == (1, "", True)
    assert not Folder(state).status.exists()


def test_two_voices_in_stereo_get_a_cure_that_needs_no_flag(replay, edge, models, tmp_path):
    turns = np.stack([np.r_[voice(), SILENCE], np.r_[SILENCE, voice(4)]], axis=1)
    soundfile.write(path := tmp_path / "both.wav", turns, 16_000)
    for done in (replay(path), edge("onboard", "--model", models["first"], path)):
        assert (done.status, "Save the participant's channel alone" in done.err) == (1, True), done.err
        assert "--channel" not in done.err


def test_a_file_that_is_cut_short_ends_with_a_warning_and_keeps_what_was_heard(replay, state, tmp_path):
    soundfile.write(path := tmp_path / "a.flac", np.concatenate(calm(6)), 16_000)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
    done = replay(path)
    assert (done.status, "cut short" in done.err) == (0, True)
    assert len(json.loads((state / "history/000001.jsonl").read_text())["scores"]) == len(lines(done)) > 0


def test_run_says_what_must_come_first(edge, models, recordings, state):
    assert "another encoder" in edge("run", "--model", models["new encoder"], "--input", recordings[0]).err
    assert "not enrolled" in edge("run", "--input", recordings[0]).err
    Folder(state).onboarding.unlink()
    assert "edge onboard" in edge("run", "--model", models["first"], "--input", recordings[0]).err


@pytest.mark.parametrize("command", [["status"], ["pause"], ["resume"], ["report"], ["forget", "--yes"]])
def test_a_mistyped_folder_does_not_pass_for_a_done_job(command, tmp_path):
    done = sottovoce("edge", *command, "--state", tmp_path / "nowhere")
    assert (done.status, "no such device folder" in done.err) == (1, True)


def test_history_is_kept_for_at_most_ten_years(replay, recordings):
    assert replay(recordings[0], "--keep-days", 3651).status == 2


@pytest.mark.parametrize("threshold", ["nan", "-1", "5"])
def test_a_threshold_off_the_scale_is_wrong_usage(replay, recordings, threshold):
    assert replay(recordings[0], "--threshold", threshold).status == 2


@pytest.mark.slow
def test_a_pipe_is_answered_tick_by_tick_and_no_second_loop_shares_the_folder(
    piped, edge, replay, models, recordings
):
    with piped() as loop:
        assert answer(loop, voice(4))["agitation"] > 2
        assert json.loads(edge("status", "--json").out)["condition"] == "monitoring"
        assert "another loop" in edge("run", "--model", models["first"]).err
        beside = replay(recordings[0])
        assert (len(lines(beside)), "not stored" in beside.err) == (1, True)
        out, _ = loop.communicate(pcm(voice())[:-1], timeout=120)
        assert (loop.returncode, json.loads(out)["time"]) == (0, 5)


def test_a_wav_file_on_the_pipe_is_refused(piped, recordings):
    with piped() as loop:
        _, err = loop.communicate(recordings[0].read_bytes()[:9000], timeout=120)
    assert (loop.returncode, b"must be raw" in err) == (1, True)


def test_it_feeds_systemds_watchdog_and_stops_tidily_when_asked(piped, state):
    with tempfile.TemporaryDirectory() as short, socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(address := str(Path(short, "notify")))
        systemd.settimeout(120)
        with piped(NOTIFY_SOCKET=address) as loop:
            score = answer(loop, voice(4))["agitation"]
            assert systemd.recv(99) == b"WATCHDOG=1"
            loop.send_signal(signal.SIGTERM)
            assert loop.wait(120) == 0
    assert json.loads((state / "history/000001.jsonl").read_text())["scores"] == [round(score, 2)]


@pytest.mark.slow
def test_forget_stops_a_running_loop_and_leaves_only_what_is_not_ours(piped, edge, state):
    (state / "notes.txt").write_text("the clinic's own")
    (state / ".onboarding.safetensors.0a0a0a0a.partial").write_text("left by a power cut")
    with piped() as loop:
        answer(loop, voice())
        assert [edge(name).status for name in ("report", "pause")] == [0, 0]
        assert edge("forget", "--yes").status == 0
        assert loop.wait(120) == 0
    assert [path.name for path in state.rglob("*")] == ["notes.txt"]


def test_forget_asks_first(edge, state, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("n\n"))
    assert (edge("forget").status, Folder(state).onboarding.exists()) == (1, True)


def test_no_loop_runs_on_a_half_erased_folder(replay, recordings, state):
    (state / "erasing").touch()
    assert "edge forget" in replay(recordings[0]).err


def test_bench_gives_the_duty_cycle_and_the_memory(edge, models):
    figures = json.loads(edge("bench", "--model", models["first"], "--ticks", 2, "--json").out)
    speech, room = figures["inputs"].values()
    assert (speech["speech_ticks"], room["speech_ticks"]) == (2, 0)
    assert speech["duty_cycle"] == pytest.approx((speech["gate_ms"] + speech["score_ms"]) / 5000, abs=1e-4)
    assert figures["peak_resident_mb"] > 20


@pytest.mark.slow
def test_the_timeline_shows_flags_and_pauses_on_a_phone_with_no_network(edge, state, models):
    assert "Nothing has been recorded" in Path(edge("report").out.strip()).read_text()
    Device(state, models["first"], origin=NOON - 86_400).hears(calm(12))
    device = Device(state, models["first"])
    Folder(state).pause(NOON + 120)
    device.hears([None] * 24 + angry(72))
    with browser_page(width=380) as seen:
        seen.page.goto(address := Path(edge("report").out.strip()).as_uri())
        assert (seen.page.locator(".chart").count(), seen.page.get_by_text("Still up").count()) == (2, 1)
        for shape in ("rect.flag", "rect.deaf", "path.median"):
            assert seen.page.locator(f".chart {shape}").first.bounding_box()["width"] > 0
        assert (seen.errors, seen.requests, seen.scrolls_sideways()) == ([], [address], False)
