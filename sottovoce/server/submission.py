"""From a checked study to an offer that sites can see, and back."""

import json
from pathlib import Path

from sottovoce.errors import SottovoceError
from sottovoce.methods.build import build_learners, resolve_study
from sottovoce.methods.outside import pinned
from sottovoce.models.earlier import earlier_model
from sottovoce.models.inputs import with_projection
from sottovoce.models.public import public_weights
from sottovoce.protocol.sites import MAX_MESSAGE_BYTES, Offer, is_hash
from sottovoce.server.folder import CoordinatorFolder
from sottovoce.server.progress import planned_cost
from sottovoce.server.study_queue import Job, Rules, StudyQueue
from sottovoce.storage.files import write_atomically
from sottovoce.strategies.plan import for_sites, histogram_parts
from sottovoce.study.faults import SettingError, validated
from sottovoce.study.schema import Study


def for_federation(folder: CoordinatorFolder, study: Study, invited: int) -> Study:
    """Give a secure study its largest roster, if it states none: by default, all who are invited.

    One that was submitted before keeps the size that it had, or it would be another study and cost again.
    """
    if study.privacy.shares_noise and study.privacy.largest_roster is None:
        portable = study.portable()
        for job in StudyQueue(folder).jobs():
            largest = json.loads(job.offer.settings).get("privacy", {}).get("largest_roster")
            if largest and portable.with_privacy(largest_roster=largest).digest() == job.offer.study:
                return for_sites(study, largest)
    return for_sites(study, study.privacy.largest_roster or invited)


def submit(folder: CoordinatorFolder, study: Study, rules: Rules) -> Offer:
    """Queue a resolved study, with a copy of any weights file, or let one that stopped go on."""
    if (earlier := earlier_model(study)) and "adapted_from" in earlier.about:
        raise SottovoceError(
            f"{study.model.weights}: was adapted to one site's people without noise, and every site would "
            "get a copy. Set model.weights to the federated model that it was adapted from."
        )
    study = with_projection(study, folder.weights)
    if not StudyQueue(folder).job(study.digest()):  # one that the first release queued goes on with no hashes
        study = pinned(study)
    portable = study.portable()
    custom = Path(study.model.weights).read_bytes() if is_hash(portable.model.weights) else b""
    if (size := max(len(custom), _largest_message(study))) > MAX_MESSAGE_BYTES * 0.99:
        raise SottovoceError(
            f"The study {study.name} would send {size / 2**20:,.0f} MiB at once, and the limit is "
            f"{MAX_MESSAGE_BYTES / 2**20:.0f} MiB. Train fewer blocks, or use fewer members."
        )
    if custom:
        folder.weights.mkdir(exist_ok=True)
        write_atomically(folder.weights / portable.model.weights, custom)
    offer = Offer(
        study=portable.digest(),
        settings=json.dumps(portable.model_dump()),
        public_weights=public_weights("public").digest,
    )
    StudyQueue(folder).submit(study.name, offer, rules, planned_cost(study))
    return offer


def study_of(folder: CoordinatorFolder, job: Job) -> Study:
    """Return a submitted study, if this Sottovoce and its weights still make the same of it."""
    try:
        study = validated(Study, json.loads(job.offer.settings))
        if is_hash(study.model.weights):
            study = study.with_weights(str(folder.weights / study.model.weights))
        study = resolve_study(study)
    except SettingError as error:
        raise SottovoceError(
            f"{error} If it is a plug-in's, give --plugin to sottovoce server start."
        ) from None
    if (study.digest(), public_weights("public").digest) != (job.offer.study, job.offer.public_weights):
        raise SottovoceError(
            "Sottovoce or the public weights have changed since the study was submitted. Put back the "
            "version that it began with, or submit it under another name."
        )
    return study


def _largest_message(study: Study) -> int:
    learners = build_learners(study, study.task_names)
    sizes = [
        sum(weight.nbytes for weight in learner.weights(study.stages_of(member)).values())
        for member, learner in enumerate(learners)
    ]
    masked = 2 * max(sizes) if study.privacy.shares_noise else 0  # 8 bytes a value
    return max(masked, sum(sizes) if histogram_parts(study) else max(sizes))
