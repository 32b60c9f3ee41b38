"""A release's bundles and checkpoints open whole in today's formats."""

import io
import json

import numpy as np
import pytest
from safetensors import safe_open

from sottovoce.errors import SottovoceError
from sottovoce.resolver import load_study, parse_offered
from sottovoce.runtime.bundle import bundle_bytes, unpack
from sottovoce.server.checkpoints import CHECKPOINT, CheckpointFile
from sottovoce.server.folder import CoordinatorFolder
from sottovoce.server.study_queue import StudyQueue
from sottovoce.storage.migrations.bundle import upgrade_manifest
from tests.support.bundles import members
from tests.support.released import rig

# As 5fa8724 computed them. A device finds its wearer's onboarding by this digest.
COMPACT = "eb6e5ae08bd0308b9dbb93f27335e8b517d8cd0b1564fa12b5c6070cc73ad94d"
WHISPER = "5093e4c0110e49497231ac598c19a125da745ed2c42031f96e7e41c35ad99eb9"
WHISPER_WITH_VOICE_GATE = "12b7e8f82a75d7963469bdfc16956b7d84ac151e04f766cbdfef642c51d50862"
PRETRAINED = "6be79c657ea428e262e87bf484921d299c616526abe6db487e9f94550e68d92d"


def unpacked(data):
    return unpack(io.BytesIO(data), "the model")


@pytest.mark.parametrize(
    ("release", "folder", "digest", "backbone", "code_values"),
    [
        (rig.FIRST, "run", COMPACT, "compact", 1),
        (rig.SECOND, "run", WHISPER, "whisper-tiny", 4),
        (rig.SECOND, "tasks", WHISPER_WITH_VOICE_GATE, "whisper-tiny", 4),
        (rig.SECOND, "adapted", WHISPER_WITH_VOICE_GATE, "whisper-tiny", 4),
        (rig.SECOND, "pretrained", PRETRAINED, "pretrained", 4),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_bundle_keeps_its_encoder_digest_and_gains_its_architecture(
    root, release, folder, digest, backbone, code_values
):
    old = unpacked((root / folder / "model.sottovoce").read_bytes())
    shape = old.settings.architecture
    assert (old.encoder_digest, old.wearer_check) == (digest, release == rig.SECOND)
    assert (shape.backbone, shape.code, shape.code_values) == (backbone, "narrow", code_values)
    if not old.pretrained:
        data = bundle_bytes(old.members, old.front_end, old.settings, privacy=old.privacy, about=old.about)
        new = unpacked(data)
        assert (new.encoder_digest, new.settings) == (digest, old.settings)
        assert all(np.allclose(new.known[name], old.known[name], atol=0.01) for name in old.known)


def test_a_code_that_its_tasks_shared_is_not_taken_for_a_narrow_one(root):
    data = (root / "run/model.sottovoce").read_bytes()
    manifest = json.loads(members(data)["manifest.json"])
    tensors = unpacked(data).members[0].tensors
    reads_all = {"heads.agitation.direct.weight": np.ones((1, 32), np.float32)}
    shape = upgrade_manifest(manifest, tensors | reads_all)["architecture"]
    assert (shape["code"], shape["code_rank"]) == ("shared", 32)


def stored_checkpoints(root):
    jobs = StudyQueue(CoordinatorFolder(root / "coordinator")).jobs()
    found = {job.name: job for job in jobs if (job.folder / CHECKPOINT).exists()}
    assert found.keys() >= {"finished", "midway"}
    return [
        (parse_offered(json.loads(job.offer.settings)), job.folder / CHECKPOINT) for job in found.values()
    ]


def test_a_checkpoint_keeps_its_round_and_every_weight_and_histogram(root):
    for study, path in stored_checkpoints(root):
        with safe_open(path, "np") as file:
            stored = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        checkpoint = CheckpointFile(path).load(study)
        assert checkpoint.rounds_done(study) == 2 and set(checkpoint.used.values()) == {2}
        histograms = {}
        for key, value in stored.items():
            kind, name = key.split(":")
            if kind == "histograms":
                purpose = name.split("/")[0]
                histograms[purpose] = histograms.get(purpose, 0) + value.sum(dtype=np.float64)
            elif kind == "finished":
                np.testing.assert_array_equal(checkpoint.state.weights[name], value)
            elif not checkpoint.state.weights:  # a finished stage needs no optimiser
                np.testing.assert_array_equal(checkpoint.state.kept["stage 0"][name], value)
        for purpose, total in histograms.items():
            kept = checkpoint.state.kept[purpose]
            assert sum(kept[name].sum() for name in kept if name.startswith("total/")) == pytest.approx(total)
        assert checkpoint.state.weights or "stage 0" in checkpoint.state.kept


def test_a_checkpoint_is_refused_for_any_other_study(root):
    (_, path), *_ = stored_checkpoints(root)
    with pytest.raises(SottovoceError, match="another study's checkpoint"):
        CheckpointFile(path).load(load_study(None))


@pytest.mark.parametrize("release", [rig.FIRST])
def test_a_checkpoint_with_no_checksum_is_refused_if_its_round_reads_too_low(root):
    """Its later rounds would be trained again, on top of themselves and unaccounted."""
    study, path = next(one for one in stored_checkpoints(root) if one[0].name == "midway")
    path.write_bytes(path.read_bytes().replace(b'round\\": 2', b'round\\": 1'))
    with pytest.raises(SottovoceError, match="is damaged"):
        CheckpointFile(path).load(study)
