"""A study's digest and a resolved study's meaning outlast new settings and new defaults."""

import shutil
from pathlib import Path

import pytest
import yaml
from pydantic import Field

from sottovoce.errors import SottovoceError
from sottovoce.models.public import SHIPPED
from sottovoce.resolver import resolve
from sottovoce.study import load
from sottovoce.study.schema import Study
from sottovoce.study.section import added

RELEASED = Path(__file__).parents[1] / "migrations/0.1/run/study.yaml"


def test_the_schemas_own_defaults_have_the_digest_that_the_release_gave_them():
    assert resolve(Study()).digest() == "b1d38d44791573ea558c8bd6cc0532b5ca2a50e4d3a08c8f9a53b184995137a5"


def test_an_added_setting_moves_the_digest_only_when_it_is_used():
    class Later(Study):
        colour: str = added("none")

    class Careless(Study):
        colour: str = Field("none")

    assert Later().digest() == Later(colour="none").digest() == Study().digest()
    assert Study().digest() not in (Later(colour="red").digest(), Careless().digest())


def test_new_defaults_reach_a_hand_written_study_and_not_a_resolved_one(tmp_path, monkeypatch):
    def resolved(source):
        return load.load_study(source, {})

    before = resolved(str(RELEASED))
    (tmp_path / "default.yaml").write_text("front_end: {mels: 80}\nmethods: {vib: {}}")
    monkeypatch.setattr(load, "_PRESETS", tmp_path)
    (short := tmp_path / "short.yml").write_text("version: 1\nname: short")
    assert load.load_study(str(short)).front_end.mels == load.load_study({"name": "a"}).front_end.mels == 80
    assert resolved(str(RELEASED)) == before == resolved(yaml.safe_load(RELEASED.read_text()))


def test_a_resolved_study_refuses_other_weights_under_the_same_name(tmp_path):
    weights = shutil.copy(SHIPPED, tmp_path / "mine.safetensors")
    study = load.load_study({"model": {"weights": str(weights)}})
    (resolved := tmp_path / "study.yaml").write_text(load.study_yaml(study))
    assert load.load_study(str(resolved)) == study
    weights.write_bytes(b"others")
    with pytest.raises(SottovoceError, match=r"study.yaml, line \d+: .* is not the file"):
        load.load_study(str(resolved))
