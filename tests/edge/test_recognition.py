"""The wearer check: its rules on made-up embeddings, and the whole of it on sounds."""

import json
from dataclasses import replace
from importlib.util import find_spec
from itertools import combinations
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import load_file

from sottovoce.audio.decode import decode
from sottovoce.audio.frontend import FrontEnd
from sottovoce.audio.vad import voiced_chunks
from sottovoce.edge import inference, recognition
from sottovoce.edge.folder import Folder
from sottovoce.edge.history import History
from sottovoce.edge.inference import TickSpeech
from sottovoce.edge.onboarding import encode_recording, save_onboarding
from sottovoce.edge.recognition import Recogniser
from sottovoce.edge.speaker import (
    WEIGHTS,
    Limits,
    Segment,
    SpeakerEncoder,
    input_power,
    reverberant,
    speaker_model,
    unit,
)
from sottovoce.protocol.devices import Condition
from sottovoce.runtime.bundle import load_bundle
from sottovoce.runtime.scorer import Scorer
from tests.support.audio import shared
from tests.support.cli import sottovoce
from tests.support.devices import Device, angry, calm, voice, wav

MODEL = SimpleNamespace(
    limits=Limits(0.48, 0.58, sure=0.2, strict=0.14, moderate=-0.03, lenient=-0.2),
    cohort_score=lambda _: 0.5,
    adapted=lambda voices: voices,
)
NEAR_DB, FAR_DB = 25, 17
AXES = np.eye(8, dtype=np.float32)
HERE, ELSEWHERE = np.eye(2, 256, dtype=np.float32)


def made_up(cosine, axis):
    return Segment(0, 32_000, cosine * AXES[0] + (1 - cosine**2) ** 0.5 * AXES[axis], 0.6, 120, HERE)


WEARER, SHOUTING, SIMILAR, STRANGER = made_up(0.95, 1), made_up(0.4, 2), made_up(0.45, 3), made_up(0, 4)


class Ears:
    def __init__(self):
        self.recogniser, self.time = Recogniser(MODEL, AXES[:1]), 0

    def hear(self, *segments, modulation_db=NEAR_DB):
        taken = []
        for segment in segments:
            self.time += 5
            taken.append(bool(self.recogniser.own_segments(self.time, [segment], modulation_db)))
        return taken


def test_a_moved_voice_is_the_wearers_only_for_half_an_hour_after_they_were_surely_heard():
    ears = Ears()
    assert not any(ears.hear(*[SHOUTING] * 20))
    ears.time += 3600
    assert all(ears.hear(*[WEARER] * 5))
    assert ears.hear(STRANGER) == [False]
    taken = ears.hear(*[SHOUTING] * 400)
    assert all(taken[:355]) and not any(taken[360:])


def test_a_voice_that_talks_in_turn_with_the_wearer_is_someone_elses_even_when_they_stop():
    ears = Ears()
    assert ears.hear(*[WEARER, SIMILAR] * 20)[10:] == [True, False] * 15
    assert ears.hear(*[SHOUTING, SIMILAR] * 20) == [True, False] * 20


def test_a_distant_match_counts_only_if_it_comes_from_where_the_wearer_was():
    for channel, kept in ((HERE, True), (ELSEWHERE, False)):
        ears = Ears()
        ears.hear(*[WEARER] * 5)
        assert ears.hear(*[replace(SHOUTING, raw=channel)] * 5) == [kept] * 5


def test_a_wearer_who_is_across_the_room_has_no_one_place_to_come_from():
    ears = Ears()
    ears.hear(*[WEARER] * 5, modulation_db=FAR_DB)
    assert all(ears.hear(*[replace(SHOUTING, raw=ELSEWHERE)] * 5))


def test_echo_and_noise_lower_the_modulation_depth_and_gain_does_not():
    def depth(sound):
        return TickSpeech.of(sound, voiced_chunks(near), FrontEnd()).modulation_db

    near = np.concatenate(list(decode(shared("emodb/audio/03a01Nc.flac"))))
    rng = np.random.default_rng(0)
    far = reverberant(near, rng)
    far += rng.standard_normal(len(far), np.float32) * far.std() * 0.2
    assert depth(near) > 25 > 20 > depth(far)
    assert depth(near / 30) == pytest.approx(depth(near), abs=0.01)


def test_a_raised_voice_that_is_sure_now_and_then_is_not_talking_in_turn_with_itself():
    ears = Ears()
    ears.hear(*[WEARER] * 5)
    ears.time += 600
    assert all(ears.hear(*[made_up(0.5, 2)] * 4, *[made_up(0.9, 2)] * 6, *[made_up(0.3, 2)] * 60))


def test_the_adaptation_leaves_the_digest_that_onboardings_are_stored_under():
    assert speaker_model().digest == SpeakerEncoder(load_file(WEIGHTS)).digest


def test_pooling_recognises_a_voice_that_no_one_stretch_shows():
    segments = [replace(WEARER, voice=unit(AXES[0] + AXES[1] + 0.9 * AXES[axis])) for axis in range(2, 8)]
    assert [Ears().hear(segment)[0] for segment in segments] == [False] * 6
    assert Ears().hear(*segments)[-1]


def test_the_profile_follows_the_wearer_but_not_step_by_step_to_someone_else():
    ears, beyond = Ears(), made_up(0.6, 1)
    assert Ears().hear(beyond) == [False]
    ears.hear(*[made_up(0.75, 1)] * 300)
    ears.time += 3600
    assert ears.hear(beyond) == [True]
    for cosine in np.linspace(0.75, 0, 40):
        ears.hear(*[made_up(cosine, 1)] * 50)
    assert ears.hear(made_up(0, 1)) == [False]
    ears.time += 3600
    assert ears.hear(WEARER) == [True]


@pytest.mark.skipif(not find_spec("resemblyzer"), reason="needs Resemblyzer's weights")
def test_the_int8_network_agrees_with_resemblyzer():
    import torch

    from sottovoce.models.speakers import Resemblyzer

    heard, network, model = [], Resemblyzer(), speaker_model()
    with pytest.MonkeyPatch.context() as patch:
        step = model._step
        patch.setattr(model, "_step", lambda row: heard.append(row[0, :40]) or step(row))
        ours = model.raw(input_power(voice()))
    with torch.no_grad():
        theirs = network.linear(network.lstm(torch.tensor(np.array(heard)))[0][-1]).relu().numpy()
    assert ours @ unit(theirs) > 0.99


def test_another_voice_in_the_same_tick_never_reaches_the_encoder(models, monkeypatch):
    seen, scorer, embed = [], load_bundle(models["first"]).scorer, Scorer.embed
    monkeypatch.setattr(Scorer, "embed", lambda *given: seen.append(given[1]) or embed(*given))
    frames = np.full((251, 64), -50, np.float32)
    frames[50:110], frames[110:200] = 1, 2  # the wearer's, and then theirs
    chunks = (np.arange(157) >= 31) & (np.arange(157) < 125)
    both = TickSpeech(scorer.front_end, None, chunks, frames, starts=None)
    own = replace(WEARER, first=16_000, end=35_200)
    vars(both)["segments"] = [own, replace(STRANGER, first=35_200, end=64_000)]
    assert both.only(()) is None
    assert both.only((own,)).scored(scorer).embeddings.shape[1] == 1
    assert np.unique(seen[0]).tolist() == [-50, 1]


def test_an_angry_stranger_is_neither_scored_nor_stored_unless_the_check_is_off(state, models):
    stranger = [voice(4, take, person=1) for take in range(3, 5)] * 30
    device = Device(state, models["first"])
    ticks = device.hears([None, *stranger])
    assert device.health.dropped_percent == 100
    assert [(tick.wearer, tick.agitation, tick.flag) for tick in ticks] == [
        (None, None, False),
        *[(False, None, False)] * 60,
    ]
    assert [minute.scores for minute in History(Folder(state)).minutes()] == [[]] * 5
    for device in (Device(state, models["first"], wearer_check=False), Device(state, models["released"])):
        assert all(tick.wearer and tick.agitation for tick in device.hears(stranger[:2]))


def test_the_command_prints_who_spoke_and_can_turn_the_check_off(state, models, tmp_path):
    scene = wav(tmp_path / "a.wav", voice(4, 3, person=1), np.zeros(80_000), voice(0, 3))

    def run(*more):
        return sottovoce(
            "edge", "run", "--model", models["first"], "--state", state, "--input", scene, "--json", *more
        )

    assert [json.loads(line)["wearer"] for line in run().out.splitlines()] == [False, None, True]
    assert json.loads(run("--no-wearer-check").out.splitlines()[0])["wearer"] is True
    assert run("--no-wearer-check", "--wearer-check").status == 2


def test_a_whisper_is_not_scored(state, models, monkeypatch):
    from scipy.ndimage import gaussian_filter1d
    from scipy.signal import istft, stft

    formants = np.sqrt(gaussian_filter1d(np.abs(stft(voice(4), nperseg=128)[2]) ** 2, 1, axis=0))
    noise = stft(np.random.default_rng(0).normal(size=80_000), nperseg=128)[2]
    whisper = istft(noise * formants * (np.arange(65) > 3)[:, None])[1].astype(np.float32)
    assert Device(state, models["first"]).hears([*calm(3), whisper])[-1].wearer is False
    monkeypatch.setattr(recognition, "_VOICED", 0)
    assert Device(state, models["first"]).hears([*calm(3), whisper])[-1].wearer


def test_a_sound_repeated_as_in_laughter_is_not_scored(state, models, monkeypatch):
    peak = np.abs(voice(4)).argmax()
    laugh = np.tile(np.r_[voice(4)[peak - 1000 : peak + 1000] * np.hanning(2000), np.zeros(1200)], 25).astype(
        "f"
    )
    monkeypatch.setattr(inference, "voiced_chunks", lambda *_: np.ones(157, bool))
    monkeypatch.setattr(Recogniser, "own_segments", lambda self, time, segments, depth: tuple(segments))
    assert [tick.wearer for tick in Device(state, models["first"]).hears([voice(4), laugh])] == [True, False]


def test_hours_without_the_wearer_ask_for_onboarding_until_they_are_heard(state, models, monkeypatch):
    monkeypatch.setattr(recognition, "_LOST_SECONDS", 20)
    device = Device(state, models["first"])
    device.hears([voice(4, 3, person=1)] * 8)
    assert (device.health.condition, device.said("not been recognised")) == (Condition.NEEDS_ONBOARDING, 1)
    device.hears(calm(4))
    assert device.health.condition == Condition.MONITORING


def test_an_onboarding_without_a_speaker_profile_still_monitors_and_asks_for_a_new_one(state, models):
    takes = [encode_recording([sound], [load_bundle(models["first"])]) for sound in calm(3)]
    for take in takes:
        del take.embeddings[speaker_model().digest]
    save_onboarding(Folder(state), takes)
    assert Device(state, models["released"]).health.condition == Condition.MONITORING
    device = Device(state, models["first"])
    assert device.hears(angry(1))[0].agitation
    assert (device.health.condition, device.said("every voice counts")) == (Condition.NEEDS_ONBOARDING, 1)


def test_most_speech_of_another_real_woman_in_the_same_studio_is_dropped():
    def spoken(actor):
        sounds = [
            np.concatenate(list(decode(path))) for path in sorted(shared("emodb/audio").glob(f"{actor}???N*"))
        ]
        return [speaker_model().segments(sound, voiced_chunks(sound)) for sound in sounds]

    shares = []
    for own, other in combinations(map(spoken, ("08", "09", "13", "14")), 2):
        profile = unit(sum(one.seconds * one.voice for clip in own[:3] for one in clip))
        recogniser = Recogniser(speaker_model(), profile[None])
        for number, turn in enumerate(zip(own[3:] * 4, other * 4, strict=False)):
            shares.append(
                [len(recogniser.own_segments(5 * number, clip, NEAR_DB)) / len(clip) for clip in turn]
            )
    kept, let_in = np.mean(shares, axis=0)
    assert kept > 0.95 and let_in < 0.5
