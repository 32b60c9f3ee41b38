import gc
import tracemalloc
import zipfile
from dataclasses import replace
from itertools import cycle, islice

import numpy as np
import pytest
from safetensors.numpy import load

from sottovoce.audio.decode import audio_files, decode
from sottovoce.audio.features import extract
from sottovoce.audio.sources import AudioFile
from sottovoce.audio.vad import voiced_chunks
from sottovoce.edge import inference, wearer
from sottovoce.edge.folder import Folder
from sottovoce.edge.hub_client.model_store import ModelStore
from sottovoce.protocol.devices import Condition
from sottovoce.runtime.bundle import StoredMember, bundle_bytes, load_bundle
from tests.support.audio import vowel
from tests.support.cli import sottovoce
from tests.support.devices import NOON, Device, angry, calm, store_models, voice, wav
from tests.support.paths import SHARED_DATA


def test_lasting_agitation_raises_one_flag_and_calm_clears_it(state, models):
    device = Device(state, models["first"])
    raised = [tick.flag for tick in device.hears(calm(10) + angry(40) + calm(35))]
    assert 39 <= raised.index(True) <= 42
    (flag,) = device.health.flags
    assert flag.raised_at == NOON + 5 * (raised.index(True) + 1)
    assert (raised[-1], flag.cleared_at > flag.raised_at) == (False, True)


def test_a_burst_as_short_as_a_sneeze_is_not_speech(state, models):
    burst = np.where(np.arange(80_000) < 12_000, voice(4), np.float32(0))
    assert voiced_chunks(burst).sum() > 12
    assert not any(tick.speech or tick.flag for tick in Device(state, models["first"]).hears([burst] * 70))


@pytest.mark.slow
def test_everyday_sounds_raise_no_flag(state, models):
    if not (SHARED_DATA / "noise").is_dir():
        pytest.skip("the everyday sounds are not here")
    files = audio_files(SHARED_DATA / "noise")
    sounds = [np.resize(np.concatenate(list(decode(file))), 80_000) for file in files]
    ticks = Device(state, models["first"]).hears(islice(cycle(sounds), 720))
    assert not any(tick.flag for tick in ticks)
    assert np.mean([tick.speech for tick in ticks]) < 0.02


def test_a_fixed_threshold_takes_the_baselines_place(state, models):
    last = Device(state, models["first"], overrides={"fixed_threshold": 0.05}).hears(calm(30))[-1]
    assert (last.threshold, last.flag) == (0.05, True)


@pytest.mark.parametrize("kind", ["first", "fusion", "dynamic precision"])
def test_a_tick_scores_as_the_same_audio_does_in_a_file(state, models, recordings, kind):
    scorer = load_bundle(models[kind]).scorer
    features = extract(AudioFile(recordings[0]), scorer.front_end)
    (tick,) = Device(state, models[kind], wearer_check=False).hears([voice(0, 0)])
    assert tick.agitation == pytest.approx(
        scorer.score(features.frames, features.voiced).scores["agitation"], abs=1e-3
    )


def test_a_dc_offset_in_a_stream_changes_no_score(state, models):
    quiet = (voice(0) - voice(0).mean()) / 30
    clean, offset = Device(state, models["first"]).hears([quiet, quiet - np.float32(0.05)])
    assert clean.speech and offset.agitation == clean.agitation


def test_a_bundle_keeps_its_gate_and_the_loop_follows_it(state, models, tmp_path):
    with zipfile.ZipFile(models["first"]) as archive:
        member = StoredMember(archive.read("encoder-0.tflite"), load(archive.read("heads-0.safetensors")))
    scorer = load_bundle(models["first"]).scorer
    front_end = replace(scorer.front_end, gate="voice")
    packed = bundle_bytes([member], front_end, scorer.settings, privacy={"guarantee": True}, about={})
    (tmp_path / "voice").write_bytes(packed)
    first = Device(state, models["first"])
    first.hears([None])
    loop = first.loop._pipeline
    held = vowel(120, 5)
    assert not loop.tick(0, held).speech
    loop.use(replace(loop.active, model=load_bundle(tmp_path / "voice")))
    assert loop.tick(5, held).speech


def test_fusion_reaches_into_earlier_ticks_but_not_across_silence(state, models):
    def last(kind, before):
        return Device(state, models[kind]).hears([*before, voice(0)])[-1].agitation

    assert last("fusion", angry(3)) > last("fusion", []) + 0.2
    assert last("fusion", [*angry(3), None]) == last("fusion", [])
    assert last("first", angry(3)) == last("first", [])


def test_dynamic_precision_widens_the_code(state, models):
    plain, wider = (Device(state, models[kind]).hears(angry(3)) for kind in ("first", "dynamic precision"))
    assert 0 < max(abs(a.agitation - b.agitation) for a, b in zip(plain, wider, strict=True)) < 0.3


def test_a_released_bundles_trait_check_leaves_out_another_voice_and_keeps_the_wearer_shouting(state, models):
    sounds = [voice(0, 3), voice(4), voice(0, person=1)]
    checked = Device(state, models["released"], wearer_check=True).hears(sounds)
    assert [(tick.speech, tick.agitation is not None) for tick in checked] == [(True, True)] * 2 + [
        (True, False)
    ]
    assert Device(state, models["released"]).hears(sounds)[2].agitation is not None


def test_drift_that_lasts_asks_for_onboarding_and_outlives_a_restart(state, models, tmp_path, monkeypatch):
    monkeypatch.setattr(wearer, "DRIFT_TICKS", 2)
    device, other = Device(state, models["released"], wearer_check=True), [voice(0, person=4)]
    device.hears(other * 22 + calm(2) + other * 22)
    assert device.health.condition == Condition.MONITORING
    device.hears(other * 2)
    device.loop.close()
    device = Device(state, models["released"])
    assert device.health.condition == Condition.NEEDS_ONBOARDING
    assert device.hears(other)[0].speech
    again = [wav(tmp_path / f"{take}.wav", voice(0, take, person=4)) for take in range(3)]
    sottovoce("edge", "onboard", "--model", models["first"], "--state", state, *again)
    device.hears(other)
    assert device.health.condition == Condition.MONITORING


def test_new_heads_renew_the_baseline_and_an_episode_goes_on_as_if_nothing_had_changed(state, models):
    store_models(state, models["first"])
    device = Device(state)
    before = device.hears(angry(15))
    _, newest = store_models(state, models["first"], models["new heads"])
    after = device.hears(angry(15))
    assert (device.health.model, ModelStore(state).in_use()[0]) == (newest, newest)
    assert after[0].threshold > before[-1].threshold + 0.4
    assert [tick.flag for tick in after[-2:]] == [False, True]


def test_new_heads_that_score_everything_higher_raise_no_flag(state, models):
    store_models(state, models["first"])
    device = Device(state)
    old = device.hears(calm(5))[-1].threshold
    store_models(state, models["first"], models["new heads"])
    last = device.hears(calm(60))[-1]
    assert (last.median > old, last.flag) == (True, False)


def test_a_new_encoder_waits_for_onboarding_and_the_flag_outlasts_the_swap(state, models, recordings):
    old, new = store_models(state, models["first"], models["new encoder"])
    device = Device(state)
    assert device.hears(angry(60))[-1].flag
    assert (device.health.condition, device.health.model) == (Condition.NEEDS_ONBOARDING, old)
    assert sottovoce("edge", "onboard", "--state", state, *recordings).status == 0
    assert device.hears(angry(1))[0].flag
    assert (device.health.condition, device.health.model) == (Condition.MONITORING, new)
    store_models(state, models["first"])
    assert device.hears(angry(1))[0].agitation
    assert (device.health.model, len(device.health.flags)) == (old, 1)


def test_with_every_model_withdrawn_it_stops_listening_and_says_so(state, models):
    store_models(state, models["first"])
    device = Device(state)
    store_models(state)
    assert not any(tick.speech for tick in device.hears(calm(2)))
    assert (device.health.condition, device.health.model) == (Condition.NO_MODEL, None)


@pytest.mark.parametrize("content", ["new encoder", None])
def test_a_release_that_changed_on_the_card_is_passed_over(state, models, content):
    old, new = store_models(state, models["first"], models["new heads"])
    ModelStore(state).path_of(new).write_bytes(models[content].read_bytes() if content else b"rubbish")
    device = Device(state)
    device.hears(calm(2))
    assert (device.health.model, device.said("Passed over release 2")) == (old, 1)


def test_it_waits_for_a_first_onboarding(state, models, recordings):
    Folder(state).onboarding.unlink()
    store_models(state, models["first"])
    device = Device(state)
    assert not device.hears(calm(1))[0].speech
    assert device.health.condition == Condition.NEEDS_ONBOARDING
    sottovoce("edge", "onboard", "--state", state, *recordings)
    assert device.hears(calm(2))[-1].speech


def test_a_pause_holds_over_a_restart_and_a_timed_one_ends(state, models):
    device = Device(state, models["first"])
    sottovoce("edge", "pause", "--state", state)
    assert not device.hears(calm(1))[0].speech
    device = Device(state, models["first"])
    assert device.health.condition == Condition.PAUSED
    sottovoce("edge", "resume", "--state", state)
    assert device.hears(calm(2))[-1].speech
    Folder(state).pause(NOON + 30)
    assert [tick.speech for tick in device.hears(calm(5))] == [False] * 4 + [True]


def test_a_damaged_pause_is_still_a_pause(state, models):
    (state / "pause.json").write_bytes(b"\0\0")
    assert not Device(state, models["first"]).hears(calm(1))[0].speech


def test_a_tick_that_fails_is_reported_and_the_next_is_heard(state, models, monkeypatch):
    device = Device(state, models["first"])
    with monkeypatch.context() as patch:
        patch.setattr(inference.TickSpeech, "of", lambda *_: {}["private words"])
        assert device.hears(calm(2))[-1].agitation is None
    assert (device.health.condition, device.said("KeyError"), device.said("private")) == (
        Condition.FAULT,
        1,
        0,
    )
    assert device.hears(calm(1))[0].speech
    assert device.health.condition == Condition.MONITORING


@pytest.mark.parametrize("ticks", [400, pytest.param(17_280, marks=pytest.mark.soak)])
@pytest.mark.slow
def test_once_its_window_is_full_the_loop_keeps_nothing_more(state, models, ticks):
    device, sounds = Device(state, models["fusion"]), calm(3)
    tracemalloc.start()
    try:
        sizes = []
        for count in (360, ticks):
            for number in range(count // 40 * 40):
                device.hears([sounds[number % 3]])
            gc.collect()
            sizes.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert np.diff(sizes)[0] < 40_000  # a tick's encoder outputs alone would add 1 MB in 400 ticks
