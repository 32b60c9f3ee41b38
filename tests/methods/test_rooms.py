"""Training on speech as heard across a room, and the public agitation head."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from sottovoce.audio.frontend import FrontEnd
from sottovoce.audio.rooms import across_a_room
from sottovoce.errors import SottovoceError
from sottovoce.methods.window_samples import PersonWindows, _with_rooms
from sottovoce.models.public import public_weights, study_weights
from sottovoce.resolver import load_study

ROW = "model.state.rows.agitation.weight"


def burst():
    window = np.full((96, 64), -2, np.float32)
    window[20:30] = 2
    return window


def person(labels):
    windows = np.array([np.roll(burst(), shift, axis=0) for shift in range(len(labels))])
    return PersonWindows(
        id="a",
        read=lambda rows: windows[rows],
        recording=np.arange(len(labels)),
        follows=np.ones(len(labels), bool),
        rows={"agitation": np.array(labels, np.float32)},
    )


def test_a_room_adds_an_echo_after_a_sound_and_noise_everywhere():
    far = across_a_room(burst(), FrontEnd(), np.random.default_rng(0))
    assert (far.max(), far.dtype) == (2, np.float32)
    assert far[30:33].mean() > far[36:39].mean() > far[:20].mean() > -2


def test_only_labelled_windows_are_heard_again_and_always_in_the_same_room():
    near = person([np.nan, np.nan, 0, 0, 1, 1])
    both = _with_rooms(near, 0.5, FrontEnd())
    assert both.recording.tolist() == [0, 1, 2, 3, 4, 5, 2, 4]
    assert not both.follows[6:].any()
    windows = both.read(np.arange(8))
    np.testing.assert_array_equal(windows[:6], near.read(np.arange(6)))
    assert not np.array_equal(windows[7], windows[4])
    np.testing.assert_array_equal(both.read(np.array([7]))[0], windows[7])
    assert len(_with_rooms(replace(near, rows={}), 0.5, FrontEnd())) == 6


def test_rooms_are_the_default_only_for_a_devices_model():
    assert load_study({}).rooms > 0
    assert load_study({"tasks": {"case": {"kind": "binary"}}}).rooms == 0
    assert load_study("mp-ib").rooms == 0
    with pytest.raises(SottovoceError, match="rooms needs"):
        load_study({"extends": "ussd", "front_end": {"input": "raw"}, "rooms": 0.5})


def test_the_agitation_head_replaces_nothing_else_and_an_earlier_study_keeps_its_own():
    shipped = public_weights("public", "whisper-tiny").tensors
    default = study_weights(load_study({})).tensors
    changed = {name for name in shipped if not torch.equal(shipped[name], default[name])}
    assert changed == {ROW, ROW.replace("weight", "bias")}
    assert study_weights(load_study({"model": {"agitation_head": "emodb"}})).tensors[ROW] is shipped[ROW]
