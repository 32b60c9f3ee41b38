"""A comparison file: a study, and the ways in which its variants differ. ``docs/evaluate.md`` explains it."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from sottovoce.compare.columns import column_titles
from sottovoce.errors import SottovoceError
from sottovoce.resolver import load_study, resolve, with_weights_found
from sottovoce.storage.document import Document, Place, read_document
from sottovoce.storage.formats import require_version
from sottovoce.study.errors import SettingError, unknown, validated
from sottovoce.study.load import presets as study_presets
from sottovoce.study.schema import Study
from sottovoce.study.section import Number, Section, Whole

COMPARISON_VERSION = 1
_PRESETS = Path(__file__).parent / "presets"
_MOST_VARIANTS = 200
_MAY_BRING_AN_ENCODER = {"weights", "stages", "train", "encoder"}
_REPLACED_WHOLE = ("objectives", "train")  # as in a study file; a dotted key changes one entry

_Change = tuple[str, Any, Place]  # a dotted key, its value, and where it was written


class Entry(Section):
    """One row, as it is written."""

    name: str = Field(min_length=1, max_length=100)
    """The row's name."""
    against: str | None = None
    """The row from which its paired differences are taken; by default, the first."""
    set: dict[str, Any] = Field(default_factory=dict)
    """Study settings for this row, which beat the file's and the flags."""
    without: tuple[str, ...] = ()
    """Objectives to turn off."""
    pooled: bool = False
    """Train at one site."""
    baseline: Literal[
        "none",
        "loudness",
        "raw-features",
        "linear-head",
        "prosody-forest",
        "shallow-cnn",
        "beta-vae",
        "gradient-reversal",
        "vq",
        "bottleneck",
    ] = "none"
    """A model fitted on the pooled people without DP, in place of a study. ``raw-features`` and
    ``linear-head`` are linear, on log-mel statistics and on the study's encoder. ``prosody-forest`` is 100
    trees on 23 features of pitch, energy and cepstrum, taken from log-mels. ``shallow-cnn`` is three
    convolutions, from scratch, for at most 400 steps. The last four are bottlenecks on the study's frozen
    encoder, whose decoders rebuild its output."""
    values: Whole = Field(default=32, ge=2, le=256)
    """The width of a ``bottleneck``."""
    bits: Literal[2, 3, 4, 5, 6, 7, 8, 16] = 4
    """Its precision."""

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if self.baseline != "none" and (self.set or self.without or self.pooled):
            raise ValueError("cannot give a baseline set, without or pooled, which change the study")
        if self.baseline != "bottleneck" and self.model_fields_set & {"values", "bits"}:
            raise ValueError("can give values and bits only with baseline: bottleneck")
        return self


class Settings(Section):
    """The whole file."""

    version: Literal[1] = 1
    """The file's format."""
    name: str = Field(default="comparison", min_length=1, max_length=100)
    """The report's title; by default, the file's name."""
    note: str = ""
    """A sentence under the title."""
    study: str = "default"
    """A preset, or a study file beside this one."""
    extends: str | None = None
    """A preset that gives every setting that the study leaves out. The study then needs only its tasks."""
    set: dict[str, Any] = Field(default_factory=dict)
    """Study settings for every variant, nested or dotted. ``stages.rounds`` changes every stage, and
    ``stages.2.rounds`` the second. ``stages.objectives`` and ``stages.train`` replace the whole map."""
    sweep: dict[str, Any] = Field(default_factory=dict)
    """Lists of settings. Every combination runs, and no flag or variant may set them. The plot shows a sweep
    of one setting as a curve."""
    variants: tuple[Entry, ...] = ()
    """The rows. All have the same people, tasks and attributes."""
    differ_in: tuple[Literal["front_end", "encoder"], ...] = ()
    """What the rows are meant to differ in. Otherwise all must have the same front end and encoder."""
    task: str = "first"
    """One of the study's tasks; by default, the first that has labels."""
    split: Literal["people", "official", "visits"] = "people"
    """``people`` makes folds evenly by site, sex and class. ``official`` takes the corpus's own. ``visits``
    trains on first visits, tests on the same people's later ones, and attacks nothing."""
    folds: Whole = Field(default=5, ge=2, le=20)
    """How many folds of people. Each is a run with its own random start and its own noise."""
    labelled: Number = Field(default=1.0, gt=0, le=1)
    """The share of a fold's training people whose labels a study is given. The rest give only their
    speech."""
    attacks: Literal["all", "shown"] = "all"
    """``shown`` trains only the attackers of the ``columns``, which is quicker."""
    transformer: bool = True
    """Whether the Transformer attacker runs."""
    columns: tuple[str, ...] = Field(default=("auc", "spearman", "sex_accuracy", "speaker_eer"), min_length=1)
    """What the table shows; the first of utility and the first of leakage are the plot's axes. Utility
    columns are the report's figures. Leakage columns are ``ATTRIBUTE_accuracy``, ``speaker_eer``,
    ``speaker_top1``, ``speaker_top5``, ``speaker_bits``, ``membership_auc``, ``deid``, ``deid_control`` and
    ``gvd_db``, for one clip unless you add ``_window`` or ``_long``."""

    @model_validator(mode="after")
    def _labels_fit(self) -> Self:
        if self.labelled < 1 and any(entry.baseline != "none" for entry in self.variants):
            raise SettingError(("labelled",), "a baseline is given every label. Remove it, or this setting.")
        return self


@dataclass(frozen=True)
class Variant:
    """One row. A baseline has no study."""

    name: str
    entry: Entry
    study: Study | None
    is_on_a_curve: bool = False  # it is one point of a sweep of a single setting

    def in_fold(self, number: int) -> "Variant":
        """Return the row with the random start of a fold, counted from 0. All rows share each fold's."""
        if self.study is None:
            return self
        model = self.study.model
        return replace(self, study=self.study.with_weights(model.weights, init_seed=model.init_seed + number))

    @property
    def is_private(self) -> bool:
        """Whether one run of it has a DP guarantee."""
        return (
            self.study is not None and math.isfinite(self.study.privacy.epsilon) and self.study.seed is None
        )


@dataclass(frozen=True)
class Comparison:
    """A checked file. ``base`` decides the sites that the folds are drawn from."""

    settings: Settings
    base: Study
    variants: list[Variant]
    reference: Study  # whose front end and encoder the baselines use: the first row's that has a study


def presets() -> dict[str, Path]:
    """Return the comparisons that come with the package, by name."""
    return {path.stem: path for path in sorted(_PRESETS.glob("*.yaml"))}


def load_comparison(
    source: str | Mapping[str, Any],
    flags: Mapping[str, Any],
    study: Study | str | Mapping[str, Any] | None = None,
) -> Comparison:
    """Read a preset, a file or a mapping. Flags beat the file's own settings, and a variant's beat both.

    Args:
        study: What the variants change, in place of the study that the file names.
    """
    if isinstance(source, Mapping):
        document = Document(Path("comparison"), dict(source), {})
    else:
        document = read_document(_find(source))
    if (version := str(document.data.get("version"))).isdecimal():
        require_version(version, COMPARISON_VERSION, document.locate(("version",)))
    given = {flag: value for flag, value in flags.items() if value is not None}
    try:
        overrides = {flag: given[flag] for flag in given.keys() & Settings.model_fields.keys()}
        settings = validated(Settings, {"name": document.path.stem} | document.data | overrides)
        if settings.extends and settings.extends.lower() not in study_presets():
            raise unknown(("extends",), "preset", study_presets(), settings.extends)
        beside = document.path.parent / settings.study
        if study is None:
            study = str(beside) if "study" not in given and beside.is_file() else settings.study
        if not isinstance(study, Study):
            study = load_study(study, beneath=settings.extends)
        places = {"sites": "sites", "epsilon": "privacy.epsilon"}
        flagged: list[_Change] = [(places[f], given[f], (f,)) for f in places.keys() & given]
        _refuse_if_swept(flagged, settings)
        found = partial(with_weights_found, folder=document.path.parent)
        base = _changed(study, [*_changes(settings.set, ("set",)), *flagged], found)

        def resolved(study: Study) -> Study:
            return resolve(found(study))

        variants = _variants(settings, base, resolved)
        studies = [variant.study for variant in variants if variant.study]
        reference = studies[0] if studies else _changed(base, [], resolved)
        return Comparison(_with_known_names(settings, base), base, variants, reference)
    except SettingError as error:
        flag = error.place[0] if len(error.place) == 1 and error.place[0] in given else None
        raise SottovoceError(
            f"{f'--{flag}' if flag else document.locate(error.place) or document.path}: {error}"
        ) from None


def _find(source: str) -> Path:
    if Path(source).is_file():
        return Path(source)
    if source.lower() not in (known := presets()):
        raise SottovoceError(f"{source}: is not a comparison file, and {unknown((source,), 'preset', known)}")
    return known[source.lower()]


def _with_known_names(settings: Settings, study: Study) -> Settings:
    known, task = column_titles(study.attributes), _as_key(settings.task)
    if task not in ("first", *study.task_names):
        raise unknown(("task",), "task in the study", study.task_names, task)
    columns = [_as_key(column) for column in settings.columns]
    for index, column in enumerate(columns):
        if column not in known:
            raise unknown(("columns", index), "column", known, column)
    return settings.model_copy(update={"task": task, "columns": tuple(dict.fromkeys(columns))})


def _variants(settings: Settings, base: Study, resolve: Callable[[Study], Study]) -> list[Variant]:
    if not (settings.variants or settings.sweep):
        raise SettingError(("variants",), "there is nothing to compare. Add variants or a sweep.")
    variants, sweep = [], _sweep(settings)
    for index, entry in enumerate(settings.variants or [Entry(name="swept")]):
        if entry.baseline != "none":
            variants.append(Variant(entry.name, entry, None))
            continue
        changes = list(_changes(entry.set, ("variants", index, "set")))
        off = ("variants", index, "without")
        _refuse_if_swept(
            [*changes, *((f"stages.objectives.{_as_key(n)}", 0, off) for n in entry.without)], settings
        )
        for point in sweep:
            study = _changed(_without(base, entry, off), [*point, *changes], resolve)
            if study.data_spec() != base.data_spec():
                place = ("variants", index, "set") if changes else ("sweep",)
                raise SettingError(
                    place, "every row must read the same tasks and attributes. Declare them under set."
                )
            words = [entry.name] if settings.variants else []
            words += [f"{key.rpartition('.')[2]} {value}" for key, value, _ in point]
            variants.append(Variant(", ".join(words), entry, study, is_on_a_curve=len(point) == 1))
    names = [variant.name for variant in variants]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise SettingError(("variants",), f"two rows would be named {twice}. Rename or remove one.")
    for index, entry in enumerate(settings.variants):
        if entry.against is not None and entry.against not in names:
            raise unknown(("variants", index, "against"), "row", names, entry.against)
    return variants


def _refuse_if_swept(changes: list[_Change], settings: Settings) -> None:
    """A row is named after its swept values, so nothing else may set them."""
    for (key, _, place), (swept, _, _) in itertools.product(changes, list(_changes(settings.sweep, ()))):
        if _overlap(key.split("."), swept.split(".")):
            raise SettingError(place, f"the sweep already sets {swept}. Take it out of one or the other.")


def _overlap(one: list[str], other: list[str]) -> bool:
    stages = {part for part in one + other if part.isdecimal()}
    named = ([part for part in path if not part.isdecimal()] for path in (one, other))
    return len(stages) < 2 and all(ours == theirs for ours, theirs in zip(*named, strict=False))


def _sweep(settings: Settings) -> list[tuple[_Change, ...]]:
    axes = list(_changes(settings.sweep, ("sweep",)))
    for key, values, place in axes:
        if not (isinstance(values, list) and values):
            raise SettingError(place, f"{key} must be a list of values to try, such as [1, 3, 8].")
    points = itertools.product(*([(key, value, place) for value in values] for key, values, place in axes))
    if len(some := list(itertools.islice(points, _MOST_VARIANTS + 1))) > _MOST_VARIANTS:
        raise SettingError(
            ("sweep",), f"this sweep has more than {_MOST_VARIANTS} variants. Try fewer values."
        )
    return some


def _changes(data: Mapping[str, Any], place: Place, prefix: str = "") -> Iterator[_Change]:
    for key, value in data.items():
        lists = isinstance(value, dict) and any(isinstance(inner, list) for inner in value.values())
        if isinstance(value, dict) and (lists or key.rpartition(".")[2] not in _REPLACED_WHOLE):
            yield from _changes(value, (*place, key), f"{prefix}{key}.")
        else:
            yield prefix + key, value, (*place, key)


def _without(study: Study, entry: Entry, place: Place) -> Study:
    """Take some objectives out of every stage, and drop a stage that has none left."""
    names = [_as_key(name) for name in entry.without]
    for name in names:
        if name not in study.objective_names:
            raise unknown(place, "objective in the study", study.objective_names, name)
    left = [(stage, {n: w for n, w in stage.active.items() if n not in names}) for stage in study.stages]
    stages = tuple(stage.model_copy(update={"objectives": kept}) for stage, kept in left if kept)
    if not stages:
        raise SettingError(place, "this leaves the study with no objective. Keep at least one.")
    return study.model_copy(update={"stages": stages}) if names else study


def _changed(study: Study, changes: list[_Change], resolve: Callable[[Study], Study]) -> Study:
    data = study.model_dump() | {"stages": [stage.model_dump() for stage in study.stages]}
    for key, value, place in changes:
        try:
            _put(data, key.split("."), value)
        except (TypeError, IndexError, AttributeError, ValueError):
            raise SettingError(
                place, f"the study has no setting {key}. See its study.yaml for the keys."
            ) from None
    changed = {key.rpartition(".")[2] for key, _, _ in changes}
    if isinstance(data["model"], dict) and "backbone" not in changed and changed & _MAY_BRING_AN_ENCODER:
        _leave_encoder_to_resolver(data)
    try:
        return resolve(validated(Study, data | {"holdout": 0}))  # the folds say who is held out
    except SettingError as error:  # blame the last change that shares the most of the setting's path
        faulty = {str(key) for key in error.place}
        blamed = max(
            reversed(changes), key=lambda change: len(faulty & set(change[0].split("."))), default=None
        )
        raise SettingError(blamed[2] if blamed else ("study",), str(error)) from None


def _leave_encoder_to_resolver(data: dict[str, Any]) -> None:
    """Remove what the resolver chose for a frozen public encoder, if the changed study no longer has one."""
    model = data["model"]
    stages = data["stages"] if isinstance(data["stages"], list) else []
    blocks = [stage.get("train") for stage in stages if isinstance(stage, dict)]
    trains_encoder = any(isinstance(train, dict) and "encoder" in train for train in blocks)
    is_public = str(model.get("weights")).lower() == "public"
    if model.get("backbone") in ("whisper-tiny", "whisper-clinical") and (trains_encoder or not is_public):
        for section, key in (("model", "backbone"), ("model", "code_rank"), ("privacy", "centring")):
            data[section].pop(key, None)


def _put(data: Any, path: list[str], value: Any) -> None:
    """Under ``stages``, a number from 1 picks a stage. Without one, every stage changes."""
    key, *rest = path
    if isinstance(data, list):
        picked = [dict(enumerate(data, 1)).get(int(key))] if key.isdecimal() else data
        for stage in picked:
            _put(stage, rest if key.isdecimal() else path, value)
    elif not rest:
        data[key] = deepcopy(value)
    else:
        _put(data.setdefault(key, {}), [".".join(rest)] if key in _REPLACED_WHOLE else rest, value)


def _as_key(text: str) -> str:
    return "_".join(text.lower().replace("-", " ").split())
