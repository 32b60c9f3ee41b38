import io
import zipfile
from dataclasses import replace

import numpy as np
import pytest

from sottovoce.audio.vad import voiced_chunks
from sottovoce.edge import inference
from sottovoce.edge.inference import infer
from sottovoce.edge.speaker import SpeakerEncoder
from sottovoce.runtime.bundle import StoredMember, bundle_bytes, read_bundle
from sottovoce.tasks import AGITATION, DEPRESSION, Classes, Score
from tests.support.cli import sottovoce
from tests.support.devices import voice, wav


def without_wearer_check(data):
    """The same bundle, but it does not ask for the check, as one of 0.1.0 does not."""
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(out := io.BytesIO(), "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b'"wearer_check": true', b'"wearer_check": false'))
    return out.getvalue()


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """Bundles on the public encoder, with a head that tells a synthetic voice's calm from its agitation."""
    from sottovoce.methods.build import build_learner
    from sottovoce.models.head_tensors import head_settings, head_tensors
    from sottovoce.models.tflite.encoder import encoder_tflite
    from sottovoce.runtime.codes import pack_nibbles
    from sottovoce.study.schema import Study

    study = Study.model_validate(
        {"model": {"backbone": "compact", "code_values": 1, "fusion": True, "dynamic_precision": True}}
    )
    model, front_end = build_learner(study, ("agitation",)).model, study.front_end.frames
    encoder = encoder_tflite(model.encoder, front_end.window_frames, front_end.mels)
    tensors = head_tensors(model, lambda: np.ones((1, 128), np.float32))
    plain = replace(head_settings(model, study.voting), fusion=False, dynamic_precision=False)

    def packed(changed=None, front_end=front_end, about=None, **settings):
        members = [StoredMember(encoder, tensors | (changed or {}))]
        privacy = {"guarantee": True}
        return bundle_bytes(
            members, front_end, replace(plain, **settings), privacy=privacy, about=about or {}
        )

    scorer = read_bundle(io.BytesIO(packed()), "the model").scorer

    def centre(agitation):
        sounds = [voice(agitation, 9, person) for person in (0, 1)]
        return np.concatenate([infer(scorer, s, voiced_chunks(s)).embeddings[0] for s in sounds]).mean(axis=0)

    low, high, levels = centre(0), centre(4), np.zeros((32, 128), np.int8)
    levels[0] = np.round(7 * (high - low) / np.abs(high - low).max())
    scale = np.full(32, 4 / (levels[0] @ (high - low)), np.float32)
    bias = (np.eye(32)[0] * (-2.5 - scale[0] * levels[0] @ low)).astype(np.float32)
    tensors |= {"state.weight": pack_nibbles(levels), "state.scale": scale, "state.bias": bias}
    tensors["heads.agitation.direct.weight"] = np.eye(1, 32, dtype=np.float32)
    tensors["heads.agitation.direct.bias"] = np.zeros(1, np.float32)
    tensors["precision.threshold"] = np.zeros(1, np.float32)
    depression = {name.replace("agitation", "depression"): value for name, value in tensors.items()}
    vhi = Score(name="vhi", column="vhi", range=(0, 120))
    emotion = Classes(name="emotion", column="emotion", classes=("ANG", "NEU"))
    more = {
        f"heads.{task.name}.direct.{part}": value
        for task, outputs in ((vhi, 1), (emotion, 2))
        for part, value in (("weight", np.eye(outputs, 32, dtype="f")), ("bias", np.zeros(outputs, "f")))
    }
    kinds = {
        "first": packed(),
        "released": without_wearer_check(packed()),
        "new heads": packed({"heads.agitation.direct.bias": np.full(1, 1.5, np.float32)}),
        "new encoder": packed(front_end=replace(front_end, floor_db=75)),
        "fusion": packed(fusion=True),
        "dynamic precision": packed(dynamic_precision=True),
        "more tasks": packed(more, task_list=(AGITATION, vhi, emotion)),
        "percent": packed(task_list=(replace(AGITATION, range=(0, 100)),)),
        "synthetic": packed({"state.bias": bias + 3}, about={"synthetic": True}),
        "depression": packed(depression, task_list=(DEPRESSION,)),
    }
    folder = tmp_path_factory.mktemp("models")
    for name, data in kinds.items():
        (folder / f"{name}.sottovoce").write_bytes(data)
    return {name: folder / f"{name}.sottovoce" for name in kinds}


@pytest.fixture(scope="session")
def recordings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("calm")
    return [wav(folder / f"{take}.wav", voice(0, take)) for take in range(3)]


@pytest.fixture
def state(tmp_path, models, recordings):
    """A device folder whose wearer is onboarded."""
    done = sottovoce(
        "edge", "onboard", "--model", models["first"], "--state", tmp_path / "device", *recordings
    )
    assert done.status == 0, done.err
    return tmp_path / "device"


_DECISIONS = {}


@pytest.fixture(autouse=True)
def vad_and_speaker_model_hear_each_sound_once(monkeypatch):
    def remembered(samples, gate):
        key = hash(samples.tobytes()), gate
        if key not in _DECISIONS:
            _DECISIONS[key] = voiced_chunks(samples, gate)
        return _DECISIONS[key]

    def segments(model, samples, chunks):
        key = hash(samples.tobytes()), chunks.tobytes()
        if key not in _DECISIONS:
            _DECISIONS[key] = described(model, samples, chunks)
        return _DECISIONS[key]

    described = SpeakerEncoder.segments
    monkeypatch.setattr(inference, "voiced_chunks", remembered)
    monkeypatch.setattr(SpeakerEncoder, "segments", segments)
