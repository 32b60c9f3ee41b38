"""A site that has joined a coordinator which does not exist, and offers for it to approve."""

import json

from sottovoce.client import approval
from sottovoce.client.connection import CONNECTION, read_connection
from sottovoce.client.folder import create_site_folder
from sottovoce.client.policy import Policy
from sottovoce.models.encoders.registry import shipped_digests
from sottovoce.net.pki.certificates import Authority, new_key
from sottovoce.privacy.budget import PrivacyFilter
from sottovoce.protocol.route import Route
from sottovoce.protocol.sites import StudyOffer
from sottovoce.resolver import resolve
from sottovoce.strategies.federation import for_real_sites
from sottovoce.study.schema import Study

STAGE = {"rounds": 3, "windows_per_person": 8, "objectives": {"task": 1}, "train": {"state": 1, "heads": 1}}
STUDY = for_real_sites(
    resolve(Study.model_validate({"stages": [STAGE], "privacy": {"aggregation": "local"}}))
)


def joined_site(parent, monkeypatch):
    """Return a site that has joined. Any call that it makes is answered from ``site.served``."""
    policy = Policy(cohort="clinic", declared_size=10, minimum_cohort=1)
    folder = create_site_folder(
        parent / "clinic", policy, holdout=0.0, privacy_filter=PrivacyFilter(), marks=parent / "marks"
    )
    connect(folder)
    folder.served = []
    monkeypatch.setattr(Route, "fetch", lambda *_: folder.served.pop())
    return folder


def connect(site):
    """Tie a site to a new coordinator."""
    route = {"host": "127.0.0.1", "port": 1, "authority": Authority.create("test").certificate.decode()}
    stored = {"version": 1, "name": "n", "key": new_key().decode()} | route
    (site.path / CONNECTION).write_text(json.dumps(stored))


def offer_of(study=STUDY, **changes):
    """Return the offer of a study. A change to a section keeps that section's other settings."""
    settings = study.model_dump()
    for name, value in changes.items():
        settings[name] = settings[name] | value if isinstance(value, dict) else value
    changed = Study.model_validate(settings)
    return StudyOffer(
        study=changed.digest(),
        settings=json.dumps(changed.model_dump()),
        public_weights=shipped_digests(changed.model.backbone),
    )


def approve(site, offer, *allowed):
    return approval.approve(site, read_connection(site.path), offer, allowed)
