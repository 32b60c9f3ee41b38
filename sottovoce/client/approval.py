"""From a coordinator's offer to a study that this site may run.

An offer is data from outside. Nothing that it names is read or fetched before the operator has said so.
"""

import math
import textwrap
from collections import Counter
from collections.abc import Collection
from pathlib import Path

from sottovoce.client.connection import Connection
from sottovoce.client.decisions import Decisions, offered_study
from sottovoce.client.folder import SiteFolder
from sottovoce.client.prepare import refuse_if_not_allowed, shortfalls
from sottovoce.corpora.labels import is_depression
from sottovoce.errors import SottovoceError
from sottovoce.methods import outside
from sottovoce.methods.build import build_learner, resolve_study
from sottovoce.methods.objective import OBJECTIVES
from sottovoce.models.inputs import study_input
from sottovoce.models.public import public_weights
from sottovoce.privacy.budget import Group, epsilon_spent, trusted_tally
from sottovoce.privacy.statement import assumption, at_several_sites
from sottovoce.protocol.messages import Purpose
from sottovoce.protocol.sites import HASH_DIGITS, WEIGHTS, Offer, is_hash, printable, sha256
from sottovoce.storage.files import write_atomically
from sottovoce.strategies.plan import charges_of, histogram_parts
from sottovoce.study.faults import SettingError, validated
from sottovoce.study.load import study_yaml
from sottovoce.study.schema import Study
from sottovoce.tasks import BUILT_IN, Task


def outside_models(study: Study) -> list[str]:
    """Return each model that the study would have a site download, or read from a folder that it names."""
    try:
        return list(outside.outside_models(study))
    except SettingError as error:
        raise SottovoceError(
            f"The study {printable(study.name)} cannot be used: {printable(error)}"
        ) from None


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
    build_learner(study, study.task_names)  # any download happens now, since the worker makes none
    study_input(study)
    digests = outside.verified_digests(study, _approved_digests(folder.path, offer))
    facts = {"models": list(digests)} | ({"models_sha256": list(digests.values())} if digests else {})
    Decisions(folder.path).record(offer, approved=True, digests=digests, name=study.name, **facts)
    return study


def runnable(site: Path, offer: Offer) -> Study:
    """Return an approved study, if its settings and its weights are still those that were approved."""
    study = offered_study(offer)
    if is_hash(study.model.weights):
        study = study.with_weights(str(_weights_file(site, study)))
    try:
        study = resolve_study(validated(Study, study.model_dump()))  # whole, so that it takes on no new model
        if (study.digest(), public_weights("public").digest) == (offer.study, offer.public_weights):
            if (approved := _approved_digests(site, offer)) or study.outside_models:
                outside.verified_digests(study, approved)
            return study
        fault = "Its weights or its settings are not the same here as at the coordinator."
    except (SettingError, FileNotFoundError) as error:
        fault = printable(error)
    raise SottovoceError(
        f"The study {printable(study.name)} cannot run. {fault} "
        "Check the version and any --plugin, and approve it again."
    )


def _approved_digests(site: Path, offer: Offer) -> dict[str, str]:
    decision = Decisions(site).on(offer.study)
    return decision.digests if decision else {}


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


_OBJECTIVES = {
    "cohort_mean": "find the cohort's mean embedding, with noise",
    "task": "learn to score the labels",
    "tmae": "learn from speech itself, by filling in hidden stretches",
    "vib": "keep the state code small",
    "mine": "hide from the state code who speaks or what is said",
    "ussd": "move the model away from each speaker's voiceprint",
    "opl": "keep lasting traits apart from passing states",
    "stability": "keep a person's traits steady between visits",
    "smoothness": "keep neighbouring moments alike",
    "adversary": "keep a trained listener from naming the speaker",
}
_WIDTH, _INDENT = 100, 12


def described(folder: SiteFolder, offer: Offer, *, settings: bool = False, corpus: Path | None = None) -> str:
    """Say what a study uses, does, sends and costs here, and how to approve it; then any settings.

    With a ``corpus``, also say how it falls short of the study. No audio is read, and nothing is fetched.
    """
    try:
        study = offered_study(offer)
        text = "\n".join(_row(*row) for row in _rows(folder, offer, study, corpus))
    except SottovoceError as error:  # one faulty offer must not hide the others
        return _row("Refused", str(error))
    return f"{text}\n\n{study_yaml(study)}" if settings else text


def _rows(folder: SiteFolder, offer: Offer, study: Study, corpus: Path | None) -> list[tuple[str, str]]:
    short = offer.study[:HASH_DIGITS]
    standing = Decisions(folder.path).standing(offer)
    rows = [("Study", f"{study.name} ({standing})"), ("Hash", short), ("Data", _data(folder, study))]
    rows += [("Model", _model(study))]
    rows += [
        ("" if index else "Methods", f"{name}: {_OBJECTIVES.get(name, 'a plug-in of your own')}")
        for index, name in enumerate(study.objective_names)
    ]
    digests = _approved_digests(folder.path, offer) | study.outside_models
    for name in outside_models(study):
        unnamed = "The study names no hash. Approving holds this site to the weights that it finds then."
        rows += [("Fetches", f"{name}, a model from outside Sottovoce")]
        rows += [("", f"SHA-256 {digests[name]}" if name in digests else unnamed)]
    rows += [("Sends", _sent(study)), ("Cost", _cost(folder, study))]
    rows += [("Trust", _trust(folder, study))] if study.privacy.shares_noise else []
    if corpus:
        rows += [
            ("Corpus", line) for line in shortfalls(folder, study, corpus) or ["Its tables suit the study."]
        ]
    try:
        refuse_if_unfit(folder, offer)
        if standing != "approved":
            allow = " --allow-model NAME" if outside_models(study) else ""
            rows.append(("To approve", f"sottovoce site approve {short}{allow}"))
    except SottovoceError as error:
        rows.append(("Refused", str(error)))
    return rows


def _row(label: str, text: str) -> str:
    plain = "".join(letter if letter.isprintable() else "?" for letter in text)
    return textwrap.fill(plain, _WIDTH, initial_indent=label.ljust(_INDENT), subsequent_indent=" " * _INDENT)


def _data(folder: SiteFolder, study: Study) -> str:
    policy, names = folder.policy(), study.objective_names
    mine = study.methods.get("mine", {}).get("source", "attributes") if "mine" in names else None
    used = [f"recordings of {', '.join(study.recorded_tasks)}" if study.recorded_tasks else "recordings"]
    asked, read = study.data_spec(), policy.data_spec(study)
    used += [f"labels for {' and '.join(map(_label, read.tasks))}"] if read.tasks else []
    used += (
        ["sex and age", *(f"the column {one.column}" for one in read.attributes)]
        if mine == "attributes"
        else []
    )
    used += ["transcripts"] if mine == "transcripts" or study.voting.text_model else []
    used += ["a hash of each id"] if "adversary" in names else []
    used += ["which visit each recording is from"] if "stability" in names else []
    used += ["whatever the plug-in reads"] if set(names) - _OBJECTIVES.keys() else []
    used += ["phq8, only as 10 or more"] if any(map(is_depression, read.tasks)) else []
    text = f"Of {policy.cohort}'s participants: {'; '.join(used)}. All of it stays on this machine."
    for key in ("tasks", "attributes") if study.tasks or study.attributes else ():
        if unread := [one.column for one in getattr(asked, key) if one not in getattr(read, key)]:
            text += f" Not read, unless you add them to the policy's {key}: {', '.join(unread)}."
    return text


def _label(task: Task) -> str:
    return (
        task.name
        if task in BUILT_IN.values()
        else f"{task.name} (the column {task.column}; {task.described()})"
    )


def _model(study: Study) -> str:
    weights = study.model.weights
    starts = {"public": "the public weights that came with Sottovoce", "none": "random weights"}
    start = (
        f"the coordinator's weights file or earlier model (SHA-256 {weights}), fetched once"
        if is_hash(weights)
        else starts[weights]
    )
    if study.model.pretrained:
        start = f"layer {study.model.layer} of {study.model.pretrained}, frozen, and {start}"
    blocks = dict.fromkeys(name for stage in study.stages for name, scale in stage.train.items() if scale)
    return f"The {study.model.backbone} backbone, from {start}. It trains: {', '.join(blocks)}."


def _sent(study: Study) -> str:
    noise = "with NO noise" if math.isinf(study.privacy.epsilon) else "with noise added here"
    rounds = sum(stage_run.stage.rounds for stage_run in study.stage_runs())
    whose = {
        Purpose.CALIBRATION: "training people's scores, to calibrate them,",
        Purpose.EVALUATION: "held-out people's scores",
    }
    scores = [
        f" Then one histogram of {whose[purpose]} for each task, {noise}."
        for purpose in histogram_parts(study)
    ]
    declared = "The site's name, declared size and tasks."
    if study.privacy.shares_noise:
        declared += " Its public key, and those that it has pinned."
        noise = noise.replace("with noise", "with a share of the noise")
        noise += ", under masks that cancel only in the sum over all of the round's sites"
    each = f"In each of {rounds:,} rounds, one sum of everyone's clipped gradients, {noise}."
    return f"{declared} {each}{''.join(scores)}"


def _trust(folder: SiteFolder, study: Study) -> str:
    peers = ", ".join(peer.rpartition("=")[0] or peer[:8] for peer in folder.policy().peers)
    return (
        f"Up to {study.privacy.largest_roster} sites share the noise. {assumption(study.privacy.colluders)} "
        "A site that is merely curious, or whose key is stolen, counts as colluding. The no-trust epsilon "
        f"holds whatever the others do. Pinned here: {peers or 'nobody'}."
    )


def _rounded_up(epsilon: float) -> float:
    return math.ceil(epsilon * 100) / 100 if math.isfinite(epsilon) else epsilon


def _cost(folder: SiteFolder, study: Study) -> str:
    privacy, policy = study.privacy, folder.policy()
    if math.isinf(privacy.epsilon) or study.seed is not None:
        return "NO privacy guarantee: it has no noise, or noise that can be reproduced. For test data only."
    spent = folder.ledger.book().tally
    after = Counter(spent) | Counter(charges_of(study))
    parts = [f"Epsilon {privacy.epsilon:g} at delta {privacy.delta:g}."]
    totals = {"lifetime total": (Counter(spent), after, policy.lifetime_epsilon)}
    if privacy.shares_noise:
        alone = _rounded_up(epsilon_spent(charges_of(study), Group.TRAINING, privacy.delta))
        parts = [
            f"Trusted epsilon {privacy.epsilon:g} and no-trust epsilon {alone:g}, at delta {privacy.delta:g}."
            + at_several_sites(charges_of(study), privacy.delta, privacy.max_sites_per_participant)
        ]
        before, later = (trusted_tally(tally, policy.colluders) for tally in (spent, after))
        totals = {
            "trusted total": (before, later, policy.trusted_cap),
            "no-trust total": totals["lifetime total"],
        }
    for group in Group if privacy.private_evaluation else [Group.TRAINING]:
        for name, (*tallies, cap) in totals.items():
            now, then = (_rounded_up(epsilon_spent(tally, group, policy.delta)) for tally in tallies)
            parts.append(
                f"The {group.replace('_', '-')} participants' {name} goes from {now:.2f} to {then:.2f}, "
                f"of a cap of {cap:g}."
            )
    if privacy.shares_noise and policy.colluders != privacy.colluders:
        parts.append(f"The totals follow this site's policy. {assumption(policy.colluders)}")
    return " ".join(parts)
