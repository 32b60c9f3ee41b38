"""From a checked study to an offer that sites can see, and back."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from sottovoce.errors import SottovoceError
from sottovoce.models.encoders.registry import shipped_digests
from sottovoce.privacy.budget import Cap, Charge, PrivacyFilter
from sottovoce.protocol.sites import MAX_MESSAGE_BYTES, StudyOffer, is_hash
from sottovoce.resolver import parse_offered, resolve
from sottovoce.server.checkpoints import CHECKPOINT, CheckpointFile, UntrainedError
from sottovoce.server.folder import CoordinatorFolder
from sottovoce.server.progress import planned_cost
from sottovoce.server.registry import Member
from sottovoce.server.site_states import SiteStates
from sottovoce.server.study_queue import Job, QuorumRules, StudyQueue, StudyState
from sottovoce.storage.files import write_atomically
from sottovoce.storage.migrations.resubmission import resolved_in_version_1_to
from sottovoce.strategies.federation import for_real_sites, for_sites
from sottovoce.strategies.plan import charges_of
from sottovoce.strategies.roster import agreed_roster
from sottovoce.study.errors import SettingError
from sottovoce.study.outside_models import outside_models
from sottovoce.study.schema import USUAL_LIFETIME_EPSILON, Study

_MASKED_BYTES_OVER_PLAIN = 2  # a masked value takes 8 bytes
_LEAST_FINISH_SECONDS = 600


def submitted_before(folder: CoordinatorFolder, study: Study, written: Study) -> Job | None:
    """Return the job that this study already is, although its hash may now differ.

    The sites that have joined or pinned each other may have changed since, and so may Sottovoce's defaults.
    As a new study it would be paid for a second time.

    Args:
        written: The study before it was resolved, which knows the settings that its file gives.
    """
    for job in reversed(StudyQueue(folder).jobs()):
        try:
            earlier = parse_offered(json.loads(job.offer.settings))
        except SettingError:
            continue
        if job.state is StudyState.CANCELLED and not (job.folder / CHECKPOINT).exists():
            continue  # it cost nothing
        federated = _as_federated(study, earlier)
        if earlier.version < study.version:
            given = written.model_dump(exclude_unset=True)
            is_same = resolved_in_version_1_to(given, federated.portable().model_dump(), earlier.model_dump())
        else:
            is_same = federated.digest() == job.offer.study
        if is_same:
            return job
    return None


def for_federation(folder: CoordinatorFolder, study: Study, members: Sequence[Member]) -> Study:
    """Settle a new study's aggregation and largest roster, for all the sites that are invited."""
    announcements = {member.name: SiteStates(folder).announcement(member) for member in members}
    announced = {name: announcement.keys for name, announcement in announcements.items() if announcement}
    pinned, _ = agreed_roster(announced, dict.fromkeys(announced, 0), len(members))
    sites = study.privacy.largest_roster or len(members)
    return for_real_sites(for_sites(study, sites, pinned=len(pinned)))


def submit(
    folder: CoordinatorFolder, study: Study, rules: QuorumRules, *, start_is_public: bool = False
) -> StudyOffer:
    """Queue a resolved study, with a copy of any weights file, or let one that stopped go on.

    Args:
        start_is_public: An earlier model that has no DP guarantee was trained on public data alone.
    """
    if study.model.weights not in ("public", "none") or outside_models(study):
        study = _with_files(folder, study, start_is_public)
    portable = study.portable()
    weights = Path(study.model.weights).read_bytes() if is_hash(portable.model.weights) else b""
    size = max(len(weights), _largest_message(study))
    if size > MAX_MESSAGE_BYTES * 0.99:
        raise SottovoceError(
            f"The study {study.name} would send {size / 2**20:,.0f} MiB at once, and the limit is "
            f"{MAX_MESSAGE_BYTES / 2**20:.0f} MiB. Train fewer blocks, or use fewer members."
        )
    if weights:
        folder.weights.mkdir(exist_ok=True)
        write_atomically(folder.weights / portable.model.weights, weights)
    offer = StudyOffer(
        study=portable.digest(),
        settings=json.dumps(portable.model_dump()),
        public_weights=shipped_digests(study.model.backbone),
    )
    StudyQueue(folder).submit(study.name, offer, rules, planned_cost(study))
    return offer


def request_finish(folder: CoordinatorFolder, job: Job) -> Job:
    """Queue a study to end on the rounds that it has, or raise if they make no model."""
    study = study_of(folder, job)
    checkpoint = CheckpointFile(job.folder / CHECKPOINT).load(study)
    if checkpoint is None:
        raise SottovoceError(
            f"{job.name} has not begun, so there is no model to make. To drop it, cancel it."
        )
    try:
        checkpoint.usable_members(study)
    except UntrainedError as error:
        raise SottovoceError(f"{error} The study is as it was.") from None
    queue = StudyQueue(folder)
    # Sites that are up get this long to read their recordings again.
    wait_seconds = max(job.rules.deadline_seconds, _LEAST_FINISH_SECONDS)
    queue.submit(job.name, job.offer, replace(job.rules, finish=True, wait_seconds=wait_seconds))
    return queue.find(job.offer.study)


def study_of(folder: CoordinatorFolder, job: Job) -> Study:
    """Return a submitted study, if this Sottovoce and its weights still make the same of it."""
    try:
        study = parse_offered(json.loads(job.offer.settings))
        if is_hash(study.model.weights):
            study = study.with_weights(str(folder.weights / study.model.weights))
        study = resolve(study)
    except SettingError as error:
        raise SottovoceError(
            f"{error} If it is a plug-in's, give --plugin to sottovoce server start."
        ) from None
    if study.digest() != job.offer.study or shipped_digests(study.model.backbone) != job.offer.public_weights:
        raise SottovoceError(
            "Sottovoce or the public weights have changed since the study was submitted. Put back the "
            "version that it began with, or submit it under another name."
        )
    return study


def over_the_usual_cap(folder: CoordinatorFolder, study: Study) -> bool:
    """Say whether a site with the default cap, and a part in every earlier study, must refuse this one."""
    spent: Counter[Charge] = Counter()
    for job in StudyQueue(folder).jobs():
        is_live = job.open or (job.folder / CHECKPOINT).exists()
        if is_live and job.offer.study != study.digest():
            try:
                spent.update(charges_of(parse_offered(json.loads(job.offer.settings))))
            except SettingError:
                continue
    cap = Cap(epsilon=USUAL_LIFETIME_EPSILON, delta=study.privacy.delta, test_data=True)
    return PrivacyFilter().refusal(spent, charges_of(study), cap) is not None


def _as_federated(study: Study, earlier: Study) -> Study:
    """Give a study whatever its submission settled for an earlier one."""
    privacy = study.privacy
    aggregation = earlier.privacy.aggregation if privacy.aggregation == "auto" else privacy.aggregation
    largest_roster = privacy.largest_roster or earlier.privacy.largest_roster
    study = for_real_sites(study.with_privacy(aggregation=aggregation, largest_roster=largest_roster))
    if study.model.pretrained and study.model.weights == "public":
        study = study.with_weights(earlier.model.weights)  # its projection
    return study.model_copy(update={"outside_models": earlier.outside_models | study.outside_models})


def _with_files(folder: CoordinatorFolder, study: Study, start_is_public: bool) -> Study:
    from sottovoce.methods.model_digests import pinned
    from sottovoce.models.inputs import with_projection
    from sottovoce.models.warm_start import earlier_model

    if earlier := earlier_model(study):
        if "adapted_from" in earlier.about:
            raise SottovoceError(
                f"{study.model.weights}: comes from a model that was adapted to one site's people without "
                "noise, and every site would get a copy. Set model.weights to the federated model that was "
                "adapted."
            )
        if earlier.privacy.get("guarantee") is not True and not start_is_public:
            raise SottovoceError(
                f"{study.model.weights}: has no DP guarantee, so it can reveal whoever trained it, and every "
                "site would get a copy. If nothing but public or synthetic speech ever went into it, add "
                "--start-is-public."
            )
    return pinned(with_projection(study, folder.weights))


def _largest_message(study: Study) -> int:
    """Return the bytes of the largest request or reply. Only an encoder's weights can near the limit."""
    if not any(stage.train.get("encoder") for stage in study.stages):
        return 0
    from sottovoce.methods.ensemble import Ensemble

    model = Ensemble(study, study.task_names)
    sizes = [
        sum(array.nbytes for array in model.start_of(member).values())
        for member in range(len(model.learners))
    ]
    masked = _MASKED_BYTES_OVER_PLAIN * max(sizes) if study.privacy.shares_noise else 0
    scores_people = study.privacy.calibration or study.privacy.private_evaluation
    return max(masked, sum(sizes) if scores_people else max(sizes))
