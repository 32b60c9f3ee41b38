"""From a coordinator's offer to a study that this site may run.

An offer is data from outside. Nothing that it names is read or fetched before the operator has said so.
"""

from collections.abc import Collection
from pathlib import Path

from sottovoce.client.connection import Connection
from sottovoce.client.decisions import Decisions, offered_study
from sottovoce.client.folder import SiteFolder
from sottovoce.client.opening import refuse_if_not_allowed
from sottovoce.errors import SottovoceError
from sottovoce.files import write_atomically
from sottovoce.methods.build import build_learner, resolve_study, study_input
from sottovoce.methods.mine import MineSettings
from sottovoce.methods.objective import OBJECTIVES
from sottovoce.methods.ussd import UssdSettings
from sottovoce.models.public import public_weights
from sottovoce.models.text import DEFAULT_TEXT_MODEL, text_model
from sottovoce.runtime.codes import TASKS
from sottovoce.study.faults import SettingError, validated
from sottovoce.study.schema import Study
from sottovoce.wire.sites import WEIGHTS, Offer, is_hash, printable, sha256


def outside_models(study: Study) -> list[str]:
    """Return each model that the study would have a site download, or read from a folder that it names."""
    named = [study.front_end.wav2vec2_model] if study.front_end.input == "wav2vec2" else []
    try:
        mine = validated(MineSettings, study.methods.get("mine"))
        ussd = validated(UssdSettings, study.methods.get("ussd"))
    except SettingError as error:
        raise SottovoceError(
            f"The study {printable(study.name)} cannot be used: {printable(error)}"
        ) from None
    if "mine" in study.objective_names and (mine.source, mine.text_model) != (
        "attributes",
        DEFAULT_TEXT_MODEL,
    ):
        named.append(mine.text_model)
    if "ussd" in study.objective_names and ussd.speaker_model != "shipped":
        named.append(ussd.speaker_model)
    return list(dict.fromkeys(named + ([study.voting.text_model] if study.voting.text_model else [])))


def refuse_if_unfit(folder: SiteFolder, offer: Offer) -> None:
    """Raise if this site could not run an offer, going by public facts alone."""
    study = offered_study(offer)
    if offer.public_weights != public_weights("public").digest:
        raise SottovoceError(
            "The coordinator's public weights are not those installed here. Install the same Sottovoce."
        )
    if unknown := sorted(set(study.objective_names) - OBJECTIVES.keys()):
        raise SottovoceError(
            f"It uses objectives that are not installed here: {printable(', '.join(unknown))}. "
            "Code is never taken from a coordinator. Get their file some other way, read it, and give it "
            "with --plugin."
        )
    refuse_if_not_allowed(folder, study)


def approve(folder: SiteFolder, connection: Connection, offer: Offer, allowed: Collection[str]) -> Study:
    """Fetch what the study needs, once, and record the approval. ``allowed`` names outside models."""
    refuse_if_unfit(folder, offer)
    study = offered_study(offer)
    if missing := [name for name in outside_models(study) if name not in allowed]:
        raise SottovoceError(
            f"The study needs a model from outside Sottovoce: {printable(missing[0])}. If this machine may "
            "download or read it, add --allow-model and that name."
        )
    if is_hash(study.model.weights):
        _fetch_weights(connection, _weights_file(folder.path, study))
    study = runnable(folder.path, offer)
    build_learner(study, TASKS), study_input(study)  # any download happens now, since the worker makes none
    if study.voting.text_model:
        text_model(study.voting.text_model)
    Decisions(folder.path).record(offer, approved=True, name=study.name, models=outside_models(study))
    return study


def runnable(site: Path, offer: Offer) -> Study:
    """Return an approved study, if its settings and its weights are still those that were approved."""
    study = offered_study(offer)
    if is_hash(study.model.weights):
        study = study.with_weights(str(_weights_file(site, study)))
    try:
        study = resolve_study(study)
        if (study.digest(), public_weights("public").digest) == (offer.study, offer.public_weights):
            return study
        fault = "Its weights or its settings are not the same here as at the coordinator."
    except (SettingError, FileNotFoundError) as error:
        fault = printable(error)
    raise SottovoceError(
        f"The study {printable(study.name)} cannot run. {fault} "
        "Check the version and any --plugin, and approve it again."
    )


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
