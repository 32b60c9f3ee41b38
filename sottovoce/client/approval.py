"""From a coordinator's offer to a study that this site may run.

An offer is data from outside. Nothing that it names is read or fetched before the operator has said so.
"""

from collections.abc import Collection
from pathlib import Path

from sottovoce.client.connection import Connection
from sottovoce.client.decisions import Decisions, offered_study
from sottovoce.client.eligibility import refuse_if_not_allowed
from sottovoce.client.folder import SiteFolder
from sottovoce.client.shortfalls import shortfalls
from sottovoce.errors import SottovoceError
from sottovoce.models.encoders.registry import shipped_digests
from sottovoce.protocol.sites import WEIGHTS, StudyOffer, is_hash, printable, sha256
from sottovoce.resolver import parse_offered, resolve
from sottovoce.storage.files import write_atomically
from sottovoce.study.errors import SettingError
from sottovoce.study.objectives import BUILT_IN_OBJECTIVES, KNOWN_OBJECTIVES
from sottovoce.study.outside_models import outside_models
from sottovoce.study.schema import Study


def models_to_fetch(study: Study) -> list[str]:
    """Return each model that the study would have a site download, or read from a folder that it names."""
    try:
        return list(outside_models(study))
    except SettingError as error:
        raise SottovoceError(
            f"The study {printable(study.name)} cannot be used: {printable(error)}"
        ) from None


def refuse_if_unfit(folder: SiteFolder, offer: StudyOffer) -> None:
    """Raise if this site could not run an offer, going by public facts alone."""
    study = offered_study(offer)
    if offer.public_weights != shipped_digests(study.model.backbone):
        raise SottovoceError(
            "The coordinator's public weights are not those installed here. Install the same Sottovoce."
        )
    unknown = sorted(set(study.objective_names) - KNOWN_OBJECTIVES.keys())
    if unknown:
        raise SottovoceError(
            f"It uses objectives that are not installed here: {printable(', '.join(unknown))}. "
            "Code is never taken from a coordinator. Get their file some other way, read it, and give it "
            "with --plugin."
        )
    refuse_if_not_allowed(folder, study)


def refuse_without_labels(
    folder: SiteFolder, offer: StudyOffer, corpus: Path | None, *, confirmed: bool
) -> None:
    """Raise if a study would read none of the site's labels, unless the operator has confirmed that."""
    no_labels = shortfalls(folder, offered_study(offer), corpus).no_labels
    if no_labels and not confirmed:
        raise SottovoceError(
            f"The study would read none of this site's labels, and the site would still pay. {no_labels} "
            "To approve it all the same, add --without-labels."
        )


def approve(folder: SiteFolder, connection: Connection, offer: StudyOffer, allowed: Collection[str]) -> Study:
    """Fetch what the study needs, once, and record the approval. ``allowed`` names outside models."""
    refuse_if_unfit(folder, offer)
    study = offered_study(offer)
    missing = [name for name in models_to_fetch(study) if name not in allowed]
    if missing:
        raise SottovoceError(
            f"The study needs a model from outside Sottovoce: {printable(missing[0])}. If this machine may "
            "download or read it, add --allow-model and that name."
        )
    if is_hash(study.model.weights):
        _fetch_weights(connection, _weights_file(folder.path, study))
    study = runnable(folder.path, offer)
    digests = {}
    if models_to_fetch(study) or not set(study.objective_names) <= BUILT_IN_OBJECTIVES.keys():
        digests = _build_once(study, approved_digests(folder.path, offer))
    facts: dict[str, object] = {"name": study.name, "models": list(digests)}
    if digests:
        facts["models_sha256"] = list(digests.values())
    Decisions(folder.path).record(offer, approved=True, digests=digests, **facts)
    return study


def runnable(site: Path, offer: StudyOffer) -> Study:
    """Return an approved study, if its settings and its weights are still those that were approved."""
    study = offered_study(offer)
    if is_hash(study.model.weights):
        study = study.with_weights(str(_weights_file(site, study)))
    try:
        # A dump spells out every setting, so that resolving it cannot bring in a model that nobody approved.
        study = resolve(parse_offered(study.model_dump()))
        fault = _difference(study, offer)
    except (SettingError, FileNotFoundError) as error:
        fault = printable(error)
    if fault:
        raise SottovoceError(
            f"The study {printable(study.name)} cannot run. {fault} "
            "Check the version and any --plugin, and approve it again."
        )
    approved = approved_digests(site, offer)
    if approved or study.outside_models:
        from sottovoce.methods.model_digests import verified_digests

        verified_digests(study, approved)
    return study


def approved_digests(site: Path, offer: StudyOffer) -> dict[str, str]:
    """Return the SHA-256 of each outside model, as it was when the study was approved."""
    decision = Decisions(site).on(offer.study)
    return decision.digests if decision else {}


def _difference(study: Study, offer: StudyOffer) -> str | None:
    if study.digest() == offer.study and shipped_digests(study.model.backbone) == offer.public_weights:
        return None
    return "Its weights or its settings are not the same here as at the coordinator."


def _build_once(study: Study, approved: dict[str, str]) -> dict[str, str]:
    """Build the model, so that any download happens now. The worker makes none."""
    from sottovoce.methods.build import build_learner
    from sottovoce.methods.model_digests import verified_digests
    from sottovoce.models.inputs import study_input

    build_learner(study, study.task_names)
    study_input(study)
    return verified_digests(study, approved)


def _weights_file(site: Path, study: Study) -> Path:
    return site.absolute() / "weights" / study.model.weights


def _fetch_weights(connection: Connection, path: Path) -> None:
    if path.exists() and sha256(path.read_bytes()) == path.name:
        return
    data = connection.route.fetch(f"{WEIGHTS}/{path.name}", connection.key)
    if sha256(data) != path.name:
        raise SottovoceError("The coordinator sent other weights than the study names. Tell its operator.")
    path.parent.mkdir(mode=0o700, exist_ok=True)
    write_atomically(path, data, private=True)
