"""Ledgers, sites and studies that the privacy and federation tests share."""

from contextlib import ExitStack, contextmanager
from unittest import mock

from sottovoce.audio.cache import FeatureCache
from sottovoce.audit.rig import Probe, open_rig
from sottovoce.client.folder import create_site_folder
from sottovoce.client.policy import Policy
from sottovoce.client.prepare import open_site
from sottovoce.privacy.budget import Cap, Charge, Group, PrivacyFilter
from sottovoce.privacy.ledger import create_ledger
from sottovoce.resolver import resolve
from sottovoce.study.schema import Study
from sottovoce.tasks import TASKS

CAP = Cap(epsilon=8, delta=1e-5)


def charge(noise=10.0, **changes):
    usual = {
        "study": "s",
        "name": "study",
        "group": Group.TRAINING,
        "part": 0,
        "sample_rate": 1.0,
        "seeded": False,
    }
    return Charge(noise_multiplier=noise, **usual | changes)


def new_ledger(folder, cohort="clinic", privacy_filter=None):
    path = folder / f"{cohort}.sqlite"
    return create_ledger(
        path, folder / "marks", cohort=cohort, holdout=0.2, privacy_filter=privacy_filter or PrivacyFilter()
    )


def quick_study(*, stage=None, **settings):
    """Three rounds of the task alone."""
    usual = {
        "rounds": 3,
        "windows_per_person": 8,
        "objectives": {"task": 1},
        "train": {"state": 1, "heads": 1},
    }
    return resolve(Study.model_validate({"stages": [usual | (stage or {})], **settings}))


@contextmanager
def quick_rig(study):
    """The audit's rig, whose most prolific participant has 100 clips and not 1,000."""
    with ExitStack() as stack:
        with mock.patch("sottovoce.audit.rig._CLIPS", 100):
            opened = stack.enter_context(open_rig(study))
        yield opened


def new_folder(parent, cohort="clinic", holdout=0.0, **rules):
    policy = Policy(**{"cohort": cohort, "declared_size": 10, "minimum_cohort": 1} | rules)
    return create_site_folder(
        parent / cohort, policy, holdout=holdout, privacy_filter=PrivacyFilter(), marks=parent / "marks"
    )


def opened(folder, study, cohort):
    return Probe(study, open_site(folder, study, TASKS, cohort))


def cached_files():
    return set(FeatureCache().root.rglob("*.arrays"))
