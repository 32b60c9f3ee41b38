import io
import json
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import numpy as safetensors

from sottovoce.audio.features import extract
from sottovoce.audio.frontend import FrontEnd
from sottovoce.audio.windows import cut, levelled, window_starts
from sottovoce.errors import SottovoceError
from sottovoce.methods.build import build_learner
from sottovoce.models.encoders.registry import COMPACT
from sottovoce.models.export import exported
from sottovoce.models.public import public_weights
from sottovoce.resolver import load_study
from sottovoce.runtime.bundle import load_bundle, read_bundle
from sottovoce.runtime.litert import LiteEncoder
from sottovoce.tasks import TASKS
from tests.support.bundles import members

STUDY = load_study({"model": {"backbone": "compact"}})


@pytest.fixture(scope="module")
def bundle():
    return exported([build_learner(STUDY, TASKS).model], STUDY, privacy={"guarantee": False}, about={})


def opened(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return read_bundle(buffer, "the.sottovoce")


def test_the_compact_bundle_fits_the_papers_size_even_unpacked_and_holds_no_pickle(bundle):
    files = members(bundle)
    assert sum(map(len, files.values())) < 617_000
    assert sorted(files) == [
        "MODEL_CARD.md",
        "encoder-0.tflite",
        "heads-0.safetensors",
        "known.safetensors",
        "manifest.json",
    ]
    assert opened(files).scorer.front_end == FrontEnd()


def test_the_bundles_scores_follow_the_torch_models(bundle, small_cohort):
    front_end, windows = FrontEnd(), []
    for recording in (r for person in small_cohort.participants for r in person.recordings):
        features = extract(recording.source, front_end)
        windows.append(cut(features.frames, np.arange(0, 60, 10), front_end.window_frames))
    heard, member = levelled(np.concatenate(windows), front_end), opened(members(bundle)).scorer.members[0]
    found = member.heads.read(member.encode(heard)).scores
    for task, expected in build_learner(STUDY, TASKS).model(torch.from_numpy(heard)).items():
        # Untrained heads span few steps of the code, so a flipped step costs more than after training.
        assert np.corrcoef(found[task], expected)[0, 1] > 0.97


def test_the_shipped_weights_stay_under_five_megabytes():
    assert COMPACT.path.stat().st_size < 5_000_000


def test_a_runtime_that_returns_nonsense_is_caught(bundle, monkeypatch):
    monkeypatch.setattr(
        LiteEncoder, "__call__", lambda self, windows: np.zeros((len(windows), 128), np.float32)
    )
    with pytest.raises(SottovoceError, match="known output"):
        opened(members(bundle))


def test_changed_head_weights_are_caught(bundle):
    files = members(bundle)
    tensors = safetensors.load(files["heads-0.safetensors"])
    files["heads-0.safetensors"] = safetensors.save(tensors | {"state.bias": tensors["state.bias"] + 1})
    with pytest.raises(SottovoceError, match="known output"):
        opened(files)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda manifest: manifest["front_end"].update(floor_db=30), "known output"),
        (lambda manifest: manifest.update(version=4), "version 4.*Upgrade"),
        (lambda manifest: manifest.pop("privacy"), "damaged"),
    ],
)
def test_a_changed_manifest_is_refused(bundle, change, message):
    files = members(bundle)
    manifest = json.loads(files["manifest.json"])
    change(manifest)
    with pytest.raises(SottovoceError, match=message):
        opened(files | {"manifest.json": json.dumps(manifest)})


@pytest.mark.parametrize(
    "damage",
    [
        lambda b: b"",
        lambda b: b[: len(b) // 2],
        lambda b: b[:9000] + bytes(50) + b[9050:],
        lambda b: b"RIFF" * 9,
    ],
)
def test_a_damaged_file_gets_one_message_with_its_name(bundle, damage, tmp_path):
    (path := tmp_path / "m.sottovoce").write_bytes(damage(bundle))
    with pytest.raises(SottovoceError, match=r"m\.sottovoce: is not a Sottovoce model, or is damaged"):
        load_bundle(path)


def test_a_file_that_is_not_public_weights_is_refused(tmp_path):
    (path := tmp_path / "w.safetensors").write_bytes(safetensors.save({"a": np.zeros(1)}))
    with pytest.raises(SottovoceError, match="is not a weights file"):
        public_weights(str(path))


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.integers(1, 250), min_size=1, max_size=8))
def test_windows_lie_inside_the_recording_and_cover_every_long_stretch_of_speech(runs):
    front_end, voiced = (
        FrontEnd(),
        np.concatenate([np.full(run, index % 2 == 0) for index, run in enumerate(runs)]),
    )
    starts, covered = window_starts(voiced, front_end), np.zeros(len(voiced), bool)
    for start in starts:
        covered[start : start + front_end.window_frames] = True
    assert np.all((starts >= 0) & (starts <= max(len(voiced) - front_end.window_frames, 0)))
    ends = np.cumsum(runs)
    assert all(
        covered[end - run : end].all() for run, end in zip(runs[::2], ends[::2], strict=True) if run >= 13
    )


def test_gain_does_not_change_a_window():
    frames, front_end = np.random.default_rng(0).normal(-30, 25, (50, 64)).astype(np.float32), FrontEnd()
    soft, loud = (levelled(cut(frames + gain, np.zeros(1, int), 96), front_end) for gain in (-40, 15))
    np.testing.assert_allclose(soft, loud, atol=1e-5)
    assert (soft.min(), soft.max()) == (-2, 2)
