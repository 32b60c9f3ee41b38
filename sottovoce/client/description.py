"""An offered study in plain words, for whoever must approve it."""

import math
import textwrap
from collections import Counter

from sottovoce.client.approval import outside_models, refuse_if_unfit
from sottovoce.client.decisions import Decisions, offered_study
from sottovoce.client.folder import SiteFolder
from sottovoce.errors import SottovoceError
from sottovoce.methods.plan import charges_of
from sottovoce.privacy.budget import Group, epsilon_spent
from sottovoce.study.load import study_yaml
from sottovoce.study.schema import Study
from sottovoce.wire.sites import HASH_DIGITS, Offer, is_hash

_OBJECTIVES = {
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


def described(folder: SiteFolder, offer: Offer, *, settings: bool = False) -> str:
    """Say what a study uses, does, sends and costs here, and how to approve it; then any settings."""
    try:
        study = offered_study(offer)
        text = "\n".join(_row(*row) for row in _rows(folder, offer, study))
    except SottovoceError as error:  # one faulty offer must not hide the others
        return _row("Refused", str(error))
    return f"{text}\n\n{study_yaml(study)}" if settings else text


def _rows(folder: SiteFolder, offer: Offer, study: Study) -> list[tuple[str, str]]:
    short = offer.study[:HASH_DIGITS]
    standing = Decisions(folder.path).standing(offer)
    rows = [("Study", f"{study.name} ({standing})"), ("Hash", short), ("Data", _data(folder, study))]
    rows += [("Model", _model(study))]
    rows += [
        ("" if index else "Methods", f"{name}: {_OBJECTIVES.get(name, 'a plug-in of your own')}")
        for index, name in enumerate(study.objective_names)
    ]
    rows += [("Fetches", f"{name}, a model from outside Sottovoce") for name in outside_models(study)]
    rows += [("Sends", _sent(study)), ("Cost", _cost(folder, study))]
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
    used = ["recordings"]
    used += [f"labels for {' and '.join(policy.card.tasks)}"] if policy.card.tasks else []
    used += ["sex and age"] if mine == "attributes" else []
    used += ["transcripts"] if mine == "transcripts" or study.voting.text_model else []
    used += ["a hash of each id"] if "adversary" in names else []
    used += ["which visit each recording is from"] if "stability" in names else []
    used += ["whatever the plug-in reads"] if set(names) - _OBJECTIVES.keys() else []
    return f"Of {policy.cohort}'s participants: {'; '.join(used)}. All of it stays on this machine."


def _model(study: Study) -> str:
    weights = study.model.weights
    starts = {"public": "the public weights that came with Sottovoce", "none": "random weights"}
    start = (
        f"the coordinator's weights file (SHA-256 {weights}), fetched once"
        if is_hash(weights)
        else starts[weights]
    )
    blocks = dict.fromkeys(name for stage in study.stages for name, scale in stage.train.items() if scale)
    return f"The {study.model.backbone} backbone, from {start}. It trains: {', '.join(blocks)}."


def _sent(study: Study) -> str:
    noise = "with NO noise" if math.isinf(study.privacy.epsilon) else "with noise added here"
    rounds = sum(leg.stage.rounds for leg in study.legs())
    scores = f" Then one histogram of held-out people's scores for each task, {noise}."
    return (
        f"The site's name, declared size and tasks. In each of {rounds:,} rounds, one sum of everyone's "
        f"clipped gradients, {noise}.{scores if study.privacy.private_evaluation else ''}"
    )


def _cost(folder: SiteFolder, study: Study) -> str:
    privacy, policy = study.privacy, folder.policy()
    if math.isinf(privacy.epsilon) or study.seed is not None:
        return "NO privacy guarantee: it has no noise, or noise that can be reproduced. For test data only."
    spent = folder.ledger.book().tally
    after = Counter(spent) | Counter(charges_of(study))
    parts = [f"Epsilon {privacy.epsilon:g} at delta {privacy.delta:g}."]
    for group in Group if privacy.private_evaluation else [Group.TRAINING]:
        now, then = (epsilon_spent(tally, group, policy.delta) for tally in (spent, after))
        parts.append(
            f"The {group.replace('_', '-')} participants' lifetime total goes from {now:.2f} to {then:.2f}, "
            f"of a cap of {policy.lifetime_epsilon:g}."
        )
    return " ".join(parts)
