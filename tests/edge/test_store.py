import json
import re
import resource
import signal
import time
from contextlib import contextmanager

import pytest

from sottovoce.edge import clock, history
from sottovoce.edge.folder import Folder
from sottovoce.edge.history import History
from sottovoce.errors import SottovoceError
from sottovoce.protocol.devices import Condition
from tests.support.cli import sottovoce
from tests.support.devices import NOON, Device, Fed, angry, calm

MINUTE = [None] * 12
YEAR = 365 * 86_400


@pytest.fixture
def start(state, models):
    return lambda **options: Device(state, models["first"], **options)


def minutes(state):
    return list(History(Folder(state)).minutes())


@contextmanager
def full_card(size):
    """The system refuses to let any file grow past this size, as it would with no space left."""
    handler, limits = signal.signal(signal.SIGXFSZ, signal.SIG_IGN), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def test_the_store_has_room_for_no_audio_trait_or_code(state, start):
    start().hears(calm(24))
    files = {str(path.relative_to(state)): path for path in state.rglob("*") if path.is_file()}
    assert sorted(files) == ["history/000001.jsonl", "onboarding.safetensors", "status.json"]
    lines = [json.loads(line) for line in files["history/000001.jsonl"].read_text().splitlines()]
    assert [len(line["scores"]) for line in lines] == [12, 12]
    assert sum(path.stat().st_size for path in files.values()) < 12_000  # under 0.4 s of audio
    assert not any(path.stat().st_mode & 0o077 for path in state.rglob("*"))


def test_a_restart_keeps_the_sum_and_the_flag_but_a_day_without_power_ends_it(start):
    start().hears(angry(24))  # and then the power fails
    device = start(origin=NOON + 125)
    assert [tick.flag for tick in device.hears(angry(7))[-2:]] == [False, True]
    soon = start(origin=NOON + 300)
    assert (soon.hears(calm(1))[0].flag, soon.health.flags) == (True, device.health.flags)
    later = start(origin=NOON + 86_400)
    (tick,) = later.hears(angry(1))
    assert (tick.flag, tick.median, later.health.flags[0].cleared_at) == (False, None, NOON + 86_405)


def test_on_a_full_card_flags_still_rise_and_the_history_catches_up(state, start):
    device = start()
    device.hears(MINUTE)
    with full_card((state / "history/000001.jsonl").stat().st_size + 20):
        assert device.hears(angry(60))[-1].flag
        assert (device.health.condition, len(device.health.flags)) == (Condition.STORAGE_FULL, 1)
        assert len(minutes(state)) == 1
    device.hears(MINUTE)
    assert [minute.time - NOON for minute in minutes(state)] == list(range(0, 420, 60))
    assert (device.health.condition, device.said("Free some space")) == (Condition.MONITORING, 1)


def test_it_starts_and_pauses_on_a_full_card(state, start):
    with full_card(0):
        device = start()
        assert device.hears(calm(2))[-1].speech
        assert device.health.condition == Condition.STORAGE_FULL
        Folder(state).pause(None)
        assert not device.hears(calm(1))[0].speech


@pytest.mark.parametrize(
    "rubbish", [b"\0" * 9000, b'{"version":1,"ti', b"[]", b'{"version":1}', b"\xff\xfe", b"[" * 4000]
)
def test_damage_costs_only_the_lines_that_it_touches(state, start, rubbish):
    start().hears(MINUTE * 3)
    lines = (path := state / "history/000001.jsonl").read_bytes().splitlines()
    path.write_bytes(b"\n".join([lines[0], rubbish, lines[2], rubbish]))
    device = start(origin=NOON + 180)
    device.hears(MINUTE)
    assert [minute.time - NOON for minute in minutes(state)] == [0, 120, 180]
    assert device.said("damaged lines") == 1


@pytest.mark.slow
@pytest.mark.parametrize("rubbish", [b"", b"\0" * 99, b"[]", b'{"version":1,"flags":3}'])
def test_a_damaged_status_gets_its_flags_back_from_the_history(state, start, rubbish):
    first = start()
    first.hears(angry(72))
    (state / "status.json").write_bytes(rubbish)
    device = start(origin=NOON + 400)
    assert [(flag.id, flag.cleared_at) for flag in device.health.flags] == [(first.health.flags[0].id, None)]
    assert (device.hears(angry(1))[0].flag, device.said("is damaged")) == (True, 1)


@pytest.mark.parametrize("name", ["status.json", "history/000001.jsonl"])
def test_a_newer_store_is_refused_and_left_alone(state, start, name):
    start().hears(MINUTE)
    (state / name).write_text(newer := re.sub('"version": ?[0-9]', '"version":9', (state / name).read_text()))
    with pytest.raises(SottovoceError, match=r"version 9.*Upgrade"):
        start()
    assert (state / name).read_text() == newer


def test_a_clock_that_starts_in_1970_is_reported_and_flags_get_their_true_time_later(state, start):
    start().hears(MINUTE)
    device = start(origin=12)
    assert device.hears(angry(60))[-1].flag
    assert device.health.condition == Condition.CLOCK_UNSET
    assert [(m.clock, m.time - NOON) for m in minutes(state)[:2]] == [("set", 0), ("unset", 60)]
    device.origin = NOON + 86_400
    device.hears(MINUTE)
    assert (device.health.condition, device.health.flags[0].raised_at) == (
        Condition.MONITORING,
        NOON + 86_550,
    )


@pytest.mark.slow
@pytest.mark.parametrize("jump", [-NOON, -YEAR, 3600, 70 * YEAR, 9000 * YEAR])
def test_a_jump_of_the_clock_neither_moves_a_flag_nor_erases_history(state, start, jump):
    device = start(keep_days=1)
    ticks = device.hears(angry(18))
    device.origin += jump
    ticks += device.hears(angry(18))
    assert ([tick.flag for tick in ticks].index(True), len(minutes(state))) == (29, 3)
    assert device.said("The clock") == 1


def test_history_and_cleared_flags_are_kept_for_so_many_days_and_no_longer(state, start, monkeypatch):
    monkeypatch.setattr(history, "MINUTES_A_FILE", 10)
    device = start(keep_days=2)
    device.hears(angry(60) + calm(72))
    assert device.health.flags[0].cleared_at
    device.hears(MINUTE * 24)
    assert [minute.time - NOON for minute in minutes(state)] == list(range(1200, 2100, 60))
    assert device.health.flags == ()


def test_a_replay_starts_afresh_after_another(start):
    assert start(source=Fed(live=False)).hears(angry(60))[-1].flag
    (tick,) = start(source=Fed(live=False)).hears(angry(1))
    assert (tick.flag, tick.median) == (False, None)
    assert not start().hears(angry(1))[0].flag


@pytest.mark.parametrize("status_is_lost", [False, True])
def test_a_replays_flag_is_never_offered_as_the_wearers(state, start, status_is_lost):
    assert start(source=Fed(live=False)).hears(angry(60))[-1].flag
    start().hears(MINUTE)
    if status_is_lost:
        (state / "status.json").unlink()
    assert start().health.flags == ()


def test_a_replay_deletes_no_history_however_long_ago_the_wearer_spoke(state, start, monkeypatch):
    monkeypatch.setattr(history, "MINUTES_A_FILE", 1)
    start().hears([*calm(12), *MINUTE * 3])
    start(source=Fed(live=False), keep_days=1).hears(calm(12))
    assert [minute.clock for minute in minutes(state)] == ["set"] * 4


def test_a_flipped_bit_in_one_lines_version_is_only_damage(state, start):
    start().hears(MINUTE * 2)
    path = state / "history/000001.jsonl"
    path.write_text(path.read_text().replace('"version":3', '"version":7', 1))
    assert start().said("1 damaged lines") == 1


def test_a_changed_digit_is_noticed_in_the_history_the_status_and_a_pause(state, start):
    start().hears(MINUTE * 2)
    Folder(state).pause(NOON)
    for name in ("history/000001.jsonl", "status.json", "pause.json"):
        (state / name).write_text((state / name).read_text().replace("1800014", "1800004", 1))
    device = start()
    assert (device.said("1 damaged lines"), device.said("status.json: is damaged")) == (1, 1)
    assert Folder(state).paused(NOON + 1)


def test_a_timed_pause_that_cannot_be_timed_holds_and_says_so(state, monkeypatch):
    def said():
        return sottovoce("edge", "pause", "--minutes", 10, "--state", state).out

    assert said() == "Paused for 10 min.\n" and not Folder(state).paused(time.time() + 601)
    with full_card(0):
        assert not Folder(state).pause(time.time() + 600)
    assert Folder(state).paused(time.time() + YEAR)
    monkeypatch.setattr(clock, "plausible", lambda _: False)
    assert "resume`, since the clock is not set" in said() and Folder(state).paused(time.time() + YEAR)


def test_a_replay_leaves_a_real_wearers_record_alone(state, start):
    start().hears(angry(60))
    before = {path: path.read_bytes() for path in state.rglob("*.json*")}
    assert not start(source=Fed(live=False)).hears(calm(12))[0].flag
    assert {path: path.read_bytes() for path in state.rglob("*.json*")} == before
