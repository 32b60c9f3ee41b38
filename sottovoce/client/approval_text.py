"""An offered study in plain words: what it uses, does, sends and costs at this site."""

import math
import textwrap
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from sottovoce.client.approval import approved_digests, models_to_fetch, refuse_if_unfit
from sottovoce.client.decisions import Decisions, offered_study
from sottovoce.client.folder import SiteFolder
from sottovoce.client.shortfalls import shortfalls
from sottovoce.corpora.cohort import Cohort
from sottovoce.corpora.labels import is_depression
from sottovoce.corpora.summary import account_lines
from sottovoce.errors import SottovoceError
from sottovoce.privacy.budget import ChargeCounts, Group, epsilon_spent, trusted_charges
from sottovoce.privacy.statement import assumption, at_several_sites, rounded_up
from sottovoce.protocol.sites import HASH_DIGITS, StudyOffer, is_hash
from sottovoce.strategies.plan import charges_of, in_running_order, plan_of
from sottovoce.strategies.releases.base import Phase
from sottovoce.study.load import study_yaml
from sottovoce.study.objectives import BUILT_IN_OBJECTIVES
from sottovoce.study.schema import PrivacySettings, Study
from sottovoce.tasks import BUILT_IN, Task

_WIDTH = 100
_INDENT = 12

Row = tuple[str, str]  # a label, and its text


def described(
    folder: SiteFolder, offer: StudyOffer, *, settings: bool = False, corpus: Path | None = None
) -> str:
    """Describe a study, and say how to approve it. No audio is read, and nothing is fetched.

    Args:
        settings: Add every setting.
        corpus: Also say how this corpus falls short of the study.
    """
    try:
        study = offered_study(offer)
        text = "\n".join(_wrapped(*row) for row in _rows(folder, offer, study, corpus))
    except SottovoceError as error:  # one faulty offer must not hide the others
        return _wrapped("Refused", str(error))
    return f"{text}\n\n{study_yaml(study)}" if settings else text


def _rows(folder: SiteFolder, offer: StudyOffer, study: Study, corpus: Path | None) -> list[Row]:
    short_hash = offer.study[:HASH_DIGITS]
    standing = Decisions(folder.path).standing(offer)
    no_labels, warnings, cohort = shortfalls(folder, study, corpus)
    rows = []
    if no_labels:
        rows.append(("NO LABELS", f"This study would read none of this site's labels. {no_labels}"))
    rows.append(("Study", f"{study.name} ({standing})"))
    rows.append(("Hash", short_hash))
    rows.append(("Data", _data(folder, study)))
    if cohort:
        rows += _mapping(cohort)
    rows.append(("Model", _model(study)))
    rows += _methods(study)
    rows += _fetched(folder, offer, study)
    rows.append(("Sends", _sent(study)))
    rows.append(("Cost", _cost(folder, study)))
    if study.privacy.shares_noise:
        rows.append(("Trust", _trust(folder, study)))
    rows += [("Corpus", warning) for warning in warnings]
    if corpus and not no_labels and not warnings:
        rows.append(("Corpus", "Its tables suit the study."))
    try:
        refuse_if_unfit(folder, offer)
    except SottovoceError as error:
        return [*rows, ("Refused", str(error))]
    if standing != "approved":
        command = f"sottovoce site approve {short_hash}"
        if models_to_fetch(study):
            command += " --allow-model NAME"
        if no_labels:
            command += " --without-labels"
        rows.append(("To approve", command))
    return rows


def _mapping(cohort: Cohort) -> list[Row]:
    """Say what the data dictionary declares, and which columns and values the study would be given."""
    columns = [line.strip() for account in cohort.accounts for line in account_lines(account.facts())]
    sections = {"Dictionary": cohort.mapping, "Reads": columns}
    return [row for label, lines in sections.items() for row in _under_one_label(label, lines)]


def _under_one_label(label: str, lines: Sequence[str]) -> list[Row]:
    return [(label if index == 0 else "", line) for index, line in enumerate(lines)]


def _wrapped(label: str, text: str) -> str:
    plain = "".join(letter if letter.isprintable() else "?" for letter in text)
    return textwrap.fill(
        plain,
        _WIDTH,
        initial_indent=label.ljust(_INDENT),
        subsequent_indent=" " * _INDENT,
        break_on_hyphens=False,
    )


def _data(folder: SiteFolder, study: Study) -> str:
    policy = folder.policy()
    objectives = study.objective_names
    asked = study.data_spec()
    read = policy.data_spec(study)
    mine_source = study.methods.get("mine", {}).get("source", "attributes") if "mine" in objectives else None
    used = [f"recordings of {', '.join(study.recorded_tasks)}" if study.recorded_tasks else "recordings"]
    if read.tasks:
        used.append(f"labels for {' and '.join(map(_label, read.tasks))}")
    if mine_source == "attributes":
        used += ["sex and age", *(f"the column {attribute.column}" for attribute in read.attributes)]
    if mine_source == "transcripts" or study.voting.text_model:
        used.append("transcripts")
    if "adversary" in objectives:
        used.append("a hash of each id")
    if "stability" in objectives:
        used.append("which visit each recording is from")
    if not set(objectives) <= BUILT_IN_OBJECTIVES.keys():
        used.append("whatever the plug-in reads")
    if any(map(is_depression, read.tasks)):
        used.append("phq8, only as 10 or more")
    text = f"Of {policy.cohort}'s participants: {'; '.join(used)}. All of it stays on this machine."
    for key in ("tasks", "attributes"):
        unread = [one.column for one in getattr(asked, key) if one not in getattr(read, key)]
        if unread and (study.tasks or study.attributes):
            text += f" Not read, unless you add them to the policy's {key}: {', '.join(unread)}."
    return text


def _label(task: Task) -> str:
    if task in BUILT_IN.values():
        return task.name
    return f"{task.name} (the column {task.column}; {task.described()})"


def _model(study: Study) -> str:
    weights = study.model.weights
    if is_hash(weights):
        start = f"the coordinator's weights file or earlier model (SHA-256 {weights}), fetched once"
    elif weights == "public":
        start = "the public weights that came with Sottovoce"
    else:
        start = "random weights"
    if study.model.pretrained:
        start = f"layer {study.model.layer} of {study.model.pretrained}, frozen, and {start}"
    blocks = dict.fromkeys(name for stage in study.stages for name, scale in stage.train.items() if scale)
    return f"The {study.model.backbone} backbone, from {start}. It trains: {', '.join(blocks)}."


def _methods(study: Study) -> list[Row]:
    lines = []
    for name in study.objective_names:
        built_in = BUILT_IN_OBJECTIVES.get(name)
        lines.append(f"{name}: {built_in.purpose if built_in else 'a plug-in of your own'}")
    return _under_one_label("Methods", lines)


def _fetched(folder: SiteFolder, offer: StudyOffer, study: Study) -> list[Row]:
    digests = approved_digests(folder.path, offer) | study.outside_models
    unnamed = "The study names no hash. Approving holds this site to the weights that it finds then."
    rows = []
    for name in models_to_fetch(study):
        rows.append(("Fetches", f"{name}, a model from outside Sottovoce"))
        rows.append(("", f"SHA-256 {digests[name]}" if name in digests else unnamed))
    return rows


def _sent(study: Study) -> str:
    def noise(is_masked: bool) -> str:
        if math.isinf(study.privacy.epsilon):
            return "with NO noise"
        if is_masked:
            return (
                "with a share of the noise added here, under masks that cancel only in the sum over all sites"
            )
        return "with noise added here"

    sentences = ["The site's name, declared size and tasks."]
    if study.privacy.shares_noise:
        sentences.append("Its public key, and those that it has pinned.")
    rounds = sum(stage_run.stage.rounds for stage_run in study.stage_runs())
    gradients = f"In each of {rounds:,} rounds, one sum of everyone's clipped gradients"
    sentences.append(f"{gradients}, {noise(study.privacy.shares_noise)}.")
    others = [part for part in in_running_order(plan_of(study)) if part.release.phase is not Phase.TRAINING]
    for is_masked in (True, False):
        sums = [part.release.described() for part in others if part.is_masked == is_masked]
        if sums:
            sentences.append(f"Also, {'likewise' if is_masked else noise(is_masked)}: {'; '.join(sums)}.")
    return " ".join(sentences)


def _trust(folder: SiteFolder, study: Study) -> str:
    peers = ", ".join(peer.rpartition("=")[0] or peer[:8] for peer in folder.policy().peers)
    return (
        f"Up to {study.privacy.largest_roster} sites share the noise. {assumption(study.privacy.colluders)} "
        "A site that is merely curious, or whose key is stolen, counts as colluding. The no-trust epsilon "
        f"holds whatever the others do. Pinned here: {peers or 'nobody'}."
    )


def _cost(folder: SiteFolder, study: Study) -> str:
    """Say what a study costs, and what that makes of each group's totals."""
    privacy = study.privacy
    policy = folder.policy()
    if math.isinf(privacy.epsilon) or study.seed is not None:
        return "NO privacy guarantee: it has no noise, or noise that can be reproduced. For test data only."
    charges = Counter(charges_of(study))
    before = folder.ledger.state().charges
    after = before | charges  # rounds that were charged already are not charged again
    if privacy.shares_noise:
        trusted_before = trusted_charges(before, policy.colluders)
        trusted_after = trusted_charges(after, policy.colluders)
        totals = {
            "trusted total": (trusted_before, trusted_after, policy.trusted_cap),
            "no-trust total": (before, after, policy.lifetime_epsilon),
        }
    else:
        totals = {"lifetime total": (before, after, policy.lifetime_epsilon)}
    sentences = [_own_cost(privacy, charges)]
    for group in dict.fromkeys(charge.group for charge in charges):
        people = group.replace("_", "-")
        for name, (earlier, later, cap) in totals.items():
            now = rounded_up(epsilon_spent(earlier, group, policy.delta))
            then = rounded_up(epsilon_spent(later, group, policy.delta))
            sentences.append(
                f"The {people} participants' {name} goes from {now:.2f} to {then:.2f}, of a cap of {cap:g}."
            )
    if privacy.shares_noise and policy.colluders != privacy.colluders:
        sentences.append(f"The totals follow this site's policy. {assumption(policy.colluders)}")
    return " ".join(sentences)


def _own_cost(privacy: PrivacySettings, charges: ChargeCounts) -> str:
    """Say what a study alone costs a training participant."""
    epsilon = rounded_up(epsilon_spent(charges, Group.TRAINING, privacy.delta))
    if not privacy.shares_noise:
        return f"Epsilon {epsilon:g} at delta {privacy.delta:g}."
    trusted = rounded_up(epsilon_spent(trusted_charges(charges), Group.TRAINING, privacy.delta))
    several = at_several_sites(charges, privacy.delta, privacy.max_sites_per_participant)
    return (
        f"Trusted epsilon {trusted:g} and no-trust epsilon {epsilon:g}, at delta {privacy.delta:g}.{several}"
    )
