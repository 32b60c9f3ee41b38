"""A study that a release resolved keeps its meaning and its digest, whatever today's defaults are."""

import json
import shutil

import pytest
import yaml

from sottovoce.errors import SottovoceError
from sottovoce.models.encoders.registry import COMPACT
from sottovoce.resolver import load_study, parse_offered
from sottovoce.storage.migrations.study import upgrade_study
from sottovoce.study.load import study_yaml
from sottovoce.study.objectives import KNOWN_OBJECTIVES
from sottovoce.study.schema import Stage, Study
from sottovoce.study.section import Section
from tests.support.paths import EARLIEST

STORED = EARLIEST / "run/study.yaml"


def left_to_todays_defaults(schema, settings, place=()):
    """Yield the place of each setting that these leave out."""
    for name, field in schema.model_fields.items():
        if name not in settings:
            yield (*place, name)
        elif isinstance(field.default, Section):
            yield from left_to_todays_defaults(type(field.default), settings[name], (*place, name))


def test_the_migration_leaves_no_setting_to_todays_defaults(root):
    """If this fails, give the new setting a line in ``_LATER``."""
    for path in (root / "studies").iterdir():
        settings = upgrade_study(yaml.safe_load(path.read_text()))
        left = list(left_to_todays_defaults(Study, settings))
        for stage in settings["stages"]:
            left += left_to_todays_defaults(Stage, stage, ("stages",))
        for name, own in settings["methods"].items():
            left += left_to_todays_defaults(KNOWN_OBJECTIVES[name].settings, own, ("methods", name))
        assert left == [], path.name


def test_a_new_setting_that_the_migration_lacks_would_be_noticed():
    class Later(Study):
        colour: str = "none"

    settings = upgrade_study(yaml.safe_load(STORED.read_text()))
    assert list(left_to_todays_defaults(Later, settings)) == [("colour",)]


def test_every_stored_setting_keeps_its_value(root):
    def lost(stored, now):
        if isinstance(stored, dict):
            return [(key, *place) for key in stored for place in lost(stored[key], now.get(key))]
        if isinstance(stored, list):
            return [place for old, new in zip(stored, now, strict=True) for place in lost(old, new)]
        return [] if stored == now else [()]

    for path in (root / "studies").iterdir():
        stored = yaml.safe_load(path.read_text())
        stored["model"].pop("weights_sha256", None)
        assert lost(stored, parse_offered(stored).model_dump()) == [("model", "trait_noise")], path.name


def test_a_stored_study_keeps_its_digest_when_it_is_written_or_offered_again(today, root, facts):
    with today.entered():
        for name, digest in facts["digests"].items():
            study = load_study(f"studies/{name}.yaml")
            (root / "again.yaml").write_text(study_yaml(study))
            offered = parse_offered(json.loads(json.dumps(study.portable().model_dump())))
            assert [one.digest() for one in (study, load_study("again.yaml"), offered)] == [digest] * 3, name


@pytest.mark.parametrize(
    "change",
    [
        {"privacy": {"centring": 0.1}},
        {"privacy": {"no_trust_epsilon": 9}},
        {"privacy": {"shared_releases": "all"}},
        {"model": {"head_gain": 2}},
        {"model": {"trait_noise": 1}},
        {"methods": {"task": {"pooled": True}}},
    ],
    ids=str,
)
def test_a_changed_study_cannot_pass_under_the_stored_ones_digest(change):
    stored = yaml.safe_load(STORED.read_text())
    ((section, values),) = change.items()
    if section == "methods":
        values = {"task": stored["methods"]["task"] | values["task"]}
    changed = parse_offered(stored | {section: stored[section] | values})
    assert changed.version == 1 and changed.digest() != parse_offered(stored).digest()


def test_a_hand_written_study_of_version_1_gets_todays_defaults_and_loses_trait_noise():
    assert load_study({"version": 1, "model": {"trait_noise": 0.5}}).digest() == load_study(None).digest()


def test_a_resolved_study_refuses_other_weights_under_the_same_name(tmp_path):
    weights = shutil.copy(COMPACT.path, tmp_path / "mine.safetensors")
    study = load_study({"model": {"weights": str(weights)}})
    resolved = tmp_path / "study.yaml"
    resolved.write_text(study_yaml(study))
    assert load_study(str(resolved)) == study
    weights.write_bytes(b"others")
    with pytest.raises(SottovoceError, match=r"study.yaml, line \d+: .* is not the file"):
        load_study(str(resolved))
