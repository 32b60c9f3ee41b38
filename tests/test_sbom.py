"""The bill of materials, and the page of licences."""

import hashlib
import json
import re
import tomllib
from importlib.metadata import version
from pathlib import Path

import pytest
from cyclonedx.schema import SchemaVersion
from cyclonedx.validation.json import JsonStrictValidator
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from typer.testing import CliRunner

from sottovoce.cli.main import app

ROOT = Path(__file__).resolve().parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def names(requirements):
    return {canonicalize_name(Requirement(line).name) for line in requirements}


@pytest.fixture(scope="module")
def printed():
    done = CliRunner().invoke(app, ["sbom"])
    assert done.exit_code == 0, done.output
    return done.stdout


@pytest.mark.slow
def test_it_fits_the_schema(printed):
    validator = JsonStrictValidator(SchemaVersion.V1_6)
    assert validator.validate_str(printed) is None
    assert validator.validate_str(printed.replace('"library"', '"wheel"')) is not None


def test_it_has_each_dependency_at_its_version_with_a_licence(printed):
    bill = json.loads(printed)
    components = {component["name"]: component for component in bill["components"]}
    for name in names(PROJECT["dependencies"]):
        assert components[name]["version"] == version(name)
        assert components[name]["licenses"], name
    graph = {entry["ref"]: entry["dependsOn"] for entry in bill["dependencies"]}
    assert "torch" in graph["opacus"]
    assert {name for needs in graph.values() for name in needs} <= components.keys()
    assert str(ROOT) not in printed and "site-packages" not in printed


def test_it_shows_the_gpl_codecs_inside_pyav_and_the_shipped_weights(printed):
    bill = json.loads(printed)
    (av,) = [component for component in bill["components"] if component["name"] == "av"]
    carried = {library["name"]: library["licenses"] for library in av["components"]}
    assert carried["libx264"] == carried["libx265"] == [{"expression": "GPL-2.0-or-later"}]

    listed = {one["hashes"][0]["content"] for one in bill["metadata"]["component"]["components"]}
    shipped = (ROOT / "sottovoce").rglob("*.safetensors")
    assert listed == {hashlib.sha256(path.read_bytes()).hexdigest() for path in shipped} != set()


def test_the_page_of_licences_names_every_library_that_users_install():
    extras = [lines for extra, lines in PROJECT["optional-dependencies"].items() if extra != "dev"]
    wanted = names(PROJECT["dependencies"]).union(*map(names, extras))
    assert wanted - set(re.findall(r"`([\w.-]+)`", (ROOT / "docs/licences.md").read_text())) == set()
