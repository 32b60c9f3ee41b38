"""Where a site's tensors live: on disk between rounds, and on the chosen device during one."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from sottovoce.audio.cache import FeatureCache
from sottovoce.corpora.speech import find_speech
from sottovoce.methods import disk_cache as spill
from sottovoce.methods.build import build_learner
from sottovoce.methods.objective import OBJECTIVES
from sottovoce.methods.site_data import Preparer
from sottovoce.methods.site_gradients import SiteGradients
from sottovoce.privacy.budget import Group
from sottovoce.progress import SILENT
from sottovoce.protocol.messages import SiteCard
from sottovoce.resolver import resolve
from sottovoce.study.schema import Study
from sottovoce.tasks import TASKS

OURS = {name: 1 for name, kind in OBJECTIVES.items() if kind.__module__.startswith("sottovoce.")}
STUDIES = [
    Study(model={"backbone": "compact"}, stages=[{"objectives": OURS, "train": {"adapter": 1, "state": 1}}]),
    Study(
        model={"backbone": "mobilenetv3", "weights": "none", "code": "shared", "fusion": True},
        stages=[{"objectives": OURS, "windows_per_person": 4, "train": {"encoder": 1, "state": 1}}],
    ),
]


@pytest.fixture
def total(small_cohort):
    cache = FeatureCache()
    speakers, _ = find_speech(small_cohort.participants[:3], Study().front_end.frames, cache, SILENT)

    def total(study=STUDIES[0], device="cpu"):
        study, card = resolve(study), SiteCard(name="a", size=3, tasks=TASKS)
        preparer = Preparer(study, TASKS, cache, device)
        people = [preparer.prepared(speaker, Group.TRAINING) for speaker in speakers]
        gradients = SiteGradients(study, TASKS, card, cache, device, shared_batches=True)
        weights = build_learner(study, TASKS).arrays(study.stages)
        return torch.from_numpy(gradients.clipped_sum(study.stage_runs()[0], 20, weights, people, b""))

    return total


def test_a_spilled_or_unspillable_cohort_gives_the_same_sum(total, monkeypatch):
    kept, reads, read = total(), [], spill.DiskCache.read_into
    monkeypatch.setattr(spill, "_KEPT_BYTES", 0)
    monkeypatch.setattr(spill.DiskCache, "read_into", lambda *args: reads.append(1) or read(*args))
    assert torch.equal(total(), kept) and len(reads) == 9
    with open("/dev/full", "r+b", buffering=0) as full:  # noqa: PTH123
        monkeypatch.setattr(spill.DiskCache, "_open", lambda _: full)
        assert torch.equal(total(), kept) and len(reads) == 9


def test_a_spill_has_no_name_on_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(spill, "_KEPT_BYTES", 0)
    stored = spill.DiskCache(tmp_path).keep(np.float32([[1], [2]]))
    assert stored[np.array([1])] == [[2]] and not any(tmp_path.iterdir())


class OneDevice(TorchDispatchMode):
    """Holds torch's valueless meta device to a GPU's rule, and answers the few questions about values."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        devices = {each.device.type for each in tensors if each.dim()}
        assert len(devices) < 2 or operator is torch.ops.aten.copy_.default, operator
        if tensors and tensors[0].is_meta:
            if operator is torch.ops.aten._local_scalar_dense.default:
                return True
            if (kwargs or {}).get("device") == torch.device("cpu"):
                return torch.zeros(tensors[0].shape, dtype=tensors[0].dtype, device="cpu")
        return operator(*args, **kwargs or {})


@pytest.mark.slow
@pytest.mark.parametrize("study", STUDIES)
@pytest.mark.filterwarnings("ignore:.*meta")
def test_no_tensor_is_left_behind_on_another_device(total, study):
    with OneDevice():
        assert total(study, "meta").shape == total(study).shape


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
@pytest.mark.parametrize("study", STUDIES)
def test_cuda_gives_the_sum_that_the_processor_gives(total, study):
    assert (total(study, "cuda") - total(study)).norm() < 0.05 * total(study).norm()
