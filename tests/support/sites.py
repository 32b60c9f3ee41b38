"""Real sites: their folders, and a coordinator's view of them."""

from sottovoce.audio.cache import FeatureCache
from sottovoce.audit.rig import Probe
from sottovoce.client.eligibility import refuse_if_not_allowed
from sottovoce.client.folder import create_site_folder
from sottovoce.client.people import place_people
from sottovoce.client.policy import Policy
from sottovoce.client.prepare import prepare_people, real_site
from sottovoce.corpora.speech import find_speech
from sottovoce.methods.site_data import Preparer
from sottovoce.privacy.budget import Group, PrivacyFilter
from sottovoce.progress import SILENT
from sottovoce.strategies.plan import plan_of


def new_folder(parent, cohort="clinic", holdout=0.0, **rules):
    """Return a site's folder, with its marks beside it. Its schedule makes nobody wait."""
    usual = {"cohort": cohort, "declared_size": 10, "minimum_cohort": 1, "reply_time_scale": 0.001}
    return create_site_folder(
        parent / cohort,
        Policy(**usual | rules),
        holdout=holdout,
        privacy_filter=PrivacyFilter(),
        marks=parent / "marks",
    )


def opened(folder, study, cohort, progress=SILENT):
    """Prepare a cohort for a study as a real site does, and return a probe of that site."""
    refuse_if_not_allowed(folder, study)
    preparer = Preparer(study, folder.policy().card(study).tasks, FeatureCache())
    people = prepare_people(study, preparer, place_people(folder, cohort, for_study=True), progress)
    return Probe(study, real_site(study, study.task_names, people, folder))


def spend(folder, study):
    """Charge a whole study to a site's ledger."""
    for part in plan_of(study):
        steps = part.release.steps
        for step in range(steps):
            request = f"{study.digest()} {part.number} {step}"
            folder.ledger.charge(request, *part.charges, planned=steps, cap=folder.policy().cap)


def cached_files():
    return set(FeatureCache().root.rglob("*.arrays"))


def prepared_people(study, participants):
    """Return these people, ready to train in a study."""
    cache = FeatureCache()
    speakers, _ = find_speech(participants, study.front_end.frames, cache, SILENT)
    preparer = Preparer(study, study.task_names, cache)
    return [preparer.prepared(speaker, Group.TRAINING) for speaker in speakers]
