"""What a site allows. It is the site's own file, and nothing in a request or a study can change it."""

import math
import unicodedata
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError, field_validator, model_validator

from sottovoce.errors import SottovoceError
from sottovoce.privacy.budget import Cap
from sottovoce.privacy.masks import MOST_SITES, key_fault
from sottovoce.protocol.messages import SiteCard
from sottovoce.storage.document import Document, read_document
from sottovoce.storage.formats import require_version
from sottovoce.study.errors import SettingError, unknown, validated
from sottovoce.study.schema import MAX_EPSILON, MIN_EPSILON, USUAL_LIFETIME_EPSILON, PrivacySettings, Study
from sottovoce.study.section import Number, Section, Whole
from sottovoce.tasks import TASKS, DataSpec

POLICY_VERSION = 2
_MOST_PEERS = 1000
_COMMENTS = {
    "cohort": "The name on the ledger, and the one that the coordinator sees.",
    "declared_size": "Roughly how many people train. It is public, so give a round number.",
    "tasks": "The columns that may be used as labels. No other label is ever read into a study.",
    "attributes": "The columns that a study may use as attributes to hide, beside sex and age.",
    "labels": "A second table of labels, if the corpus does not hold them.",
    "distinct_ids": "Ids that look alike or share a recording, and yet are different people's.",
    "reply_time_scale": "Raise this if the log says that the site overran its reply schedule.",
    "objectives": "The training objectives that may run: a list, or any.",
    "lifetime_epsilon": "The most that any participant may spend, over all studies.",
    "minimum_cohort": "With a smaller declared size the site takes no part. With fewer people, it warns.",
    "max_sites_per_participant": "How many sites of the federation one of your participants may attend.",
    "test_data": "Only if nobody real is in this cohort: it allows studies with no noise or with a seed.",
    "trusted_lifetime_epsilon": "The cap on the trusted epsilon. lifetime_epsilon caps the no-trust one.",
    "colluders": "A study that shares the noise must allow for at least this many colluding sites.",
    "peers": "The sites that this one may share the noise with. Take each key from its operator directly.",
}


def _names(value: object) -> object:
    """Read a list of names, which may also be written as one name, or with commas."""
    listed = value.split(",") if isinstance(value, str) else value
    if not isinstance(listed, list | tuple):
        return value
    return tuple(name.strip().lower() if isinstance(name, str) else name for name in listed)


def _ids(value: object) -> object:
    """Read ids as ``_names`` reads names, but keep their letter case."""
    listed = value.split(",") if isinstance(value, str) else value
    if not isinstance(listed, list | tuple):
        return value
    return tuple(unicodedata.normalize("NFC", str(id_).strip()) for id_ in listed)


Names = Annotated[tuple[str, ...], BeforeValidator(_names)]
Ids = Annotated[tuple[str, ...], BeforeValidator(_ids), Field(max_length=10_000)]


class Policy(Section):
    """A site's rules for one cohort; their docstrings make the table in ``docs/site.md``."""

    version: Literal[1, 2] = 2
    """The file's format."""
    cohort: str = Field(min_length=1)
    """The name on the ledger, which the coordinator sees."""
    declared_size: Whole = Field(ge=1, le=10**7)
    """What sums are divided by, and the site's weight in the average. It is public."""
    tasks: Names = TASKS
    """The columns that may be read as labels, whatever a study calls them. ``depression`` also reads
    ``phq8``, only as 10 or more."""
    attributes: Names = ()
    """The columns, beside sex and age, that may be read as attributes to hide."""
    labels: str | None = None
    """A second table of labels. A relative path is from the site's folder."""
    confirmed_ids: str | None = None
    """A code that confirmed some ids as different people's. The site replaces it by ``distinct_ids``."""
    distinct_ids: Ids = ()
    """Ids that look alike or share a recording, and that you have checked to be different people's."""
    objectives: Names = ("any",)
    """``any``, or a list of the objectives that may run."""
    lifetime_epsilon: float = USUAL_LIFETIME_EPSILON
    """The cap on the epsilon that needs no trust: 0.01 to 100, or ``inf`` for test data."""
    delta: Number = Field(default=1e-5, ge=1e-10, le=1e-2)
    """The cap's delta. A study with a larger one is refused."""
    minimum_cohort: Whole = Field(default=10, ge=1)
    """A smaller ``declared_size`` refuses every study. A smaller true number only warns the operator, since a
    refusal would reveal it."""
    max_sites_per_participant: Whole = Field(default=1, ge=1, le=20)
    """A study that allows for fewer is refused."""
    reply_time_scale: Number = Field(default=1.0, ge=0.001, le=1000)
    """Multiplies every time in the [reply schedule](privacy.md#timing). Raise it on a slow machine, or for a
    corpus with much audio."""
    test_data: bool = False
    """Allows studies with no noise or with a seed. After one, setting it back closes the cohort."""
    trusted_lifetime_epsilon: Number | None = Field(default=None, ge=MIN_EPSILON, le=MAX_EPSILON)
    """The cap on the trusted epsilon; by default, ``lifetime_epsilon``."""
    colluders: Whole = Field(default=1, ge=1, le=MOST_SITES - 2)
    """A study that shares the noise and allows for fewer is refused."""
    peers: Names = Field(default=(), max_length=_MOST_PEERS)
    """``NAME=KEY`` for each site that this one may share the noise with. With none, it never does."""

    @field_validator("cohort", mode="before")
    @classmethod
    def _plain_spaces(cls, name: object) -> object:
        return " ".join(name.split()) if isinstance(name, str) else name

    @field_validator("lifetime_epsilon", mode="before")
    @classmethod
    def _a_number(cls, value: object) -> object:
        """Read it as any other number, but leave infinity and NaN to the rule below."""
        with suppress(ValidationError):
            return TypeAdapter(Number).validate_python(value)
        if isinstance(value, bool):
            raise ValueError("must be a number")
        return value

    @model_validator(mode="after")
    def _usable(self) -> Self:
        cap = self.lifetime_epsilon
        if not (MIN_EPSILON <= cap <= MAX_EPSILON or (cap == math.inf and self.test_data)):
            rule = f"must be from {MIN_EPSILON} to {MAX_EPSILON}, or inf for test data, not {cap:g}."
            raise SettingError(("lifetime_epsilon",), f"lifetime_epsilon {rule}")
        for task in set(self.tasks) - set(TASKS):
            if task.isalpha() and get_close_matches(task, TASKS, cutoff=0.85):  # misspelt, not another label
                raise unknown(("tasks",), "task", TASKS, task)
        if "any" in self.objectives and len(self.objectives) > 1:
            raise SettingError(("objectives",), "objectives has both any and names. Keep one or the other.")
        if key_fault(self.pinned):
            index = next(n for n in range(len(self.peers)) if key_fault(self.pinned[: n + 1]))
            fault = f"peers cannot be used: {key_fault(self.pinned[: index + 1])}."
            raise SettingError(
                ("peers", index), f"{fault} Give each site's line from sottovoce site key, once."
            )
        return self

    @property
    def pinned(self) -> tuple[str, ...]:
        """The public keys of the peers."""
        return tuple(peer.rpartition("=")[2].strip() for peer in self.peers)

    @property
    def trusted_cap(self) -> float:
        """The most that the trusted total can reach. It is never above the no-trust total."""
        return min(self.trusted_lifetime_epsilon or math.inf, self.lifetime_epsilon)

    @property
    def cap(self) -> Cap:
        """The limit that the ledger holds each charge to."""
        return Cap(
            epsilon=self.lifetime_epsilon,
            delta=self.delta,
            test_data=self.test_data,
            trusted_epsilon=self.trusted_lifetime_epsilon,
            colluders=self.colluders,
        )

    def card(self, study: Study) -> SiteCard:
        """Return what the site tells a coordinator."""
        tasks = tuple(task.name for task in self.data_spec(study).tasks)
        return SiteCard(name=self.cohort, size=self.declared_size, tasks=tasks)

    def data_spec(self, study: Study, labels: Path | None = None) -> DataSpec:
        """Return what may be read for a study. Columns decide, since a study could give one any name."""
        spec = study.data_spec(labels)
        return replace(
            spec,
            tasks=tuple(task for task in spec.tasks if task.column.lower() in self.tasks),
            attributes=tuple(one for one in spec.attributes if one.column.lower() in self.attributes),
            groupings=(),
        )

    def objections(self, study: Study, card: SiteCard) -> list[str]:
        """Say why a study may not run. Only public facts decide, so a refusal tells nothing."""
        privacy = study.privacy
        used = {name for stage_run in study.stage_runs() for name in stage_run.stage.active}
        objectives = [] if "any" in self.objectives else sorted(used - set(self.objectives))
        tasks = sorted(set(card.tasks) - set(self.card(study).tasks))
        found = []
        if math.isinf(privacy.epsilon) and not self.test_data:
            found.append("it has no noise, and the cohort is not test data")
        if study.seed is not None and not self.test_data:
            found.append("it has a seed, and the cohort is not test data")
        if privacy.delta > self.delta:
            found.append(f"its delta of {privacy.delta:g} is above the site's {self.delta:g}")
        if objectives:
            found.append(f"these objectives are not allowed: {', '.join(objectives)}")
        if tasks:
            found.append(f"these tasks are not allowed: {', '.join(tasks)}")
        if card.size < self.minimum_cohort:
            found.append(f"a size of {card.size} is under the minimum cohort of {self.minimum_cohort}")
        if privacy.max_sites_per_participant < self.max_sites_per_participant:
            found.append(
                f"its max_sites_per_participant is under the site's {self.max_sites_per_participant}"
            )
        if privacy.shares_noise:
            found += self._objections_to_sharing(privacy)
        return found

    def _objections_to_sharing(self, privacy: PrivacySettings) -> list[str]:
        found = []
        if not self.peers:
            found.append("it shares the noise among sites, and no peer is pinned with sottovoce site pin")
        if privacy.colluders < self.colluders:
            found.append(
                f"it allows for {privacy.colluders} colluding, and the site asks for {self.colluders}"
            )
        if privacy.largest_roster is None:
            found.append("it shares the noise, and states no largest_roster")
        return found


def read_policy(path: Path) -> Policy:
    """Read and check a policy file. A fault names its line."""
    document = _document(path)
    version = document.data.get("version", "")
    if str(version).isdecimal():
        require_version(version, POLICY_VERSION, document.locate(("version",)))
    try:
        return checked_policy(document.data)
    except SettingError as error:
        raise SottovoceError(f"{document.locate(error.place) or path}: {error}") from None


def checked_policy(settings: dict[str, Any]) -> Policy:
    """Return a policy, or raise its first fault as a ``SettingError``."""
    for key in settings:
        if key not in Policy.model_fields:
            raise unknown((key,), "setting", Policy.model_fields)
    for key in ("cohort", "declared_size"):
        if key not in settings:
            raise SettingError((key,), f"{key} is missing. Add a line for it.")
    return validated(Policy, settings)


def policy_yaml(policy: Policy) -> str:
    """Write out every rule with its meaning, so that the file holds whatever the defaults become."""
    rules = policy.model_dump(exclude={"confirmed_ids"})
    return "".join(_commented(key, value) for key, value in rules.items())


def edited(text: str, changes: Mapping[str, object]) -> str:
    """Return a policy's text with these rules set, and every other line and comment as it was."""
    root = yaml.compose(text, yaml.SafeLoader)
    missing = dict(changes)
    for name, node in reversed(root.value if root else []):
        key = "_".join(name.value.lower().replace("-", " ").split())
        if key in missing:
            # A list with a dash before each item ends only where the next rule starts, after its comment.
            last = node.value[-1] if isinstance(node, yaml.SequenceNode) and not node.flow_style else node
            text = text[: name.start_mark.index] + _rule(key, missing.pop(key)) + text[last.end_mark.index :]
    return text.rstrip() + "\n" + "".join(_commented(key, value) for key, value in missing.items())


def _commented(key: str, value: object) -> str:
    comment = f"\n# {_COMMENTS[key]}\n" if key in _COMMENTS else ""
    return f"{comment}{_rule(key, value)}\n"


def _rule(key: str, value: object) -> str:
    flow = None if isinstance(value, tuple) and key != "peers" else False
    return yaml.safe_dump({key: value}, default_flow_style=flow, allow_unicode=True, width=1000).rstrip()


def _document(path: Path) -> Document:
    try:
        return read_document(path)
    except SottovoceError as error:  # the reader's cures speak of studies
        cure = str(error).replace("name: my-study", "cohort: my-clinic").replace(" a study ", " a policy ")
        raise SottovoceError(cure) from None
